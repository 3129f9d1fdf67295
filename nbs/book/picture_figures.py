"""Figures of pictures in prompts, and of vectors made from texts."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Rectangle
from PIL import Image

from book.style import BLUE, GREY, INK, PALE, PALETTE
from engine.requests import Request


def draw_places(image: Image.Image, request: Request, chunks: Sequence[Any]) -> None:
    """A picture's grid beside the prompt that holds it, both coloured by the step that reads each token."""
    [picture], (_, (left, right)) = request.pictures, plt.subplots(1, 2, figsize=(7.5, 1.9), width_ratios=[1, 2.2])
    rows, columns = picture.grid
    left.imshow(image, extent=(0, columns, rows, 0), alpha=0.35)
    for step, chunk in enumerate(chunks):
        right.text(-0.3, step + 0.45, f"step {step + 1}", ha="right", va="center", color=PALETTE[step])
        for place in range(chunk.start, min(chunk.start + chunk.count, len(request.prompt))):
            index, x = picture.places.index(place) if place in picture.places else None, place - chunk.start
            right.add_patch(Rectangle((x, step), 0.92, 0.9, fc=PALE if index is None else PALETTE[step]))
            if index is not None:
                right.text(x + 0.46, step + 0.47, index, ha="center", va="center", color="white", size=8)
                y, x = divmod(index, columns)
                left.add_patch(Rectangle((x + 0.05, y + 0.05), 0.9, 0.9, fill=False, ec=PALETTE[step], lw=1.5))
                left.text(x + 0.5, y + 0.52, index, ha="center", va="center", color=INK, size=8)
    left.set_title("The picture's vectors")
    right.set(xlim=(-2, chunks[0].count), ylim=(len(chunks), 0), title="The prompt, a chunk a step (words are grey)")
    for ax in (left, right):
        ax.axis("off")
    plt.show()


def draw_axes(positions: np.ndarray, places: Sequence[int]) -> None:
    """Each token's slot, and its position on three axes."""
    _, ax = plt.subplots(figsize=(6, 1.8))
    table = {"slot": range(len(positions)), **dict(zip(["time", "row", "column"], positions.T, strict=True))}
    for y, (name, values) in enumerate(table.items()):
        ax.text(-0.2, y + 0.45, name, ha="right", va="center")
        for x, value in enumerate(values):
            lit = y and x in places
            ax.add_patch(Rectangle((x, y), 0.92, 0.9, fc=BLUE if lit else PALE if y else "white"))
            ax.text(x + 0.46, y + 0.47, value, ha="center", va="center", color="white" if lit else INK if y else GREY)
    ax.set(xlim=(-1.2, len(positions)), ylim=(4, 0), title="Two words, a picture of 2 × 3 (blue), and two words")
    ax.axis("off")
    plt.show()


def draw_gallery(rows: Mapping[str, Mapping[str, Image.Image]]) -> None:
    """Rows of images, under the same headings."""
    columns = len(next(iter(rows.values())))
    _, axes = plt.subplots(len(rows), columns, figsize=(min(7.5, 1.5 * columns + 0.5), 1.35 * len(rows)), squeeze=False)
    for y, (label, images) in enumerate(rows.items()):
        axes[y, 0].set_ylabel(label)
        for ax, (name, image) in zip(axes[y], images.items(), strict=True):
            ax.imshow(image)
            ax.set(xticks=[], yticks=[], title="" if y else name)
            ax.spines[:].set(visible=True, color=GREY)
    plt.show()


def draw_likeness(texts: Sequence[str], vectors: np.ndarray) -> None:
    """The product of every two vectors."""
    _, ax = plt.subplots(figsize=(6, 2.3))
    ax.imshow(products := vectors @ vectors.T, cmap="Blues", vmin=0, vmax=1)
    for (y, x), value in np.ndenumerate(products):
        ax.text(x, y, f"{value:.2f}", ha="center", va="center", color="white" if value > 0.55 else INK)
    numbers = range(len(texts))
    ax.set_xticks(numbers, [str(number + 1) for number in numbers])
    ax.set_yticks(numbers, [f"{text}  {number + 1}" for number, text in enumerate(texts)])
    ax.spines[:].set_visible(False)
    plt.show()


def draw_rankings(texts: Sequence[str], scores: Mapping[str, Sequence[float]]) -> None:
    """Several models' scores for the same texts, with each one's favourite lit."""
    _, axes = plt.subplots(1, len(scores), figsize=(7.5, 0.6 + 0.35 * len(texts)), sharey=True)
    for ax, (name, values) in zip(axes, scores.items(), strict=True):
        ax.barh(texts, values, color=[BLUE if value == max(values) else GREY for value in values])
        ax.set(title=name, ylim=(len(texts) - 0.5, -0.5))
    plt.show()


def draw_sizes(sizes: Mapping[str, int], title: str) -> None:
    """A bar for each size."""
    _, ax = plt.subplots(figsize=(6, 1.5))
    ax.bar_label(ax.barh(list(sizes), list(sizes.values()), color=BLUE), fmt="{:,.0f}", padding=3)
    ax.set(title=title, xticks=[], ylim=(len(sizes) - 0.5, -0.5), xlim=(0, 1.1 * max(sizes.values())))
    ax.spines["bottom"].set_visible(False)
    plt.show()
