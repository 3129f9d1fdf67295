"""Simulate a catalogue of 100 models on pools of several sizes, by the cost model. It needs no GPU.

PYTHONPATH=.:nbs python benchmarks/catalogue.py nbs/data/catalogue.json
"""

import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from book.catalogue import write_llama
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig
from engine.pool.planner import Sizing, simulate, sparse_trace
from engine.pool.profiles import planning_profiles

BILLIONS = [8] * 60 + [14] * 30 + [32] * 10
REQUESTS_A_SECOND, SECONDS, GPUS = 10, 120, (4, 6, 8, 16)


def main(path: str) -> None:
    sizes = random.Random(0).sample(BILLIONS, len(BILLIONS))
    shares = {f"model-{k}": 1 / k for k in range(1, len(sizes) + 1)}
    trace = sparse_trace({name: REQUESTS_A_SECOND * s / sum(shares.values()) for name, s in shares.items()}, SECONDS)
    with TemporaryDirectory() as folder:
        shape = write_llama(Path(folder))
        models = tuple(ModelEntry(name, shape, size * 1e9 / 2**30) for name, size in zip(shares, sizes, strict=True))
        config = PoolConfig(ServerConfig(memory_utilization=0.9), models, profiles=folder)
        profiles = planning_profiles(config, "H100")
    sizing = Sizing("H100", len(models), 0.9, {})
    for gpus in GPUS:
        outcome = simulate(config, trace, gpus=gpus, profiles=profiles)
        sizing.tried[gpus] = round(outcome.attainment, 4)
        print(gpus, outcome.describe().replace("\n", " "), flush=True)
    sizing.save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
