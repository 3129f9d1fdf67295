"""Ranks that are threads, which start in no time, and figures for the chapters on split models."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from engine.config import ModelConfig

LLAMA_8B = ModelConfig("LlamaForCausalLM", 128256, 4096, 14336, 32, 32, 8, 128, 131072)


class ThreadPeers:
    """One of some threads that meet at a barrier."""

    def __init__(self, rank: int, table: list[Any], barrier: threading.Barrier) -> None:
        self.rank, self.size, self.table, self.barrier, self.sums = rank, len(table), table, barrier, 0

    def gather(self, x: Tensor) -> Tensor:
        """Every thread's tensor."""
        self.table[self.rank] = x
        self.barrier.wait()
        every = torch.stack(self.table)
        self.barrier.wait()
        return every

    def sum(self, x: Tensor) -> Tensor:
        """Their sum."""
        self.sums += 1
        return self.gather(x).sum(0)


def on_threads(size: int, work: Callable[[ThreadPeers], Any]) -> list[Any]:
    """Call `work` once for each rank, all at the same time."""
    table, barrier = [None] * size, threading.Barrier(size, timeout=120)
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(work, [ThreadPeers(rank, table, barrier) for rank in range(size)]))


def draw_gains(gains: Mapping[str, Mapping[str, Mapping[int, float]]]) -> None:
    """For each kind of step and each link, how many times faster some ranks are than one."""
    import matplotlib.pyplot as plt

    from book.style import GREY

    _, axes = plt.subplots(1, len(gains), figsize=(7.5, 2.7), sharey=True)
    for ax, (step, links) in zip(axes, gains.items(), strict=True):
        for link, gain in links.items():
            ax.plot(list(gain), list(gain.values()), "o-", ms=3, label=link)
        ax.plot(list(gain), list(gain), ":", color=GREY, label="no talking")
        ax.axhline(1, color=GREY, lw=0.6)
        ax.set(title=step, xlabel="ranks", xticks=list(gain), ylim=(0, None))
    axes[0].set_ylabel("predicted speed, against one H100")
    axes[0].legend()
    plt.show()


def owners(whole: Tensor, piece: Tensor) -> Tensor:
    """Which numbers of a random matrix are in a piece that is some of its rows, or some of its columns."""
    if piece.shape[1] != whole.shape[1]:
        return owners(whole.T, piece.T).T
    return (whole[:, None] == piece).all(2).any(1)[:, None].expand_as(whole)


def draw_shares(stored: Mapping[str, Tensor], ranks: Sequence[Mapping[str, Tensor]]) -> None:
    """The first layer's matrices, coloured by the ranks that hold each number. Stripes mean copies."""
    import matplotlib.pyplot as plt
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    from book.style import PALETTE

    short = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    names = [f"model.layers.0.{name}_proj.weight" for name in short]
    figure, axes = plt.subplots(1, 7, figsize=(7.5, 2.3), width_ratios=[stored[name].shape[1] for name in names])
    for ax, name, title in zip(axes, names, short, strict=True):
        held = torch.stack([owners(stored[name], rank[name]) for rank in ranks]).int()  # (ranks, rows, columns)
        stripes = torch.arange(held.shape[2]) // 4 % held.sum(0)
        ax.imshow(held.argmax(0) + stripes, cmap=ListedColormap(PALETTE), vmin=-0.5, vmax=7.5, interpolation="none")
        ax.set(title=title.partition(".")[2], xticks=[], yticks=[], anchor="N", frame_on=False)
    patches = [Patch(color=PALETTE[rank], label=f"rank {rank}") for rank in range(len(ranks))]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(ranks))
    plt.show()


def draw_turns(events: Sequence[Mapping[str, Any]]) -> None:
    """A pool's turns, a line for each model, with a mark wherever one was parked."""
    import matplotlib.pyplot as plt

    from book.style import INK, PALETTE

    turns = [event for event in events if event["kind"] == "turn"]
    models, zero = sorted({event["model"] for event in turns}), min(event["start"] for event in turns)
    _, ax = plt.subplots(figsize=(7.5, 1.8))
    for line, model in enumerate(models):
        own = [(turn["start"] - zero, turn["end"] - turn["start"]) for turn in turns if turn["model"] == model]
        ax.broken_barh(own, (line - 0.3, 0.6), color=PALETTE[line])
    parks = [event for event in events if event["kind"] == "park" and event["start"] > zero]
    ax.plot([e["start"] - zero for e in parks], [models.index(e["model"]) for e in parks], "|", color=INK, ms=14)
    ax.set(yticks=range(len(models)), yticklabels=models, xlabel="seconds")
    ax.set_title("Turns of both ranks. At each line, a model's shards leave both devices")
    plt.show()
