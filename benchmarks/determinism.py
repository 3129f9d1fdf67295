"""Send one request 200 times under varying load, with `deterministic` and without, and count the distinct outputs.

Then time the deterministic kernels beside the usual ones. The weights are random, so MODEL needs only its config.json.

PYTHONPATH=.:nbs python benchmarks/determinism.py MODEL nbs/data/determinism.json
"""

import json
import sys
from contextlib import closing
from functools import partial
from random import Random

from per_kernel import DIM, HEADS, HIDDEN, INNER, KV_HEADS, Rows, microseconds, ours, random, step
from record import record
from torch import Tensor

from book.sameness import bits, under_load
from engine.config import EngineArgs
from engine.core import Core
from engine.ops.exact import ExactOps
from engine.ops.reference import Ops
from engine.requests import Request

RUNS, TOKENS = 200, 48
exact = ExactOps()


def repeats(model: str) -> Rows:
    request = Request("", Random(0).choices(range(300, 2000), k=200), TOKENS, logprobs=1)
    for deterministic in (False, True):
        args = EngineArgs(model, load_format="dummy", max_model_len=16384, deterministic=deterministic)
        with closing(Core(args)) as core:
            runs = under_load(core, request, RUNS)
        row = {
            "deterministic": deterministic,
            "runs": len(runs),
            "outputs": len(set(map(bits, runs))),
            "texts": len({tuple(run.tokens) for run in runs}),
            "from_cache": sum(run.cached_tokens > 0 for run in runs),
        }
        print(json.dumps(row), flush=True)
        yield row | {
            "outputs_by_token": [len({repr(run.scores[:end]) for run in runs}) for end in range(1, TOKENS + 1)],
            "texts_by_token": [len({tuple(run.tokens[:end]) for run in runs}) for end in range(1, TOKENS + 1)],
        }


def products() -> Rows:
    shapes = [((HEADS + 2 * KV_HEADS) * DIM, HIDDEN), (HIDDEN, HEADS * DIM), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
    matrices = [random(shape) for shape in shapes]
    for tokens in (1, 16, 64, 128, 256, 512, 2048, 8192):
        pairs = [(random(tokens, matrix.shape[1]), matrix) for matrix in matrices]
        usual, same = (partial(layer, ops, pairs) for ops in (ours, exact))
        yield {"tokens": tokens, "usual_us": microseconds(usual), "exact_us": microseconds(same)}


def layer(ops: Ops, pairs: list[tuple[Tensor, Tensor]]) -> None:
    for x, matrix in pairs:
        ops.linear(x, matrix)


def decode() -> Rows:
    for requests in (1, 2, 4, 8, 16, 32, 64):
        batch, cache = step([(4095, 1)] * requests)
        args = random(requests, HEADS, DIM), cache, batch, DIM**-0.5
        usual, same = (microseconds(ops.attention, *args) for ops in (ours, exact))
        yield {"requests": requests, "context": 4096, "usual_us": usual, "exact_us": same}


if __name__ == "__main__":
    model, path = sys.argv[1:]
    record(path, {"repeats": list(repeats(model)), "products": list(products()), "decode": list(decode())})
