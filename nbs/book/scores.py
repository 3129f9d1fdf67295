"""Figures for the chapter on logits, and a meter for the memory that tensors hold."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from book.style import BLUE, GREY, INK, ORANGE


class Meter(TorchFunctionMode):
    """After each torch call in this context, notes the bytes that the calls' new results still hold."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakSet[torch.UntypedStorage] = WeakSet()
        self.readings: list[int] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for part in result if isinstance(result, tuple) else [result]:
            if isinstance(part, Tensor) and part._base is None:  # a view takes no memory of its own
                self.alive.add(part.untyped_storage())
        self.readings.append(sum(storage.nbytes() for storage in self.alive))
        return result


def draw_memory(meters: dict[str, Meter]) -> None:
    """Each meter's readings in order, on one scale, and the last one's first few again from close up."""
    _, axes = plt.subplots(1, len(meters) + 1, figsize=(7.5, 2.4))
    highest = max(max(meter.readings) for meter in meters.values())
    for ax, (title, meter) in zip(axes, meters.items(), strict=False):
        ax.stairs([reading / 1e9 for reading in meter.readings], fill=True, color=BLUE)
        ax.set(title=title, ylim=(0, 1.05 * highest / 1e9), xlabel="torch calls", ylabel="GB held")
    start = meter.readings[: len(meter.readings) // 16]
    axes[-1].stairs([reading / 1e6 for reading in start], fill=True, color=BLUE)
    axes[-1].set(title="its start, magnified", xlabel="torch calls", ylabel="MB held")
    plt.show()


def draw_penalties(words: list[str], before: Tensor, after: dict[str, Tensor]) -> None:
    """Each word's logit before and after each penalty."""
    figure, axes = plt.subplots(1, len(after), figsize=(7.5, 2.5), sharey=True)
    places = torch.arange(len(words))
    for ax, (title, bent) in zip(axes, after.items(), strict=True):
        ax.bar(places - 0.19, before, 0.38, color=GREY, label="before")
        ax.bar(places + 0.19, bent, 0.38, color=ORANGE, label="after")
        ax.axhline(0, color=INK, lw=0.6)
        ax.set(title=title, xticks=places, xticklabels=words)
    axes[0].set_ylabel("logit")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    plt.show()
