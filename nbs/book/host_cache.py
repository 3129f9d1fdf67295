"""Pictures of the host's weight cache, and of copies that share one way to the device."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

from book.style import BLUE, GREY, INK, ORANGE, PALE, colour

Stretch = tuple[str, float, float]  # "load", "upload" or "step", and when it begins and ends


def draw_copy_engine(panels: Mapping[str, Sequence[Stretch]]) -> None:
    """For each panel, what the copy engine does above what the multiprocessors do."""
    _, axes = plt.subplots(len(panels), figsize=(7.5, 1.1 * len(panels) + 0.5), sharex=True)
    for ax, (title, stretches) in zip(axes, panels.items(), strict=True):
        for kind, start, end in stretches:
            fill = {"load": ORANGE, "upload": INK, "step": BLUE}[kind]
            ax.barh(int(kind != "step"), end - start, 0.8, start, color=fill, ec="white", lw=0.4 * (kind != "upload"))
        ax.set_yticks([1, 0], ["copies", "steps"])
        ax.set(title=title)
        ax.spines["left"].set_visible(False)
        ax.tick_params(left=False)
    ax.set_xlabel("time (orange: another model's weights; black: a step's own inputs)")
    plt.show()


def draw_shelf(history: Sequence[tuple[str, bool, set[str]]]) -> None:
    """For each use of a model: its name, whether the disk was read, and whose images were in the cache afterwards."""
    names = sorted({name for name, _, _ in history})
    _, ax = plt.subplots(figsize=(7.5, 0.35 * len(names) + 0.8))
    for x, (used, read, held) in enumerate(history):
        for y, name in enumerate(names):
            ax.barh(y, 0.94, 0.8, x - 0.47, color=colour(name) if name in held else PALE)
        ax.text(x, names.index(used), "disk" if read else "hit", ha="center", va="center", c="white", size=8)
    ax.set_xticks(range(len(history)), [name for name, _, _ in history])
    ax.set_yticks(range(len(names)), [f"{name}'s image" for name in names])
    ax.set_xlabel("the model that is asked for (in colour: in the cache)", c=GREY)
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    plt.show()
