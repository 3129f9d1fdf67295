"""A picture of what is left of an archive after saves that failed."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

from book.style import BLUE, GREEN, RED


def draw_saves(found: Mapping[str, Sequence[str]]) -> None:
    """For each way to save and each number of files that fitted: "old", "new", or what went wrong."""
    _, ax = plt.subplots(figsize=(7.5, 0.4 * len(found) + 0.9))
    for y, results in enumerate(found.values()):
        for x, result in enumerate(results):
            ax.barh(y, 0.96, 0.85, x - 0.48, color={"old": BLUE, "new": GREEN}.get(result, RED))
            ax.text(x, y, result, ha="center", va="center", c="white")
    ax.set_xticks(range(len(results)))
    ax.set_yticks(range(len(found)), list(found))
    ax.set(title="The archive that a new engine finds", xlabel="files written before the disk was full, of 3")
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    plt.show()
