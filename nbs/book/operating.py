"""Drawings for the chapters on running a server: where time and memory go, and what overload does."""

import re
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

from book.style import BLUE, GREY, INK, PALE, PALETTE, RED


def draw_phases(lives: Mapping[str, Sequence[float]]) -> None:
    """For each request: when it arrived, was admitted, and got its first and its last token."""
    start = min(moments[0] for moments in lives.values())
    _, ax = plt.subplots(figsize=(7.5, 1.1 + 0.3 * len(lives)))
    for i, (phase, fill) in enumerate({"queue": PALE, "prefill": PALETTE[1], "decode": BLUE}.items()):
        spans = [1e3 * (moments[i + 1] - moments[i]) for moments in lives.values()]
        lefts = [1e3 * (moments[i] - start) for moments in lives.values()]
        ax.barh(list(lives), spans, left=lefts, height=0.65, color=fill, label=phase)
    ax.set(xlabel="milliseconds", title="Where each request's time went")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.invert_yaxis()
    plt.show()


def draw_trace(calls: Mapping[str, Sequence[tuple[float, float]]]) -> None:
    """A lane for each function, with the start and length of its calls in microseconds."""
    start = min(at for lane in calls.values() for at, _ in lane)
    _, ax = plt.subplots(figsize=(7.5, 1.0 + 0.3 * len(calls)))
    for y, lane in enumerate(calls.values()):
        spans = [((at - start) / 1e3, length / 1e3) for at, length in lane]
        ax.broken_barh(spans, (y - 0.33, 0.66), color=PALETTE[y], lw=0.8)
    ax.set_yticks(range(len(calls)), list(calls))
    ax.set(xlabel="milliseconds", title="The core's thread, from its trace")
    ax.invert_yaxis()
    plt.show()


def draw_overload(runs: Mapping[str, Sequence[tuple[float, float, bool]]]) -> None:
    """For each request of each run: when it was sent, how long its answer took, and whether it was served."""
    _, axes = plt.subplots(1, len(runs), figsize=(7.5, 2.5), sharey=True)
    for ax, (name, run) in zip(axes, runs.items(), strict=True):
        for wanted, label, marker, ink in [(True, "served", "o", BLUE), (False, "refused", "x", RED)]:
            points = [(at, took) for at, took, served in run if served == wanted]
            ax.plot([at for at, _ in points], [took for _, took in points], marker, ms=4, color=ink, label=label)
        ax.set(xlabel="sent at (seconds)", title=name)
    axes[0].set(ylabel="seconds to the answer")
    axes[-1].legend(frameon=False)
    plt.show()


def draw_layers(layers: Sequence[str], journeys: Mapping[str, tuple[str, int]]) -> None:
    """How deep each request got: the layer that answered it, and the status."""
    _, ax = plt.subplots(figsize=(7.5, 0.9 + 0.35 * len(journeys)))
    for x in range(len(layers)):
        ax.axvline(x, color=PALE, lw=14, zorder=0)
    for y, (layer, status) in enumerate(journeys.values()):
        x, ink = layers.index(layer), BLUE if status < 400 else RED
        ax.plot([-0.5, x], [y, y], color=GREY, lw=1.2)
        ax.text(x, y, str(status), ha="center", va="center", color="white", bbox={"fc": ink, "ec": ink, "pad": 2})
    ax.set_yticks(range(len(journeys)), list(journeys))
    ax.set_xticks(range(len(layers)), [re.sub(r"(?<=[a-zS])(?=[A-Z][a-z])", "\n", name) for name in layers])
    ax.set(
        xlim=(-0.5, len(layers) - 0.6), ylim=(len(journeys) - 0.4, -0.6), title="The last layer that each request met"
    )
    plt.show()


def draw_budgets(budgets: Mapping[str, tuple[float, float, float, float]]) -> None:
    """For each case, in bytes: the weights, a step's working memory, the KV cache, and what the device allows."""
    _, ax = plt.subplots(figsize=(7.5, 1.1 + 0.35 * len(budgets)))
    rows = [[size / 2**30 for size in sizes] for sizes in budgets.values()]
    for i, part in enumerate(["weights", "working memory", "KV cache"]):
        lefts = [sum(row[:i]) for row in rows]
        ax.barh(list(budgets), [row[i] for row in rows], left=lefts, height=0.6, color=PALETTE[i], label=part)
    ax.plot([row[3] for row in rows], range(len(rows)), "|", ms=20, mew=2, color=INK, label="allowed")
    ax.set(xlabel="GiB")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=0.5)
    ax.invert_yaxis()
    plt.show()


def draw_outcomes(runs: Mapping[str, Mapping[str, int]]) -> None:
    """For each way of sending the same requests, how many came to each end."""
    ends = sorted({end for run in runs.values() for end in run}, key=lambda end: (end != "served", end))
    _, axes = plt.subplots(1, len(runs), figsize=(7.5, 1.0 + 0.24 * len(ends)), sharex=True, sharey=True)
    for ax, (name, run) in zip(axes, runs.items(), strict=True):
        counts = [run.get(end, 0) for end in ends]
        bars = ax.barh(ends, counts, height=0.7, color=[BLUE if end == "served" else GREY for end in ends])
        ax.bar_label(bars, [str(count or "") for count in counts], padding=3)
        ax.set(title=name, xlabel="requests")
        ax.margins(x=0.12)
    axes[0].invert_yaxis()
    plt.show()
