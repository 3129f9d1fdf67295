"""A draft model and an EAGLE-3 head on the Triton kernels, inside CUDA graphs."""

from contextlib import closing
from tempfile import TemporaryDirectory

import pytest
import torch

from book.drafting import Timetable, fitful, kindred_requests, watch
from book.heads import PlainHead, head_tensors, write_head
from book.residency import small_pool
from book.tiny import tiny_checkpoint
from book.workloads import drive, stagger
from engine.config import EngineArgs
from engine.core import Core
from engine.pool.residency import DeviceStage

TIGHT = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 30, "max_num_seqs": 5, "max_model_len": 128}


@pytest.fixture(scope="module")
def target():
    return tiny_checkpoint(num_hidden_layers=7)


def options(target, method):
    model = write_head(target, head_tensors()) if method == "eagle3" else target
    chosen = {"method": method, "model": model, "num_speculative_tokens": 4}
    return TIGHT | {"dtype": "float32", "speculative_config": chosen}


def assert_right(core, target, method, proposals):
    """A near tie may fall either way, since the kernels add in another order."""
    if method == "eagle3":
        plain = PlainHead(target, head_tensors(), (2, 3, 4))
        right = [each.drafts == plain.drafts(each.tokens, len(each.drafts)) for each in proposals[::3]]
        assert len(right) > 10 and sum(right) >= len(right) - 1, right
    else:
        stats = core.stats()
        assert stats.accepted_tokens >= stats.draft_tokens - 4 > 20, stats


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_the_drafts_are_right_and_nothing_waits(target, method):
    with closing(Core(EngineArgs(target, **options(target, method)))) as core:
        runner = core.loop.runner
        assert ("round", 4, False) in runner.graphs.recorded
        runner.pace = Timetable(core, fitful)
        torch.cuda.set_sync_debug_mode("error")
        try:
            outcomes = drive(core, stagger(0, kindred_requests(6)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert [outcome.error for outcome in outcomes.values()] == [None] * 6
        proposals = watch(core, fitful)
        drive(core, stagger(1, kindred_requests(7), abandoned=0.1))
        assert core.stats().preemptions and core.stats().cached_tokens
        assert_right(core, target, method, proposals)


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_a_drafters_graphs_outlive_its_stay_on_the_card(target, method):
    config = small_pool({"a": target}, options(target, method), device="cuda:0")
    with TemporaryDirectory(dir="/dev/shm") as folder, closing(DeviceStage(config, "cuda:0", folder)) as stage:
        stage.deploy(config.models[0], wait=True)
        proposals = watch(core := stage.core("a"))
        for request in kindred_requests(3):
            core.add(request)
        while core.busy:
            stage.park("a")
            assert stage.fetch("a", [])
            stage.run("a", []), stage.run("a", [])
        assert any(key[0] == "round" for key in core.loop.runner.graphs.recorded if isinstance(key, tuple))
        assert_right(core, target, method, proposals)
