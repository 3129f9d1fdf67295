"""4-bit weights on the card: the lines of PTX, bfloat16, subnormal floats, and CUDA graphs."""

import random

import pytest
import torch
from accuracy import assert_as_accurate_as_transformers

from book.batches import relative_error
from book.packers import in_four_bits, round_matrix, twin
from book.tiny import greedy, oracle, tiny_checkpoint
from engine import LLM, SamplingParams
from engine.model.experts import route, route_in_triton
from engine.ops import reference
from engine.ops.backends import current_card
from engine.ops.int4 import (
    TILINGS4,
    Packed,
    Tiling4,
    grouped4,
    linear4,
    matvec4,
    pack_grids,
    pack_levels,
    unpack,
    unpack_in_triton,
)

SMALL = {"max_num_batched_tokens": 100, "max_num_seqs": 7}


def packed(outputs, inputs, group):
    rounded = round_matrix(0.02 * torch.randn(outputs, inputs), group)
    return Packed(pack_levels(rounded.levels).cuda(), pack_grids(rounded.scales, rounded.zeros).cuda())


@pytest.mark.parametrize(
    ("inputs", "group", "dtype"), [(14336, 128, torch.bfloat16), (576, 64, torch.float16), (800, 32, torch.bfloat16)]
)
def test_every_way_of_multiplying(inputs, group, dtype):
    torch.manual_seed(0)
    matrix, bias = packed(208, inputs, group), torch.randn(208, device="cuda", dtype=dtype)
    weights = unpack(matrix, torch.float32)
    assert torch.equal(unpack_in_triton(matrix, dtype), unpack(matrix, dtype))
    for tokens in (1, 5, 30, 60, 200, 2000):
        x = torch.randn(tokens, inputs, device="cuda", dtype=dtype)
        assert relative_error(linear4(x, matrix, bias, current_card()), x.float() @ weights.T + bias) < 0.006, tokens
    crowded, alone = (linear4(some, matrix, bias, current_card(), steady=True) for some in (x, x[77:78]))
    assert torch.equal(crowded[77:78], alone)
    normed, total = reference.add_rmsnorm(x[:1].float(), x[1:2].float(), x[2].float(), 1e-5)
    result, new_residual = matvec4(x[:1], matrix, residual=x[1:2], gains=x[2], eps=1e-5, gated=True)
    assert relative_error(result, reference.swiglu(normed @ weights.T)) < 0.006
    assert torch.equal(new_residual, total.to(dtype))


@pytest.mark.parametrize(
    ("tokens", "tiling"),
    [*((min(most, 500), line) for most, line in TILINGS4.items()), (128, Tiling4(128, 64, 8, 4, 1))],
)
def test_no_weights_are_overwritten_while_busy_matrix_units_read_them(monkeypatch, tokens, tiling):
    monkeypatch.setattr("engine.ops.int4.TILINGS4", {tokens: tiling})
    torch.manual_seed(0)
    words, grids = packed(256, 4096, 128)
    matrix, x = Packed(words.repeat(112, 1), grids.repeat(1, 112)), torch.randn(tokens, 4096, device="cuda").bfloat16()
    first, *others = (linear4(x, matrix, None, current_card()) for _ in range(20))
    assert relative_error(first, x.float() @ unpack(matrix, torch.float32).T) < 0.006
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("tokens", [1, 300])
def test_experts_in_bfloat16(tokens):
    torch.manual_seed(0)
    each = [packed(200, 768, 128) for _ in range(6)]
    x, scores = torch.randn(tokens, 768, device="cuda").bfloat16(), torch.randn(tokens, 6, device="cuda")
    every = torch.stack([x.float() @ unpack(matrix, torch.float32).T for matrix in each], dim=1)
    expected = every.take_along_dim(route(scores, 2, True)[1][..., None], dim=1).flatten(0, 1)
    stack = Packed(*map(torch.stack, zip(*each, strict=True)))
    assert relative_error(grouped4(x, stack, route_in_triton(scores, 2, True), True, current_card()), expected) < 0.006


@pytest.mark.parametrize(("family", "style", "ordered"), [("qwen2", "gptq", True), ("mixtral", "awq", False)])
def test_greedy_tokens_equal_transformers_in_float32(family, style, ordered):
    model, rng = tiny_checkpoint(family), random.Random(0)
    asked = [[rng.randrange(1, 512) for _ in range(rng.randint(1, 150))] for _ in range(8)]
    with LLM(in_four_bits(model, style, 32, ordered=ordered), dtype="float32", **SMALL) as llm:
        assert llm.llm_engine.core.loop.runner.graphs.recorded
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": ids} for ids in asked], params, use_tqdm=False)
    rounded = oracle(twin(model, 32, ordered=ordered))
    assert [result.outputs[0].token_ids for result in results] == [greedy(rounded, ids, 12) for ids in asked]


def test_bfloat16_is_as_accurate_as_transformers():
    model = tiny_checkpoint(initializer_range=0.05)
    with LLM(in_four_bits(model, "compressed-tensors", 64), dtype="bfloat16", **SMALL) as llm:
        params = SamplingParams(seed=0, max_tokens=800, ignore_eos=True, logprobs=0)
        (result,) = llm.generate({"prompt_token_ids": list(range(1, 151))}, params, use_tqdm=False)
    output = result.outputs[0]
    scores = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    assert_as_accurate_as_transformers(
        twin(model, 64), result.prompt_token_ids + output.token_ids, output=(150, scores)
    )
