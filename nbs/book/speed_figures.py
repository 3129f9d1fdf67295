"""Drawings for the speed chapters, and what benchmarks/ablation.py recorded."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter

from book.style import BLUE, GREY, INK, ORANGE, PALE, PALETTE
from engine.config import PAGE

DATA = Path(__file__).parent.parent / "data"


def recorded(name: str) -> dict[str, Any]:
    """One of the files in nbs/data."""
    return json.loads((DATA / f"{name}.json").read_text())


def draw_families(tables: np.ndarray, groups: Sequence[tuple[list[int], int]]) -> None:
    """Page tables as they come and in groups. A page that several hold is coloured by who holds it."""
    order = [member for members, _ in groups for member in members]
    order += [row for row in range(len(tables)) if row not in order]
    holders = {page: tuple((tables == page).any(1)) for page in np.unique(tables)}
    families = list(dict.fromkeys(who for who in holders.values() if sum(who) > 1))
    _, axes = plt.subplots(1, 2, figsize=(7.5, 0.28 * len(tables) + 0.9), sharex=True)
    for ax, title, rows in zip(axes, ("In the step", "In groups"), (range(len(tables)), order), strict=True):
        for y, row in enumerate(rows):
            for x, page in enumerate(tables[row]):
                fill = PALETTE[families.index(holders[page])] if holders[page] in families else PALE
                ax.add_patch(Rectangle((x * PAGE, y - 0.36), PAGE, 0.72, fc=fill, ec="white", lw=0.3))
        ax.set_yticks(range(len(tables)), [chr(ord("A") + row) for row in rows])
        ax.set(title=title, xlabel="tokens", xlim=(-8, tables.shape[1] * PAGE), ylim=(len(tables) - 0.4, -0.6))
    for members, length in groups:
        corner = (0, order.index(members[0]) - 0.45)
        axes[1].add_patch(Rectangle(corner, length, len(members) - 0.1, fill=False, ec=INK, lw=1.8))
    plt.show()


def draw_launches(lanes: Mapping[str, Sequence[str]]) -> None:
    """One layer's launches, in order. Those that read a weight matrix are blue."""
    _, ax = plt.subplots(figsize=(7.5, 0.55 * len(lanes) + 0.3))
    for y, names in enumerate(lanes.values()):
        for x, name in enumerate(names):
            heavy = name in ("linear", "matvec")
            ax.add_patch(Rectangle((x, y - 0.38), 0.94, 0.76, fc=BLUE if heavy else PALE))
            label = name.replace("_and_", " +\n").replace("_", "\n")
            ax.text(x + 0.47, y, label, ha="center", va="center", size=8, color="white" if heavy else INK)
    ax.set_yticks(range(len(lanes)), list(lanes))
    ax.set(xlim=(-0.1, max(map(len, lanes.values()))), ylim=(len(lanes) - 0.5, -0.5), xticks=[])
    ax.spines[:].set_visible(False)
    plt.show()


def caption(figure: plt.Figure, made: Mapping[str, str]) -> None:
    figure.supxlabel(f"Measured on an {made['card']}, torch {made['torch']}, Triton {made['triton']}", size=8, c=GREY)


def draw_savings(saved: Mapping[int, float], least: int, made: Any) -> None:
    """The share of cuBLAS's time that our kernel saves at each width. It is used from `least` up."""
    figure, ax = plt.subplots(figsize=(7.5, 2.8))
    for label, fill, used in ("left to cuBLAS", GREY, False), ("our kernel is used", BLUE, True):
        part = {f"{width:,}": 100 * share for width, share in saved.items() if (width >= least) == used}
        bars = ax.bar(list(part), list(part.values()), color=fill, label=label)
        ax.bar_label(bars, fmt="%+.1f", padding=2, size=8)
    ax.axhline(0, c=INK, lw=0.8)
    ax.set(xlabel="the model's width", ylabel="% of the time saved")
    ax.margins(y=0.15)
    figure.legend(loc="outside right center")
    caption(figure, made)
    plt.show()


def draw_ideas(
    rates: Mapping[str, Mapping[str, float]], peer: Mapping[str, float], limit: Mapping[str, float], made: Any
) -> None:
    """For each workload, the throughput as the ideas add up, with lines for vLLM and for the card's limit."""
    figure, axes = plt.subplots(1, len(rates), figsize=(7.5, 3.3), sharey=True)
    for ax, (name, steps) in zip(axes, rates.items(), strict=True):
        labels = [idea if not i else f"+ {idea}" for i, idea in enumerate(steps)]
        bars = ax.barh(labels, list(steps.values()), color=BLUE, log=True)
        ax.bar_label(bars, fmt="{:,.0f}", padding=-3, color="white", size=8, label_type="center")
        for label, value, ink in (("vLLM", peer[name], ORANGE), ("limit", limit[name], GREY)):
            ax.axvline(value, color=ink, ls="--", lw=1.2)
            ax.text(value, -0.75, f"{label}\n{value:,.0f}", color=ink, ha="center", va="bottom", size=8)
        ax.set(xlabel=f"{name}: output tokens a second", xlim=(2, 2 * limit[name]), ylim=(len(steps) - 0.4, -0.7))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    caption(figure, made)
    plt.show()


def draw_profiles(profiles: Mapping[str, Mapping[str, float]], made: Any) -> None:
    """Each workload's time on the card, as shares by kind of kernel."""
    figure, ax = plt.subplots(figsize=(7.5, 2.7))
    left = np.zeros(len(profiles))
    for i, kind in enumerate(next(iter(profiles.values()))):
        shares = np.array([100 * spent[kind] / sum(spent.values()) for spent in profiles.values()])
        bars = ax.barh(list(profiles), shares, left=left, color=GREY if kind == "idle" else PALETTE[i], label=kind)
        ax.bar_label(bars, [f"{s:.0f}" if s >= 4 else "" for s in shares], label_type="center", color="white")
        left += shares
    ax.set(xlabel="% of the time", xlim=(0, 100), ylim=(len(profiles) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=6, fontsize=8, columnspacing=1, handlelength=1)
    caption(figure, made)
    plt.show()
