"""With `deterministic`, on kernels and graphs in 16 bits, a request gets the same bits in a crowd as alone."""

from contextlib import closing
from dataclasses import replace

import pytest
from accuracy import assert_as_accurate_as_transformers

from book.packers import in_four_bits
from book.pictures import ask_about, drawing, tiny_seer
from book.sameness import alone_and_crowded, scored_requests, unequal
from book.tiny import tiny_checkpoint
from book.tuned import tiny_adapter
from book.workloads import Job, drive
from book.zoo import specimen
from engine import LLM, LoRARequest, SamplingParams
from engine.config import EngineArgs
from engine.core import Core
from engine.requests import Request

WIDER = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.05}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
CASES = {
    "llama": (lambda: tiny_checkpoint(vocab_size=2051, **WIDER), {}),
    "fp8_cache": (lambda: tiny_checkpoint("qwen3", **WIDER), {"kv_cache_dtype": "fp8"}),
    "experts": (lambda: tiny_checkpoint("qwen3_moe", **WIDER, **EXPERTS), {}),
    "fp8_experts": (lambda: tiny_checkpoint("qwen3_moe", **WIDER, **EXPERTS), {"quantization": "fp8"}),
    "gptq_experts": (lambda: in_four_bits(tiny_checkpoint("qwen3_moe", **WIDER, **EXPERTS), "gptq", 128), {}),
    "gemma": (lambda: specimen("gemma 2"), {"pages": 56}),
    "gpt2": (lambda: specimen("gpt-2"), {}),
}
CROWD = {"max_model_len": 700, "max_num_seqs": 16, "pages": 60, "budget": 77}


@pytest.mark.parametrize("name", CASES)
def test_in_a_crowd_equals_alone_to_the_bit(name):
    make, options = CASES[name]
    requests = scored_requests(20, context=700)
    lonely, crowded, stats = alone_and_crowded(make(), requests, deterministic=True, **CROWD | options)
    assert unequal(lonely, crowded) == []
    assert stats.preemptions and stats.cached_tokens


def test_sampled_and_scored_agree_to_the_bit_and_are_as_accurate_as_transformers():
    model, prompt = tiny_checkpoint(vocab_size=2051, **WIDER), list(range(1, 100))
    with closing(Core(EngineArgs(model, deterministic=True, max_model_len=700, max_num_seqs=16))) as core:
        sampled = drive(core, [Job(Request("A", prompt, 300, temperature=1.0, logprobs=2))])["A"]
        scored = drive(core, [Job(Request("B", prompt + sampled.tokens, 1, prompt_logprobs=2))])["B"]
    assert scored.prompt_scores[98:] == sampled.scores
    ours = [score.logprob for score in sampled.scores]
    assert_as_accurate_as_transformers(model, prompt + sampled.tokens, deterministic=(99, ours))


def test_images():
    model, image = tiny_seer("qwen2_5_vl"), drawing("square", "red", (48, 32))
    requests = [replace(ask_about(model, f"r{count}", [image] * count), logprobs=1) for count in (1, 2, 3)]
    lonely, crowded, _ = alone_and_crowded(model, requests, 40, 11, deterministic=True)
    assert unequal(lonely, crowded) == []


def test_adapters():
    model = tiny_checkpoint(vocab_size=2051, **WIDER)
    adapters = [None, *(LoRARequest(f"a{seed}", seed, tiny_adapter(model, seed, 0.05)) for seed in (1, 2))]
    prompt = {"prompt_token_ids": list(range(1, 500))}
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=2, prompt_logprobs=1)
    with LLM(model, deterministic=True, enable_lora=True, max_loras=2, max_model_len=700, max_num_seqs=32) as llm:
        lonely = [llm.generate(prompt, params, lora_request=each, use_tqdm=False)[0] for each in adapters]
        crowded = llm.generate([prompt] * 24, params, lora_request=adapters * 8, use_tqdm=False)
    seen = [(result.prompt_logprobs, result.outputs[0].logprobs) for result in lonely + crowded]
    assert [index for index, each in enumerate(seen) if each != seen[index % 3]] == []
    assert seen[0] != seen[1] != seen[2]
