"""Each Triton kernel against the PyTorch back end: on the card if there is one, else in the interpreter."""

import pytest
import torch

from book.batches import random_step, relative_error
from engine.config import PAGE
from engine.ops.attention import CARDS, Card
from engine.ops.backends import TritonOps
from engine.ops.few import few_product
from engine.ops.matvec import matvec
from engine.ops.reference import HeadNorm, TorchOps
from engine.requests import Request
from engine.sampler import pack_knobs

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter's bfloat16 arithmetic is wrong
DTYPES = [torch.float32, HALF]
reference, ops = TorchOps(), TritonOps()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [576, 4096])
def test_add_rmsnorm(width, dtype):
    x, residual, weight = random(5, width, dtype=dtype), random(5, width, dtype=dtype), random(width, dtype=dtype)
    for other in (None, residual):
        expected = reference.add_rmsnorm(x.float(), None if other is None else other.float(), weight.float(), 0.1)
        for result, truth in zip(ops.add_rmsnorm(x, other, weight, 0.1), expected, strict=True):
            assert relative_error(result, truth) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu(dtype):
    gate_up = 4 * random(5, 2 * 1536, dtype=dtype)
    assert relative_error(ops.swiglu(gate_up), reference.swiglu(gate_up.float())) < TOLERANCE[dtype]
    assert relative_error(ops.geglu(gate_up), reference.geglu(gate_up.float())) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(9, 3, 64, False), (10, 10, 80, True)])
@pytest.mark.parametrize("turned", ["all", 24, 0, "by token"])
def test_rope_and_cache(heads, kv_heads, dim, normed, turned, dtype):
    batch, cache = random_step([(30, 1), (14, 5), (0, 2)], 8, kv_heads, dim, dtype, DEVICE)
    qkv, rope = random(8, (heads + 2 * kv_heads) * dim, dtype=dtype), random(32, dim)
    rope = rope[:, :turned].contiguous() if turned in (24, 0) else rope
    batch.angles = random(8, dim) if turned == "by token" else None
    norm = HeadNorm(random(dim, dtype=dtype), random(dim, dtype=dtype), 0.1) if normed else None
    expected_cache = cache.nan_to_num_().float().clone()
    expected = reference.rope_and_cache(qkv.float(), rope, expected_cache, batch, norm)
    assert relative_error(ops.rope_and_cache(qkv, rope, cache, batch, norm), expected) < TOLERANCE[dtype]
    assert relative_error(cache, expected_cache) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [576, 5000])
def test_matvec(inputs, dtype):
    x, residual, gains = random(1, inputs, dtype=dtype), random(1, inputs, dtype=dtype), random(inputs, dtype=dtype)
    matrix, bias = random(38, inputs, dtype=dtype) * inputs**-0.5, random(38, dtype=dtype)
    expected = reference.linear(x.float(), matrix.float(), bias.float())
    assert relative_error(matvec(x, matrix, bias)[0], expected) < TOLERANCE[dtype]
    for other in (None, residual):
        normed, total = reference.add_rmsnorm(x.float(), None if other is None else other.float(), gains.float(), 0.1)
        result, new_residual = matvec(x, matrix, residual=other, gains=gains, eps=0.1, gated=True)
        assert relative_error(result, reference.swiglu(reference.linear(normed, matrix.float()))) < TOLERANCE[dtype]
        assert relative_error(new_residual, total) < TOLERANCE[dtype]


@pytest.mark.parametrize("tokens", [2, 5, 16])
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (14336, 4096)] if DEVICE == "cuda" else [(64, 512)])
def test_few_product(tokens, outputs, inputs):
    x, matrix = random(tokens, inputs, dtype=HALF), random(outputs, inputs, dtype=HALF) * inputs**-0.5
    plain, bias = reference.linear(x.float(), matrix.float()), random(outputs, dtype=HALF)
    assert relative_error(few_product(x, matrix, bias, ops.card), plain + bias) < TOLERANCE[HALF]
    assert relative_error(few_product(x, matrix, None, ops.card, gated=True), reference.swiglu(plain)) < TOLERANCE[HALF]


