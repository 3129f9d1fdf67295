"""Keys, CORS, request ids and limits, on every route of the full server."""

import asyncio
import json
from contextlib import closing
from unittest.mock import patch

import pytest
from starlette.middleware import Middleware

from book.tiny import tiny_checkpoint
from book.toy_core import ToyCore
from book.web import eventually, serving
from engine import AsyncLLM, EngineArgs
from engine.async_llm import ThreadLink
from engine.requests import RequestError
from engine.server.app import MAX_BATCH, MAX_DEPTH, MAX_MESSAGE, MAX_PARTS, read_json
from engine.server.guard import MAX_BODY_BYTES, LimitBody
from engine.server.serve import ROUTERS, ServerArgs, build_app

HELLO = [{"role": "user", "content": "Hi"}]
GENERATING = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": HELLO, "max_tokens": 3},
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 3}},
}
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000}


@pytest.fixture(scope="module")
def llm():
    link = ThreadLink(lambda: ToyCore(seconds=0.005, context=2**17))
    with closing(AsyncLLM(EngineArgs(tiny_checkpoint()), link)) as llm:
        yield llm


def run(llm, scenario, **options):
    async def main():
        async with serving(build_app(llm, ServerArgs(**options))) as http:
            await scenario(http)

    asyncio.run(main())


def assert_refused(reply, status):
    assert reply.status_code == status, reply.text[:300]
    assert reply.headers["x-request-id"] and reply.json()["error"]["message"]
    if reply.url.path.startswith("/v1/messages"):
        kinds = {400: "invalid_request_error", 401: "authentication_error", 413: "request_too_large"}
        assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", kinds.get(status, "rate_limit_error"))
    else:
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_every_route_but_three_needs_a_key(llm, tmp_path):
    paths = {(method, route.path) for router in ROUTERS for route in router.routes for method in route.methods}
    paths |= {("GET", "/health"), ("GET", "/v1/models"), ("POST", "/start_profile"), ("GET", "/health/")}

    async def scenario(http):
        for method, path in paths:
            reply = await http.request(method, path)
            if path in ("/", "/health", "/metrics"):
                assert reply.status_code == 200
            else:
                assert_refused(reply, 401)

    run(llm, scenario, api_key=["sesame"], profiler_config={"torch_profiler_dir": str(tmp_path)})


def test_either_header_may_bring_any_of_the_keys(llm):
    good = [{"Authorization": "Bearer old"}, {"authorization": "bearer  new"}, {"X-Api-Key": "new"}]
    good += [{"Authorization": "Bearer wrong", "x-api-key": "old"}]
    bad = [
        {"Authorization": value} for value in ("old", "Bearer", "Basic old", "Bearer ol", "Bearer oldx", b"Bearer \xff")
    ]

    async def scenario(http):
        for headers in [*good, *bad, {"x-api-key": ""}, {"cookie": "old"}]:
            assert (await http.get("/v1/models", headers=headers)).status_code == (200 if headers in good else 401)

    run(llm, scenario, api_key=["old", "new"])


@pytest.mark.parametrize(
    ("origins", "granted"),
    [([], None), (["https://b.example"], None), (["https://a.example"], "https://a.example"), (["*"], "*")],
)
def test_cors_is_granted_only_to_the_origins_named(llm, origins, granted):
    async def scenario(http):
        page = {"Origin": "https://a.example"}
        preflight = await http.options("/v1/completions", headers=page | {"Access-Control-Request-Method": "POST"})
        for reply in (preflight, await http.get("/v1/models", headers=page)):
            assert reply.headers.get("access-control-allow-origin") == granted

    run(llm, scenario, allowed_origins=origins)


def test_each_reply_has_an_id_and_only_a_plain_one_is_echoed(llm):
    async def scenario(http):
        names = []
        for given in ("", "", "a b", "x" * 201, "trace-1"):
            body = GENERATING["/v1/completions"] | {"stream": True}
            reply = await http.post("/v1/completions", json=body, headers={"X-Request-Id": given})
            names.append(reply.headers["x-request-id"])
        assert names.pop() == "trace-1" and len(set(names)) == 4 and {len(name) for name in names} == {32}

    run(llm, scenario)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages"])
def test_a_body_may_reach_the_limit_but_not_pass_it(llm, path):
    async def in_chunks(body):
        for start in range(0, len(body), 1 << 20):
            yield body[start : start + (1 << 20)]

    async def scenario(http):
        body = json.dumps(GENERATING[path]).encode().ljust(MAX_BODY_BYTES)
        for too_large in (body + b" ", in_chunks(body + b" "), in_chunks(body * 2)):
            assert_refused(await http.post(path, content=too_large), 413)
        assert (await http.post(path, content=in_chunks(body))).status_code == 200

    run(llm, scenario)


