"""Mixtures of experts on the Triton kernels, inside CUDA graphs."""

import random

import pytest
import torch
from accuracy import assert_as_accurate_as_transformers

from book.batches import relative_error
from book.tiny import greedy, oracle, tiny_checkpoint
from engine import LLM, SamplingParams
from engine.model.experts import mix_in_torch, mix_in_triton, route, route_in_triton
from engine.ops.backends import current_card

SMALL = {"max_num_batched_tokens": 100, "max_num_seqs": 7}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
}


@pytest.mark.parametrize("tokens", [1, 100, 256, 1000, 3000])
def test_every_tiling_in_bfloat16_at_a_published_shape(tokens):
    torch.manual_seed(0)
    x, gate_up, down = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16) * spread
        for shape, spread in (((tokens, 2048), 1), ((128, 1536, 2048), 0.02), ((128, 2048, 768), 0.02))
    )
    scores = torch.randn(tokens, 128, device="cuda") + torch.linspace(0, 2, 128, device="cuda")
    ours = mix_in_triton(x, route_in_triton(scores, 8, True), gate_up, down, current_card())
    assert relative_error(ours, mix_in_torch(x, *route(scores, 8, True), gate_up, down)) < 0.01


def test_greedy_tokens_equal_transformers_in_float32():
    model, rng = tiny_checkpoint("qwen3_moe", **FAMILIES["qwen3_moe"], mlp_only_layers=[0]), random.Random(0)
    asked = [[rng.randrange(1, 512) for _ in range(rng.randint(1, 150))] for _ in range(10)]
    with LLM(model, dtype="float32", **SMALL) as llm:
        assert llm.llm_engine.core.loop.runner.graphs.recorded
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": ids} for ids in asked], params, use_tqdm=False)
    reference = oracle(model)
    assert [result.outputs[0].token_ids for result in results] == [greedy(reference, ids, 12) for ids in asked]


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_accurate_as_transformers(family):
    model = tiny_checkpoint(family, **FAMILIES[family], initializer_range=0.05)
    with LLM(model, dtype="bfloat16", **SMALL) as llm:
        params = SamplingParams(seed=0, max_tokens=800, ignore_eos=True, logprobs=0)
        (result,) = llm.generate({"prompt_token_ids": list(range(1, 151))}, params, use_tqdm=False)
    output = result.outputs[0]
    scores = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    assert_as_accurate_as_transformers(model, result.prompt_token_ids + output.token_ids, output=(150, scores))
