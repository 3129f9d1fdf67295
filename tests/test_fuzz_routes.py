"""Every route, with bodies made from the server's own description. A pool of tiny real models answers, in this process.

FUZZ_EXAMPLES=300 pytest -s tests/test_fuzz_routes.py runs longer, from a new seed, and prints the statuses.
"""

import json
import os
import socket
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from jsonschema_rs import Draft202012Validator
from prometheus_client.parser import text_string_to_metric_families
from schemathesis import GenerationMode
from serving import eventually
from starlette.testclient import TestClient

from book.pools import ThreadHosts
from book.tiny import tiny_checkpoint
from book.tuned import tiny_adapter
from book.vectors import tiny_embedder
from engine import frontend
from engine.config import log
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig
from engine.pool.control import build_pool_app
from engine.pool.pool import Pool
from engine.server.adapters import ALLOW
from engine.server.metrics import StatusLine
from engine.server.serve import ServerArgs

pytestmark = pytest.mark.slow
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
HELLO = [{"role": "user", "content": "Hi"}]
CALL = {"type": "function_call", "call_id": "", "name": "f"}
ODD = 'x"} 1\nforged{a="\\ <b>\r\x1b[2J'  # a model's name
GOOD = {  # for each path with a body, one that is served
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/generate": {"text": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
    "/abort_request": {"rid": "none"},
    "/open_session": {},
    "/close_session": {"session_id": "none"},
    "/v1/embeddings": {"model": "bert", "input": "Hi"},
    "/v1/rerank": {"model": "judge", "query": "Hi", "documents": ["Ho"]},
    "/v1/load_lora_adapter": {"lora_name": "tuned", "lora_path": "", "load_inplace": True},
    "/v1/unload_lora_adapter": {"lora_name": "tuned"},
    "/v1/models/deploy": {"model": "llama"},
    "/v1/models/undeploy": {"model": "spare"},
}


def brief(*given, usual=frontend.make_request):
    """A request that has passed its checks ends after three tokens."""
    request = usual(*given)
    request.max_tokens, request.min_tokens = min(request.max_tokens, 3), min(request.min_tokens, 3)
    return request


@pytest.fixture(scope="module")
def http():
    llama, judge = tiny_checkpoint(), tiny_embedder("bert", "AutoModelForSequenceClassification")
    GOOD["/v1/load_lora_adapter"]["lora_path"] = tiny_adapter(llama)
    models = [ModelEntry("llama", llama, options={"enable_lora": True, "scheduling_policy": "priority"})]
    models += [ModelEntry("bert", tiny_embedder("bert")), ModelEntry("judge", judge)]
    models += [ModelEntry(ODD, llama), ModelEntry("spare", llama)]
    server = ServerConfig(device="cpu", cpu_slab_size_bytes=1 << 20, startup_models=("llama", "bert", "judge", ODD))
    config = PoolConfig(server, tuple(models))
    with (
        patch.dict(os.environ, {ALLOW: "1"}),
        patch.object(frontend, "make_request", brief),
        patch.object(socket, "getaddrinfo", side_effect=OSError) as look_up,
        patch.object(socket.socket, "connect", side_effect=OSError) as connect,
        Pool(config, ThreadHosts(config)) as pool,
        TestClient(build_pool_app(pool, ServerArgs()), client=("127.0.0.1", 1)) as http,
    ):
        http.document = http.get("/openapi.json").json()
        http.post("/open_session", json={"session_id": "open"})
        yield http
    assert not look_up.called and not connect.called


@pytest.fixture(autouse=True)
def no_failure_is_logged_and_nothing_is_held(http):
    with patch.object(log, "error") as error, patch.object(log, "exception") as exception:
        yield
    assert not error.call_args_list + exception.call_args_list
    control = http.app.state.control
    assert http.get("/health").status_code == 200 and not control.places.taken
    eventually(
        lambda: not any(llm.stats().pages_used or llm.receiver.waiters for llm in control.pool.llms.values()), 30
    )


def body_schema(http, path):
    return http.document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]


def send(http, path, body=None, method="post", **more):
    """A reply that is as the description says, and no 500."""
    reply = http.request(method, path, content=body if isinstance(body, str) else json.dumps(body), **more)
    assert reply.status_code < 500, (body, reply.text)
    kinds = http.document["paths"][path][method]["responses"]["200" if reply.is_success else "default"]["content"]
    kind = reply.headers.get("content-type", "").partition(";")[0]
    assert kind in kinds if kinds else not reply.content
    if not reply.is_success:
        Draft202012Validator(kinds[kind]["schema"]).validate(reply.json())
        assert reply.json().keys() == kinds[kind]["example"].keys() and len(reply.content) < 20_000
    return reply


def blamed(reply):
    """The field of the body that a refusal names."""
    error = reply.json()["error"]
    return (error.get("param", error["message"].partition(":")[0]) or "").partition(".")[0]


