"""The FP8 kernels against the reference, in the interpreter."""

from dataclasses import replace

import pytest
import torch

from book.batches import relative_error
from book.fp8 import mend_interpreter, random_matrix
from book.tiny import tiny_checkpoint
from engine import LLM, SamplingParams
from engine.model.experts import mix_in_torch, route, route_in_triton
from engine.model.fp8 import product
from engine.ops import fp8, reference

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the same checks for a card"),
]


@pytest.fixture(autouse=True)
def seeded():
    mend_interpreter()
    torch.manual_seed(0)


@pytest.mark.parametrize("group", [0, 32])
def test_a_card_without_fp8_widens_the_bytes(monkeypatch, group):
    monkeypatch.setattr(fp8, "generation", lambda device: (8, 0))
    matrix, x = random_matrix(70, 80, group=group), torch.randn(3, 160)
    inner = reference.swiglu(x)
    expected = inner @ matrix.widened().T
    assert relative_error(fp8.multiply(fp8.prepare(x, matrix, gated=True), matrix), expected) < 1e-5
    assert relative_error(fp8.multiply(fp8.prepare(inner.half(), matrix), matrix), expected) < 2e-3
    assert relative_error(fp8.scaled_matvec(inner[:1], matrix)[0], expected[:1]) < 1e-5


def test_more_tokens_than_a_band_holds(monkeypatch):
    monkeypatch.setattr(fp8, "TILINGS", {float("inf"): fp8.Tiling(16, 16, 32, 4, 2)})
    monkeypatch.setattr(fp8, "BAND", 2)
    matrix, x = random_matrix(24, 48), torch.randn(40, 48)
    assert relative_error(fp8.multiply(fp8.prepare(x, matrix), matrix), product(x, matrix)) < 1e-5


@pytest.mark.parametrize("bounds", [(0.002, 0.002), (0, 0.002), (0, 0)])
def test_bounds_hold_and_zeros_stay_finite(bounds):
    matrix, x = replace(random_matrix(16, 64), bounds=torch.tensor(bounds)), torch.randn(3, 64)
    x[1] = 0
    assert relative_error(fp8.multiply(fp8.prepare(x, matrix), matrix), product(x, matrix)) < 1e-5


@pytest.mark.parametrize("rounds_inputs", [True, False])
def test_experts_with_a_scale_for_each_row(rounds_inputs):
    x, scores = torch.randn(5, 48), torch.randn(5, 3)
    stacks = [random_matrix(3, *shape, rounds_inputs=rounds_inputs) for shape in ((64, 48), (48, 32))]
    ours = fp8.scaled_mix(x, route_in_triton(scores, 2, False), *stacks)
    assert relative_error(ours, mix_in_torch(x, *route(scores, 2, False), *stacks, product)) < 1e-5


def test_the_engine_on_the_kernels():
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder, scores = tiny_checkpoint(num_hidden_layers=1, **shape), {}
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    for ops in ("torch", "triton"):
        with LLM(folder, quantization="fp8", ops=ops, device="cpu", dtype="float32") as llm:
            results = llm.generate([{"prompt_token_ids": ids} for ids in ([5, 6, 7], [8, 9])], params, use_tqdm=False)
            assert isinstance(llm.llm_engine.core.loop.runner.model.blocks[0], fp8.Fp8Block) == (ops == "triton")
        scores[ops] = [result.outputs[0].cumulative_logprob for result in results]
    assert scores["triton"] == pytest.approx(scores["torch"], abs=1e-4)
