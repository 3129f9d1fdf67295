"""Engines that die, hang or are merely slow, behind the watchdog and the supervisor. No test here asserts a time."""

import asyncio
import fcntl
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import httpx
import psutil
import pytest
import serving

from book.faulty import COMPILE, COMPUTE, DEADLOCK, NO_MEMORY, SPIN, FaultyCore, troubled_core
from book.pools import cramped_pool
from book.tiny import tiny_checkpoint
from book.toy_core import ToyCore
from book.tuned import tiny_adapter
from book.web import eventually
from book.web import serving as in_process
from engine import AsyncLLM, ConfigError, EngineArgs, SamplingParams
from engine.async_llm import LONG_TEXT, SHUT_DOWN, Command, EngineDeadError, Report, ThreadLink, run_core
from engine.frontend import EngineError
from engine.pool.pool import Pool
from engine.requests import Request, RequestError
from engine.server import supervision
from engine.server.serve import ServerArgs, build_app
from engine.server.supervision import Supervisor, Watched, at_work

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def args():
    return EngineArgs(tiny_checkpoint(max_position_embeddings=2**15), device="cpu")


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(supervision, "QUIET", 0.1)
    monkeypatch.setattr(supervision, "LOOK", 0.02)


async def ask(llm, *prompt, tokens=3):
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
    return [result async for result in llm.generate([*prompt], params, str(prompt))][-1].outputs[0].token_ids


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def outcome(link, trouble):
    """How a request with this trouble ends."""
    link.send(Command(add=[Request("A", [trouble], max_tokens=1)]))
    while not (report := link.receive()).ended and not report.updates:
        pass
    return report.ended or report.updates[0].finish_reason


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells a sleeping thread from a running one")
def test_idle_and_slow_are_left_alone_and_a_deadlock_is_found_and_located(hurried, capfd):
    with closing(Watched(run_core, FaultyCore, Command, Report, 300)) as link:
        assert not any(link.receive().ended for _ in range(10))  # the first report, and nine answers to the watchdog
        assert [outcome(link, trouble) for trouble in (COMPUTE, COMPILE)] == ["length"] * 2
        assert "doing nothing" in outcome(link, DEADLOCK)
        serving.eventually(lambda: re.search(r'faulty.py", line \d+ in step', capfd.readouterr().err), 20)
    assert link.process.returncode == -signal.SIGKILL


def test_a_spin_is_ended_by_the_timeout(hurried):
    with closing(Watched(run_core, FaultyCore, Command, Report, 0.5)) as link:
        link.receive()
        assert "more than 0.5 seconds" in outcome(link, SPIN)


def test_a_timeout_of_zero_leaves_a_stopped_engine_to_its_debugger(hurried):
    with closing(Watched(run_core, FaultyCore, Command, Report, 0)) as link:
        link.receive()
        link.process.send_signal(signal.SIGSTOP)
        threading.Timer(1.5, link.process.send_signal, [signal.SIGCONT]).start()
        assert outcome(link, 7) == "length"


@pytest.mark.skipif(not os.path.exists("/proc/locks"), reason="the system does not list who waits for a lock")
def test_queueing_for_a_file_is_work_and_a_stopped_child_spoils_all_work(tmp_path):
    code = "import fcntl, subprocess, sys; child = subprocess.Popen('cat'); fcntl.flock(open(sys.argv[1]), 2)"
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with subprocess.Popen([sys.executable, "-c", code, lock.name], stdin=subprocess.PIPE) as waiter:
            try:
                serving.eventually(lambda: supervision.queues_for_a_file(waiter.pid), 20)
                assert at_work(waiter.pid)
                [child] = psutil.Process(waiter.pid).children()
                child.suspend()
                serving.eventually(lambda: not at_work(waiter.pid), 20)
                child.kill()
            finally:
                waiter.kill()


