"""The whole engine on Triton kernels and CUDA graphs."""

import gc
import random

import pytest
import torch
from accuracy import assert_as_accurate_as_transformers

from book.tiny import greedy, oracle, tiny_checkpoint
from engine import LLM, SamplingParams


def prompts(count, longest, vocab=512):
    rng = random.Random(0)
    return [[rng.randrange(1, vocab) for _ in range(rng.randint(1, longest))] for _ in range(count)]


def generate(llm, prompts, **params):
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(**params), use_tqdm=False)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen3", {}), ("qwen2", {"enforce_eager": True}), ("mistral", {"ops": "torch"})],
)
def test_greedy_tokens_equal_transformers_in_float32(family, options):
    model, asked = tiny_checkpoint(family), prompts(12, 150)
    with LLM(model, dtype="float32", max_num_batched_tokens=100, max_num_seqs=7, **options) as llm:
        results = generate(llm, asked, temperature=0, max_tokens=24, ignore_eos=True)
    reference = oracle(model)
    assert [list(result.outputs[0].token_ids) for result in results] == [greedy(reference, ids, 24) for ids in asked]


def test_bfloat16_is_as_accurate_as_transformers_after_a_long_prompt(qwen_shape):
    rng = random.Random(0)
    prompt = [rng.randrange(300, 100_000) for _ in range(4000)]
    with LLM(qwen_shape, max_num_batched_tokens=1536) as llm:
        (result,) = generate(llm, [prompt], seed=0, max_tokens=128, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    output = list(result.outputs[0].token_ids)
    of_prompt = [entry[token].logprob for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    of_output = [entry[token].logprob for token, entry in zip(output, result.outputs[0].logprobs, strict=True)]
    assert_as_accurate_as_transformers(qwen_shape, prompt + output, prompt=(1, of_prompt), output=(4000, of_output))


def test_a_handful_of_tokens_in_a_wide_model_is_as_accurate_as_transformers():
    shape = {"hidden_size": 4096, "intermediate_size": 4096, "num_attention_heads": 32, "head_dim": 128}
    model, asked = tiny_checkpoint("qwen2", num_hidden_layers=2, initializer_range=0.02, **shape), prompts(5, 100)
    with LLM(model, dtype="bfloat16", max_num_seqs=8, max_num_batched_tokens=128) as llm:
        assert all(block.large for block in llm.llm_engine.core.loop.runner.model.blocks)
        result = generate(llm, asked, seed=0, max_tokens=64, ignore_eos=True, logprobs=0)[2].outputs[0]
    scores = [entry[token].logprob for token, entry in zip(result.token_ids, result.logprobs, strict=True)]
    assert_as_accurate_as_transformers(model, asked[2] + list(result.token_ids), output=(len(asked[2]), scores))


def test_a_page_with_an_empty_layer_changes_no_token():
    model, asked = tiny_checkpoint("llama", num_hidden_layers=20), prompts(4, 60)
    with LLM(model, dtype="float32", max_num_batched_tokens=100, max_num_seqs=7) as llm:
        assert llm.llm_engine.core.loop.cache.tensor.shape[1] == 21
        results = generate(llm, asked, temperature=0, max_tokens=8, ignore_eos=True)
    reference = oracle(model)
    assert [list(result.outputs[0].token_ids) for result in results] == [greedy(reference, ids, 8) for ids in asked]


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_memory_comes_back(qwen_shape, close):
    free = []
    for _ in range(2):  # the first round also loads kernels and libraries, which stay
        llm = LLM(qwen_shape, max_num_seqs=16)
        generate(llm, prompts(16, 2000), max_tokens=2)
        held = free_memory()
        if close:
            llm.close()
        else:
            del llm
        free.append(free_memory())
    assert free[1] - held > 2 << 30
    assert free[0] - free[1] < 32 << 20


def test_two_models_share_a_card_and_one_outlives_the_other():
    models, asked = [tiny_checkpoint("llama", seed) for seed in (1, 2)], prompts(1, 50)
    first, second = (LLM(model, dtype="float32", max_num_seqs=4, max_num_batched_tokens=100) for model in models)
    for llm, model in zip((first, second), models, strict=True):
        (result,) = generate(llm, asked, temperature=0, max_tokens=8, ignore_eos=True)
        assert list(result.outputs[0].token_ids) == greedy(oracle(model), asked[0], 8)
        llm.close()
