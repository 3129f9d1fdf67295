"""Overhear the calls that one request causes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import matplotlib.pyplot as plt
import torch

from book.style import BLUE, GREY


@dataclass
class Call:
    name: str
    arguments: list[Any]
    result: Any = None


def kept(value: Any) -> Any:
    """A value that outlives the engine. A small tensor is copied, and of a large one only the shape is kept."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone() if value.numel() < 100_000 else value.to("meta")


class Tap(ExitStack):
    """While it is entered, it notes every call of the named methods of these classes."""

    def __init__(self, doors: Mapping[type, Sequence[str]]) -> None:
        super().__init__()
        self.doors, self.calls = doors, list[Call]()

    def __enter__(self) -> "Tap":
        for owner, names in self.doors.items():
            for name in names:
                self.listen(owner, name)
        return self

    def listen(self, owner: type, name: str) -> None:
        real = vars(owner)[name]

        def noted(instance: Any, *arguments: Any, **options: Any) -> Any:
            self.calls.append(call := Call(name, [*map(kept, arguments)]))
            result = real.__get__(instance)(*arguments, **options)
            call.result = kept(result)
            return result

        self.enter_context(patch.object(owner, name, noted))

    def __getitem__(self, name: str) -> list[Call]:
        return [call for call in self.calls if call.name == name]


def draw_calls(tap: Tap, lanes: Mapping[str, str], count: int) -> None:
    """The first calls of these methods from left to right, each numbered within its lane."""
    names = [call.name for call in tap.calls if call.name in lanes][:count]
    heights = [list(lanes).index(name) for name in names]
    _, ax = plt.subplots(figsize=(7.5, 2.8))
    ax.plot(heights, color=GREY, lw=0.8, zorder=0)
    ax.scatter(range(len(names)), heights, s=190, color=BLUE)
    for x, (name, y) in enumerate(zip(names, heights, strict=True)):
        ax.text(x, y, str(names[: x + 1].count(name)), color="white", ha="center", va="center")
    ax.set_yticks(range(len(lanes)), list(lanes.values()))
    ax.set(xticks=[], xlabel="order of the calls", ylim=(len(lanes) - 0.4, -0.6))
    plt.show()
