"""Which of a request's tokens each of two cores computed."""

from collections.abc import Mapping

import matplotlib.pyplot as plt

from book.style import BLUE, ORANGE


def draw_relays(work: Mapping[str, tuple[int, int]], total: int) -> None:
    """For each case, the first core computed so many tokens from the start, and the second so many up to the end."""
    _, ax = plt.subplots()
    rows, (first, second) = range(len(work)), zip(*work.values(), strict=True)
    ax.barh([row - 0.17 for row in rows], first, 0.32, color=BLUE, label="computed by the first core")
    starts = [total - count for count in second]
    ax.barh([row + 0.17 for row in rows], second, 0.32, starts, color=ORANGE, label="by the second")
    ax.set(yticks=rows, yticklabels=list(work), xlabel="position in the request", xlim=(0, total))
    ax.invert_yaxis()
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    plt.show()
