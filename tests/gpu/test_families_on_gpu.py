"""Each family on Triton kernels and CUDA graphs, against transformers."""

from contextlib import closing

import pytest
import torch
from comparing import assert_equals_transformers, crowd, expected_scores, plain_oracle

from book.workloads import Job, drive
from book.zoo import OWN, specimen
from engine.config import EngineArgs
from engine.core import Core

SMALL = {"device": "cuda", "max_num_seqs": 4}


@pytest.mark.parametrize("name", [*OWN, "olmo 2", "granite", "gpt-neox", "starcoder2", "cohere", "olmoe"])
def test_bfloat16_is_as_accurate_as_transformers(name):
    """Over 210 tokens, the mean error from float32 is at most twice that of transformers' own bfloat16."""
    folder, requests = specimen(name), crowd()
    args = EngineArgs(folder, dtype="bfloat16", max_model_len=160, max_num_batched_tokens=32, **SMALL)
    with closing(Core(args)) as core:
        outcomes = drive(core, [Job(request) for request in requests])
        assert type(core.loop.runner.model.ops).__name__ == "FastOps"
        assert bool(core.loop.runner.graphs.recorded) == (name != "olmoe")
    ours = torch.tensor([score.logprob for request in requests for score in outcomes[request.id].scores])
    truth, theirs = (
        torch.cat([expected_scores(model, r, outcomes[r.id])[1][-r.max_tokens :] for r in requests]).cpu()
        for model in (plain_oracle(folder, dtype).to(args.device) for dtype in (torch.float32, torch.bfloat16))
    )
    error, allowed = (ours - truth).abs().mean(), (theirs - truth).abs().mean()
    print(f"\n{name}: mean error {error:.4f}; transformers in bfloat16: {allowed:.4f}")
    assert error <= 2 * allowed


@pytest.mark.parametrize("name", ["gemma 2", "gemma 3", "phi-4-mini", "starcoder2"])
def test_float32_equals_transformers_through_the_cache_and_preemption(name):
    assert_equals_transformers(specimen(name), dtype="float32", **SMALL)