def check_attention(ops, chunks, group, dim, dtype, window=0, cap=0.0):
    batch, cache = random_step(chunks, ops.tile_tokens(group, dim, dtype), 2, dim, dtype, DEVICE)
    for row, (start, _) in enumerate(chunks, 1):
        batch.page_table[row, : max(0, start + 1 - window) // PAGE if window else 0] = 0  # page 0 is all NaN
    queries = 2 * random(len(batch.rows), 2 * group, dim, dtype=dtype)
    expected = reference.attention(queries.float(), cache.float(), batch, dim**-0.5, window, cap)
    result = ops.attention(queries, cache, batch, dim**-0.5, window, cap)
    assert all(error < TOLERANCE[dtype] for error in map(relative_error, result, expected))


@pytest.mark.parametrize("multiprocessors", [1, 12], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("group", "dim", "dtype"),
    [(3, 64, torch.float32), (3, 64, HALF), (1, 80, HALF), (4, 128, HALF), (7, 128, torch.float16), (2, 256, HALF)]
    + [(24, 64, HALF)],
)
def test_attention_on_a_mixed_batch(group, dim, dtype, multiprocessors):
    chunks = [(0, 1), (63, 1), (0, 47), (200, 1), (130, 40), (15, 2)]
    check_attention(TritonOps(Card(multiprocessors, ops.card.shared_bytes)), chunks, group, dim, dtype)


@pytest.mark.parametrize("multiprocessors", [1, 12], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("window", "cap", "dim", "dtype"), [(5, 0.0, 64, torch.float32), (0, 2.0, 64, torch.float32), (81, 50.0, 256, HALF)]
)
def test_attention_with_a_window_and_a_cap(window, cap, dim, dtype, multiprocessors):
    chunks = [(0, 1), (0, 47), (200, 1), (130, 40)]
    check_attention(TritonOps(Card(multiprocessors, ops.card.shared_bytes)), chunks, 2, dim, dtype, window, cap)


def test_attention_with_a_small_cards_tiles():
    check_attention(TritonOps(CARDS[89]), [(300, 1), (70, 70)], 4, 128, HALF)


@pytest.mark.gpu
def test_attention_on_long_contexts():
    check_attention(ops, [(20_000, 1), (5, 1), (3000, 2100)], 4, 128, HALF)


@pytest.mark.gpu
def test_pages_beyond_32_bit_offsets():
    batch, small = random_step([(0, 40), (0, 1)], ops.tile_tokens(4, 128, HALF), 2, 128, HALF, DEVICE)
    layers = 2**31 // (2 * 2 * PAGE * 128) // 2  # so that page 2 begins at element 2**31
    cache = torch.empty(len(small), layers, *small.shape[1:], dtype=HALF, device=DEVICE)[:, 0]
    qkv, rope, small = random(41, 12 * 128, dtype=HALF), random(64, 128), small.float()
    expected = reference.attention(reference.rope_and_cache(qkv.float(), rope, small, batch, None), small, batch, 0.05)
    result = ops.attention(ops.rope_and_cache(qkv, rope, cache, batch, None), cache, batch, 0.05)
    assert relative_error(result, expected) < TOLERANCE[HALF]


OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "top_k": 3},
    {"temperature": 1e-30, "top_p": 0.5},
    {"temperature": 0.7},
    {"temperature": 50, "top_k": 1},
    {"temperature": 5, "top_k": 7},
    {"temperature": 5, "top_k": 10**6},
    {"temperature": 1, "top_p": 0.6},
    {"temperature": 1, "top_p": 1e-9},
    {"temperature": 2, "min_p": 0.2},
    {"temperature": 2, "min_p": 1.0},
    {"temperature": 3, "top_k": 30, "top_p": 0.5, "min_p": 0.01},
]


@pytest.mark.parametrize("ties", [False, True])
def test_sampling_picks_the_references_tokens(ties):
    vocab, repeats = (151_936, 16) if DEVICE == "cuda" else (9001, 2)
    requests = [Request("A", [0], seed=2**64 - 1 - 3**i, **options) for i, options in enumerate(OPTIONS * repeats)]
    knobs = torch.tensor([pack_knobs(request) for request in requests], dtype=torch.int32, device=DEVICE)
    logits = 3 * random(len(requests), vocab)
    logits = logits.round() if ties else logits
    logits[:, ::5] = -torch.inf
    positions = torch.randint(100_000, (len(requests),), dtype=torch.int32, device=DEVICE)
    assert ops.sample(logits, knobs, positions).tolist() == reference.sample(logits, knobs, positions).tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_sampling_ends_with_a_real_token_whatever_the_logits(value):
    request = Request("A", [0], temperature=1, top_k=5, top_p=0.5)
    knobs = torch.tensor([pack_knobs(request)] * 2, dtype=torch.int32, device=DEVICE)
    logits = random(2, 9001)
    logits[0], logits[1, 7] = value, value
    assert all(0 <= token < 9001 for token in ops.sample(logits, knobs, knobs[:, 3].contiguous()).tolist())