def test_a_frozen_engine_and_its_children_do_not_outlive_their_parent():
    script = """
from book.faulty import *
from engine.async_llm import Command
from engine.requests import Request
from engine.server.process import ProcessLink
link = ProcessLink(FaultyCore)
link.receive()
link.send(Command(add=[Request("A", [COMPILE, 600])]))
print(link.process.pid, link.folder.name, flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, env=serving.environment()) as parent:
        pid, folder = parent.stdout.readline().split()
        engine = psutil.Process(int(pid))
        serving.eventually(lambda: len(engine.children()) == 2)  # the sentry and the compiler
        family = [engine, *engine.children()]
        engine.suspend()
        parent.kill()
    serving.eventually(lambda: all(map(gone, family)), 20)
    assert not os.path.exists(folder)


class Mortal(ToyCore):
    def step(self):
        if any(request.prompt == [13] for request, _, _ in self.running.values()):
            raise RuntimeError("the device is gone")
        return super().step()


def supervised(args, *starts, pauses=(0, 0)):
    """An AsyncLLM whose cores come from these in turn, and then from `Mortal`."""
    starts = iter(starts)
    link = Supervisor(lambda: ThreadLink(next(starts, partial(Mortal, seconds=0.002))), pauses)
    return closing(AsyncLLM(args, link))


async def crash(llm):
    with pytest.raises(EngineDeadError, match="the device is gone") as error:
        await ask(llm, 13)
    await eventually(lambda: llm.receiver.closed or not llm.errored)
    return str(error.value)


def test_a_reader_that_sleeps_through_a_restart_still_hears_and_totals_go_on(args):
    async def scenario():
        slow = llm.generate([1], SamplingParams(max_tokens=1000), "slow")
        await anext(slow)
        assert await ask(llm, 7, tokens=50) == [7] * 50
        assert "being restarted" in await crash(llm)
        assert await ask(llm, 7) == [7] * 3 and llm.stats().generated_tokens > 50 and not llm.stats().running
        with pytest.raises(EngineDeadError):
            await anext(slow)
        assert not llm.receiver.tracker.routes and not llm.receiver.waiters

    with supervised(args) as llm:
        asyncio.run(scenario())


def test_restarts_are_bounded_and_a_failed_or_shrunken_start_counts(args):
    with supervised(args, Mortal, partial(int, "x"), partial(Mortal, context=512)) as llm:
        asyncio.run(crash(llm))
        assert "context of only 512 tokens. It has failed 3 times in a row" in llm.receiver.ended


def test_a_reader_that_sleeps_through_failed_starts_hears_what_ended_its_own_core(args):
    async def scenario():
        slow = llm.generate([1], SamplingParams(max_tokens=1000), "slow")
        await anext(slow)
        await crash(llm)
        with pytest.raises(EngineDeadError, match="the device is gone"):
            await anext(slow)
        with pytest.raises(EngineDeadError, match="invalid literal.*not started again"):
            await ask(llm, 7)

    with supervised(args, partial(Mortal, seconds=0.01), partial(int, "x"), partial(int, "x")) as llm:
        asyncio.run(scenario())


def test_long_service_earns_the_restarts_back(args, monkeypatch):
    monkeypatch.setattr(supervision, "PROVEN", 0)
    with supervised(args, pauses=[0]) as llm:
        assert all("being restarted" in asyncio.run(crash(llm)) for _ in range(3)) and not llm.errored


def test_a_first_start_is_not_tried_again_and_shutting_down_cuts_a_pause_short(args):
    with pytest.raises(ConfigError, match="bfloat16"):
        supervised(args, partial(EngineArgs, "m", dtype="bfloat61"))
    with supervised(args, pauses=[3600]) as llm, pytest.raises(EngineDeadError, match="being restarted"):
        asyncio.run(ask(llm, 13))
    assert llm.receiver.ended == SHUT_DOWN and not llm.receiver.thread.is_alive()


def test_a_step_without_memory_fails_its_own_requests_only(args):
    async def scenario():
        before = await ask(llm, 7, 8)
        with pytest.raises(EngineError, match="allocate"):
            await ask(llm, NO_MEMORY)
        assert await ask(llm, 7, 8) == before and not llm.stats().pages_used

    with closing(AsyncLLM(args, ThreadLink(partial(troubled_core, args)))) as llm:
        asyncio.run(scenario())


def test_a_long_text_holds_up_no_other_request(args):
    def encode(texts, special):
        if any(len(text) > 1000 for text in texts):  # the long one, or a piece of it
            entered.set()
            assert release.wait(60)
        return usual(texts, special)

    async def scenario():
        long = asyncio.create_task(llm.prepare({"prompt": "a" * (LONG_TEXT + 1)}, SamplingParams(), "long"))
        await eventually(entered.is_set)
        assert await ask(llm, 7) == [7] * 3 and not long.done()
        release.set()
        with pytest.raises(RequestError, match="Shorten"):
            await long

    entered, release = threading.Event(), threading.Event()
    with closing(AsyncLLM(args, ThreadLink(ToyCore))) as llm:
        usual, llm.tokenizer.encode = llm.tokenizer.encode, encode
        asyncio.run(scenario())


@pytest.mark.slow
def test_at_ten_times_the_limit_the_admitted_finish_beside_a_client_that_never_reads(args):
    class Gated(ToyCore):
        def step(self):
            return super().step() if gate.wait(0.01) else []

    async def scenario():
        async with in_process(build_app(llm, ServerArgs(max_num_queued_reqs=9))) as http:
            deaf = ENDLESS | {"logprobs": 20, "max_tokens": 8000}  # more bytes than the sockets hold
            async with http.stream("POST", "/v1/completions", json=deaf):
                await eventually(lambda: llm.stats().generated_tokens == 8000)
                gate.clear()
                body = {"prompt": "a", "max_tokens": 20}
                burst = [asyncio.create_task(http.post("/v1/completions", json=body)) for _ in range(90)]
                await eventually(lambda: sum(task.done() for task in burst) + llm.stats().running == 90)
                assert llm.stats().running in (8, 9) and len(llm.receiver.tracker.generations) <= 9
                gate.set()
                replies = await asyncio.gather(*burst)
            for reply in replies:
                if reply.status_code == 200:
                    assert reply.json()["choices"][0]["text"] == "a" * 20
                else:
                    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            await eventually(lambda: not llm.admit.__self__.taken)

    (gate := threading.Event()).set()
    with closing(AsyncLLM(args, ThreadLink(partial(Gated, stride=50, context=2**15)))) as llm:
        asyncio.run(scenario())


@pytest.mark.slow
def test_a_real_server_outlives_a_frozen_engine_with_its_adapters_and_sessions(args):
    def generate(**fields):
        knobs = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        return http.post("/generate", json={"text": "Hello", "sampling_params": knobs} | fields).json()["output_ids"]

    def answers():
        return generate(), generate(model="tuned"), generate(session_params={"id": "s", "rid": "first"})

    with serving.serve(args.model, "--device", "cpu", "--enable-lora", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        http, [engine] = server.http, psutil.Process(server.process.pid).children()
        http.post("/v1/load_lora_adapter", json={"lora_name": "tuned", "lora_path": tiny_adapter(args.model)})
        http.post("/open_session", json={"session_id": "s"})
        generate(rid="first", session_params={"id": "s"})
        assert len(set(map(tuple, before := answers()))) == 3
        with http.stream("POST", "/v1/completions", json=ENDLESS) as stream:
            engine.suspend()
            late = http.post("/v1/completions", json={"prompt": "a"})
            assert b'{"error":{"message":"The engine hung' in stream.read().split(b"\n\n")[-2]
        assert late.status_code == http.get("/health").status_code == 503 and "being restarted" in late.text
        serving.eventually(lambda: http.get("/health").status_code == 200, 600)
        assert gone(engine) and answers() == before


@pytest.mark.slow
def test_a_pool_replaces_a_frozen_engine_and_its_request_goes_on():
    async def scenario():
        llm, params = pool.llm("llama"), SamplingParams(max_tokens=200, ignore_eos=True, temperature=0)
        expected, results = await ask(llm, 7, 8, tokens=200), llm.generate([7, 8], params, "frozen")
        await anext(results)
        frozen.suspend()
        async with asyncio.timeout(300):
            assert [result async for result in results][-1].outputs[0].token_ids == expected

    with Pool(cramped_pool(num_engines=1, startup_models=("llama",))) as pool:
        frozen = psutil.Process(pool.exchange.links[0].process.pid)
        asyncio.run(scenario())
        assert gone(frozen)


@pytest.mark.slow
def test_a_server_that_cannot_keep_its_engine_alive_exits_with_an_error(args):
    script = """
import functools, book.faulty, engine.cli, engine.server.supervision as s
s.Supervisor = functools.partial(s.Supervisor, pauses=[0])
s.Watched = lambda run, start, *rest, usual=s.Watched: usual(run, book.faulty.FaultyCore, *rest)
engine.cli.main()
"""
    command = [sys.executable, "-c", script, "serve", args.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=serving.environment()) as server:
        try:
            for line in server.stderr:
                if address := re.search(r"Serving on (\S+)", line):
                    assert httpx.get(f"{address[1]}/health", trust_env=False, timeout=300).status_code == 200
                if address or "serving again" in line:
                    psutil.Process(server.pid).children()[0].kill()
            assert server.wait(60) == 1 and re.match("Error: The engine's process was killed.* 2 times in a row", line)
        finally:
            server.kill()
