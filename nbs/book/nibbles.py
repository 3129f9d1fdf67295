"""Drawings for the chapters on 4-bit weights, and the timings that benchmarks/four_bits.py recorded."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullLocator, StrMethodFormatter
from torch import Tensor

from book.speed_figures import caption, recorded
from book.style import BLUE, GREY, INK, ORANGE, PALE, PALETTE

TIMINGS = recorded("four_bits")


def draw_rounding(weights: Tensor, rounded: Tensor, group: int) -> None:
    """One row's weights, what they were rounded to, and the sixteen values that each group could choose from."""
    _, ax = plt.subplots(figsize=(7.5, 3))
    for start in range(0, len(weights), group):
        low, high = (float(end) for end in rounded[start : start + group].aminmax())
        ax.hlines([low + (high - low) * n / 15 for n in range(16)], start - 0.3, start + group - 1.2, PALE, zorder=0)
    ax.plot(rounded, "_", color=ORANGE, ms=7, mew=2, label="as stored")
    ax.plot(weights, ".", color=BLUE, ms=4, label="as trained")
    ax.set(xlabel="input", ylabel="weight")
    ax.legend(loc="upper left")
    plt.show()


def draw_words(rows: Mapping[str, Sequence[Sequence[str]]], kinds: Mapping[str, int], title: str) -> None:
    """Words as boxes of four bits, the lowest on the right. `kinds` gives the colour of each label."""
    _, ax = plt.subplots(figsize=(7.5, 0.45 * len(rows) + 0.5))
    for y, (name, words) in enumerate(rows.items()):
        ax.text(-0.2, y, name, ha="right", va="center", color=INK)
        for number, word in enumerate(words):
            for place, label in enumerate(reversed(word)):
                x = number * (len(word) + 0.5) + place
                ax.add_patch(Rectangle((x, y - 0.38), 0.95, 0.76, fc=PALETTE[kinds[label] % len(PALETTE)]))
                ax.text(x + 0.47, y, label, ha="center", va="center", color="white", size=8)
    ax.set(xlim=(-0.2, x + 1), ylim=(len(rows) - 0.5, -0.5), title=title)
    ax.axis("off")
    plt.show()


def draw_gains(curves: Mapping[str, Mapping[int, float]]) -> None:
    """How many times as fast as 16 bits, by the tokens in a step. A curve named "predicted" is dashed."""
    figure, ax = plt.subplots(figsize=(7.5, 2.8))
    for name, curve in curves.items():
        look = {"color": GREY, "ls": "--"} if name == "predicted" else {"marker": "o", "ms": 4}
        ax.semilogx(list(curve), list(curve.values()), label=name, base=2, **look)
    ax.axhline(1, color=INK, lw=0.6)
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set(xlabel="tokens in the step", ylabel="times as fast as 16 bits", ylim=(0, None))
    ax.legend()
    caption(figure, TIMINGS["made"])
    plt.show()


def draw_losses(points: Mapping[str, tuple[float, float]], plain: float) -> None:
    """Perplexity against bits a weight, over a line for the model as it was trained."""
    _, ax = plt.subplots(figsize=(7.5, 2.8))
    for name, (bits, score) in points.items():
        ax.plot(bits, score, "o", color=BLUE)
        ax.annotate(name, (bits, score), (7, 2), textcoords="offset points")
    ax.axhline(plain, color=GREY, ls="--", label="16 bits")
    ax.set(xlabel="bits a weight, with the scales", ylabel="perplexity", ylim=(0, None))
    ax.margins(x=0.2)
    ax.legend(loc="lower right")
    plt.show()
