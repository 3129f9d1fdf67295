"""Traces on disk, and against a mock server on a loopback port."""

import asyncio
import json
import runpy
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer

from engine.config import ConfigError
from engine.pool.config import ModelEntry, PoolConfig
from engine.pool.planner import Call, sparse_trace
from engine.pool.replay import read_trace, replay

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
LINES = """{"timestamp": 2, "model": "é", "input_tokens": 3, "output_tokens": 4}
{"timestamp": 1, "model": 7, "prompt": [1]}
"""


def against_mock(client):
    """What `client(server)` returns, and the bodies that it sent. "refuses" answers 429, and "short" one token."""
    bodies = []

    async def models(request):
        return web.json_response({"data": [{"id": name} for name in ("good", "short", "refuses")]})

    async def completions(request):
        bodies.append(body := await request.json())
        if body["model"] == "refuses":
            return web.Response(status=429, text="The queue is full.")
        usage = {"prompt_tokens": 1, "completion_tokens": 1 if body["model"] == "short" else body["max_tokens"]}
        return web.Response(text=f"data: {json.dumps({'choices': [{'finish_reason': 'length'}], 'usage': usage})}\n\n")

    async def run():
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
        async with MockServer(app) as server:
            return await client(server)

    return asyncio.run(run()), bodies


def test_the_made_up_trace_is_the_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    run, sent = runpy.run_path(str(BENCHMARKS / "pool.py"))["run"], []

    async def note(http, model, arrival, ids, count):
        sent.append((arrival, model, len(ids), count))
        return count, False

    run.__globals__["on_time"] = note
    against_mock(lambda server: run(server.port, 0.1, 120))
    trace = sparse_trace(dict.fromkeys(["good", "short", "refuses"], 0.1))
    assert [(call.model, call.input_tokens, call.output_tokens) for call in trace] == [each[1:] for each in sent]
    assert [call.time - trace[0].time for call in trace] == pytest.approx([each[0] - sent[0][0] for each in sent])


def test_refused_and_short_replies_count_as_late():
    trace = [Call(0, model, 3, 10) for model in ("good", "short", "refuses")]
    outcome, bodies = against_mock(lambda server: replay(str(server.make_url("/")), trace))
    assert (outcome.met.total(), outcome.asked.total(), outcome.failed) == (10, 30, 2)
    assert "1 tokens of 10" in outcome.errors[0] and "HTTP 429" in outcome.errors[1]
    assert all(
        len(b["prompt"]) == 3 and b["ignore_eos"] and b["stream_options"]["continuous_usage_stats"] for b in bodies
    )


def test_an_unknown_model_is_found_before_anything_is_sent():
    async def client(server):
        with pytest.raises(ConfigError, match="Did you mean 'good'"):
            await replay(str(server.make_url("/")), [Call(0, "short", 1, 1), Call(1, "goood", 1, 1)])

    assert against_mock(client)[1] == []


@pytest.mark.parametrize("saved", [LINES, "\ufeff" + LINES.replace("\n", "\r\n\r\n"), LINES.rstrip()])
def test_a_trace_is_read_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "trace.jsonl").write_bytes(saved.encode())
    trace = read_trace(path, PoolConfig(models=(ModelEntry("seventh", id=7),)))
    assert [(c.time, c.model, c.input_tokens, c.output_tokens) for c in trace] == [
        (0, "seventh", 1, 128),
        (1, "é", 3, 4),
    ]


@pytest.mark.parametrize(
    ("new", "cause"), [('"model": 7', "model id 7"), ('"other": 7', 'no "model"'), ('"model": true', "line 2: model")]
)
def test_a_bad_model_is_named(tmp_path, new, cause):
    (path := tmp_path / "trace.jsonl").write_text(LINES.replace('"model": 7', new), encoding="utf-8")
    with pytest.raises(ConfigError, match=cause):
        read_trace(path)
