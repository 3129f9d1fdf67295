"""Helpers for the chapters on FP8: matrices to test with, a mend for Triton's interpreter, and figures."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.model.fp8 import FP8, LARGEST, Matrix, quantize


def random_matrix(*shape: int, group: int = 0, rounds_inputs: bool = True, device: str = "cpu") -> Matrix:
    """A matrix whose scales differ widely, so that to take the wrong one shows."""
    numbers, scales = quantize(torch.randn(shape, device=device) * shape[-1] ** -0.5, group)
    scales = (scales * (0.25 + torch.rand_like(scales))).mT.contiguous()
    bounds = torch.tensor([0, float("inf")], device=device) if rounds_inputs else None
    return Matrix(numbers.to(FP8).view(torch.uint8), scales, bounds, group)


def mend_interpreter() -> None:
    """Make Triton's interpreter round float32 to FP8 as a card does. Its own way drops a carry into the exponent."""
    import triton.language as tl
    from triton.runtime import interpreter

    theirs = interpreter._convert_float

    def convert(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source == tl.float32 and target == tl.float8e4nv:
            return torch.tensor(data).clamp(-LARGEST, LARGEST).to(FP8).view(torch.uint8).numpy()
        if source == tl.float8e4nv and target == tl.float16:
            return torch.tensor(data).view(FP8).half().numpy()
        return theirs(data, source, target, rounding)

    if theirs.__module__ != __name__:
        interpreter._convert_float = convert


def draw_gains(panels: Mapping[str, Mapping[int, Mapping[int, float]]]) -> None:
    """For each model and context, the predicted gain against the number of requests."""
    from book.style import plt

    _, axes = plt.subplots(1, len(panels), sharey=True)
    for ax, (title, curves) in zip(axes, panels.items(), strict=True):
        for context, curve in curves.items():
            ax.semilogx(list(curve), list(curve.values()), label=f"{context:,} tokens each")
        ax.set_xticks(list(curve), list(map(str, curve)))
        ax.minorticks_off()
        ax.set(title=title, xlabel="requests in a decode step", ylim=(1, 2))
    axes[0].set_ylabel("predicted speed, as a multiple")
    axes[-1].legend()
    plt.show()


def draw_measured(
    panels: Mapping[str, Mapping[str, Mapping[int, float]]], xlabels: list[str], made: Mapping[str, str]
) -> None:
    """Speed as a multiple of bfloat16's. A curve named "predicted" is dashed, and a loss is shaded."""
    from book.speed_figures import caption
    from book.style import GREY, PALE, plt

    figure, axes = plt.subplots(1, len(panels), sharey=True, figsize=(7.5, 3.4))
    for ax, (title, curves), label in zip(axes, panels.items(), xlabels, strict=True):
        ax.axhspan(0, 1, color=PALE)
        for name, curve in curves.items():
            look = {"color": GREY, "ls": "--"} if name == "predicted" else {"marker": "o", "ms": 4}
            ax.semilogx(list(curve), list(curve.values()), label=name, **look)
        ax.set_xticks(list(curve), list(map(str, curve)))
        ax.minorticks_off()
        ax.set(title=title, xlabel=label, ylim=(0, 2.2))
    axes[0].set_ylabel("times as fast as bfloat16")
    axes[0].legend(loc="lower left", fontsize=8)
    caption(figure, made)
    plt.show()


def draw_format(values: Tensor, nearest: Callable[[Tensor], Tensor]) -> None:
    """FP8's positive numbers, and the error of rounding to them."""
    from book.style import BLUE, INK, plt

    _, ax = plt.subplots(figsize=(7.5, 2.6))
    x = torch.logspace(-3, 2.8, 20_000)
    ax.semilogx(x, 100 * (nearest(x) - x).abs() / x, color=BLUE, lw=0.7)
    ax.vlines(values[values > 0], -2.5, -0.7, color=INK, lw=0.6)
    ax.set(xlabel="the number (each tick below the curve is one that FP8 has)", ylabel="error, %", ylim=(-3, 25))
    plt.show()


def draw_errors(exact: Tensor, ours: Tensor) -> None:
    """How each token's surprise changed."""
    from book.style import BLUE, ORANGE, plt

    _, ax = plt.subplots(figsize=(7.5, 2.8))
    ax.scatter(exact, ours - exact, s=7, color=BLUE, alpha=0.6, lw=0, label="a token")
    ax.axhline(float((ours - exact).mean()), color=ORANGE, lw=1, label="the mean")
    ax.set(xlabel="surprise in float32", ylabel="change in FP8")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    plt.show()


def draw_sharing(panels: Mapping[str, Tensor], rows: list[str]) -> None:
    """Each weight of a stack, coloured by the number of its stored scale."""
    from matplotlib.colors import ListedColormap

    from book.style import INK, PALETTE, plt

    _, axes = plt.subplots(1, len(panels), figsize=(7.5, 2.1), sharey=True)
    for ax, (title, numbers) in zip(axes, panels.items(), strict=True):
        ax.pcolormesh(numbers, cmap=ListedColormap(PALETTE), vmin=-0.5, vmax=len(PALETTE) - 0.5, ec="white", lw=1)
        ax.axhline(rows.count(rows[0]), color=INK, lw=2)
        ax.set(title=title, xlabel="inputs", xticks=[], ylim=(len(rows), 0))
        ax.set_yticks([row + 0.5 for row in range(len(rows))], rows)
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    plt.show()
