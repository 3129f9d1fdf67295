"""Time deploys and switches of many models on one card, through the real worker, and weigh a parked model.

PYTHONPATH=. python benchmarks/switch.py /dev/shm/llama-3.1-8b --models 20 --switches 100 --out nbs/data/switch.json

Only the folder's config.json is read. The entries have random weights from two seeds, so the host holds two images.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import count, cycle, islice
from pathlib import Path

import torch
from record import record

from engine.async_llm import Command
from engine.pool import weights
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig
from engine.pool.messages import Order
from engine.pool.residency import DeviceStage
from engine.pool.worker import Worker
from engine.requests import Request

PROMPT, NUMBERS = random.Random(0).choices(range(300, 30_000), k=128), count()
Row = dict[str, object]


def request(tokens: int) -> Request:
    """The same prompt every time, salted so that it is computed every time."""
    name = str(next(NUMBERS))
    return Request(name, PROMPT, tokens, cache_salt=name)


def ask(worker: Worker, models: list[str], tokens: int) -> tuple[dict[str, list[int]], dict[str, list[float]]]:
    """Send each model a request. Return its tokens, and the seconds until each came."""
    outputs, times, start = defaultdict(list), defaultdict(list), time.perf_counter()
    worker.obey(Order(commands={model: Command(add=[request(tokens)]) for model in models}))
    while worker.busy:
        for model, report in worker.step().reports.items():
            for update in report.updates:
                assert not update.error, update.error
                outputs[model] += update.tokens
                times[model] += [time.perf_counter() - start] * len(update.tokens)
    return outputs, times


def card_bytes(stage: DeviceStage) -> tuple[int, int]:
    """The card's memory in use: outside the slabs, and in them."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    (free, total), slabs = torch.cuda.mem_get_info(), stage.device.slabs
    return total - free - slabs.used * slabs.slab_bytes, slabs.used * slabs.slab_bytes


def deploy(worker: Worker, entry: ModelEntry) -> Row:
    """The whole time of a deploy, and the longest for which other models could not have had a step."""
    start = time.perf_counter()
    worker.obey(Order(deploy=[entry]))
    stall = time.perf_counter() - start
    while True:
        before, news = time.perf_counter(), worker.step()
        stall = max(stall, time.perf_counter() - before)
        assert not news.failed, news.failed
        if news.deployed:
            return {"model": entry.name, "seconds": round(time.perf_counter() - start, 2), "stall": round(stall, 2)}
        time.sleep(0.005)


def switches(worker: Worker, stage: DeviceStage, names: list[str], number: int) -> Row:
    """One request at a time, always for a parked model. Models of one seed must agree, and the others must not."""
    times, loads, outputs = [], [], defaultdict(set)
    for model in islice(cycle(names), number):
        stage.park(model)  # it is parked already, unless all the models fit
        worker.turns.loader.look()
        tokens, seconds = ask(worker, [model], 4)
        times.append(seconds[model][0])
        loads.append(stage.load_seconds(model))
        outputs[stage.core(model).args.seed].add(tuple(tokens[model]))
    figures = {"median": statistics.median(times), "worst": max(times), "load": statistics.median(loads)}
    unchanged = all(len(seen) == 1 for seen in outputs.values()) and outputs[0] != outputs[1]
    return {"switches": number, **{name: round(value, 3) for name, value in figures.items()}, "unchanged": unchanged}


def beside_a_load(stage: DeviceStage, running: str, loaded: str) -> Row:
    """The decode steps of one model, alone and then while another is prefetched."""
    victims = [name for name in stage.guests if name not in (running, loaded)]
    stage.fetch(running, victims)
    stage.core(running).add(asked := request(2000))

    def step() -> float:
        start = time.perf_counter()
        stage.run(running, victims)
        return time.perf_counter() - start

    stage.park(loaded)
    alone, start = [step() for _ in range(24)][8:], time.perf_counter()
    assert stage.fetch(loaded, victims)
    fetch, beside = time.perf_counter() - start, [step()]
    while stage.state(loaded) == "loading":
        beside.append(step())
    stage.core(running).abort(asked.id)
    stage.settle(running)
    figures = {"alone": statistics.mean(alone), "beside": statistics.mean(beside), "longest": max(beside)}
    figures |= {"fetch": fetch, "load": stage.load_seconds(loaded)}
    return {"piece_mib": weights.PIECE >> 20, **{f"{name}_ms": round(1e3 * at, 1) for name, at in figures.items()}}


def measure(stage: DeviceStage, config: PoolConfig, number: int) -> dict[str, list[Row]]:
    """Every figure, each printed as it comes."""
    worker, names, figures = Worker(stage, config), [entry.name for entry in config.models], defaultdict(list)

    def note(table: str, row: Row) -> None:
        print(table, json.dumps(row), flush=True)
        figures[table].append(row)

    for entry in config.models:
        note("deploys", deploy(worker, entry))
        gc.freeze()  # as an engine's loop does
        if entry is config.models[1]:
            two = card_bytes(stage)[0]
    deployed = card_bytes(stage)[0]
    _, times = ask(worker, names, 32)
    late = sum(at > 10 + 0.1 * k for model in names for k, at in enumerate(times[model]))
    note("together", {"models": len(names), "seconds": round(max(map(max, times.values())), 1), "late_tokens": late})
    before = card_bytes(stage)[0]
    note("switches", switches(worker, stage, names, number))
    after, parked = card_bytes(stage)[0], [guest for guest in stage.guests.values() if guest.away]
    slabs = sum(arena.mapped for guest in parked for arena in guest.arenas)
    owned = sum(arena.mapped for guest in stage.guests.values() for arena in guest.region.arenas)
    leaked = after - before + (stage.device.slabs.used - owned) * stage.device.slabs.slab_bytes
    each = (deployed - two) / (len(names) - 2) + (before - deployed) / len(names)
    memory = {"parked_mb": each, "leaked_mb": leaked}
    note("memory", {name: round(size / 1e6, 1) for name, size in memory.items()} | {"slabs_besides_pages": slabs})
    usual = weights.PIECE
    for weights.PIECE in (usual // 4, usual):
        note("prefetch", beside_a_load(stage, *names[:2]))
    weights.PIECE = usual
    return figures


def pool_of(model: str, models: int) -> PoolConfig:
    entries = tuple(ModelEntry(f"m{n}", model, options={"seed": n % 2}) for n in range(models))
    return PoolConfig(ServerConfig(dummy_weights=True), entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--models", type=int, default=20, choices=range(3, 1000), metavar="3 or more")
    parser.add_argument("--switches", type=int, default=100)
    parser.add_argument("--out", help="a JSON file for the figures")
    args = parser.parse_args()
    config = pool_of(args.model, args.models)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        stage = DeviceStage(config, "cuda:0", Path(folder))
        figures = measure(stage, config, args.switches)
        stage.close()
    if args.out:
        record(args.out, figures)


if __name__ == "__main__":
    main()
