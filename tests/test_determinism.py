"""With `deterministic`, on a CPU, a request gets the same bits in a crowd as alone."""

from contextlib import closing, nullcontext
from dataclasses import replace

import pytest

from book.fp8 import mend_interpreter
from book.pictures import ask_about, drawing, tiny_seer
from book.sameness import alone_and_crowded, matrix_units, scored_requests, unequal
from book.tiny import tiny_checkpoint
from book.tuned import tiny_adapter
from book.workloads import Job, alone, differences, drive
from book.zoo import specimen
from engine import LLM, ConfigError, LoRARequest, SamplingParams
from engine.config import EngineArgs
from engine.core import Core
from engine.requests import Request

pytestmark = pytest.mark.slow
SMALL = {"device": "cpu", "max_model_len": 64, "pages": 5, "budget": 11}
REQUESTS = scored_requests(6, context=64, seed=0)
CASES = {
    "llama": (tiny_checkpoint, {}),
    "experts and an FP8 cache": (lambda: tiny_checkpoint("mixtral", num_local_experts=4), {"kv_cache_dtype": "fp8"}),
    "a borrowed model with a window": (lambda: specimen("starcoder2"), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_in_a_crowd_equals_alone_to_the_bit(name):
    make, options = CASES[name]
    lonely, crowded, stats = alone_and_crowded(make(), REQUESTS, deterministic=True, **SMALL, **options)
    assert unequal(lonely, crowded) == []
    assert stats.preemptions and stats.cached_tokens


def test_the_option_changes_only_the_rounding():
    model = tiny_checkpoint()
    lonely, crowded, _ = alone_and_crowded(model, REQUESTS, **SMALL)
    assert unequal(lonely, crowded), "these requests would pass without the option"
    with closing(Core(EngineArgs(model, device="cpu", deterministic=True))) as core:
        assert differences(alone(core, REQUESTS), lonely) == {}


@pytest.mark.parametrize(
    ("ops", "experts", "quantization"),
    [("torch", False, None), ("triton", False, None), ("triton", False, "fp8"), ("triton", True, "fp8")],
)
def test_a_text_scores_as_a_prompt_what_it_scored_when_it_was_sampled(ops, experts, quantization):
    pytest.importorskip(ops)
    if quantization:
        mend_interpreter()
    shape = {"num_hidden_layers": 1} if quantization else {}
    model = tiny_checkpoint("mixtral", num_local_experts=3, **shape) if experts else tiny_checkpoint(**shape)
    args = EngineArgs(model, ops=ops, deterministic=True, quantization=quantization, max_model_len=64, max_num_seqs=2)
    with closing(Core(args)) as core, matrix_units() if ops == "triton" else nullcontext():
        sampled = drive(core, [Job(Request("A", [5, 6, 7], 3, temperature=1.0, logprobs=2))])["A"]
        scored = drive(core, [Job(Request("B", [5, 6, 7, *sampled.tokens], 1, prompt_logprobs=2))])["B"]
    assert scored.prompt_scores[2:] == sampled.scores


def test_images():
    model, image = tiny_seer("qwen2_5_vl"), drawing("square", "red", (48, 32))
    requests = [replace(ask_about(model, name, [image] * count), logprobs=1) for name, count in (("A", 1), ("B", 2))]
    lonely, crowded, _ = alone_and_crowded(model, requests, 20, 11, device="cpu", deterministic=True)
    assert unequal(lonely, crowded) == []


def test_adapters():
    model, prompt = tiny_checkpoint(), {"prompt_token_ids": list(range(1, 12))}
    adapters = [LoRARequest("tuned", 1, tiny_adapter(model)), None]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, prompt_logprobs=1)
    with LLM(model, device="cpu", deterministic=True, enable_lora=True) as llm:
        results = [llm.generate(prompt, params, lora_request=each, use_tqdm=False)[0] for each in adapters]
        results += llm.generate([prompt] * 2, params, lora_request=adapters, use_tqdm=False)
    seen = [(result.prompt_logprobs, result.outputs[0].logprobs) for result in results]
    assert seen[:2] == seen[2:] and seen[0] != seen[1]


def test_the_kernels_refuse_a_borrowed_model():
    pytest.importorskip("triton")
    with pytest.raises(ConfigError, match=r"transformers' code.*ops='torch'"):
        Core(EngineArgs(specimen("olmo 2"), ops="triton", deterministic=True))