def tame(path, body):
    """Keep a made-up body away from files and the hub, and from thousands of choices. Let it find the open session."""
    if "lora_path" in body and isinstance(body["lora_path"], str):
        body["lora_path"] = GOOD["/v1/load_lora_adapter"]["lora_path"]
    for part in (part for part in (body, body.get("sampling_params")) if isinstance(part, dict)):
        if type(part.get("n")) is int and 4 < part["n"] <= 4096:
            part["n"] = 4
    if isinstance(place := body.get("session_params"), dict) and isinstance(place.get("id"), str):
        place["id"] = "open"
    if path == "/v1/models/undeploy" and body.get("model") in ("llama", "bert", "judge", ODD):
        body["model"] = "spare"


def peel(http, path, body):
    """Send a body, and again with each refused field put right, until it is served. Give the statuses."""
    if isinstance(body, dict):
        tame(path, body)
    reply = send(http, path, body if isinstance(body, dict) else json.dumps(body))
    if reply.is_success or not isinstance(body, dict):
        return [reply.status_code]
    field, good = blamed(reply), GOOD[path]
    mended = {key: value for key, value in body.items() if key != field} | {
        key: good[key] for key in good.keys() & {field}
    }
    if field == "text":
        mended.pop("input_ids", None)
    return [reply.status_code, *(peel(http, path, mended) if mended != body else [])]


def test_the_description_is_valid_and_has_every_body(http):
    schemathesis.openapi.from_dict(http.document).validate()
    operations = [(path, method, one) for path, some in http.document["paths"].items() for method, one in some.items()]
    assert len({one["operationId"] for *_, one in operations}) == len(operations)
    assert {path for path, _, one in operations if "requestBody" in one} == GOOD.keys()
    for path, method, one in operations:
        if path in GOOD:
            assert send(http, path, "[", method).status_code == 400
        else:  # it reads none
            assert send(http, path, "[", method).status_code == 200
            for name in [ODD, "", "\0", "x" * 10_000] * len(one["parameters"]):
                send(http, path, method=method, params={"model": name})
    for path, body in GOOD.items():
        assert Draft202012Validator(body_schema(http, path) | {"components": http.document["components"]}).is_valid(
            body
        )
        assert send(http, path, body).status_code == 200


@pytest.mark.parametrize("path", GOOD)
def test_no_made_up_body_gets_a_500(http, path):
    operation, statuses = schemathesis.openapi.from_dict(http.document)[path]["POST"], Counter()
    for mode in GenerationMode:

        @settings(
            max_examples=EXAMPLES or (10 if mode is GenerationMode.POSITIVE else 3),
            derandomize=not EXAMPLES,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],
        )
        @given(operation.as_strategy(mode))
        def fuzz(case):
            if not isinstance(body := case.body, bytes) and type(body).__name__ != "NotSet":
                statuses.update([*peel(http, path, json.loads(json.dumps(body))), "bodies"])

        fuzz()
    print(path, dict(statuses))
    assert statuses[200] or path.endswith(("deploy", "unload_lora_adapter"))  # those need a name that is known


def least(schema, named):
    """A small value that fits a schema."""
    schema = named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    if "anyOf" in schema or "enum" in schema:
        return schema["enum"][0] if "enum" in schema else least(schema["anyOf"][0], named)
    whole = {key: least(schema["properties"][key], named) for key in schema.get("required", [])}
    return {"string": "open", "integer": 1, "array": []}.get(schema.get("type"), whole)


def with_each(kinds, schema, named):
    """Small values that fit a schema, one for each place where it takes one of these types. "HERE" stands there."""
    schema, inside = named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema, partial(with_each, kinds)
    if schema.get("type") in kinds:
        yield "HERE"
    for option in schema.get("anyOf", []):
        yield from inside(option, named)
    yield from ([one] for one in (inside(schema["items"], named) if schema.get("items") else ()))
    if isinstance(values := schema.get("additionalProperties"), dict):
        yield from ({"1": one} for one in inside(values, named))
    for key, part in schema.get("properties", {}).items():
        yield from (least(schema, named) | {key: one} for one in inside(part, named))


def places(http, kinds):
    for path, good in GOOD.items():
        for body in with_each(kinds, body_schema(http, path), http.document["components"]["schemas"]):
            changed = {key: value for key, value in body.items() if "HERE" in json.dumps(value)}
            rivals = {"input_ids": "text", "messages": "prompt"}
            rest = {key: value for key, value in good.items() if key not in map(rivals.get, changed)}
            yield path, json.dumps(rest | changed)


def test_no_number_anywhere_may_be_nan_infinite_or_huge(http):
    found = list(places(http, {"integer", "number"}))
    assert len(found) > 100
    for path, body in found:
        for number in ["NaN", "-Infinity", "1e999", "1e308", str(2**64), str(-(10**30)), "9" * 4300]:
            assert send(http, path, body.replace('"HERE"', number)).status_code == 400, (path, body, number[:30])


