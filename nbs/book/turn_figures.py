"""Figures of deadlines, turns and profiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

from book.style import BLUE, GREEN, GREY, INK, PALE, PALETTE, RED, colour


def draw_deadlines(runs: Mapping[str, Mapping[str, Sequence[float]]], ttft: float, tbt: float) -> None:
    """For each run, when each token of some requests came, all of which arrived at 0, against the deadlines."""
    _, axes = plt.subplots(1, len(runs), sharex=True, sharey=True, figsize=(7.5, 2.6))
    for ax, (title, requests) in zip(axes, runs.items(), strict=True):
        most = max(map(len, requests.values()))
        end = 1.05 * max(times[-1] for times in requests.values())
        ax.fill_between([ttft, end], 0, [0, (end - ttft) / tbt], color=GREY, alpha=0.25, lw=0)
        ax.text(0.98 * end, 0.02 * most, "late", ha="right", color=INK)
        for name, times in requests.items():
            ax.step(times, range(len(times)), where="post", color=colour(name), label=name)
        ax.set(title=title, xlabel="seconds", xlim=(0, end), ylim=(0, 1.04 * most))
    axes[0].set_ylabel("token")
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    plt.show()


def draw_lanes(runs: Mapping[str, Sequence[Any]], start: float, end: float) -> None:
    """For each run's events, a lane of turns above a lane of loads."""
    _, axes = plt.subplots(len(runs), sharex=True, squeeze=False, figsize=(7.5, 0.5 + 0.95 * len(runs)))
    for ax, (title, events) in zip(axes.flat, runs.items(), strict=True):
        for y, kind in enumerate(["load", "turn"]):
            spans: list[list[Any]] = []
            for event in (event for event in events if event.kind == kind):
                if kind == "turn" and spans and spans[-1][0] == event.model and event.start - spans[-1][2] < 0.01:
                    spans[-1][2] = event.end
                else:
                    spans.append([event.model, event.start, event.end])
            for model, left, right in spans:
                left, right = max(left, start), min(right, end)
                if left < right:
                    fill = PALETTE[(ord(model[0]) - ord("A")) % len(PALETTE)]
                    edge = 0.5 if right - left > (end - start) / 100 else 0  # an edge would hide a thin bar
                    ax.barh(y, right - left, 0.8, left, color=fill, alpha=0.5 + y / 2, ec="white", lw=edge)
                if right - left > (end - start) / 60:
                    ax.text((left + right) / 2, y, model, ha="center", va="center", color="white" if y else INK)
        ax.set(title=title, xlim=(start, end), ylim=(-0.5, 1.5), yticks=[0, 1], yticklabels=["loads", "computes"])
        ax.spines["left"].set_visible(False)
        ax.tick_params(left=False)
    axes.flat[-1].set_xlabel("seconds")
    plt.show()


def draw_capacity(curves: Mapping[str, Mapping[int, float]], title: str) -> None:
    """Attainment against the number of models."""
    _, ax = plt.subplots(figsize=(6, 2.8))
    for name, points in curves.items():
        ax.plot(list(points), [100 * share for share in points.values()], "o-", label=name)
    ax.axhline(90, color=GREY, ls=":")
    sizes = sorted({size for points in curves.values() for size in points})
    ax.set(title=title, xlabel="models on one device", ylabel="tokens on time, %", xticks=sizes)
    ax.legend(loc="lower left")
    plt.show()


def draw_steps(profiles: Mapping[str, Sequence[tuple[int, float]]]) -> None:
    """A step's time against its tokens."""
    _, ax = plt.subplots(figsize=(6, 2.8))
    for name, steps in profiles.items():
        ax.loglog([size for size, _ in steps], [1e3 * seconds for _, seconds in steps], "o-", ms=4, label=name)
    ax.set(xlabel="tokens in a step", ylabel="milliseconds")
    ax.legend()
    plt.show()


def draw_shares(met: Mapping[str, int], asked: Mapping[str, int]) -> None:
    """Each model's tokens, on time and late."""
    _, ax = plt.subplots(figsize=(6, 0.8 + 0.35 * len(asked)))
    good = [met[model] for model in asked]
    ax.barh(list(asked), good, color=GREEN, label="on time")
    ax.barh(list(asked), [asked[model] - met[model] for model in asked], left=good, color=RED, label="late")
    ax.set(xlabel="tokens")
    ax.locator_params(axis="x", integer=True)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    plt.show()


def draw_parts() -> None:
    """The parts of a pool, and the messages between them."""
    _, ax = plt.subplots(figsize=(7.5, 2.5))

    def box(x: float, y: float, text: str, new: bool = False) -> None:
        style = {"boxstyle": "round,pad=0.45", "fc": BLUE if new else PALE, "ec": "none"}
        ax.text(x, y, text, ha="center", va="center", color="white" if new else INK, bbox=style)

    box(2, 0, "router", new=True)
    for y, model in zip((1, 0, -1), "ABC", strict=True):
        ax.plot([0, 2], [y, 0], color=GREY, lw=1)
        box(0, y, f"AsyncLLM {model}")
    for y, models in ((0.75, "AB"), (-0.75, "BC")):
        ax.plot([2, 4, 5.2], [0, y, y], color=GREY, lw=1)
        box(4, y, "worker", new=True)
        box(5.2, y, "stage", new=True)
        for shift, model in zip((0.28, -0.28), models, strict=True):
            ax.plot([5.2, 6.4], [y, y + shift], color=GREY, lw=1)
            box(6.4, y + shift, f"Core {model}")
        ax.add_patch(Rectangle((3.5, y - 0.6), 3.45, 1.2, fill=False, ec=GREY, ls=":"))
        ax.text(3.57, y + 0.38, "an engine", color=GREY)
    ax.text(1.15, 1.15, "Command →\n← Report", ha="center", va="center")
    ax.text(2.8, 1.15, "Order →\n← News", ha="center", va="center")
    ax.set(xlim=(-0.6, 7.05), ylim=(-1.45, 1.45))
    ax.axis("off")
    plt.show()
