"""Drawings for the chapters on speculation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

from book.speed_figures import caption
from book.strips import box, rows
from book.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, RED


def draw_checks(steps: Sequence[tuple[int, int, list[int]]], truth: Sequence[int]) -> None:
    """One request's steps, each (the host's bound, the true position, the tokens), against its whole true text."""
    first = steps[0][1]
    _, ax = plt.subplots(figsize=(7.5, 0.34 * len(steps) + 1.1))
    for y, (bound, start, tokens) in enumerate(steps):
        right = True
        for at, token in enumerate(tokens, start):
            fill = BLUE if at == start else PALE if not right else GREEN if token == truth[at] else RED
            right = fill in (BLUE, GREEN)
            box(ax, at - first, y, 1, str(token), fill, 7)
        ax.plot([bound - first] * 2, [y - 0.48, y + 0.48], c=ORANGE, lw=2.5, clip_on=False)
    legend = {"its own token": BLUE, "right": GREEN, "wrong": RED, "wasted": PALE, "the host's bound": ORANGE}
    width = max(max(bound + 1, start + len(tokens)) for bound, start, tokens in steps) - first
    rows(ax, [f"step {y + 2}" for y in range(len(steps))], width, legend)
    ax.set_xticks([x + 0.5 for x in range(0, width, 2)], [str(x + first) for x in range(0, width, 2)])
    ax.xaxis.tick_top()
    plt.show()


def draw_saved(steps: Sequence[Sequence[int]], decode: Callable[[list[int]], str], columns: int = 84) -> None:
    """A text, token by token. Those that were drafted, and so took no step of their own, are green."""
    cells, x, y = [], 0, 0
    for tokens in steps:
        for index, token in enumerate(tokens, 1):
            for line, text in enumerate(decode([token]).replace("\n", "↵\n").split("\n")):
                if line or x + len(text) > columns:
                    x, y = 0, y + 1
                cells.append((x, y, text, index < len(tokens)))
                x += len(text)
    _, ax = plt.subplots(figsize=(7.5, 0.24 * (y + 1) + 0.5))
    for x, line, text, drafted in cells:
        ax.add_patch(Rectangle((x, line - 0.42), len(text), 0.84, fc=GREEN if drafted else PALE, ec="white"))
        for at, letter in enumerate(text, x):
            ink = "white" if drafted else INK
            ax.text(at + 0.5, line, letter, family="monospace", ha="center", va="center_baseline", color=ink)
    rows(ax, [""] * (y + 1), columns, {"cost a step": PALE, "drafted, and right": GREEN})
    plt.show()


def draw_gains(panels: Mapping[str, Mapping[float, Sequence[float]]]) -> None:
    """For each load, the speed against the number of drafts, with a line for each chance and a dot at its best."""
    _, axes = plt.subplots(1, len(panels), figsize=(7.5, 2.7), sharey=True)
    for ax, (title, lines) in zip(axes, panels.items(), strict=True):
        for chance, speeds in lines.items():
            best = max(range(len(speeds)), key=speeds.__getitem__)
            ax.plot(speeds, "-o", markevery=[best], label=f"{chance:.0%} right")
        ax.axhline(1, c=GREY, lw=0.8, ls=":")
        ax.set(title=title, xlabel="drafts for each request", yscale="log")
    axes[0].set_yticks([0.25, 0.5, 1, 2, 4], ["¼", "½", "1", "2", "4"])
    axes[0].minorticks_off()
    axes[0].set_ylabel("speed, against no drafts")
    axes[-1].legend()
    plt.show()


def draw_pace(drafted: Sequence[int], accepted: Sequence[int], phases: Mapping[str, int]) -> None:
    """Each step's drafts, and how many were right. `phases` names the steps at which something changed."""
    _, ax = plt.subplots(figsize=(7.5, 2.4))
    ax.bar(range(len(drafted)), drafted, 1, color=RED, label="drafted")
    ax.bar(range(len(accepted)), accepted, 1, color=GREEN, label="accepted")
    for name, step in phases.items():
        ax.axvline(step - 0.5, c=GREY, lw=0.8, ls=":")
        ax.text(step + 1, max(drafted) * 1.08, name, color=INK)
    ax.set(xlabel="step", ylabel="tokens", ylim=(0, max(drafted) * 1.22), xlim=(-1, len(drafted)))
    ax.yaxis.get_major_locator().set_params(integer=True)
    ax.figure.legend(loc="outside right center")
    plt.show()


