"""Time a block's four products, with its norms and its gate, for a few tokens: by cuBLAS, and by our kernel.

PYTHONPATH=.:nbs python benchmarks/few_tokens.py nbs/data/few_tokens.json
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from per_kernel import Rows, microseconds, ours, random
from record import record
from torch import Tensor

from engine.ops.few import few_product
from engine.ops.kernels import add_rmsnorm, swiglu

EPS, FRESH_BYTES = 1e-5, 200e6  # we take turns among this many bytes of weights, so none stay in the card's cache


def by_cublas(block: Sequence[Tensor], *given: Tensor) -> None:
    (qkv, out, gate_up, down), (x, mixed, residual, gains) = block, given
    F.linear(add_rmsnorm(x, residual, gains, EPS)[0], qkv)
    F.linear(swiglu(F.linear(add_rmsnorm(F.linear(mixed, out), residual, gains, EPS)[0], gate_up)), down)


def by_few(block: Sequence[Tensor], *given: Tensor) -> None:
    (qkv, out, gate_up, down), (x, mixed, residual, gains) = block, given
    few_product(add_rmsnorm(x, residual, gains, EPS)[0], qkv, None, ours.card)
    x, _ = add_rmsnorm(few_product(mixed, out, None, ours.card), residual, gains, EPS)
    few_product(few_product(x, gate_up, None, ours.card, gated=True), down, None, ours.card)


def through(way: Callable[..., None], blocks: Sequence[Sequence[Any]], *given: Tensor) -> None:
    for block in blocks:
        way(block, *given)


def blocks() -> Rows:
    """Llama 3.1 8B's proportions, at several widths."""
    for hidden in (1024, 2048, 3072, 4096, 5120, 8192):
        inner = hidden * 7 // 2
        shapes = (hidden * 3 // 2, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
        size = sum(2 * rows * columns for rows, columns in shapes)
        weights = [[random(shape) * shape[1] ** -0.5 for shape in shapes] for _ in range(1 + int(FRESH_BYTES / size))]
        for tokens in (2, 16):
            given = *(random(tokens, hidden) for _ in range(3)), random(hidden)
            ways = {"cublas_us": by_cublas, "few_us": by_few}
            times = {
                key: round(microseconds(through, way, weights, *given) / len(weights), 1) for key, way in ways.items()
            }
            yield {"hidden": hidden, "tokens": tokens, "bytes": size, **times}


if __name__ == "__main__":
    record(sys.argv[1], {"blocks": list(blocks())})
