"""Copies and steps wait for each other. One stream or the other is held back, so that a missing wait loses its race."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
import torch

from book.tiny import tiny_checkpoint
from book.workloads import Job, Outcome, alone, differences, drive, play, random_requests, stagger
from engine.config import PAGE, EngineArgs
from engine.core import Core
from engine.kvcache.offload import HostTier, Slot, evacuate
from engine.pool.handoff import SharedMemory, pack, unpack
from engine.requests import Request

DELAY = 20_000_000  # cycles
checkpoint = cache(tiny_checkpoint)
CROWD = random_requests(3, 16, 512, 128)
A, B = (
    Request(name, list(range(first, first + 7 * PAGE + 1)), 2, logprobs=1) for name, first in [("A", 1), ("B", 200)]
)
C = replace(A, id="C")


@cache
def expected(*names):
    with closing(Core(EngineArgs(checkpoint(), device="cpu", enable_prefix_caching=False))) as core:
        return alone(core, [request for request in [*CROWD, B, C] if request.id in names])


def open_core(slow, share=True, pages=12):
    options = {"max_num_batched_tokens": 128, "max_num_seqs": 6, "num_gpu_blocks_override": pages}
    args = EngineArgs(checkpoint(), dtype="float32", max_model_len=128, kv_offloading_size=0.01, **options)
    core = Core(replace(args, enable_prefix_caching=share))
    tier, before = core.loop.ledger.shelf.host, core.loop.runner.before
    assert tier.view(Slot(0, 0, 1)).is_pinned()  # pinned now, since doing it later might wait for the device
    drive(core, [Job(B)])  # compiles what the warm-up did not
    core.reset_prefix_cache()
    run = tier.run

    def run_slowly():
        if tier.copies:
            with torch.cuda.stream(tier.stream):
                torch.cuda._sleep(DELAY)
        run()

    if slow == "copies":
        tier.run = run_slowly
    else:
        before.append(lambda plan: torch.cuda._sleep(DELAY // 10))
    return closing(core)


@pytest.mark.parametrize(("slow", "share"), [("copies", True), ("steps", False)])
def test_swapped_and_evacuated_equals_alone(slow, share):
    outcomes = {}
    with open_core(slow, share) as core:
        for step in play(core, stagger(0, CROWD, abandoned=0.2), outcomes):
            if step % 17 == 16:
                evacuate(core)
        assert core.loop.ledger.shelf.loaded
    assert differences(outcomes, expected(*outcomes)) == {}


@pytest.mark.parametrize(("slow", "wait"), [("copies", "lead_steps"), ("steps", "follow_steps")])
def test_each_wait_is_there_and_is_needed(slow, wait, monkeypatch):
    """A leaves while its prompt is in flight, B evicts its pages at once, and C loads them."""
    jobs, in_flight = [Job(replace(A, logprobs=None), leaves=1), Job(B, 1), Job(C, 6)], []
    woken = torch.cuda.Event()

    def hold_back_a(plan):
        if plan.admissions and plan.admissions[0].request.id == "A":
            torch.cuda._sleep(30 * DELAY)
            woken.record()
        if plan.admissions and plan.admissions[0].request.id == "B":
            in_flight.append(not woken.query())

    with open_core(slow, pages=8) as core:
        core.loop.runner.before += [hold_back_a] * (slow == "steps")
        outcomes = drive(core, jobs)
        assert outcomes["C"].cached_tokens == 7 * PAGE and differences(outcomes, expected("B", "C")) == {}
        core.reset_prefix_cache()
        core.loop.cache.tensor.zero_()
        torch.cuda.synchronize()  # or a copy that does not wait might find the right keys of the first run
        monkeypatch.setattr(HostTier, wait, lambda tier: None)
        outcomes = drive(core, jobs)
        assert all(in_flight), "the host waited for A's step before it queued B's copies"
        assert differences(outcomes, expected("B", "C")), f"the test cannot see that {wait} is missing"


def test_a_parcel_is_written_only_once_its_copies_have_arrived(tmp_path):
    request, outcome, connector = max(CROWD, key=lambda each: len(each.prompt)), Outcome(), SharedMemory(tmp_path)
    request = replace(request, max_tokens=8, min_tokens=0, stop_token_ids=frozenset(), prompt_logprobs=None)
    with open_core("copies") as first, open_core("copies") as second:
        whole = drive(first, [Job(request)])[request.id].tokens
        first.reset_prefix_cache()
        first.add(request)
        while not outcome.tokens:
            for update in first.step():
                outcome.absorb(update)
        moved = replace(request, output=outcome.tokens)
        unpack(second, moved, parcel := pack(first, request.id, connector), connector)
        rest = drive(second, [Job(moved)])[request.id]
        assert outcome.tokens + rest.tokens == whole
        assert second.loop.ledger.shelf.loaded * PAGE == parcel.tokens == len(request.prompt) // PAGE * PAGE
