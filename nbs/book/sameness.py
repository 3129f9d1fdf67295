"""Ways to compute one thing in different company, and to count the results that are not the same to the bit."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from random import Random
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from book.workloads import Job, Outcome, alone, drive, random_requests, stagger
from engine.config import EngineArgs
from engine.core import Core
from engine.ops.reference import Batch, plan_tiles
from engine.requests import Request, Stats

CONTEXT = 128


@contextmanager
def matrix_units() -> Iterator[None]:
    """Make the interpreter's `tl.dot` add as a card does, 16 terms at a time. numpy's order depends on the row."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder: Any, a: Any, b: Any, start: Any, *options: Any) -> Any:
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), start.data
        for first in range(0, len(right), 16):
            total = (total + left[:, first : first + 16] @ right[first : first + 16]).astype(np.float32)
        return TensorHandle(total, start.dtype.scalar)

    with patch.object(InterpreterBuilder, "create_dot", dot):
        yield


def bits(outcome: Outcome) -> str:
    """All the numbers that a request got, as text. A float's repr tells it from every other."""
    assert outcome.finish_reason in ("stop", "length"), outcome.error
    return repr((outcome.tokens, outcome.scores, outcome.prompt_scores))


def scored_requests(number: int, vocab_size: int = 512, context: int = CONTEXT, seed: int = 1) -> list[Request]:
    """Random requests that all ask for log-probabilities, and of which every fourth asks for its prompt's too."""
    requests = random_requests(seed, number, vocab_size, context)
    return [
        replace(request, logprobs=index % 4, prompt_logprobs=None if index % 4 else 2)
        for index, request in enumerate(requests)
    ]


def alone_and_crowded(
    model: str, requests: list[Request], pages: int = 9, budget: int = 23, **options: Any
) -> tuple[dict[str, Outcome], dict[str, Outcome], Stats]:
    """What each request gets alone, cold and in one chunk; and what it gets in a crowd with too little memory."""
    args = EngineArgs(model, **{"max_model_len": CONTEXT, "max_num_seqs": 8} | options)
    with closing(Core(replace(args, enable_prefix_caching=False, num_gpu_blocks_override=256))) as core:
        expected = alone(core, requests)
    with closing(Core(replace(args, max_num_batched_tokens=budget, num_gpu_blocks_override=pages))) as core:
        return expected, drive(core, stagger(0, requests)), core.stats()


def under_load(core: Core, request: Request, runs: int) -> list[Outcome]:
    """What copies of one request get, when they come in bursts among strangers. Every other one finds a cold cache."""
    rng, jobs, now, vocabulary = Random(0), [], 0, range(core.model_config.vocab_size)
    for run in range(runs):
        now += rng.choice([0, 0, 0, 1, 1, 4])
        stranger = rng.choices(vocabulary, k=rng.randint(1, 2 * len(request.prompt)))
        jobs.append(Job(Request(f"stranger {run}", stranger, rng.randint(1, 2 * request.max_tokens)), now))
        jobs.append(Job(replace(request, id=str(run), cache_salt=str(run) if run % 2 else None), now))
        now += 2 * request.max_tokens * (run % 100 == 0)  # a quiet spell, in which it runs nearly alone
    outcomes = drive(core, jobs)
    return [outcomes[str(run)] for run in range(runs)]


def unequal(first: dict[str, Outcome], second: dict[str, Outcome]) -> list[str]:
    """The requests for which two runs differ in any bit."""
    return [name for name in first if bits(first[name]) != bits(second[name])]


def in_chunks(
    attend: Callable[[Tensor, Batch], Tensor], queries: Tensor, whole: Batch, sizes: list[int], tile_tokens: int
) -> Tensor:
    """Attention over one prompt whose keys are all cached, computed as chunks of these sizes. One of 1 is a decode."""
    chunks = [(sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    narrow, wide = (torch.tensor(tiles).reshape(-1, 2).to(whole.rows) for tiles in plan_tiles(chunks, tile_tokens))
    return attend(queries, replace(whole, narrow=narrow, wide=wide))
