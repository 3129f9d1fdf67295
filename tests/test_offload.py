"""Pages that go to the host and come back change no answer, and leave nothing behind."""

import itertools
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch

from book.checksum_core import VOCAB, answers
from book.tiers import TieredCore
from book.tiny import tiny_checkpoint
from book.workloads import Job, Outcome, alone, bad_requests, differences, drive, play, random_requests, stagger
from engine import LLM, SamplingParams
from engine.config import PAGE, ConfigError, EngineArgs
from engine.core import Core
from engine.device import Device
from engine.kvcache import offload
from engine.kvcache.offload import (
    HostCache,
    HostTier,
    PinnedSlabs,
    Shelf,
    SwapLedger,
    TieredLedger,
    attach,
    evacuate,
    spill,
)
from engine.requests import Request
from engine.runner.runner import Flight

pytestmark = pytest.mark.slow
TIGHT = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 40, "max_num_seqs": 6}
HOST = {"kv_offloading_size": 0.01}
both_ledgers = pytest.mark.parametrize("share", [True, False], ids=["tree", "no-tree"])


@cache
def checkpoint(layers=2, seed=0):
    return tiny_checkpoint(seed=seed, num_hidden_layers=layers)


def open_core(share=True, model=(), device=None, **options):
    args = EngineArgs(checkpoint(*model), device="cpu", max_model_len=128, enable_prefix_caching=share, **options)
    return closing(Core(args, device or Device("cpu", slab_bytes=1 << 16)))


@cache
def workload():
    requests = random_requests(3, 16, 512, 128)
    for request in requests[::4]:
        request.keep = request.id
    with open_core(False) as core:
        return requests, alone(core, requests)


def assert_holds_nothing(core):
    ledger = core.loop.ledger
    assert not core.busy and not core.stats().pages_used
    core.reset_prefix_cache()
    host = ledger.shelf.host
    assert not (ledger.pool.used or host.pages or host.copies or any(pool.used for pool in host.slots.pools.values()))


def crowd(seed, kind, shelf_kind=Shelf):
    """Random requests and sizes on the checksum device, with drafts, claims and forgetting. Gives the wrong answers."""
    rng, requests, outcomes = Random(seed), random_requests(seed, 20, VOCAB, 128), {}
    for request in requests[::3]:
        request.keep = request.id
    shelf = shelf_kind(HostCache(rng.choice([1, 2, 30]), rng.choice([1, 3])), 1)
    core = TieredCore(rng.choice([9, 12]), shelf, kind, rng.choice([7, 64]), rng.choice([None, lambda sequence: 3]))
    ledger = core.scheduler.roster.ledger
    for _ in play(core, stagger(seed, requests, abandoned=0.2), outcomes):
        assert len(set(shelf.host.pages.values())) == len(shelf.host.pages)
        if rng.random() < 0.01:
            ledger.forget()
    ledger.forget()
    assert not ledger.pool.used and len(shelf.host.slots.spare) == len(set(shelf.host.slots.spare))
    assert kind is SwapLedger or list(ledger.named) == [ledger.tree.root]
    return differences(outcomes, answers(requests)), shelf.loaded


@pytest.mark.parametrize("kind", [TieredLedger, SwapLedger])
def test_the_worst_timing_changes_no_answer(kind):
    results = [crowd(seed, kind) for seed in range(40)]
    assert not any(wrong for wrong, _ in results) and sum(loaded for _, loaded in results) > 100


class LoadsEarly(Shelf):
    def load(self, pages, names):
        self.hot -= set(pages)
        return super().load(pages, names)


class LoadsOutOfPlace(Shelf):
    def load(self, pages, names):
        return super().load(pages[::-1], names)


@pytest.mark.parametrize("kind", [TieredLedger, SwapLedger])
@pytest.mark.parametrize("plant", [LoadsEarly, LoadsOutOfPlace])
def test_a_planted_bug_is_caught(kind, plant):
    assert any(crowd(seed, kind, plant)[0] for seed in range(40))


