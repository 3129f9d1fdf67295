"""Serve a crowd on a cache that is too small, and compare every log-probability with transformers'."""

import random
from contextlib import closing

import pytest
import torch

from book.tiny import oracle
from book.workloads import Job, drive
from engine.config import EngineArgs, Limits, load_model_config
from engine.core import Core
from engine.kvcache.pages import LayerGroup
from engine.requests import Request

CONTEXT, BUDGET = 160, 32


def crowd():
    """Prompts longer than any tiny model's window, some with prefixes in common, and short ones that outgrow it."""
    rng = random.Random(0)
    stem, *others = ([rng.randrange(1, 256) for _ in range(length)] for length in (97, 1, 9, 14))
    prompts = [stem, [*stem[:90], 5], *others, stem[::-1]]
    options = [{}, {}, {}, {}, {}, {"prompt_logprobs": 0}]
    return [
        Request(str(i), prompt, max_tokens=50 if len(prompt) < 20 else 20, logprobs=0, **more)
        for i, (prompt, more) in enumerate(zip(prompts, options, strict=True))
    ]


def plain_oracle(folder, dtype=torch.float32):
    """transformers with its attention spelt out, since its fast kind leaves out a cap on the scores."""
    model = oracle(folder, dtype).requires_grad_(False)
    model.set_attn_implementation("eager")
    return model


def expected_scores(reference, request, outcome):
    """The oracle's log-probabilities after each token of a request, and those of the tokens that did come."""
    tokens = torch.tensor([*request.prompt, *outcome.tokens], device=reference.device)
    rows = reference(tokens[None, :-1], use_cache=False).logits[0].float().log_softmax(-1)
    return rows, rows.gather(1, tokens[1:, None])[:, 0]


def assert_equals_transformers(folder, reference=None, **options):
    """Every answer is the oracle's, although requests shared prefixes and were preempted."""
    options = {"device": "cpu", "max_model_len": CONTEXT, "max_num_batched_tokens": BUDGET} | options
    group, limits = LayerGroup.of(load_model_config(EngineArgs(folder, **options))), Limits(BUDGET, 8, CONTEXT)
    pages = next(n for n in range(group.tables, 999) if group.longest(n, limits) == CONTEXT)
    requests, reference = crowd(), reference or plain_oracle(folder)
    with closing(Core(EngineArgs(folder, num_gpu_blocks_override=pages, **options))) as core:
        outcomes = drive(core, [Job(request) for request in requests])
        stats = core.stats()
    for request in requests:
        outcome, start = outcomes[request.id], len(request.prompt) - 1
        rows, scores = expected_scores(reference, request, outcome)
        assert len(outcome.tokens) == request.max_tokens
        assert outcome.tokens == rows[start:].argmax(-1).tolist(), "other tokens"
        ours = [score.logprob for score in [*outcome.prompt_scores, *outcome.scores]]
        theirs = scores[start if request.prompt_logprobs is None else 0 :].tolist()
        assert ours == pytest.approx(theirs, abs=3e-4), "other log-probabilities"
    assert stats.preemptions and stats.pages_used == 0
    assert bool(stats.cached_tokens) == options.get("enable_prefix_caching", True)
