"""For the chapters on programs: a server beside the notebook, what a core still holds, and drawings."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.pyplot as plt

from book.dialects import in_background
from book.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, PALETTE
from engine.async_llm import AsyncLLM
from engine.server.serve import ServerArgs, build_app


def served(llm: AsyncLLM, name: str, **options: Any) -> AbstractContextManager[str]:
    """The URL of the whole server in front of an engine. It has its own thread, so the caller may block."""
    return in_background(build_app(llm, ServerArgs([name], disable_log_stats=True, **options)))


def holdings(core: Any) -> dict[str, int]:
    """What a core holds for anyone: requests, their pages, and claims on cached pages."""
    stats = core.stats()
    return {
        "requests": stats.running + stats.waiting,
        "pages": stats.pages_used,
        "claims": len(core.loop.ledger.claims),
    }


def held(llm: AsyncLLM) -> dict[str, int]:
    """An engine's holdings, once it has carried out every command sent so far."""
    return llm.receiver.call(holdings, []).result()


def draw_transcript(pieces: Sequence[tuple[str, str]]) -> None:
    """Pairs of what the template wrote and what the program said, a message to a row."""
    colours = {"template": PALE, "system": GREEN, "user": BLUE, "assistant": ORANGE}
    rows = list(zip(pieces[::2], pieces[1::2], strict=True))
    _, ax = plt.subplots(figsize=(7.5, 0.5 + 0.36 * len(rows)))
    for y, row in enumerate(rows):
        x = 0
        for who, text in row:
            shown, ink = text.replace("\n", "\\n"), INK if who == "template" else "white"
            ax.barh(y, len(shown), left=x, height=0.8, color=colours[who])
            ax.text(x + len(shown) / 2, y, shown, ha="center", va="center", family="monospace", color=ink)
            x += len(shown)
    ax.set(xlim=(0, 80), title="Grey is the template's, found with stand-ins. Colour is the program's.")
    ax.invert_yaxis()
    ax.axis("off")
    plt.show()


def draw_scores(scores: Mapping[str, Sequence[tuple[str, float]]], title: str) -> None:
    """For each choice, a bar for each of its tokens, and a line at their mean."""
    _, axes = plt.subplots(1, len(scores), sharey=True, width_ratios=[len(row) + 0.5 for row in scores.values()])
    for ax, shade, (choice, row) in zip(axes, PALETTE, scores.items(), strict=False):
        values = [value for _, value in row]
        ax.bar(range(len(row)), values, color=shade, width=0.7)
        ax.axhline(sum(values) / len(values), color=INK, ls="--", lw=1)
        ax.set_xticks(range(len(row)), [word for word, _ in row])
        ax.set_xlabel(choice.strip(), color=GREY)
    axes[0].set_ylabel("log-probability")
    plt.suptitle(title, x=0.01, ha="left", fontsize=10)
    plt.show()
