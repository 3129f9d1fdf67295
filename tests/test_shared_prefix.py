"""Reading a shared prefix once gives what reading it for each request gives: on the card, or in the interpreter."""

from random import Random

import numpy as np
import pytest
import torch

from book.batches import relative_error
from book.kinship import batch_of, family_plan
from book.tiny import tiny_checkpoint
from book.workloads import Job, differences, drive
from engine.config import PAGE, EngineArgs, Limits
from engine.core import Core
from engine.ops import matvec, shared
from engine.ops.attention import CARDS, Card
from engine.ops.backends import current_card
from engine.ops.fast import FastOps
from engine.ops.reference import attention
from engine.requests import Request

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.gpu if DEVICE == "cuda" else pytest.mark.slow
LIMITS = Limits(budget=512, rows=64, context=8192)


@pytest.fixture
def eager_to_share(monkeypatch):
    monkeypatch.setattr(shared, "WORTHWHILE", 1)


def test_unrelated_requests_and_small_savings_get_no_shared_tile():
    for families in ([(0, [4000] * 20)], [(240, [500] * 60)], [(4096, [5, 9])]):
        assert not shared.SharingTiler(LIMITS, 32).cut(family_plan(families)).shared
    assert shared.SharingTiler(LIMITS, 32).cut(family_plan([(4096, [5, 9, 2])])).shared == [(0, 3, 4096)]


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_only_pages_that_every_member_has(seed):
    rng, tables = Random(seed), np.arange(40 * 100).reshape(40, 100)
    for i in range(1, 40):  # each takes the start of an earlier one, so the prefixes nest
        depth = rng.randrange(101)
        tables[i, :depth] = tables[rng.randrange(i), :depth]
    lengths = np.array([rng.randrange(1600) for _ in tables])
    groups = shared.find_groups(tables, lengths)
    members = [i for group in groups for i in group.members]
    assert groups and len(members) == len(set(members))
    for members, length in groups:
        assert shared.SHORTEST <= length <= lengths[members].min()
        assert (tables[members, : length // PAGE] == tables[members[0], : length // PAGE]).all()


@pytest.mark.parametrize(
    ("group", "dim", "dtype", "tolerance"), [(3, 24, torch.float32, 1e-5), (24, 64, torch.float16, 1e-3)]
)
def test_attention_equals_the_reference(eager_to_share, group, dim, dtype, tolerance):
    torch.manual_seed(0)
    ops = FastOps(Card(4, current_card().shared_bytes))
    plan = family_plan([(336, [0, 3, 70, 20, 1, 9]), (256, [0, 40]), (0, [300, 2])], prompts=(9,))
    batch = batch_of(plan, ops.tiler(LIMITS, ops.tile_tokens(group, dim, dtype)).cut(plan), DEVICE)
    assert sorted(batch.skips.tolist()) == [0, 0, 256, 256] + [320] * 6
    cache = torch.randn(int(batch.page_table.max()) + 1, 2, 2, PAGE, dim, dtype=dtype, device=DEVICE)
    queries = 2 * torch.randn(len(batch.rows), 2 * group, dim, dtype=dtype, device=DEVICE)
    expected = attention(queries.float(), cache.float(), batch, dim**-0.5)
    errors = map(relative_error, ops.attention(queries, cache, batch, dim**-0.5), expected)
    assert all(error < tolerance for error in errors)


def test_a_core_answers_the_same_with_every_shortcut(eager_to_share, monkeypatch):
    rng, model = (
        Random(0),
        tiny_checkpoint("qwen2", hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1),
    )
    prefixes, count = [rng.choices(range(512), k=length) for length in (66, 70)], 40 if DEVICE == "cuda" else 4
    jobs = [
        Job(Request(str(i), prefixes[i % 2] + rng.choices(range(512), k=i), 2 + i // 3, logprobs=0), arrives=i // 4)
        for i in range(count)
    ]
    monkeypatch.setattr(shared, "SHORTEST", 64)
    monkeypatch.setattr(matvec, "LONG", 100)
    if DEVICE == "cpu":  # fewer splits, since the interpreter takes its time over each program
        monkeypatch.setitem(CARDS, 90, Card(1, CARDS[90].shared_bytes))
    shares, share = [], shared.SharingTiler.share
    monkeypatch.setattr(shared.SharingTiler, "share", lambda *args: shares.append(share(*args)) or shares[-1])
    outcomes = {}
    for ops in ("torch", "triton"):
        core = Core(EngineArgs(model, ops=ops, dtype="float32", max_num_seqs=24, max_num_batched_tokens=700))
        outcomes[ops] = drive(core, jobs)
        core.close()
    assert any(len(tiles.shared) == 2 for tiles in shares)
    assert not differences(outcomes["triton"], outcomes["torch"])
