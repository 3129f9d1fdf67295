"""Drawings for the chapters on configuring and operating a pool."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from book.style import BLUE, GREEN, INK, ORANGE, PALE, PALETTE


def draw_sources(table: Mapping[tuple[str, str], tuple[Any, str]]) -> None:
    """For each model and option, its value in the colour of whoever chose it."""
    fills = {"a default": PALE, "the file": BLUE, "a flag": ORANGE}
    models, options = (list(dict.fromkeys(key[side] for key in table)) for side in (0, 1))
    figure, ax = plt.subplots(figsize=(7.5, 0.9 + 0.4 * len(models)))
    for (model, option), (value, source) in table.items():
        x, y = options.index(option), models.index(model)
        ax.barh(y, 0.96, 0.88, x - 0.48, color=fills[source])
        ax.text(x, y, str(value), ha="center", va="center", color=INK if fills[source] == PALE else "white")
    ax.set(xticks=range(len(options)), xticklabels=options, yticks=range(len(models)), yticklabels=models)
    ax.set_title("Who had the last word")
    ax.invert_yaxis()
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    figure.legend(handles=[Patch(color=fill, label=name) for name, fill in fills.items()], loc="outside right center")
    plt.show()


def draw_busy(lanes: Mapping[str, Sequence[tuple[float, float]]], seconds: float, title: str) -> None:
    """A lane for each model, filled while it has a request."""
    _, ax = plt.subplots(figsize=(7.5, 0.9 + 0.2 * len(lanes)))
    for y, spans in enumerate(lanes.values()):
        ax.broken_barh([(0, seconds)], (y - 0.4, 0.8), color=PALE)
        ax.broken_barh([(start, end - start) for start, end in spans], (y - 0.4, 0.8), color=PALETTE[y % len(PALETTE)])
    ax.set(yticks=range(len(lanes)), yticklabels=list(lanes), xlim=(0, seconds), xlabel="seconds", title=title)
    ax.invert_yaxis()
    plt.show()


def draw_deadlines(due: Sequence[float], runs: Mapping[str, Sequence[float]]) -> None:
    """When each token of a reply is due, and when it came in each run."""
    _, ax = plt.subplots(figsize=(7.5, 2.8))
    ax.fill_betweenx(range(len(due)), due, max(*due, *(run[-1] for run in runs.values())) + 1, color=PALE, label="late")
    for name, times in runs.items():
        ax.plot(times, range(len(times)), label=name)
    ax.set(xlabel="seconds since the request arrived", ylabel="tokens delivered", title="One reply, and its deadlines")
    ax.margins(0.01)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    plt.show()


def draw_devices(lanes: Sequence[Mapping[str, Any]], since: float) -> None:
    """The live page's lanes: each engine's turns, with its loads under them."""
    spans = [(y, span) for y, lane in enumerate(lanes) for span in lane["spans"] if span["end"] > since]
    fills = dict(zip(sorted({span["model"] for _, span in spans}), PALETTE, strict=False))
    figure, ax = plt.subplots(figsize=(7.5, 1.2 + 0.7 * len(lanes)))
    for y, span in spans:
        row, height, fill = (
            (y, 0.5, fills[span["model"]]) if span["kind"] == "turn" else (y + 0.45, 0.2, fills[span["model"]])
        )
        ax.barh(row, span["end"] - span["start"], height, span["start"] - since, color=fill, edgecolor=fill)
    labels = [label for lane in lanes for label in (f"engine {lane['id']}: turns", "loads")]
    ax.set(yticks=[y + offset for y in range(len(lanes)) for offset in (0, 0.45)], yticklabels=labels)
    ax.set(xlabel="seconds", xlim=(0, None), title="Which model holds the device")
    ax.invert_yaxis()
    figure.legend(handles=[Patch(color=fill, label=name) for name, fill in fills.items()], loc="outside right center")
    plt.show()


def draw_readings(readings: Mapping[str, tuple[Any, Any]]) -> None:
    """For each line of a file, the value that YAML guesses and the one that we read, coloured by type."""
    fills = {str: BLUE, bool: ORANGE, int: GREEN, float: GREEN}
    figure, ax = plt.subplots(figsize=(7.5, 0.6 + 0.35 * len(readings)))
    for y, values in enumerate(readings.values()):
        for x, value in enumerate(values):
            ax.barh(y, 0.96, 0.88, x - 0.48, color=fills[type(value)])
            ax.text(x, y, repr(value), ha="center", va="center", color="white")
    ax.set(xticks=[0, 1], xticklabels=["yaml.safe_load", "read_pool"], yticks=range(len(readings)))
    ax.set_yticklabels(list(readings), family="monospace")
    ax.invert_yaxis()
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    kinds = {"text": BLUE, "a number": GREEN, "true or false": ORANGE}
    figure.legend(handles=[Patch(color=fill, label=name) for name, fill in kinds.items()], loc="outside right center")
    plt.show()
