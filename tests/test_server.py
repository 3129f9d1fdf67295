"""Clients that leave, and engines that fail, seen with the engine's own counters in reach."""

import asyncio
from contextlib import closing

import pytest
from fastapi import APIRouter

from book.tiny import tiny_checkpoint
from book.toy_core import ToyCore
from book.web import eventually, serving
from engine import AsyncLLM, EngineArgs
from engine.async_llm import ThreadLink
from engine.server.app import EventStream, create_app, event
from engine.server.process import start_engine
from engine.server.routes import ROUTERS, OneModel

pytestmark = pytest.mark.slow
LONG = 30_000
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def args():
    return EngineArgs(tiny_checkpoint(max_position_embeddings=32768), device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def llm(args):
    with closing(start_engine(args)) as llm:
        yield llm


def run(llm, scenario, *routers):
    async def main():
        async with serving(create_app(OneModel(llm), [*ROUTERS, *routers])) as http:
            await scenario(http)

    asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "count"),
    [("chat/completions", {"messages": HELLO}, 1), ("completions", {"prompt": ["a", "b"], "n": 2}, 4)],
)
def test_a_client_that_leaves_frees_its_requests(llm, path, fields, count, stream):
    async def scenario(http):
        before = llm.stats().generated_tokens
        body = fields | {"max_tokens": LONG, "ignore_eos": True, "stream": stream}
        asking = asyncio.create_task(http.post(f"/v1/{path}", json=body))
        await eventually(lambda: llm.stats().running == count and llm.stats().generated_tokens > before)
        asking.cancel()
        await eventually(lambda: llm.stats().running == llm.stats().pages_used == 0)
        assert llm.stats().generated_tokens - before < LONG
        assert not llm.receiver.waiters and not llm.receiver.tracker.routes
        assert (await http.post("/v1/completions", json={"prompt": "a"})).status_code == 200

    run(llm, scenario)


def test_a_refused_batch_runs_none_of_its_prompts(llm):
    async def scenario(http):
        before = llm.stats().generated_tokens
        assert (await http.post("/v1/completions", json={"prompt": [[1], [2], [9999]]})).status_code == 400
        await http.post("/v1/completions", json={"prompt": [1], "max_tokens": 3, "ignore_eos": True})
        assert llm.stats().generated_tokens == before + 3

    run(llm, scenario)


def test_a_dead_engine_ends_streams_and_answers_503(args):
    class Mortal(ToyCore):
        def step(self):
            if doomed:
                raise RuntimeError("the card fell out")
            return super().step()

    async def scenario(http):
        body = {"prompt": "a", "max_tokens": LONG}
        plain = asyncio.create_task(http.post("/v1/completions", json=body))
        async with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
            await eventually(lambda: llm.stats().running == 2)
            doomed.append(True)
            last = (await stream.aread()).decode().split("\n\n")[-2]
        assert last.startswith('data: {"error"') and "the card fell out" in last
        later = await http.post("/v1/completions", json=body | {"stream": True})
        for response in (await plain, later, await http.get("/health")):
            assert response.status_code == 503 and "the card fell out" in response.json()["error"]["message"]

    doomed = []
    with closing(AsyncLLM(args, ThreadLink(lambda: Mortal(seconds=0.01, context=32768)))) as llm:
        run(llm, scenario)


def test_our_own_bug_is_a_500_that_tells_nothing(llm, caplog):
    router = APIRouter()

    @router.get("/bug")
    async def bug(late: bool):
        async def pieces():
            if late:
                yield event("fine so far")
            raise KeyError("a secret")

        return EventStream(pieces())

    async def scenario(http):
        late, early = [await http.get("/bug", params={"late": late}) for late in (True, False)]
        assert (early.status_code, early.json()["error"]["type"]) == (500, "server_error")
        assert late.text == f'data: "fine so far"\n\ndata: {early.text}\n\n'
        assert "secret" not in late.text and "secret" in caplog.text

    run(llm, scenario, router)


def test_wrong_paths_and_methods_get_errors_in_the_same_shape(llm):
    async def scenario(http):
        missing, wrong = await http.post("/completions"), await http.get("/v1/completions")
        assert (missing.status_code, wrong.status_code, wrong.headers["allow"]) == (404, 405, "POST")
        assert missing.json()["error"].keys() == wrong.json()["error"].keys() == {"message", "type", "param", "code"}

    run(llm, scenario)