@both_ledgers
def test_swapped_equals_uninterrupted(share):
    (requests, expected), computed = workload(), []
    jobs = [Job(request) for request in requests + bad_requests(512, 128)]
    for host in ({}, HOST):
        with open_core(share, **TIGHT | host) as core:
            assert differences(drive(core, jobs), expected) == {}
            computed.append(core.stats().computed_tokens)
            if host:
                assert differences(drive(core, stagger(0, requests, abandoned=0.4)), expected) == {}
                assert share or not core.loop.ledger.shelf.host.pages
                assert_holds_nothing(core)
    assert computed[1] < computed[0]


@both_ledgers
def test_spilling_evacuating_and_forgetting_at_any_step(share):
    (requests, expected), outcomes, rng = workload(), {}, Random(0)
    with open_core(share, **TIGHT | HOST) as core:
        for _ in play(core, stagger(1, requests), outcomes):
            act = rng.choice([None] * 8 + [spill, evacuate, evacuate, Core.reset_prefix_cache])
            for update in core.settle() if rng.random() < 0.5 else []:
                outcomes[update.request_id].absorb(update)
            if act:
                act(core)
            assert act is not evacuate or core.loop.cache.arena.mapped == 1
        assert differences(outcomes, expected) == {} and core.loop.ledger.shelf.loaded
        assert_holds_nothing(core)


def test_who_finds_a_page_on_the_host():
    first = Request("A", list(range(3 * PAGE + 1)), 2, keep="chat")
    others = {"the same": {}, "salt": {"cache_salt": "s"}, "mark": {"marks": {1: "x"}}, "reset": {}}
    for share, expected in [(True, [48, 0, 16, 0]), (False, [0] * 4)]:
        found = []
        with open_core(share, **HOST) as core:
            for case, change in others.items():
                drive(core, [Job(first)])
                evacuate(core)
                if case == "reset":
                    core.reset_prefix_cache()
                found.append(drive(core, [Job(replace(first, **change))])["A"].cached_tokens)
                core.unkeep("chat")
        assert found == expected


def test_without_a_tree_the_heir_of_an_id_finds_nothing():
    request = Request("A", list(range(3 * PAGE + 1)), 9)
    with open_core(False, **HOST) as core:
        core.add(request)
        core.step(), core.settle(), evacuate(core), core.abort("A")
        assert core.loop.ledger.shelf.stored == 3 and drive(core, [Job(request)])["A"].cached_tokens == 0


def test_a_spill_keeps_only_the_latest_idle_pages_and_those_that_are_waited_for(monkeypatch):
    requests = [Request(str(n), [n + 1] * (2 * PAGE + 1), 4) for n in range(3)]
    with open_core(**HOST) as core:
        monkeypatch.setattr(offload, "SPILL_BYTES", 2 * core.loop.cache.page_bytes)
        core.add(requests[0])
        core.step(), core.settle()
        roster = core.loop.scheduler.roster
        roster.remove(victim := roster.running[0])
        del core.loop.scheduler.sequences["0"]  # so that its pages grow old while the others run
        alone(core, requests[1:])
        core.loop.scheduler.sequences["0"] = victim
        roster.enqueue(victim)
        spill(core)
        shelf = core.loop.ledger.shelf
        assert shelf.stored == 4
        while core.busy:
            core.step()
        assert shelf.loaded == 2
        assert [outcome.cached_tokens for outcome in alone(core, requests[1:]).values()] == [0, 2 * PAGE]


