"""The system map that opens each chapter."""

import matplotlib.pyplot as plt
from matplotlib.patches import FancyBboxPatch

from book.style import BLUE, GREY, INK, PALE

PARTS = {
    "server": (0, 1),
    "text": (1, 1),
    "requests": (2, 1),
    "scheduler": (3, 1),
    "runner": (4, 1),
    "model": (5, 1),
    "ops": (6, 1),
    "programs": (0, 0),
    "config": (1, 0),
    "pool": (2, 0),
    "KV cache": (3, 0),
    "memory": (4, 0),
    "sampler": (5, 0),
}
PATH = ["server", "text", "requests", "scheduler", "runner", "model", "ops"]
SIDES = {"programs": "server", "pool": "requests", "KV cache": "scheduler", "memory": "runner", "sampler": "runner"}
LINKS = [*zip(PATH, PATH[1:], strict=False), *SIDES.items()]


def you_are_here(*here: str) -> None:
    """Draw the way of a request, with the named parts lit."""
    _, ax = plt.subplots(figsize=(7.5, 1.25))
    for a, b in LINKS:
        ax.plot(*zip(PARTS[a], PARTS[b], strict=True), color=GREY, lw=1, zorder=0)
    lit = [PARTS[name] for name in here]
    for name, (x, y) in PARTS.items():
        fill, ink = (BLUE, "white") if (x, y) in lit else (PALE, INK)
        ax.add_patch(FancyBboxPatch((x - 0.36, y - 0.24), 0.72, 0.48, "round,pad=0.04", fc=fill, ec="none"))
        ax.text(x, y, name, ha="center", va="center", color=ink)
    ax.axvline(2.5, color=GREY, lw=0.8, ls=":")
    ax.text(2.44, 1.55, "front end: text", ha="right", color=GREY)
    ax.text(2.56, 1.55, "core: tokens", color=GREY)
    ax.set(xlim=(-0.5, 6.5), ylim=(-0.4, 1.85))
    ax.axis("off")
    plt.show()