def test_no_string_anywhere_may_hold_half_of_a_surrogate_pair(http):
    found = list(places(http, {"string"}))
    assert len(found) > 100
    for path, body in found:
        reply = send(http, path, body.replace("HERE", "a\\ud83d"))
        assert reply.status_code == 400 and "surrogate" in reply.text, (path, body)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"structured_outputs": {"json": '{"const": "\\ud83d"}'}}),
        ("/v1/completions", {"structured_outputs": {"json": '{"const": NaN}'}}),
        ("/v1/completions", {"structured_outputs": {"grammar": 'start: %json {"const": "\\ud83d"}'}}),
        ("/v1/responses", {"input": [CALL | {"arguments": '{"a": "\\udc00"}'}]}),
        ("/v1/responses", {"input": [CALL | {"arguments": '{"a": 1e999}'}]}),
        ("/v1/completions", {"logit_bias": {"9" * 5000: 1}}),
        ("/v1/completions", {"prompt": ["a"] * 10, "n": 10**4299}),
    ],
)
def test_nor_may_json_inside_a_string_or_a_product(http, path, fields):
    assert send(http, path, GOOD[path] | fields).status_code == 400


def test_a_grammar_that_proves_too_complex_midway_is_the_clients_fault(http):
    schema = {"type": "object", "properties": {f"optional_{n}": {"type": "string"} for n in range(2500)}}
    reply = send(http, "/v1/completions", {"prompt": "a", "seed": 0, "structured_outputs": {"json": schema}})
    assert reply.status_code == 400 and "The grammar could not be followed" in reply.text


def test_a_salt_keeps_its_own_cache_on_every_route_that_generates(http):
    def cached(path, body, salt):
        before = meter.cached_tokens
        assert send(http, path, body | {"cache_salt": salt}).status_code == 200
        return meter.cached_tokens > before

    meter = http.app.state.control.fittings["llama"].meter
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate"):
        body = json.loads(json.dumps(GOOD[path]).replace("Hi", f"{path} is told a secret of several pages. " * 2))
        salts = [f"{path} ann", f"{path} ann", f"{path} bob", None]
        assert [cached(path, body, salt) for salt in salts] == [False, True, False, False], path


def test_a_request_supplies_no_template_and_names_no_file(http, tmp_path):
    (file := tmp_path / "secret.json").write_text('{"const": "xyzzy"}')
    template = "{{ 6 * 7 }}xyzzy"
    for path in ("/v1/chat/completions", "/tokenize", "/v1/responses", "/v1/messages"):
        good = {"messages": HELLO} if path == "/tokenize" else GOOD[path]
        for given_ in (template, str(file)):
            assert send(http, path, good | {"chat_template_kwargs": {"chat_template": given_}}).status_code == 400
    plain = send(http, "/tokenize", {"messages": [{"role": "user", "content": template}]}).json()["tokens"]
    assert template in send(http, "/detokenize", {"tokens": plain}).json()["prompt"]
    assert send(http, "/v1/chat/completions", {"messages": HELLO, "chat_template": template}).status_code == 400
    for form in ({"json": {"$ref": file.as_uri()}}, {"grammar": f"%import {str(file)[:-5]}.X\nstart: X"}):
        reply = send(http, "/v1/completions", {"prompt": "a", "structured_outputs": form})
        assert reply.status_code == 400 and "xyzzy" not in reply.text
    folder = GOOD["/v1/load_lora_adapter"]["lora_path"]
    assert send(http, "/v1/completions", {"prompt": "a", "model": folder}).status_code == 404
    assert send(http, "/v1/completions", {"prompt": "a", "lora_path": folder}).status_code == 400
    assert send(http, "/generate", {"text": "a", "lora_path": folder}).status_code == 400
    assert send(http, "/v1/models/deploy", {"model": "new", "model_path": str(tmp_path)}).status_code == 403
    with patch.dict(os.environ, {ALLOW: ""}):
        assert send(http, "/v1/load_lora_adapter", GOOD["/v1/load_lora_adapter"]).status_code == 403


def test_a_name_stays_text_in_labels_headers_and_the_log(http):
    status = StatusLine(http.app.state.control.fittings[ODD].meter)
    reply = send(http, "/v1/completions", {"prompt": "a", "model": ODD}, headers={"x-request-id": "a\tforged: 1"})
    assert reply.json()["model"] == ODD and "forged" not in str(reply.headers)
    assert status.read().isprintable()
    samples = [each for family in text_string_to_metric_families(http.get("/metrics").text) for each in family.samples]
    assert {each.labels["model_name"] for each in samples if each.name.startswith("vllm:")} == {
        "llama",
        "bert",
        "judge",
        ODD,
    }
    assert all(each.name.startswith(("vllm:", "process_")) for each in samples)
    assert "forged" not in str(http.get("/v1/models%0d%0aforged:%201/", follow_redirects=False).headers)
    assert "forged" not in http.get("/", params={"model": ODD}).text
