"""Drafts inside CUDA graphs: the same tokens as the CPU's plain reference, and no wait for the device."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from book.guessing import NGRAMS, foretell
from book.tiny import tiny_checkpoint
from book.workloads import alone, differences, drive, random_requests, stagger
from engine.config import EngineArgs
from engine.core import Core
from engine.ops import shared
from engine.requests import Request


def compare(requests, **options):
    model = tiny_checkpoint()
    with closing(Core(EngineArgs(model, device="cpu", enable_prefix_caching=False))) as core:
        expected = alone(core, requests)
    with closing(Core(EngineArgs(model, dtype="float32", speculative_config=NGRAMS, **options))) as core:
        foretell(core, {name: outcome.tokens for name, outcome in expected.items()})
        assert differences(drive(core, stagger(0, requests, abandoned=0.1)), expected) == {}
        torch.cuda.set_sync_debug_mode("error")  # a copy that waits for the device now fails its step
        try:
            assert differences(drive(core, stagger(1, requests)), expected) == {}
        finally:
            torch.cuda.set_sync_debug_mode("default")
        stats = core.stats()
        assert core.loop.runner.graphs.recorded and not stats.pages_used
    assert stats.drafts < stats.accepted_tokens < stats.draft_tokens
    return stats


def test_every_sampling_option_and_grammars_under_preemption():
    pytest.importorskip("llguidance")
    requests = random_requests(3, 24, 512, 128)
    held = Request("", [1, 2, 3], 40, stop_token_ids=frozenset({0}), grammar="start: /([a-f]{3}-[0-9]{2};){5}/")
    requests += [replace(held, id=f"held {seed}", temperature=seed % 2, seed=seed) for seed in range(3)]
    options = {"max_model_len": 128, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 40, "max_num_seqs": 6}
    assert compare(requests, **options).preemptions


def test_drafts_in_shared_tiles(monkeypatch):
    share, counts = shared.SharingTiler.share, []
    monkeypatch.setattr(shared, "WORTHWHILE", 1)
    monkeypatch.setattr(shared.SharingTiler, "share", lambda *args: counts.append(found := share(*args)) or found)
    requests = [
        Request(str(i), [*range(1 + i // 2, 311), i], 30, temperature=i % 2, seed=i, logprobs=0) for i in range(3)
    ]
    compare(requests, max_model_len=400, max_num_batched_tokens=64, max_num_seqs=3)
    assert any(tiles.shared for tiles in counts)