def draw_prices(ratios: Mapping[str, tuple[float, float]], made: Any) -> None:
    """The time of a step with drafts over that of a plain one: (predicted, measured)."""
    figure, ax = plt.subplots(figsize=(7.5, 0.45 * len(ratios) + 1))
    for side, (label, fill) in enumerate({"predicted": GREY, "measured": BLUE}.items()):
        places, values = [y + 0.38 * side - 0.19 for y in range(len(ratios))], [pair[side] for pair in ratios.values()]
        ax.bar_label(ax.barh(places, values, 0.36, color=fill, label=label), fmt="%.2f", padding=3, size=8)
    ax.axvline(1, c=INK, lw=0.8, ls=":")
    ax.set_yticks(range(len(ratios)), list(ratios))
    ax.set(xlabel="a step with drafts, in plain steps", ylim=(len(ratios) - 0.5, -0.5))
    figure.legend(loc="outside right center")
    caption(figure, made)
    plt.show()


def draw_page(own: int, wider: int, guest: int) -> None:
    """A page of `wider` layers, of which the target uses `own` and a draft model cuts the rest into `guest`."""
    _, ax = plt.subplots(figsize=(7.5, 1.5))
    box(ax, 0, 0, wider, "", GREY)
    ax.text(wider / 2, 0, "one page: 16 tokens", ha="center", va="center", color="white")
    for layer in range(own):
        box(ax, layer, 1, 1, "", BLUE)
    for layer in range(guest):
        box(ax, own + layer * (wider - own) / guest, 1, (wider - own) / guest, "", GREEN)
    legend = {f"the target's {own} layers": BLUE, f"the draft model's {guest}": GREEN}
    rows(ax, ["the ledger sees", "the kernels see"], wider, legend)
    plt.show()


def draw_reads(reads: Sequence[tuple[int, list[int], bool]]) -> None:
    """What a draft model read, from (the step, the positions, whether it was catching up)."""
    steps, width = reads[-1][0], 1 + max(max(positions) for _, positions, _ in reads)
    _, ax = plt.subplots(figsize=(7.5, 0.2 * steps + 1))
    for step, positions, behind in reads:
        for position in positions:
            box(ax, position, step - 1, 1, "", ORANGE if behind else GREEN)
    rows(ax, [f"step {step + 1}" for step in range(steps)], width, {"catching up": ORANGE, "in a round": GREEN})
    ax.set_xticks([x + 0.5 for x in range(0, width, 5)], map(str, range(0, width, 5)))
    ax.set_xlabel("position")
    plt.show()


def draw_pairs(text: Sequence[str], drafts: Sequence[str]) -> None:
    """The pairs that an EAGLE head reads at each position, and what it makes of them."""
    words, known = [*text, *drafts], len(text) - 1
    _, ax = plt.subplots(figsize=(7.5, 2.1))
    for x in range(len(words) - 2):
        guessed = x >= known
        box(ax, x + 0.1, 0, 0.8, f"after\n{words[x]}", GREEN if guessed else BLUE)
        box(ax, x + 0.1, 1, 0.8, words[x + 1], GREEN if guessed else BLUE)
        if x >= known - 1:
            box(ax, x + 0.1, 2.3, 0.8, words[x + 2], GREEN)
            ax.annotate("", (x + 0.5, 1.9), (x + 0.5, 1.4), arrowprops={"arrowstyle": "->", "color": INK})
        if guessed:
            ax.annotate("", (x + 0.1, 1), (x - 0.1, 2.3), arrowprops={"arrowstyle": "->", "color": GREY})
    rows(ax, ["", "", ""], len(words) - 2, {"from the target": BLUE, "from the head": GREEN})
    ax.set_yticks([0, 1, 2.3], ["the state", "the next token", "its draft"])
    ax.set_xticks([x + 0.5 for x in range(len(words) - 2)], [f"position {x}" for x in range(len(words) - 2)])
    ax.set_ylim(2.8, -0.5)
    ax.xaxis.tick_top()
    plt.show()


def draw_acceptance(shares: Mapping[str, Mapping[str, float]], needed: Mapping[str, float]) -> None:
    """The share of drafts that were right, for each way of sampling and each task, and where drafts begin to pay."""
    figure, ax = plt.subplots(figsize=(7.5, 2.5))
    for side, (label, tasks) in enumerate(shares.items()):
        bars = ax.barh([y + 0.38 * side - 0.19 for y in range(len(tasks))], list(tasks.values()), 0.36, label=label)
        ax.bar_label(bars, fmt="{:.0%}", padding=3, size=8)
    for label, share in needed.items():
        ax.axvline(share, c=INK, lw=0.8, ls=":")
        ax.text(share, -0.55, label, ha="center", va="bottom", size=8, color=INK)
    ax.set_yticks(range(len(tasks)), list(tasks))
    ax.set(xlabel="drafts that were right, of those that were tried", xlim=(0, 1.05), ylim=(len(tasks) - 0.5, -0.5))
    ax.xaxis.set_major_formatter("{x:.0%}")
    figure.legend(loc="outside right center")
    plt.show()
