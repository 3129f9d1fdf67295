"""A request that moves between cores gets the same answer, reuses its pages, and leaves no parcel behind."""

import errno
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch

from book.tiny import tiny_checkpoint
from book.workloads import Job, Outcome, alone, differences, drive, random_requests
from engine.config import PAGE, ConfigError, EngineArgs
from engine.core import Core
from engine.device import Device
from engine.kvcache.offload import HostTier, attach, evacuate
from engine.pool import handoff
from engine.pool.handoff import SharedMemory, discard, pack, unpack
from engine.registry import CONNECTORS
from engine.requests import Request

checkpoint = cache(tiny_checkpoint)
PLAIN = Request("A", list(range(1, 4 * PAGE + 4)), 6, temperature=1.0, logprobs=1)


def new_core(share=True, slots=64, seed=0):
    core = Core(EngineArgs(checkpoint(seed=seed), device="cpu", max_model_len=128, enable_prefix_caching=share))
    attach(core, HostTier(slots, core.loop.cache.page_bytes, torch.device("cpu")))
    return core


@cache
def workload():
    requests = random_requests(5, 14, 512, 128)
    form = {"temperature": 1.0, "stop_token_ids": frozenset({0}), "grammar": "start: /([a-f]{3}-[0-9]{2};){5}/"}
    requests += [Request(f"g{n}", [n + 1] * 40, 45, seed=n, logprobs=1, **form) for n in range(2)]
    return requests, alone(new_core(False), [*requests, PLAIN])


@pytest.fixture
def connector(tmp_path):
    connector = CONNECTORS.get("shared_memory")(tmp_path)
    yield connector
    assert not list(connector.folder.iterdir())


def begin(core, request, tokens=1):
    """Run a request until it has so many tokens, and leave a step in flight."""
    outcome = Outcome()
    core.add(request)
    while len(outcome.tokens) < tokens:
        for update in core.step():
            if update.request_id == request.id:
                outcome.absorb(update)
    return outcome, replace(request, output=outcome.tokens[:])


def finish(core, moved, outcome):
    """Run the rest of a request, and give how many tokens were computed a second time."""
    before = core.stats().computed_tokens
    core.add(moved)
    while outcome.finish_reason is None:
        for update in core.step() + core.settle():
            outcome.absorb(update)
    return core.stats().computed_tokens - before - (len(outcome.tokens) - len(moved.output))


@pytest.mark.slow
@pytest.mark.parametrize("share", [True, False], ids=["tree", "no-tree"])
def test_handed_over_equals_uninterrupted_and_computes_less_than_a_page_twice(share, connector):
    (requests, expected), rng, first, second = workload(), Random(0), new_core(share), new_core(share)
    for request in [request for request in requests if len(expected[request.id].tokens) > 1]:
        outcome, moved = begin(first, request, rng.choice([1, rng.randrange(1, len(expected[request.id].tokens))]))
        if rng.random() < 0.5:
            evacuate(first)
        parcel, known = pack(first, request.id, connector), len(moved.prompt + moved.output) - 1
        first.abort(request.id)
        assert (parcel.tokens if parcel else 0) == known // PAGE * PAGE
        if parcel:
            unpack(second, moved, parcel, connector)
        assert finish(second, moved, outcome) == known % PAGE
        assert differences({request.id: outcome}, {request.id: expected[request.id]}) == {}
    drive(first, [Job(Request("last", [1], 1))])
    for core in (first, second):
        assert not core.stats().pages_used and (share or not core.loop.ledger.shelf.host.pages)


@pytest.mark.parametrize("mishap", ["lost", "short", "salt", "model", "no host", "small host", "small sender"])
def test_a_mishap_costs_only_time(mishap, connector):
    first = new_core(slots=2 if mishap == "small sender" else 64, seed=int(mishap == "model"))
    second, expected = new_core(slots={"no host": 0, "small host": 2}.get(mishap, 64)), workload()[1]["A"]
    begin(first, replace(PLAIN, cache_salt="other") if mishap == "salt" else PLAIN)
    parcel = pack(first, "A", connector)
    if mishap == "lost":
        discard(parcel, connector)
    if mishap == "short":
        os.truncate(next(connector.folder.iterdir()), parcel.size - 1)
    outcome, moved = Outcome(expected.tokens[:1], None, expected.scores[:1]), replace(PLAIN, output=expected.tokens[:1])
    unpack(second, moved, parcel, connector)
    assert finish(second, moved, outcome) == len(PLAIN.prompt) - (2 * PAGE if "small" in mishap else 0)
    assert differences({"A": outcome}, {"A": expected}) == {}


def test_no_room_for_a_parcel_leaves_no_file_and_the_request_goes_on(connector, monkeypatch, caplog):
    def full(ledger, names):
        yield memoryview(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    core = new_core()
    outcome, _ = begin(core, PLAIN)
    monkeypatch.setattr(handoff, "buffers", full)
    assert pack(core, "A", connector) is None and "No space" in caplog.text
    assert pack(core, "unknown", connector) is None
    while core.busy:
        for update in core.step():
            outcome.absorb(update)
    assert outcome.tokens == workload()[1]["A"].tokens


def test_what_the_dead_the_closed_and_the_forgetful_leave_is_swept_up(connector, tmp_path):
    def there(key):
        return connector.get(key, [memoryview(bytearray(1))])

    dead = subprocess.Popen([sys.executable, "-S", "-c", ""])
    dead.wait()
    others = [SharedMemory(tmp_path) for _ in range(3)]
    keys = [each.put([memoryview(b"x")]) for each in [connector, *others[:2]]]
    others[2].prefix = str(dead.pid)
    keys.append(others[2].put([memoryview(b"x")]))
    assert all(map(there, keys))
    others[0].close()
    os.utime(connector.path(keys[2]), (0, 0))
    SharedMemory(tmp_path)
    assert list(map(there, keys)) == [True, False, False, False]
    connector.close()


def test_the_folder_is_private_and_a_key_cannot_leave_it(connector, tmp_path):
    (tmp_path / "outside.kv").write_bytes(b"x")
    connector.discard(b"../outside")
    assert (tmp_path / "outside.kv").exists() and connector.folder.stat().st_mode & 0o777 == 0o700
    connector.folder.chmod(0o755)
    with pytest.raises(ConfigError, match="open to other users"):
        SharedMemory(tmp_path)


def test_a_model_with_windows_is_evacuated_and_moved_by_computing_again(connector):
    args = EngineArgs(checkpoint("mistral", sliding_window=2 * PAGE), device="cpu", max_model_len=128)
    with pytest.raises(ConfigError, match="cannot be offloaded"):
        Core(replace(args, kv_offloading_size=0.01))
    core = Core(args, Device("cpu", slab_bytes=1 << 14))
    assert not attach(core, HostTier(8, 1 << 16, torch.device("cpu")))
    expected = drive(core, [Job(PLAIN)])
    outcome, moved = begin(core, PLAIN, 2)
    assert pack(core, "A", connector) is None and core.loop.cache.arena.mapped > 1
    evacuate(core)
    assert core.loop.cache.arena.mapped == 1
    core.abort("A")
    assert finish(core, moved, outcome) == len(PLAIN.prompt) + 1 and differences({"A": outcome}, expected) == {}
