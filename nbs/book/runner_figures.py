"""Drawings for the chapters on slabs, rows, graphs and the runner."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import PercentFormatter

from book.style import BLUE, GREY, INK, ORANGE, PALE, PALETTE, colour


def draw_arenas(moments: Mapping[str, Mapping[str, tuple[int, int]]]) -> None:
    """For each moment, each arena's (mapped, reserved) slabs."""
    names = list(dict.fromkeys(name for arenas in moments.values() for name in arenas))
    widest = max(reserved for arenas in moments.values() for _, reserved in arenas.values())
    figure, axes = plt.subplots(1, len(moments), figsize=(7.5, 0.3 * len(names) + 0.9), sharey=True, squeeze=False)
    for ax, (title, arenas) in zip(axes[0], moments.items(), strict=True):
        for name, (mapped, reserved) in arenas.items():
            y = names.index(name)
            for x in range(reserved):
                ax.add_patch(Rectangle((x, y - 0.4), 0.88, 0.8, fc=PALETTE[y] if x < mapped else PALE))
        ax.set(title=title, xlim=(0, widest), ylim=(len(names) - 0.5, -0.5), xticks=[])
        ax.set_yticks(range(len(names)), names)
        ax.spines[:].set_visible(False)
        ax.tick_params(left=False)
    key = [Patch(fc=BLUE, label="in colour: a slab is mapped"), Patch(fc=PALE, label="addresses only")]
    figure.legend(handles=key, loc="outside lower center", ncols=2)
    plt.show()


def draw_products(tokens: Mapping[str, Sequence[int]], products: Sequence[str]) -> None:
    """How many tokens go through each matrix product, for each way of running a step."""
    _, ax = plt.subplots(figsize=(7.5, 2.6))
    for (way, counts), shift, fill in zip(tokens.items(), (-0.2, 0.2), (GREY, BLUE), strict=True):
        ax.bar_label(ax.bar([x + shift for x in range(len(counts))], counts, 0.38, color=fill, label=way), size=8)
    ax.set_xticks(range(len(products)), products)
    ax.set(ylabel="tokens", ylim=(0, 1.35 * max(map(max, tokens.values()))))
    ax.legend(loc="upper right", ncols=2)
    plt.show()


def draw_board(moments: Mapping[str, tuple[list[list[int]], list[int]]], names: Sequence[str]) -> None:
    """For each moment, the rows' tokens and how many of each are computed. A row without a name is padding."""
    figure, axes = plt.subplots(1, len(moments), figsize=(7.5, 0.35 * len(names) + 1.1), sharey=True)
    for ax, (title, (tokens, computed)) in zip(axes, moments.items(), strict=True):
        for y, (name, line) in enumerate(zip(names, tokens, strict=True)):
            for x, token in enumerate(line):
                done, owned = x < computed[y], name and token
                fill = (colour(name), 1 if done else 0.25) if owned else PALE
                ax.add_patch(Rectangle((x - 0.46, y - 0.42), 0.92, 0.84, fc=fill))
                ax.text(x, y, str(token or ""), ha="center", va="center", color="white" if done else INK)
        ax.set(title=title, xlabel="position", xlim=(-0.5, len(line) - 0.5), ylim=(len(names) - 0.5, -0.5))
        ax.set_xticks(range(len(line)))
        ax.set_yticks(range(len(names)), [f"row {y}: {name or 'padding'}" for y, name in enumerate(names)])
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
    key = [Patch(fc=BLUE, label="computed"), Patch(fc=(BLUE, 0.25), label="known to the device, and still to compute")]
    figure.legend(handles=key, loc="outside lower center", ncols=2)
    plt.show()


def draw_bytes(sent: Mapping[str, Sequence[int]]) -> None:
    """Bytes for each step, for each way of telling the device about it."""
    figure, ax = plt.subplots()
    for (way, sizes), ink in zip(sent.items(), (GREY, ORANGE, BLUE), strict=True):
        ax.semilogy(range(1, len(sizes) + 1), sizes, color=ink, label=way)
    ax.set(xlabel="step", ylabel="bytes sent")
    figure.legend(loc="outside upper center", ncols=3)
    plt.show()


def draw_waste(panels: Mapping[str, Mapping[int, float]]) -> None:
    """The share of a padded step that is padding, against its real tokens."""
    _, axes = plt.subplots(1, len(panels), figsize=(7.5, 2.6), sharey=True)
    for ax, (title, waste) in zip(axes, panels.items(), strict=True):
        ax.fill_between(list(waste), list(waste.values()), step="mid", color=BLUE, lw=0)
        ax.set(title=title, xlabel="real tokens", xlim=(0, max(waste)), ylim=(0, 1))
    axes[0].set_ylabel("padding")
    axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    plt.show()


def draw_shares(cards: Mapping[str, Mapping[str, int]]) -> None:
    """For each card, the bytes of each use, end to end."""
    figure, ax = plt.subplots(figsize=(7.5, 2))
    starts = [0.0] * len(cards)
    for use in next(iter(cards.values())):
        sizes = [uses[use] / 2**30 for uses in cards.values()]
        ax.barh(list(cards), sizes, left=starts, height=0.6, label=use)
        starts = [start + size for start, size in zip(starts, sizes, strict=True)]
    ax.set(xlabel="GiB", title="Llama 3.1 8B in nine tenths of a card")
    ax.invert_yaxis()
    figure.legend(loc="outside right upper")
    plt.show()
