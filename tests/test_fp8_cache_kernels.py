"""The kernels that write and read a KV cache of 8 bits, against the reference: on a card, or interpreted."""

import pytest
import torch

from book.batches import random_step, relative_error
from engine.ops import reference
from engine.ops.attention import CARDS, Card
from engine.ops.exact import ExactOps
from engine.ops.fast import FastOps

pytest.importorskip("triton")
ON_CARD = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_CARD else ("cpu", torch.float16)
pytestmark = pytest.mark.gpu if ON_CARD else pytest.mark.slow
TOLERANCE, DIM = (8e-3, 128) if ON_CARD else (1e-3, 16)
KINDS = [torch.float8_e4m3fn, torch.float8_e5m2] if not ON_CARD or torch.cuda.get_device_capability() >= (8, 9) else []
ops = FastOps(None if ON_CARD else Card(1, CARDS[90].shared_bytes))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("back_end", [ops, reference])
def test_what_is_too_large_saturates_and_the_rest_is_stored(kind, back_end):
    batch, cache = random_step([(30, 1), (14, 5)], 8, 2, DIM, DTYPE, DEVICE)
    exact = torch.randn(6, 8, DIM, device=DEVICE).to(kind).to(DTYPE)  # the interpreter rounds in a way of its own
    exact = exact.where(exact.abs() > 0.02, 1.0)
    exact[:, 4:, 0], exact[:, 4:, 1] = 65_000, -65_000
    cache, no_turn = cache.nan_to_num().to(kind), torch.empty(32, 0, device=DEVICE)
    queries = back_end.rope_and_cache(exact.flatten(1), no_turn, cache, batch, None)
    pages, places = batch.slots
    stored, largest = cache.to(DTYPE)[pages, :, :, places].transpose(1, 2).flatten(1, 2), torch.finfo(kind).max
    assert torch.equal(queries, exact[:, :4]) and torch.equal(stored, exact[:, 4:].clamp(-largest, largest))


@pytest.mark.skipif(not ON_CARD, reason="the interpreter rounds in a way of its own")
@pytest.mark.parametrize("kind", KINDS)
def test_values_are_rounded_to_the_nearest(kind):
    batch, cache = random_step([(0, 32)], 8, 2, DIM, DTYPE, DEVICE)
    qkv, no_turn = torch.randn(32, 8 * DIM, dtype=DTYPE, device=DEVICE), torch.empty(32, 0, device=DEVICE)
    ours, theirs = (cache.nan_to_num().to(kind) for _ in range(2))
    ops.rope_and_cache(qkv, no_turn, ours, batch, None)
    reference.rope_and_cache(qkv, no_turn, theirs, batch, None)
    assert torch.equal(ours.float(), theirs.float())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["plain", "window and cap", "shared", "exact"])
def test_attention(kind, form):
    own, more = ExactOps() if form == "exact" else ops, (40, 5.0) if form == "window and cap" else ()
    batch, cache = random_step([(140, 1), (131, 1), (70, 21)], own.tile_tokens(4, DIM, DTYPE), 2, DIM, DTYPE, DEVICE)
    if form == "shared":
        batch.page_table[2, :8] = batch.page_table[1, :8]
        batch.shared, batch.skips = batch.rows.new_tensor([[0, 2, 128]]), batch.rows.new_tensor([128, 128])
    queries, cache = torch.randn(23, 8, DIM, dtype=DTYPE, device=DEVICE), cache.to(kind)
    expected = reference.attention(queries.float(), cache, batch, DIM**-0.5, *more)
    result = own.attention(queries, cache, batch, DIM**-0.5, *more)
    assert all(error < TOLERANCE for error in map(relative_error, result, expected))
