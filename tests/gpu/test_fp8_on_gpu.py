"""FP8 on the card: the kernels and the library against the reference, and the engine inside CUDA graphs."""

import pytest
import torch

from book.batches import relative_error
from book.fp8 import random_matrix
from book.published import by_transformers
from book.sameness import alone_and_crowded, scored_requests, unequal
from book.tiny import tiny_checkpoint
from engine import LLM, SamplingParams
from engine.model.experts import mix_in_torch, route, route_in_triton
from engine.model.fp8 import product
from engine.ops import fp8, reference
from engine.ops.backends import current_card

FORMS = {"rows": (0, None), "groups": (128, None), "rows, on an A100": (0, (8, 0))}


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


@pytest.fixture(params=FORMS)
def make(request, monkeypatch):
    torch.manual_seed(0)
    group, generation = FORMS[request.param]
    if generation:
        monkeypatch.setattr(fp8, "generation", lambda device: generation)
    rounds = fp8.generation(torch.device("cuda")) >= (8, 9)
    return lambda *shape: random_matrix(*shape, group=group, rounds_inputs=rounds, device="cuda")


@pytest.mark.parametrize(("tokens", "dtype"), [*((n, torch.bfloat16) for n in (3, 20, 50, 1100)), (70, torch.float16)])
def test_products(make, tokens, dtype):
    matrix, x, bias = make(1040, 4096), random(tokens, 4096, dtype=dtype), random(1040, dtype=dtype)
    ours = fp8.multiply(fp8.prepare(x, matrix), matrix, bias, current_card())
    assert relative_error(ours, product(x, matrix, bias)) < 0.008


@pytest.mark.parametrize("tokens", [16, 64, 300])
def test_products_that_keep_the_whole_card_busy(make, tokens):
    """A race between the matrix units and the loop shows only when programs compete."""
    matrix, x = make(28672, 4096), random(tokens, 4096)
    ours = fp8.multiply(fp8.prepare(x, matrix), matrix, None, current_card())
    assert relative_error(ours, product(x, matrix)) < 0.008


def test_one_token(make):
    matrix, x, residual, gains = make(1040, 4096), random(1, 4096), random(1, 4096), random(4096)
    normed, total = reference.add_rmsnorm(x.float(), residual.float(), gains.float(), 1e-5)
    ours, summed = fp8.scaled_matvec(x, matrix, residual=residual, gains=gains, eps=1e-5, gated=True)
    assert relative_error(ours, reference.swiglu(normed @ matrix.widened().T)) < 0.005
    assert relative_error(summed, total) < 0.005


@pytest.mark.parametrize("tokens", [5, 1100])
def test_experts(make, tokens):
    x, scores, stacks = random(tokens, 1024), random(tokens, 8).float(), (make(8, 768, 1024), make(8, 1024, 384))
    scores += torch.arange(8, device="cuda") * 1e-5  # no ties
    ours = fp8.scaled_mix(x, route_in_triton(scores, 2, True), *stacks, current_card())
    assert relative_error(ours, mix_in_torch(x, *route(scores, 2, True), *stacks, product)) < 0.025


@pytest.mark.parametrize("published", [False, True])
def test_the_engine_loses_no_more_than_the_reference(published):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [1]}
    plain = tiny_checkpoint("qwen3_moe", **experts, initializer_range=0.1)
    folder, options = (by_transformers(plain, (32, 32)), {}) if published else (plain, {"quantization": "fp8"})
    with LLM(folder, dtype="bfloat16", max_num_batched_tokens=32, max_num_seqs=2, **options) as llm:
        assert llm.llm_engine.core.loop.runner.graphs.recorded
        asked = [{"prompt_token_ids": list(range(start, start + 50))} for start in (1, 100)]
        params = [SamplingParams(seed=0, max_tokens=count, ignore_eos=True, logprobs=0) for count in (200, 100)]
        result = llm.generate(asked, params, use_tqdm=False)[0]  # half of it in company, and half alone
    output = result.outputs[0]
    ours = torch.tensor([entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)])

    def scores(model, **more):
        tokens = result.prompt_token_ids + output.token_ids
        with LLM(model, dtype="float32", device="cpu", **more) as llm:
            params = SamplingParams(max_tokens=1, prompt_logprobs=0)
            (scored,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        return torch.tensor([scored.prompt_logprobs[i][tokens[i]].logprob for i in range(50, len(tokens))])

    truth = scores(plain)
    error, allowed = (ours - truth).abs(), (scores(folder, **options) - truth).abs().mean()
    assert max(error[:100].mean(), error[100:].mean()) < 1.5 * allowed


def test_deterministic():
    options = {"quantization": "fp8", "deterministic": True, "dtype": "bfloat16", "enforce_eager": True}
    alone, crowded, _ = alone_and_crowded(tiny_checkpoint(), scored_requests(12), **options)
    assert not unequal(alone, crowded)
