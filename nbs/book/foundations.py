"""Drawings for the chapters on configuration, requests and the registry."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

from book.style import BLUE, GREY, INK, ORANGE, PALE, colour

PACKAGE = Path(str(files("engine")))


def draw_memory(title: str, weights: int, cache: int, counts: Sequence[int]) -> None:
    """The bytes of the weights, and of the caches of some numbers of requests."""
    _, ax = plt.subplots(figsize=(7.5, 2))
    labels = [f"{count} request{'s' * (count > 1)}" for count in counts]
    ax.barh(labels, weights / 1e9, color=BLUE, label="weights")
    for label, count in zip(labels, counts, strict=True):
        for i in range(count):
            name = "one request's KV cache" if label == labels[0] and not i else None
            ax.barh(label, cache / 1e9, left=(weights + i * cache) / 1e9, color=ORANGE, ec="white", label=name)
    ax.invert_yaxis()
    ax.set(xlabel="GB", title=title)
    ax.legend(loc="upper right")
    plt.show()


def draw_limits(budget: int, rows: int, context: int, requests: Mapping[str, tuple[int, int]]) -> None:
    """A step as a table: a row for each running request, with its (earlier, new) tokens."""
    _, ax = plt.subplots(figsize=(7.5, 0.3 * rows + 1))
    for y in range(rows):
        for x in range(context):
            ax.add_patch(Rectangle((x, y - 0.42), 0.88, 0.84, fc="white", ec=PALE))
    for y, (name, (earlier, new)) in enumerate(requests.items()):
        for x in range(earlier + new):
            ax.add_patch(Rectangle((x, y - 0.42), 0.88, 0.84, fc=colour(name), alpha=0.25 if x < earlier else 1))
    spent = sum(new for _, new in requests.values())
    ax.set(xlim=(-0.2, context), ylim=(rows - 0.5, -0.5), xticks=[], xlabel=f"context = {context} tokens")
    ax.set_yticks(range(rows), [*requests, *["free"] * (rows - len(requests))])
    ax.set(ylabel=f"rows = {rows}", title=f"One step computes the dark tokens: {spent}, of a budget of {budget}")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    plt.show()


def draw_messages(messages: Sequence[tuple[str, Sequence[tuple[str, str]]]]) -> None:
    """The traffic of requests A and B. Each message goes "in" to the core or "out", and has (id, text) parts."""
    _, ax = plt.subplots(figsize=(7.5, 0.42 * len(messages) + 0.4))
    for x, name in enumerate(["front end", "core"]):
        ax.plot([x, x], [-0.7, len(messages) - 0.7], color=GREY, lw=1)
        ax.text(x, -0.85, name, ha="center")
    for y, (direction, parts) in enumerate(messages):
        start = int(direction == "out")
        ax.annotate("", (1 - start, y), (start, y), arrowprops={"arrowstyle": "->", "color": GREY})
        for request_id, text in parts:
            x = 0.04 + 0.5 * ("AB".index(request_id) if start else 0)
            ax.text(x, y - 0.15, text, color=colour(request_id))
    ax.set(xlim=(-0.08, 1.08), ylim=(len(messages) - 0.6, -1.2))
    ax.axis("off")
    plt.show()


def draw_registries(registries: Mapping[str, Mapping[str, str]]) -> None:
    """Each registry's names, and the modules that they lead to."""
    lines = [
        (kind, name, target.partition(":")[0]) for kind, parts in registries.items() for name, target in parts.items()
    ]
    _, ax = plt.subplots(figsize=(7.5, 0.26 * len(lines) + 0.2))
    for column, (x, align) in enumerate([(0, "right"), (1, "center"), (2, "left")]):
        for label in dict.fromkeys(line[column] for line in lines):
            ys = [y for y, line in enumerate(lines) if line[column] == label]
            middle = sum(ys) / len(ys)
            fill, ink = (BLUE, "white") if column == 1 else (PALE, INK)
            box = {"boxstyle": "round,pad=0.25", "fc": fill, "ec": "none"}
            ax.text(x, middle, label, ha=align, va="center", color=ink, bbox=box)
            for y in ys * (column != 1):
                ax.plot([x, (x + 1) / 2, 1], [middle, y, y], color=GREY, lw=0.8)
    ax.set(xlim=(-0.8, 3.2), ylim=(len(lines) - 0.5, -0.5))
    ax.axis("off")
    plt.show()


def source_of(module: str) -> str:
    """The text of one of the engine's modules, which is not imported."""
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")


def chapter_of(source: str) -> int:
    """The number of the chapter that exported this text, or 0 if none did."""
    found = re.search(r"nbs/(\d+)", source.partition("\n")[0])
    return int(found[1]) if found else 0


def draw_reach(registries: Mapping[str, Iterable[str]]) -> None:
    """For each registry, the first chapter that imports it, and the chapters that its addresses lead to."""
    sources, lines = [path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")], []
    for name, addresses in registries.items():
        first = min(chapter_of(text) for text in sources if re.search(rf"registry import .*\b{name}\b", text))
        lines.append((first, name, [chapter_of(source_of(address.partition(":")[0])) for address in addresses]))
    figure, ax = plt.subplots(figsize=(7.5, 0.22 * len(lines) + 0.9))
    for y, (first, _, parts) in enumerate(lines := sorted(lines)):
        ax.plot([min(first, *parts), max(first, *parts)], [y, y], color=GREY, lw=0.8)
        ax.plot(parts, [y] * len(parts), "o", color=BLUE, ms=5, label=None if y else "supplies a part")
        ax.plot(first, y, "|", color=ORANGE, ms=11, mew=2, label=None if y else "first asks for one")
    ax.set_yticks(range(len(lines)), [name for _, name, _ in lines], fontsize=8)
    ax.set(xlabel="chapter", xlim=(0, None), ylim=(len(lines) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=2)
    plt.show()
