"""A checksum device with a page table for each window, and drawings of what a windowed request holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

from book.checksum_core import VOCAB, ChecksumCore, ChecksumDevice, checksum, entry
from book.style import BLUE, GREY, ORANGE, PALE
from engine.config import PAGE
from engine.scheduler.scheduler import Chunk, StepPlan, StepResult


class WindowDevice(ChecksumDevice):
    """Writes through every table, and spoils a row's tokens once any window has shown it a wrong entry."""

    def __init__(self, rows: int, windows: Sequence[int]) -> None:
        super().__init__(rows)
        self.windows, self.spoiled = windows, set[str]()
        self.entries: dict[tuple[int, int], int] = {}  # the page, by line of the page table and index

    def run(self, plan: StepPlan) -> StepResult:
        for line, first, pages in plan.page_changes:
            self.entries |= {(line, index): page for index, page in enumerate(pages, first)}
        return super().run(StepPlan(plan.chunks, plan.admissions))

    def place(self, chunk: Chunk, table: int, position: int) -> tuple[int, int]:
        return self.entries.get((chunk.row * len(self.windows) + table, position // PAGE), 0), position % PAGE

    def write(self, chunk: Chunk) -> None:
        row = self.rows[chunk.row]
        for position in range(row.computed, row.computed + chunk.count):
            for table in range(len(self.windows)):
                value = entry(chunk.request, row.tokens[: position + 1]) + table
                self.memory[self.place(chunk, table, position)] = value

    def sample(self, chunk: Chunk) -> list[int]:
        row = self.rows[chunk.row]
        start, row.computed = row.computed, row.computed + chunk.count
        truth = [entry(chunk.request, row.tokens[: end + 1]) for end in range(row.computed)]
        for table, window in enumerate(self.windows):
            seen = range(max(0, start + 1 - window) if window else 0, row.computed)
            if any(self.memory.get(self.place(chunk, table, key)) != truth[key] + table for key in seen):
                self.spoiled.add(chunk.request.id)
        tokens = [(checksum(truth) + (chunk.request.id in self.spoiled)) % VOCAB] * chunk.samples
        row.tokens += tokens
        return tokens


class WindowCore(ChecksumCore):
    """The real scheduler and a window ledger, in the overlapped loop, on that device."""

    def __init__(self, ledger: Any, rows: int = 4) -> None:
        super().__init__(ledger, ledger.budget, rows)
        self.device = WindowDevice(rows, ledger.windows)


def draw_sliding(history: Sequence[tuple[int, list[dict[int, int]]]], windows: Sequence[int]) -> None:
    """A request's tables at each step that changed them. `history` has its planned tokens and its pages by entry."""
    shown = [step for i, step in enumerate(history) if not i or step[1] != history[i - 1][1]]
    width = 1 + max(index for table in shown[-1][1] for index in table)
    _, axes = plt.subplots(1, len(windows), figsize=(7.5, 0.9 + 0.28 * len(shown)), sharey=True)
    for number, (ax, window) in enumerate(zip(axes, windows, strict=True)):
        for y, (_, tables) in enumerate(shown):
            for index in range(max(tables[number]) + 1):
                page = tables[number].get(index)
                fill = PALE if page is None else ORANGE if window else BLUE
                ax.add_patch(Rectangle((index, y - 0.5), 1, 1, fc=fill, ec="white", lw=1.5))
                ax.text(index + 0.5, y, page or "", ha="center", va="center", color="white", size=8)
        title = f"Window of {window}: grey is let go" if window else "Full layers"
        ax.set(title=title, xlim=(0, width), ylim=(len(shown) - 0.5, -0.5), xlabel="position")
        ax.set_xticks(range(0, width + 1, 2), [str(index * PAGE) for index in range(0, width + 1, 2)])
        ax.spines[:].set_visible(False)
    axes[0].set_yticks(range(len(shown)), [str(planned) for planned, _ in shown])
    axes[0].set_ylabel("tokens after the step")
    plt.show()


def draw_held(every_key: Mapping[int, int], most: Mapping[int, int], decoding: Mapping[int, int]) -> None:
    """The bytes that one request holds, by the length of its prompt."""
    _, ax = plt.subplots()
    lines = [("keeping every key", every_key, GREY), ("with windows, at its most", most, ORANGE)]
    for label, sizes, colour in [*lines, ("with windows, decoding", decoding, BLUE)]:
        ax.plot(list(sizes), [size / 2**30 for size in sizes.values()], "o-", ms=3, color=colour, label=label)
    ax.set(title="One request's KV cache in Gemma 3 4B", xlabel="tokens in the prompt", ylabel="GiB")
    ax.legend()
    plt.show()
