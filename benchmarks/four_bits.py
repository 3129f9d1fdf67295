"""Time the four products of a Llama-3.1-8B layer in 4 bits and in bfloat16. The chapter on 4 bits draws the result.

PYTHONPATH=.:nbs python benchmarks/four_bits.py nbs/data/four_bits.json
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from record import record
from torch import Tensor
from triton.testing import do_bench_cudagraph

from engine.ops.backends import current_card
from engine.ops.int4 import Packed, linear4, pack_grids
from engine.ops.matvec import matvec

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # outputs and inputs
LAYERS = 2  # taken in turn, so that none stays in the card's cache
random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def packed(outputs: int, inputs: int) -> Packed:
    words = torch.randint(-(2**15), 2**15, (outputs, inputs // 4), dtype=torch.int16, device="cuda")
    scales = torch.full((outputs, inputs // 128), 0.003, device="cuda")
    return Packed(words, pack_grids(scales, torch.full_like(scales, 8)))


def plain(x: Tensor, matrix: Tensor) -> Tensor:
    return matvec(x, matrix)[0] if len(x) == 1 else torch.nn.functional.linear(x, matrix)


def microseconds(product: Callable[[Tensor, Any], Tensor], vectors: list[Tensor], matrices: list[Any]) -> float:
    def layers() -> None:
        for x, matrix in zip(vectors * LAYERS, matrices, strict=True):
            product(x, matrix)

    torch.cuda.synchronize()  # the timer uses a stream of its own
    return round(1e3 * do_bench_cudagraph(layers, rep=5, return_mode="median") / LAYERS, 1)


def layer() -> Iterator[dict[str, Any]]:
    wide, narrow = [0.02 * random(shape) for shape in SHAPES * LAYERS], [packed(*shape) for shape in SHAPES * LAYERS]
    in_four_bits = partial(linear4, bias=None, card=current_card())
    for tokens in (2**n for n in range(14)):
        vectors = [random(tokens, inputs) for _, inputs in SHAPES]
        times = {"bfloat16_us": microseconds(plain, vectors, wide)}
        yield {"tokens": tokens, **times, "four_bits_us": microseconds(in_four_bits, vectors, narrow)}


if __name__ == "__main__":
    record(sys.argv[1], {"layer": list(layer())})
