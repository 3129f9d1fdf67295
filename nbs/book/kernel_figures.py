"""Drawings for the kernel chapters, and the timings that benchmarks/per_kernel.py recorded."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogFormatter, NullLocator, StrMethodFormatter

from book.speed_figures import caption, recorded
from book.style import BLUE, GREY, INK, ORANGE, PALE, PALETTE, RED, colour
from engine.ops.reference import Batch

TIMINGS = recorded("kernels")
Curve = Mapping[int, float]


def measured(table: str, x: str, y: str, **where: Any) -> dict[int, float]:
    """Column y against column x, from the rows of a recorded table that match `where`."""
    return {row[x]: row[y] for row in TIMINGS[table] if where.items() <= row.items()}


def draw_times(panels: Mapping[str, Mapping[str, Curve]], xlabel: str) -> None:
    """Microseconds against size. A curve named "predicted" is dashed."""
    figure, axes = plt.subplots(1, len(panels), figsize=(7.5, 3.2), sharey=True, squeeze=False)
    alike = len(panels) > 1 and len({tuple(curves) for curves in panels.values()}) == 1  # then one legend serves all
    for ax, (title, curves) in zip(axes[0], panels.items(), strict=True):
        for name, curve in curves.items():
            look = {"color": GREY, "ls": "--"} if name == "predicted" else {"marker": "o", "ms": 4}
            ax.loglog(list(curve), list(curve.values()), label=name, **look)
        ax.set(title=title, xlabel=xlabel)
        ax.set_xticks(list(curve), list(map(str, curve)), fontsize=8, rotation=45 if len(panels) > 2 else 0)
        ax.xaxis.set_minor_locator(NullLocator())
        ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.3, 0.4)))
        if not alike:
            ax.legend(fontsize=8)
    if alike:
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    axes[0, 0].set_ylabel("microseconds")
    caption(figure, TIMINGS["made"])
    plt.show()


def draw_programs(places: Mapping[tuple[int, int], Sequence[int]], width: int) -> None:
    """The offsets in each program's block. Those past the end of its token's `width` are masked."""
    _, ax = plt.subplots(figsize=(7.5, 0.3 * len(places) + 0.7))
    for y, ((token, block), offsets) in enumerate(places.items()):
        ax.text(-0.3, y, f"program {token, block}", ha="right", va="center")
        for x in offsets:
            inside = x < (token + 1) * width
            ax.add_patch(Rectangle((x, y - 0.42), 0.92, 0.84, fc=PALETTE[token] if inside else PALE))
            ax.text(x + 0.46, y, str(x), ha="center", va="center", color="white" if inside else GREY)
    for token in sorted({token for token, _ in places}):
        ax.text((token + 0.5) * width, -1, f"token {token}'s output", ha="center", va="center", color=PALETTE[token])
        ax.axvline((token + 1) * width - 0.04, color=GREY, lw=0.8, ls=":")
    ax.legend(handles=[Patch(fc=PALE, label="masked")], loc="lower left", bbox_to_anchor=(0.15, 0))
    ax.set(xlim=(-3.8, max(map(max, places.values())) + 1), ylim=(len(places) - 0.4, -1.5))
    ax.axis("off")
    plt.show()


def draw_tiles(batch: Batch, block: int) -> None:
    """The scores of a step, a line for each token, with a frame round each block that a program visits."""
    _, ax = plt.subplots(figsize=(7.5, 3.6))
    positions, names = batch.positions.tolist(), [chr(ord("A") + row - 1) for row in batch.rows.tolist()]
    for first, count in batch.narrow.tolist() + batch.wide.tolist():
        for start in range(0, positions[first] + count, block):
            for token in range(first, first + count):
                for key in range(start, start + block):
                    fill = colour(names[token]) if key <= positions[token] else PALE
                    ax.add_patch(Rectangle((key - 0.5, token - 0.5), 1, 1, fc=fill, ec="white"))
            ax.add_patch(Rectangle((start - 0.5, first - 0.5), block, count, fill=False, ec=INK, lw=1.5, zorder=3))
    right = (max(positions) // block + 1) * block
    ax.set_yticks(range(len(names)), [f"{name} {position}" for name, position in zip(names, positions, strict=True)])
    ax.set(xlim=(-0.7, right), ylim=(len(names) - 0.3, -0.7), xticks=range(0, right, block))
    ax.set(xlabel="the key's position", ylabel="the query's request and position")
    handles = [Patch(fc=PALE, label="computed, then masked"), Patch(fill=False, ec=INK, label="one block")]
    ax.legend(handles=handles, ncols=2, loc="lower right", bbox_to_anchor=(1, 1))
    ax.spines[:].set_visible(False)
    plt.show()


def draw_bisection(logits: Sequence[float], trail: Sequence[tuple[float, float, float]], answer: float) -> None:
    """Each pass's (low, pivot, high), with the logits that are still candidates."""
    _, ax = plt.subplots(figsize=(7.5, 0.4 * len(trail) + 1.4))
    for y, (low, pivot, high) in enumerate([*trail, (answer, None, answer)]):
        ax.plot([low, high], [y, y], color=BLUE, lw=9, alpha=0.2, solid_capstyle="butt")
        ax.scatter(logits, [y] * len(logits), s=16, c=[BLUE if low <= x <= high else PALE for x in logits], zorder=3)
        if pivot is not None:
            ax.plot([pivot] * 2, [y - 0.3, y + 0.3], color=ORANGE, lw=2, label=None if y else "pivot", zorder=4)
    ax.set_yticks(range(len(trail) + 1), [*(f"pass {n + 1}" for n in range(len(trail))), "the cutoff"])
    ax.set(xlabel="logit", ylim=(len(trail) + 0.5, -0.6))
    ax.legend(loc="lower right", bbox_to_anchor=(1, 0.97))
    plt.show()


def draw_shared_memory(cards: Mapping[str, tuple[int, Mapping[str, tuple[str, int]]]]) -> None:
    """For each card: its limit, and for each kind of head the chosen tiling and the bytes that it should take."""
    _, axes = plt.subplots(1, len(cards), figsize=(7.5, 2.6), sharex=True, sharey=True)
    backing = {"fc": "white", "ec": "none", "pad": 1}
    for ax, (card, (limit, heads)) in zip(axes, cards.items(), strict=True):
        bars = ax.barh(list(heads), [size / 1024 for _, size in heads.values()], color=BLUE)
        ax.bar_label(bars, [tiling for tiling, _ in heads.values()], padding=5, size=8, bbox=backing)
        ax.axvline(limit / 1024, color=RED, ls="--")
        ax.set(title=f"{card}: at most {limit // 1024} KiB", xlabel="KiB of shared memory")
    axes[0].invert_yaxis()
    plt.show()
