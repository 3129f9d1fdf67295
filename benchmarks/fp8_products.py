"""Time a block's four products, with its norms and its gate, in bfloat16 and in FP8.

PYTHONPATH=.:nbs python benchmarks/fp8_products.py nbs/data/fp8_products.json
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from few_tokens import EPS, FRESH_BYTES, by_cublas, by_few, through
from per_kernel import Rows, microseconds, random
from record import record
from torch import Tensor

from book.fp8 import random_matrix
from book.shapes import LLAMA_8B, QWEN_06B
from engine.model.fp8 import Matrix
from engine.ops.few import FEW, suits
from engine.ops.fp8 import multiply, prepare, scaled_matvec
from engine.ops.matvec import matvec

MODELS = {"Llama-3.1-8B": LLAMA_8B, "Qwen3-0.6B": QWEN_06B}


def lone(product: Callable[..., tuple[Tensor, Tensor]], block: Sequence[Any], *given: Tensor) -> None:
    (qkv, out, gate_up, down), (x, mixed, residual, gains) = block, given
    product(x, qkv, residual=residual, gains=gains, eps=EPS)
    x, _ = product(mixed, out)
    product(product(x, gate_up, residual=residual, gains=gains, eps=EPS, gated=True)[0], down)


def wide(block: Sequence[Tensor], *given: Tensor) -> None:
    if (tokens := len(given[0])) == 1:
        return lone(matvec, block, *given)
    (by_few if tokens <= FEW and suits(block) else by_cublas)(block, *given)


def narrow(block: Sequence[Matrix], *given: Tensor) -> None:
    (qkv, out, gate_up, down), (x, mixed, residual, gains) = block, given
    if len(x) == 1:
        return lone(scaled_matvec, block, *given)
    multiply(prepare(x, qkv, residual, gains, EPS), qkv)
    x = multiply(prepare(multiply(prepare(mixed, out), out), gate_up, residual, gains, EPS), gate_up)
    multiply(prepare(x, down, gated=True), down)


def products() -> Rows:
    for name, model in MODELS.items():
        hidden, inner, mixed = model.hidden_size, model.intermediate_size, model.heads * model.head_dim
        qkv = mixed + 2 * model.kv_heads * model.head_dim
        shapes = (qkv, hidden), (hidden, mixed), (2 * inner, hidden), (hidden, inner)
        count = 1 + int(FRESH_BYTES / model.layer_parameters)
        rows, groups = (
            [[random_matrix(*shape, group=group, device="cuda") for shape in shapes] for _ in range(count)]
            for group in (0, 128)
        )
        plain = [[matrix.widened().to(torch.bfloat16) for matrix in block] for block in rows]
        ways = {"bf16_us": (wide, plain), "fp8_us": (narrow, rows), "fp8_groups_us": (narrow, groups)}
        for tokens in (1, 4, 16, 64, 256, 1024, 8192):
            given = random(tokens, hidden), random(tokens, mixed), random(tokens, hidden), random(hidden)
            times = {key: round(microseconds(through, *way, *given) / count, 1) for key, way in ways.items()}
            yield {"model": name, "tokens": tokens, **times}


if __name__ == "__main__":
    record(sys.argv[1], {"products": list(products())})