@pytest.mark.parametrize("path", GENERATING)
def test_nesting_may_reach_the_limit_but_not_pass_it(llm, path):
    async def scenario(http):
        for depth in (MAX_DEPTH, MAX_DEPTH + 1, 50_000):
            nested = "[" * (depth - 1) + "1" + "]" * (depth - 1)
            reply = await http.post(path, content=json.dumps(GENERATING[path])[:-1] + f', "unknown": {nested}}}')
            if depth == MAX_DEPTH:
                assert reply.status_code == 200, reply.text
            else:
                assert_refused(reply, 400)
                assert "nested" in reply.text

    run(llm, scenario)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/completions", {"prompt": ["a"] * (MAX_BATCH + 1)}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 17, "n": 1024}, "prompt"),
        ("/v1/completions", {"prompt": "a", "n": 1025}, "n"),
        ("/v1/completions", {"prompt": "a", "stop": ["x"] * 257}, "stop"),
        ("/generate", {"text": ["a"] * (MAX_BATCH + 1)}, "text"),
        ("/generate", {"text": ["a"] * 17, "sampling_params": {"n": 1024}}, "sampling_params.n"),
        ("/v1/completions", {"prompt": "a", "n": 1024, "stop_token_ids": [1] * 8192}, "n"),
        ("/v1/completions", {"prompt": ["a"] * 200, "structured_outputs": {"regex": "a" * 100_000}}, "prompt"),
        ("/v1/completions", {"prompt": [1] * 16_385, "n": 1024}, "n"),
        ("/v1/completions", {"prompt": [1] * 1000, "n": 1024, "echo": True, "logprobs": 20}, "n"),
        ("/v1/completions", {"prompt": "a", "cache_salt": "s" * 1025}, "cache_salt"),
        ("/generate", {"text": ["a"] * 4096, "sampling_params": {"stop_token_ids": [1] * 8192}}, "sampling_params"),
        ("/generate", {"input_ids": [1] * 4097, "sampling_params": {"n": 4096}}, "sampling_params.n"),
        ("/generate", {"text": ["a"] * 4096, "rid": "r" * 1025}, "rid"),
        ("/generate", {"text": "a", "extra_key": "s" * 1025}, "extra_key"),
        ("/abort_request", {"rid": "r" * 1025}, "rid"),
    ],
)
def test_too_much_in_one_request_is_refused_by_name(llm, path, fields, param):
    async def scenario(http):
        reply = await http.post(path, json=fields)
        assert_refused(reply, 400)
        assert reply.json()["error"]["param"] == param and not llm.receiver.waiters

    run(llm, scenario)


@pytest.mark.parametrize("name", MAX_PARTS)
def test_the_parts_of_a_body_may_reach_their_limit_and_those_inside_strings_do_not_count(name):
    part, (_, most) = {"lists and objects": "[]", "keys": '"k":1', "values": "1"}[name], MAX_PARTS[name]
    text, (start, end) = json.dumps('\\"[{:,' * 5 + "\\"), "{}" if name == "keys" else "[]"
    full = most - 2 * (name != "values")  # the body itself has two of the first kinds
    body = f'{{"text": {text}, "x": {start}{",".join([part] * full)}%s{end}}}'
    assert read_json((body % "").encode())
    with pytest.raises(RequestError, match=name):
        read_json((body % f",{part}").encode())


@pytest.mark.parametrize("path", GENERATING)
def test_a_text_far_beyond_the_context_is_refused_before_it_is_all_tokenized(llm, path):
    async def scenario(http):
        body = json.dumps(GENERATING[path]).replace("Hi", "word " * 400_000)
        with patch.object(llm.tokenizer, "encode", wraps=llm.tokenizer.encode) as encode:
            assert_refused(reply := await http.post(path, content=body), 400)
        assert "Shorten" in reply.text
        assert sum(len(text) for call in encode.call_args_list for text in call.args[0]) < 2 * llm.max_model_len

    run(llm, scenario)


def test_an_error_does_not_send_back_all_that_it_quotes(llm):
    async def scenario(http):
        reply = await http.post("/v1/completions", json={"prompt": "a", "model": "m" * 100_000})
        assert reply.status_code == 404 and len(message := reply.json()["error"]["message"]) < MAX_MESSAGE + 10
        assert message.startswith("The model 'mmm") and "is not served" in message

    run(llm, scenario)


def test_all_bodies_together_are_bounded_and_give_their_room_back(llm):
    async def scenario():
        app, body = build_app(llm, ServerArgs()), json.dumps(GENERATING["/v1/completions"]).ljust(600)
        app.user_middleware[-1] = Middleware(LimitBody, most=700, room=1000)
        async with serving(app) as http:
            holder = asyncio.create_task(http.post("/v1/completions", content=json.dumps(ENDLESS).ljust(600)))
            await eventually(lambda: llm.stats().running)
            assert_refused(reply := await http.post("/v1/completions", content=body), 429)
            assert reply.headers["retry-after"] == "1" and (await http.get("/health")).status_code == 200
            holder.cancel()
            await eventually(lambda: not llm.stats().running)
            for content, status in [(body, 200), (body * 2, 413), (body, 200)]:
                assert (await http.post("/v1/completions", content=content)).status_code == status

    asyncio.run(scenario())


def test_a_full_server_refuses_every_api_and_then_recovers(llm):
    async def scenario(http):
        batch = asyncio.create_task(http.post("/v1/completions", json=ENDLESS | {"prompt": ["a", "b", "c"]}))
        await eventually(lambda: llm.stats().running == 3)
        for path, body in GENERATING.items():
            for stream in (False, True):
                assert_refused(reply := await http.post(path, json=body | {"stream": stream}), 429)
                assert reply.headers["retry-after"] == "1"
        assert (await http.post("/tokenize", json={"prompt": "a"})).status_code == 200
        batch.cancel()
        await eventually(lambda: llm.admit.__self__.taken == llm.stats().running == 0)
        for path, body in GENERATING.items():
            assert (await http.post(path, json=body)).status_code == 200

    run(llm, scenario, max_num_queued_reqs=2)


def test_a_burst_does_not_overshoot_the_limit(llm):
    async def scenario(http):
        burst = [asyncio.create_task(http.post("/v1/completions", json=ENDLESS)) for _ in range(20)]
        await eventually(lambda: sum(task.done() for task in burst) == 15 and llm.stats().running == 5)
        assert {task.result().status_code for task in burst if task.done()} == {429}
        for task in burst:
            task.cancel()
        await eventually(lambda: llm.admit.__self__.taken == llm.stats().running == 0)

    run(llm, scenario, max_num_queued_reqs=5)
