"""The core's process: how it starts, idles and ends."""

import os
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from serving import environment, eventually

from book.tiny import tiny_checkpoint
from book.toy_core import ToyCore
from engine import ConfigError, EngineArgs
from engine.async_llm import Command, start_core
from engine.requests import Request
from engine.server.process import ProcessLink, start_engine

pytestmark = pytest.mark.slow


def test_a_config_error_in_the_child_is_the_same_in_the_parent():
    args = EngineArgs(tiny_checkpoint(), device="cpu", max_model_len=5000)
    with pytest.raises(ConfigError) as here:
        start_core(args)
    children = psutil.Process().children()
    with pytest.raises(ConfigError) as there:
        start_engine(args)
    assert str(there.value) == str(here.value)
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("start", "cause"),
    [(partial(os._exit, 3), "exit status 3"), (partial(int, "x"), "ValueError")],
    ids=["exit", "raise"],
)
def test_a_child_that_dies_while_starting_is_reported(start, cause):
    link = ProcessLink(start)
    report = link.receive()
    assert cause in report.ended and not report.misconfigured
    assert link.process.poll() is not None and not Path(link.folder.name).exists()


def test_closing_does_not_wait_for_a_model_to_load():
    link = ProcessLink(partial(time.sleep, 3600))
    link.close()
    link.close()
    link.send(Command(abort=["A"]))
    assert link.process.returncode in (0, -9) and link.receive().ended == "The engine was shut down."


def test_sending_never_waits_and_loses_nothing():
    with closing(ProcessLink(ToyCore)) as link:
        names = [str(number) for number in range(5000)]  # more than ZeroMQ queues by default
        for name in names:
            link.send(Command(add=[Request(name, [1], max_tokens=1)]))
        finished = []
        while len(finished) < len(names):
            finished += [update.request_id for update in link.receive().updates]
        assert finished == names


def test_an_idle_child_sleeps_behind_a_private_folder():
    with closing(ProcessLink(ToyCore)) as link:
        link.receive()
        assert stat.S_IMODE(os.stat(link.folder.name).st_mode) == 0o700
        child = psutil.Process(link.process.pid)

        def never_woke():
            before = child.num_ctx_switches(), child.cpu_times()
            time.sleep(0.5)
            return (child.num_ctx_switches(), child.cpu_times()) == before

        eventually(never_woke, seconds=20)


def test_a_temporary_folder_too_deep_for_a_socket_is_explained(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with pytest.raises(ConfigError, match="Set TMPDIR"):
        ProcessLink(ToyCore)


def test_a_script_needs_no_main_guard_and_never_loads_the_core(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import asyncio, sys
from engine import EngineArgs, SamplingParams
from engine.server.process import start_engine
print("started")
llm = start_engine(EngineArgs({tiny_checkpoint()!r}, device="cpu"))
async def main():
    return [result async for result in llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True), "A")]
print(len(asyncio.run(main())[-1].outputs[0].token_ids), "engine.core" in sys.modules, "engine.device" in sys.modules)
""")
    (elsewhere := tmp_path / "cwd").mkdir()
    (elsewhere / "zmq.py").write_text("raise SystemExit('the working folder is not on the import path')")
    output = subprocess.check_output([sys.executable, script], env=environment(), cwd=elsewhere, text=True, timeout=300)
    assert output == "started\n3 False False\n"
