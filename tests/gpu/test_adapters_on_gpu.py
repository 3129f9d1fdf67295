"""LoRA adapters on the Triton kernels, inside CUDA graphs."""

import random

import pytest
import torch

from book.batches import relative_error
from book.tiny import greedy, tiny_checkpoint
from book.tuned import peft_oracle, tiny_adapter
from engine import LLM, LoRARequest, SamplingParams
from engine.model.lora import Stack, correct_in_torch, correct_in_triton

SMALL = {"max_num_batched_tokens": 100, "max_num_seqs": 7, "enable_lora": True, "max_loras": 2}


@pytest.mark.parametrize(("tokens", "rank"), [(1, 16), (256, 16), (3000, 16), (256, 64), (100, 256)])
def test_every_setting_in_bfloat16_at_a_published_shape(tokens, rank):
    torch.manual_seed(0)
    x, out, a, b = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((tokens, 4096), (tokens, 6144), (8, 3 * rank, 4096), (8, rank, 6144))
    )
    stack, slots = Stack(a / 64, b / rank**0.5, [4096, 1024, 1024]), (torch.arange(tokens).cuda() + 3).int() % 9 - 1
    expected = out.clone()
    correct_in_torch(expected, x, slots, stack)
    correct_in_triton(out, x, slots, stack)
    assert relative_error(out, expected) < 0.01
    assert torch.equal(out[slots < 0], expected[slots < 0])


@pytest.fixture(scope="module")
def tuned():
    model = tiny_checkpoint("llama")
    options = [{"r": 16, "use_rslora": True}, {"r": 4, "target_modules": ["v_proj", "down_proj"]}, {"r": 7}]
    return model, [None, *(tiny_adapter(model, seed, **each) for seed, each in enumerate(options))]


def generate(llm, prompts, paths, **params):
    chosen = [path and LoRARequest("adapter", 1, path) for path in paths]
    asked = [{"prompt_token_ids": ids} for ids in prompts]
    return llm.generate(asked, SamplingParams(ignore_eos=True, **params), lora_request=chosen, use_tqdm=False)


def test_three_adapters_through_two_slots_equal_peft_in_float32(tuned):
    (model, paths), rng = tuned, random.Random(0)
    asked = [[rng.randrange(1, 512) for _ in range(rng.randint(1, 150))] for _ in range(12)]
    with LLM(model, dtype="float32", **SMALL) as llm:
        assert llm.llm_engine.core.loop.runner.graphs.recorded
        results = generate(llm, asked, paths * 3, temperature=0, max_tokens=12)
    references = [peft_oracle(model, path) for path in paths] * 3
    expected = [greedy(reference, ids, 12) for reference, ids in zip(references, asked, strict=True)]
    assert [result.outputs[0].token_ids for result in results] == expected


@torch.no_grad()
def test_bfloat16_is_as_accurate_as_peft(tuned):
    model, paths = tuned
    with LLM(model, dtype="bfloat16", **SMALL) as llm:
        results = generate(llm, [list(range(1, 121))] * 4, paths, seed=0, max_tokens=200, logprobs=0)
    for path, result in zip(paths, results, strict=True):
        output = result.outputs[0]
        ids = torch.tensor(result.prompt_token_ids + output.token_ids).cuda()
        ours = torch.tensor(
            [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
        )
        truth, theirs = (
            peft_oracle(model, path, dtype)
            .cuda()(ids[None])
            .logits[0, 119:-1]
            .float()
            .log_softmax(1)
            .gather(1, ids[120:, None])[:, 0]
            .cpu()
            for dtype in (torch.float32, torch.bfloat16)
        )
        assert (ours - truth).abs().mean() <= 2 * (theirs - truth).abs().mean(), path
