"""A real process, killed in the middle of a stream, as its clients see it."""

import asyncio
import threading
from contextlib import closing
from functools import partial

from book.tiny import tiny_checkpoint
from book.toy_core import ToyCore
from book.web import eventually, serving
from engine import AsyncLLM, EngineArgs
from engine.async_llm import Command, Report, run_core
from engine.server.serve import ServerArgs, build_app
from engine.server.supervision import Supervisor, Watched


def test_the_stream_gets_an_error_and_health_is_503_until_a_new_process_serves():
    def launch():
        assert not links or may_restart.wait(60)
        links.append(Watched(run_core, partial(ToyCore, seconds=0.01, context=2**15), Command, Report, 300))
        return links[-1]

    async def scenario():
        async with serving(build_app(llm, ServerArgs())) as http:
            body = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
            async with http.stream("POST", "/v1/completions", json=body) as stream:
                await eventually(lambda: llm.stats().generated_tokens)
                links[0].process.kill()
                first, *_, last, _ = (await stream.aread()).split(b"\n\n")
            assert b'"text":"a' in first and b'{"error":' in last and b"was killed" in last
            assert (await http.get("/health")).status_code == 503
            may_restart.set()
            await eventually(lambda: not llm.errored, 60)
            assert (await http.get("/health")).status_code == 200
            reply = await http.post("/v1/completions", json={"prompt": "a", "max_tokens": 3})
            assert reply.json()["choices"][0]["text"] == "aaa" and len(links) == 2

    links, may_restart = [], threading.Event()
    with closing(AsyncLLM(EngineArgs(tiny_checkpoint(max_position_embeddings=2**15)), Supervisor(launch))) as llm:
        try:
            asyncio.run(scenario())
        finally:
            may_restart.set()
