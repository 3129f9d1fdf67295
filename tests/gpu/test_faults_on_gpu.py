"""A step that runs out of the card's memory fails alone. One that breaks CUDA for good ends the core."""

import os
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
import torch

from book.faulty import NO_MEMORY, WRONG_ADDRESS, troubled_core
from book.tiny import tiny_checkpoint
from engine import EngineArgs
from engine.async_llm import Command, Report, run_core
from engine.requests import Request
from engine.server.supervision import Watched

pytestmark = pytest.mark.gpu


def test_a_lack_of_memory_is_survived_and_a_wrong_address_is_not():
    def run(*prompt):
        link.send(Command(add=[Request(str(prompt), [*prompt], max_tokens=8)]))
        updates = []
        while not (updates and updates[-1].finish_reason) and not (report := link.receive()).ended:
            updates += report.updates
        return report.ended or updates[-1].error or [token for update in updates for token in update.tokens]

    args = EngineArgs(tiny_checkpoint(), device="cuda", ops="torch", kv_cache_memory_bytes=1 << 24)
    with closing(Watched(run_core, partial(troubled_core, args), Command, Report, 300)) as link:
        assert not (first := link.receive()).ended, first.ended
        before = run(7, 8)
        assert len(before) == 8 and "out of memory" in run(NO_MEMORY) and run(7, 8) == before
        assert "core died" in str(run(WRONG_ADDRESS))


def test_waiting_for_the_card_counts_as_work():
    """If CUDA slept while it waits, the watchdog would take a long step for a deadlock."""
    look = f"""
import time
from engine.server.supervision import psutil, thread_states
print(flush=True), input()
print(sum(time.sleep(0.02) or "R" in thread_states(psutil.Process({os.getpid()})) for _ in range(20)))
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", look], stdin=-1, stdout=-1, text=True, env=env) as looker:
        looker.stdout.readline()
        torch.cuda._sleep(4 * 10**9)
        print(file=looker.stdin, flush=True)
        (done := torch.cuda.Event()).record()
        done.synchronize()
        assert int(looker.stdout.readline()) >= 15
