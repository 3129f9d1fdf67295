"""How fast attention reads one layer's keys and values, by the number of layers in a page.

PYTHONPATH=.:nbs python benchmarks/page_sizes.py page_sizes.json
"""

import sys

import torch
from per_kernel import DIM, HEADS, KV_HEADS, Rows, microseconds, ours, random, step
from record import record
from torch import Tensor

from engine.device import Device
from engine.kvcache.pages import LayerGroup
from engine.kvcache.room import KVCache
from engine.ops.reference import Batch

REQUESTS, CONTEXT, LAYERS_READ = 128, 512, 10


def read(queries: Tensor, pages: Tensor, batch: Batch) -> None:
    for layer in range(LAYERS_READ):
        ours.attention(queries, pages[:, layer], batch, DIM**-0.5)


def sizes() -> Rows:
    device, (batch, one_layer) = Device("cuda"), step([(CONTEXT - 1, 1)] * REQUESTS)
    queries, size = random(REQUESTS, HEADS, DIM), LAYERS_READ * REQUESTS * CONTEXT * KV_HEADS * DIM * 4
    for layers in range(28, 43):
        cache = KVCache(LayerGroup(layers, KV_HEADS, DIM), len(one_layer) - 1, torch.bfloat16, device)
        cache.back(cache.pages)
        cache.tensor[:, :LAYERS_READ] = one_layer[:, None]
        yield {
            "layers": layers,
            "terabytes_per_s": round(size / microseconds(read, queries, cache.tensor, batch) / 1e6, 2),
        }
        cache.arena.shrink()


if __name__ == "__main__":
    record(sys.argv[1], {"sizes": list(sizes())})