@both_ledgers
@pytest.mark.parametrize("where", ["result", "copy"])
def test_nothing_on_the_host_is_believed_after_an_interrupted_step(share, where, monkeypatch):
    (requests, expected), interrupts = workload(), 0
    outcomes = {request.id: Outcome() for request in requests}
    with open_core(share, **TIGHT | HOST) as core:
        shelf, (owner, name) = core.loop.ledger.shelf, {"result": (Flight, "result"), "copy": (HostTier, "view")}[where]
        real = getattr(owner, name)

        def fail_once(*args):
            if shelf.stored > 2 and not interrupts:
                for slab in shelf.host.slabs.values():
                    slab.tensor.fill_(0x40)
                raise KeyboardInterrupt
            return real(*args)

        monkeypatch.setattr(owner, name, fail_once)
        for request in requests:
            core.add(request)
        while core.busy:
            try:
                for update in core.step():
                    outcomes[update.request_id].absorb(update)
            except KeyboardInterrupt:
                interrupts, loaded = interrupts + 1, shelf.loaded
                assert not shelf.host.pages
        assert interrupts == 1 and differences(outcomes, expected) == {} and shelf.loaded > loaded
        assert_holds_nothing(core)


@pytest.mark.parametrize("slabs", [0, 3])
def test_models_of_two_shapes_share_a_tier_within_its_ceiling(slabs):
    models, tier = [(), (2, 1), (3,)], HostTier(slabs, 50_000, torch.device("cpu"))
    outcomes, jobs = [{} for _ in models], [Job(Request(str(n), [n + 1] * 50, 16, logprobs=0)) for n in range(4)]
    with ExitStack() as stack:
        cores = [stack.enter_context(open_core(bool(n), model, **TIGHT)) for n, model in enumerate(models)]
        assert all(attach(core, tier) for core in cores) and tier.used_bytes == 0
        players = [play(core, jobs, got) for core, got in zip(cores, outcomes, strict=True)]
        for step, _ in enumerate(itertools.zip_longest(*players)):
            if step % 5 == 4:
                evacuate(cores[step % 3])
            assert len({(slot.slab, slot.size) for slot in tier.pages.values()}) <= slabs
        assert tier.used_bytes == slabs * 50_000
        assert all(bool(core.loop.ledger.shelf.loaded) == bool(slabs) for core in cores)
    assert not tier.pages and not tier.caches
    for model, got in zip(models, outcomes, strict=True):
        with open_core(False, model) as core:
            assert differences(got, drive(core, jobs)) == {}


def test_text_is_the_same_and_closing_frees_the_host():
    prompts, texts = [f"{n} and so on, " * 3 for n in range(6)], []
    params = SamplingParams(seed=1, max_tokens=50, ignore_eos=True)
    for options in ({}, TIGHT | HOST):
        with LLM(checkpoint(), device="cpu", max_model_len=128, **options) as llm:
            texts.append([result.outputs[0].text for result in llm.generate(prompts, params, use_tqdm=False)])
            ledger = llm.llm_engine.core.loop.ledger
    assert texts[0] == texts[1] and ledger.shelf.loaded and ledger.shelf.host.used_bytes == 0


@pytest.mark.parametrize("size", [-1, float("nan"), float("inf"), 1e9, 1e-9])
def test_a_size_that_cannot_be_had_is_refused(size):
    device = Device("cpu")
    with pytest.raises(ConfigError, match="kv_offloading_size"):
        open_core(device=device, kv_offloading_size=size)
    assert device.slabs.used == 0


@pytest.mark.parametrize(("count", "made"), [(2, [2, 2]), (6, [4, 5, 6, 6, 6, 6])])
def test_slabs_are_touched_a_little_ahead_and_never_beyond_the_ceiling(monkeypatch, count, made):
    monkeypatch.setattr("engine.kvcache.offload.AHEAD_BYTES", 3 << 16)
    monkeypatch.setattr("engine.kvcache.offload.HostSlab.pin", lambda slab: slab)
    maker, taken = PinnedSlabs(count, 1 << 16), []
    assert not maker.ahead
    for expected in made:
        taken.append(maker.take())
        assert len(taken) + len(maker.ahead) == expected
    assert len({slab.tensor.data_ptr() for slab in taken}) == count
    maker.close()
