"""Small pools on a small device, a driver that switches between their models, and pictures of both."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from book.style import GREY, PALE, PALETTE
from book.workloads import Outcome
from engine.config import load_model_config
from engine.device import Device
from engine.model.layers import Kit
from engine.ops.reference import TorchOps
from engine.pool.config import GIB, DeviceEntry, ModelEntry, PoolConfig, ServerConfig
from engine.pool.parking import SharedSlabs
from engine.pool.residency import DeviceStage, needs_of
from engine.pool.weights import find_source
from engine.requests import Request


def small_pool(paths: Mapping[str, str], options: dict[str, Any] | None = None, **server: Any) -> PoolConfig:
    """One engine, on the CPU unless told otherwise, with a model for each name."""
    settings = ServerConfig(**{"num_engines": 1, "device": "cpu", "cpu_slab_size_bytes": 1 << 20} | server)
    return PoolConfig(settings, tuple(ModelEntry(name, path, options=options or {}) for name, path in paths.items()))


def room_for(config: PoolConfig, models: int = 1, cache: int | None = None) -> PoolConfig:
    """The same pool, on a device that holds only so many of its models, and `cache` bytes of pages beside them.

    Without `cache` the device is as large as it can be. If the models differ much, two small ones may fit in the
    place of a large one.
    """
    device, needs = Device(config.server.device), []
    for entry in config.models:
        shape = load_model_config(args := config.engine_args(entry))
        dtype = device.choose_dtype(args.dtype, shape.dtype)
        size = find_source(args, Kit(shape, TorchOps()), dtype, device).size
        needs.append(needs_of(args, shape, dtype, size, device.is_gpu))
    limit = activations = max(each.activations for each in needs)
    for _ in range(3):  # the size of a slab depends on the limit
        slabs = SharedSlabs(device.torch, limit)
        sizes = sorted(sum(map(slabs.slabs_for, each.arenas)) for each in needs)
        held = sum(sizes[-models:]) + slabs.slabs_for(cache or 16 * max(each.arenas[-1] for each in needs))
        if cache is None:
            held = max(held, sum(sizes[: models + 1]) - math.ceil(0.1 * sizes[0]))
        limit = activations + held * slabs.slab_bytes + 1
    name = "NVIDIA" if device.is_gpu else "cpu"
    return replace(config, devices=(DeviceEntry(name, limit / GIB / config.server.memory_utilization),))


def take_turns(
    stage: DeviceStage, requests: Mapping[str, Sequence[Request]], outcomes: dict[str, Outcome], steps: int = 3
) -> Iterator[str]:
    """Give the busy models `steps` steps each in turn, fetching the next if there is room. Pause after each turn."""
    for model, asked in requests.items():
        for request in asked:
            outcomes[request.id] = Outcome()
            stage.core(model).add(request)
    while busy := [model for model in stage.guests if stage.core(model).busy]:
        for model, following in zip(busy, busy[1:] + busy[:1], strict=True):
            others = [other for other in stage.guests if other != model]
            assert stage.fetch(model, others), f"no room for {model}"
            updates = stage.run(model, others)
            stage.fetch(following, [other for other in others if other != following])
            updates += [update for _ in range(steps - 1) for update in stage.run(model, others)]
            for update in updates + stage.settle(model):
                outcomes[update.request_id].absorb(update)
            yield model


def serve(stage: DeviceStage, requests: Mapping[str, Sequence[Request]], steps: int = 3) -> dict[str, Outcome]:
    """Take turns until every request has ended."""
    outcomes: dict[str, Outcome] = {}
    for _ in take_turns(stage, requests, outcomes, steps):
        pass
    return outcomes


def holdings(stage: DeviceStage) -> dict[str, tuple[int, int]]:
    """For each model, its slabs on the device: those that hold no pages, and those that do."""
    guests = sorted(stage.guests.items())
    return {name: (sum(arena.mapped for arena in guest.arenas), guest.cache.arena.mapped) for name, guest in guests}


def draw_holdings(moments: Sequence[tuple[str, Mapping[str, tuple[int, int]]]], capacity: int) -> None:
    """A column for each moment, in which the models' slabs are stacked."""
    _, ax = plt.subplots(figsize=(7.5, 2.8))
    names = list(moments[0][1])
    for x, (_, held) in enumerate(moments):
        ax.bar(x, capacity, 0.86, color=PALE)
        bottom = 0
        for kind, alpha in enumerate((1.0, 0.45)):
            for name, color in zip(names, PALETTE, strict=False):
                ax.bar(x, held[name][kind], 0.86, bottom, color=color, alpha=alpha, ec="white", lw=0.4)
                bottom += held[name][kind]
    ax.set_xticks(range(len(moments)), [label for label, _ in moments])
    ax.set(xlabel="whose turn has just ended", ylabel="slabs", xlim=(-0.6, len(moments) - 0.4))
    key = [Patch(fc=color, label=name) for name, color in zip(names, PALETTE, strict=False)]
    key += [Patch(fc=GREY, alpha=0.6, label="paler: its pages"), Patch(fc=PALE, label="free")]
    ax.legend(handles=key, loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()
