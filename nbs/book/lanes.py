"""Timelines of the host and the device, and the timings that benchmarks/steps.py recorded."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

from book.speed_figures import caption, recorded
from book.style import GREY, PALE, PALETTE

TIMINGS = recorded("steps")


class Span(NamedTuple):
    """One bar of a timeline. Its step gives it a colour, and step 0 is waiting."""

    lane: str
    label: str
    step: int
    start: float
    end: float


def draw_lanes(panels: Mapping[str, Sequence[Span]], xlabel: str, made: Mapping[str, str] | None = None) -> None:
    """A host lane above a device lane, for each panel."""
    size = (7.5, 1.05 * len(panels) + 0.6)
    figure, axes = plt.subplots(len(panels), figsize=size, sharex=True, squeeze=False)
    for ax, (title, spans) in zip(axes[:, 0], panels.items(), strict=True):
        for lane, label, step, start, end in spans:
            y, fill = int(lane == "host"), PALETTE[(step - 1) % len(PALETTE)] if step else PALE
            ax.barh(y, end - start, 0.85, start, color=fill, ec="white", lw=0.6)
            ax.text((start + end) / 2, y, label, ha="center", va="center", size=8, color="white" if step else GREY)
        ax.set_yticks([1, 0], ["host", "device"])
        ax.set(title=title, ylim=(-0.55, 1.5))
        ax.spines["left"].set_visible(False)
        ax.tick_params(left=False)
    ax.set_xlabel(xlabel)
    if made:
        caption(figure, made)
    plt.show()


def as_queue(calls: Sequence[tuple[str, int]], device_time: Mapping[str, float]) -> list[Span]:
    """Lay out (call, step) pairs as a GPU would take them. A call costs the host 1, and "read" waits for its step."""
    spans, host, device, done = [], 0.0, 0.0, dict[int, float]()
    for call, step in calls:
        if call == "read" and done[step] > host:
            spans.append(Span("host", "wait", 0, host, done[step]))
            host = done[step]
        spans.append(Span("host", f"{call[0].upper()}{step}", step, host, host + 1))
        host += 1
        if call in device_time:
            start = max(device, host)
            device = done[step] = start + device_time[call]
            label = f"{call} {step}" if device_time[call] > 3 else f"{call[0].upper()}{step}"
            spans.append(Span("device", label, step, start, device))
    return spans


def timed_step(**where: Any) -> dict[str, Any]:
    """The one recorded decode step that matches."""
    (row,) = (row for row in TIMINGS["steps"] if where.items() <= row.items())
    return dict(row)


def draw_recorded_steps(requests: int, slivers: int = 10) -> None:
    """Decode steps four ways. The step with graphs and overlap, which has no rests, stands for the GPU's work."""
    work = timed_step(graphs=True, overlap=True, requests=requests)["step_ms"]
    slowest = max(timed_step(graphs=False, overlap=ahead, requests=requests)["step_ms"] for ahead in (False, True))
    window, panels = 2 * slowest, {}
    for graphs, overlap in product((False, True), repeat=2):
        period = timed_step(graphs=graphs, overlap=overlap, requests=requests)["step_ms"]
        host = min(period, timed_step(graphs=graphs, overlap=False, requests=requests)["host_ms"])
        spans = []
        for step in range(1, int(window / period) + 1):
            start, pieces = (step - 1) * period, 1 if graphs else slivers
            spans.append(Span("host", "", step, start, start + host))
            for piece in range(1, pieces + 1):
                end = start + period * piece / pieces + (host if graphs and overlap else 0)
                spans.append(Span("device", "", step, end - work / pieces, end))
        way = f"{'Graphs' if graphs else 'Launch by launch'}, {'a step ahead' if overlap else 'waiting for each step'}"
        panels[f"{way}: {period:.1f} ms a step"] = spans
    draw_lanes(panels, f"milliseconds, with {requests} requests", TIMINGS["made"])


def draw_mapping_times() -> None:
    """How long the driver takes to map and unmap the same memory, in slabs of different sizes."""
    rows, (figure, ax) = TIMINGS["slabs"], plt.subplots(figsize=(7.5, 2.5))
    for call, shift in (("map", -0.2), ("unmap", 0.2)):
        times = [row[f"{call}_ms"] for row in rows]
        ax.bar_label(ax.bar([x + shift for x in range(len(rows))], times, 0.38, label=call), fmt="%.1f", size=8)
    ax.set_xticks(range(len(rows)), [f"slabs of {row['slab_mib']} MiB" for row in rows])
    ax.set(ylabel=f"milliseconds for {rows[0]['total_gib']} GiB")
    ax.margins(y=0.12)
    ax.legend()
    caption(figure, TIMINGS["made"])
    plt.show()
