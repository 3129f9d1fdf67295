"""Drawings for the chapters on simulated faults."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from book.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, RED
from engine.chaos.oracle import LETTERS, VOCAB
from engine.pool.messages import Order


def draw_letters(ax: Axes, rows: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """Rows of boxes, each with a letter and a colour."""
    for y, row in enumerate(rows.values()):
        for x, (letter, fill) in enumerate(row):
            ax.barh(y, 1, 0.85, x, color=fill, ec="white")
            ax.text(x + 0.5, y, letter, ha="center", va="center", color=INK if fill == PALE else "white")
    ax.set(yticks=range(len(rows)), yticklabels=list(rows), xticks=[], ylim=(len(rows) - 0.5, -0.5))
    ax.margins(x=0)
    ax.tick_params(left=False)
    ax.spines[:].set_visible(False)


def draw_answers(answers: Mapping[str, str]) -> None:
    """Some answers, red where they differ from the first."""
    right = next(iter(answers.values()))
    rows = {
        case: [(letter, PALE if letter == due else RED) for letter, due in zip(answer, right, strict=True)]
        for case, answer in answers.items()
    }
    draw_letters(plt.subplots(figsize=(7.5, 1.9))[1], rows)
    plt.show()


def draw_unnoticed(shares: Sequence[float], chance: float) -> None:
    """The share of faults that have changed nothing after each number of tokens."""
    _, ax = plt.subplots(figsize=(5, 2.2))
    ax.bar(range(len(shares)), [100 * share for share in shares], color=BLUE, label="measured")
    ax.plot([100 * chance**n for n in range(len(shares))], "o:", color=INK, ms=4, label="predicted")
    ax.set(xlabel="tokens generated", ylabel="still unnoticed, %")
    ax.legend()
    plt.show()


def draw_pages(moments: Mapping[str, Sequence[Sequence[int]]]) -> None:
    """At each moment, the tokens of the entries in the first pages."""
    _, axes = plt.subplots(1, len(moments), figsize=(7.5, 1.5), sharey=True)
    for ax, (title, pages) in zip(axes, moments.items(), strict=True):
        boxes = [[((LETTERS + "$")[entry % VOCAB], BLUE) if entry else ("", PALE) for entry in page] for page in pages]
        draw_letters(ax, {f"page {number}": row for number, row in enumerate(boxes, 1)})
        ax.set_title(title)
    plt.show()


def draw_books(books: Mapping[str, Sequence[Mapping[str, int]]], pages: int) -> None:
    """Where the pages are after each step."""
    figure, axes = plt.subplots(1, len(books), figsize=(7.5, 2.4), sharey=True)
    for ax, (title, steps) in zip(axes, books.items(), strict=True):
        parts = [[step[place] for step in steps] for place in steps[0]]
        parts.append([pages - sum(step.values()) for step in steps])
        labels, colours = [*steps[0], "nowhere"], [BLUE, GREEN, PALE, RED]
        ax.stackplot(range(len(steps)), parts, labels=labels, colors=colours, step="post")
        ax.set(title=title, xlabel="step", ylim=(0, pages), xlim=(0, len(steps) - 1))
    axes[0].set_ylabel("pages")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", reverse=True)
    plt.show()


def draw_messages(log: Sequence[tuple[float, float, Any, Any]], tokens_in: Callable[[Any], int]) -> None:
    """The messages between the router and two engines, as lines from where they leave to where they arrive."""
    figure, ax = plt.subplots(figsize=(7.5, 2.3))
    colours = {"an order": ORANGE, "a token": BLUE, "other news": GREY, "lost": RED}
    began = log[0][0]
    for sent, arrives, process, message in log:
        side, times = 1 - 2 * process.number, [1e3 * (sent - began), 1e3 * (arrives - began)]
        if isinstance(message, Order):
            ax.plot(times, [0, side], color=ORANGE)
        elif message.ended:
            ax.plot(times, [side, 0], color=GREY)
            ax.plot(times[0], side, "X", color=INK, ms=9, zorder=3)
        elif arrives < process.died:
            ax.plot(times, [side, 0], color=BLUE if tokens_in(message) else GREY)
        elif sent < process.died:
            ax.plot([times[0], sum(times) / 2], [side, side / 2], color=RED, lw=2.5, zorder=2.5)
    ax.set(yticks=[1, 0, -1], yticklabels=["engine 0", "router", "engine 1"], xlabel="milliseconds")
    ax.grid(axis="y", color=INK, lw=0.6)
    ax.spines["left"].set_visible(False)
    keys = [Line2D([], [], color=colour, label=label) for label, colour in colours.items()]
    figure.legend(handles=[*keys, Line2D([], [], color=INK, marker="X", ls="", label="killed")], loc="outside right")
    plt.show()


def draw_counts(totals: Mapping[str, int], kinds: Sequence[str], caused: Sequence[str]) -> None:
    """How often each thing happened: those that the world caused, and the others."""
    groups = {"What the worlds did": caused, "What the pool did": [kind for kind in kinds if kind not in caused]}
    _, axes = plt.subplots(1, 2, figsize=(7.5, 4.6), sharex=True)
    for ax, (title, names), fill in zip(axes, groups.items(), [ORANGE, BLUE], strict=True):
        names = sorted(names, key=totals.__getitem__)
        bars = ax.barh(names, [totals[name] for name in names], color=fill, log=True)
        ax.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
        ax.set(title=title, xlim=(10, 30 * max(totals[kind] for kind in kinds)), xlabel="times")
        ax.margins(y=0.01)
    plt.show()


def draw_hunts(hunts: Sequence[Mapping[str, Any]]) -> None:
    """The steps until each planted bug was caught, and by which check."""
    hunts = sorted(hunts, key=lambda each: (not each["check"], each["steps"]), reverse=True)
    _, ax = plt.subplots(figsize=(7.5, 4))
    fills = [BLUE if each["check"] else RED for each in hunts]
    bars = ax.barh([each["bug"] for each in hunts], [each["steps"] for each in hunts], color=fills, log=True)
    ax.bar_label(bars, [each["check"] or "missed" for each in hunts], padding=3)
    ax.set(xlabel="steps", xlim=(1, 5 * max(each["steps"] for each in hunts)))
    ax.margins(y=0.01)
    plt.show()
