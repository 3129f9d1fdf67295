"""The deterministic back end's kernels are right, and give the same bits in any company: on a card, or interpreted."""

import pytest
import torch

from book.batches import random_step, relative_error
from book.sameness import in_chunks, matrix_units
from engine.config import PAGE
from engine.ops import reference
from engine.ops.exact import ExactOps, log_softmax, weigh

pytest.importorskip("triton")
ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
pytestmark = [pytest.mark.gpu] if ON_CARD else []
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
DTYPES = list(TOLERANCE) if ON_CARD else [torch.float16]
ops = ExactOps()


@pytest.fixture(autouse=True)
def in_order():
    with matrix_units():
        yield


def random(*shape, dtype=torch.float32):
    torch.manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(3, 70, 264), (1100, 260, 72)] + [(65, 8200, 16)] * ON_CARD)
def test_product(tokens, outputs, inputs, dtype):
    x, matrix, bias = (random(*shape, dtype=dtype) for shape in ((tokens, inputs), (outputs, inputs), (outputs,)))
    expected = x.double() @ matrix.double().T + bias
    assert relative_error(ops.linear(x, matrix, bias), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (28672, 4096), (960, 576)] if ON_CARD else [(9, 136)])
def test_a_row_of_a_product_is_the_same_among_any_number(outputs, inputs, dtype):
    x, matrix = random(1100, inputs, dtype=dtype), random(outputs, inputs, dtype=dtype)
    whole = ops.linear(x, matrix, dtype=torch.float32)
    for count in (1, 7, 64, 65, 129, 257, 513):
        part = ops.linear(x[5 : 5 + count], matrix, dtype=torch.float32)
        assert torch.equal(part, whole[5 : 5 + count]), f"{count} rows differ from the same among 1,100"


SHAPES = [(3, 24, 0, 0.0), (4, 16, 37, 5.0)] + [(4, 128, 0, 0.0), (2, 256, 100, 50.0), (7, 64, 0, 0.0)] * ON_CARD


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "dim", "window", "cap"), SHAPES)
def test_attention_is_the_same_however_a_prompt_is_cut(group, dim, window, cap, dtype):
    length, tile = 900 if ON_CARD else 150, ops.tile_tokens(group, dim, dtype)
    batch, cache = random_step([(0, length)], tile, 1, dim, dtype, DEVICE)
    queries = 2 * random(length, group, dim, dtype=dtype)

    def attend(queries, batch):
        return ops.attention(queries, cache, batch, dim**-0.5, window, cap)

    whole = attend(queries, batch)
    expected = reference.attention(queries.float(), cache.float(), batch, dim**-0.5, window, cap)
    assert max(map(relative_error, whole, expected)) < TOLERANCE[dtype]
    for sizes in [[1, 5, 57, 1, 1, 40, 1, length - 107, 1]] + [[1] * length] * ON_CARD:
        differing = (in_chunks(attend, queries, batch, sizes, tile) != whole).any(2).any(1)
        assert not differing.any(), f"tokens {differing.nonzero().flatten().tolist()[:20]} differ"


def test_attention_reads_nothing_behind_its_window():
    batch, cache = random_step([(120, 1), (100, 9)], 16, 1, 16, device=DEVICE)
    queries = random(10, 2, 16)
    expected = reference.attention(queries, cache, batch, 0.25, 20)
    batch.page_table[:, : 81 // PAGE] = 0  # a page of NaN, within the first block of keys
    assert relative_error(ops.attention(queries, cache, batch, 0.25, 20), expected) < 1e-5


def test_log_softmax_does_not_depend_on_where_a_row_lies():
    logits = 5 * random(1, 50_257 if ON_CARD else 9001).repeat(5, 1)
    logits[:, 7] = -torch.inf
    result = log_softmax(logits)
    assert torch.allclose(result, logits.log_softmax(1), atol=1e-5)
    assert all(torch.equal(row, result[0]) for row in result)


@pytest.mark.parametrize("count", [0, 2, 5])
def test_among_equally_likely_tokens_the_lowest_comes_first(count):
    logits = torch.tensor([[1.0, 3, 2, 3, 3, -torch.inf], [0, 0, 0, 0, 99, 0]], device=DEVICE)
    assert weigh(log_softmax, logits, count)[1].tolist() == [[1, 3, 4, 2, 0][:count], [4, 0, 1, 2, 3][:count]]
