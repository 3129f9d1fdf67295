"""Drawings for the chapter on determinism."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from book.style import GREY, PALE, PALETTE, RED
from book.workloads import Outcome


def draw_disagreement(first: Mapping[str, Outcome], second: Mapping[str, Outcome]) -> None:
    """A square for each token of each request: whether two runs gave it the same scores to the bit."""
    lines = [[a != b for a, b in zip(first[name].scores, second[name].scores, strict=False)] for name in first]
    grid = np.full((len(lines), max(map(len, lines))), np.nan)
    for row, line in enumerate(lines):
        grid[row, : len(line)] = line
    figure, ax = plt.subplots(figsize=(7.5, 2.2))
    ax.pcolormesh(grid, cmap=ListedColormap([PALE, RED]), vmin=0, vmax=1, edgecolors="white", linewidth=0.5)
    ax.set(title="Alone against in a crowd", xlabel="token of the answer", ylim=(len(lines), 0))
    ax.set_yticks(np.arange(len(lines)) + 0.5, list(first))
    keys = [Patch(color=PALE, label="the same bits"), Patch(color=RED, label="other bits")]
    figure.legend(handles=keys, loc="outside right upper")
    plt.show()


def draw_folds(ways: Mapping[str, Sequence[Sequence[range]]]) -> None:
    """For each way to attend, its programs, each with the blocks of keys that it folds in turn."""
    _, ax = plt.subplots(figsize=(7.5, 0.8 + 0.4 * len(ways)))
    for row, programs in enumerate(ways.values()):
        for number, blocks in enumerate(programs):
            spans = [(block.start, len(block)) for block in blocks]
            ax.broken_barh(spans, (row - 0.35, 0.7), color=PALETTE[number % len(PALETTE)], edgecolor="white")
    ax.set(title="One token's keys: a box is a block, and a colour is a program", xlabel="position of the key")
    ax.set_yticks(range(len(ways)), list(ways))
    ax.invert_yaxis()
    plt.show()


def draw_repeats(recorded: Mapping[str, Any]) -> None:
    """How many different outputs and texts one request has had, up to each token."""
    figure, axes = plt.subplots(1, 2, sharey=True)
    titles = {"outputs_by_token": "Distinct log-probabilities", "texts_by_token": "Distinct texts"}
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        for row in recorded["repeats"]:
            label = "deterministic" if row["deterministic"] else "the usual back end"
            ax.plot(range(1, len(row[column]) + 1), row[column], drawstyle="steps-post", label=label)
        ax.set(title=f"{title} in {row['runs']} runs", xlabel="tokens generated")
    axes[0].legend()
    figure.supxlabel(f"Measured on an {recorded['made']['card']}, with random weights", size=8, c=GREY)
    plt.show()
