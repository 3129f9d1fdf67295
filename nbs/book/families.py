"""Drawings of how families of models differ, and of which tokens reach which."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from book.style import BLUE, ORANGE, PALE


def draw_layers(models: Mapping[str, Any]) -> None:
    """Each layer of each model: whether it has a window, and the share of a head that it rotates."""
    figure, ax = plt.subplots(figsize=(7.5, 2.7))
    for y, model in enumerate(models.values()):
        config = model.config
        for x, rope in enumerate(model.ropes()):
            colour, share = ORANGE if config.windows and config.windows[x] else BLUE, rope.shape[1] / config.head_dim
            ax.add_patch(Rectangle((x - 0.45, y - 0.35), 0.9, 0.7, fc=colour, alpha=0.25, lw=0))
            ax.add_patch(Rectangle((x - 0.45, y - 0.35), 0.9 * share, 0.7, fc=colour, lw=0))
    layers = max(len(model.blocks) for model in models.values())
    ax.set(xlim=(-0.5, layers - 0.5), ylim=(len(models) - 0.5, -0.5), xticks=range(layers), xlabel="layer")
    ax.set_yticks(range(len(models)), list(models))
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    keys = [Patch(fc=BLUE, label="full"), Patch(fc=ORANGE, label="windowed")]
    keys.append(Patch(fc=BLUE, alpha=0.25, label="the part of a head that is not rotated"))
    figure.legend(handles=keys, loc="outside upper right", ncols=3)
    plt.show()


def draw_reach(panels: Mapping[str, Tensor]) -> None:
    """For each model, which tokens' outputs (lines) change when one token (a column) is replaced."""
    _, axes = plt.subplots(1, len(panels), figsize=(7.5, 2.8), sharey=True)
    for ax, (title, reached) in zip(axes, panels.items(), strict=True):
        ax.pcolormesh(reached, cmap=ListedColormap([PALE, BLUE]), vmin=0, vmax=1, ec="white", lw=1)
        ax.set(title=title, xlabel="token replaced", aspect="equal", xticks=[], yticks=[], ylim=(len(reached), 0))
        ax.spines[:].set_visible(False)
    axes[0].set_ylabel("output that changes")
    plt.show()
