"""Time one layer's attention over a KV cache of 16 bits and of 8, at Llama-3.1-8B's sizes.

PYTHONPATH=.:nbs python benchmarks/fp8_cache.py nbs/data/fp8_cache.json
"""

import sys

import torch
from per_kernel import DIM, HEADS, Rows, microseconds, ours, random, step
from record import record


def both(chunks: list[tuple[int, int]]) -> dict[str, float]:
    batch, cache = step(chunks)
    queries, caches = random(len(batch.rows), HEADS, DIM), {"bf16_us": cache, "fp8_us": cache.to(torch.float8_e4m3fn)}
    return {name: microseconds(ours.attention, queries, each, batch, DIM**-0.5) for name, each in caches.items()}


def decode() -> Rows:
    for requests in (1, 4, 16, 64):
        yield {"requests": requests, "context": 8192, **both([(8191, 1)] * requests)}


def prefill() -> Rows:
    for tokens in (1024, 2048, 4096, 8192):
        yield {"tokens": tokens, **both([(0, tokens)])}


if __name__ == "__main__":
    record(sys.argv[1], {"decode": list(decode()), "prefill": list(prefill())})
