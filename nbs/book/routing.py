"""Figures of tokens on their way to experts and to adapters."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle
from torch import Tensor

from book.style import GREY, INK, PALE, PALETTE
from engine.config import ModelConfig

QWEN_30B = ModelConfig(  # Qwen3-30B-A3B
    architecture="Qwen3MoeForCausalLM",
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    layers=48,
    heads=32,
    kv_heads=4,
    head_dim=128,
    context=40960,
    expert_layers=tuple(range(48)),
    experts=128,
    active_experts=8,
    expert_size=768,
)


def draw_costs(tokens: Sequence[int], seconds: Mapping[str, Sequence[float]]) -> None:
    """The least time for a step's products, by its size."""
    _, ax = plt.subplots()
    for name, times in seconds.items():
        ax.loglog(tokens, [1e3 * time for time in times], marker=".", label=name)
    ax.set(xlabel="tokens in the step", ylabel="milliseconds", title="The products of one step on an H100, predicted")
    ax.set_yticks([2, 5, 10, 20, 50], ["2", "5", "10", "20", "50"])
    ax.minorticks_off()
    ax.legend()
    plt.show()


def cell(ax: plt.Axes, x: float, y: float, text: str, fill: str) -> None:
    """A labelled square."""
    ax.add_patch(Rectangle((x - 0.46, y - 0.46), 0.92, 0.92, fc=fill, ec="none"))
    ax.text(x, y, text, ha="center", va="center", color=INK if fill == PALE else "white")


def draw_tiles(chosen: Tensor, experts: int, rows: int, launched: int) -> None:
    """The pairs by token, and the same pairs in their experts' tiles."""
    _, (left, right) = plt.subplots(1, 2, figsize=(7.5, 2.6))
    tokens, active = chosen.shape
    flat = chosen.flatten().tolist()
    for pair, expert in enumerate(flat):
        cell(left, pair // active, pair % active, str(pair), PALETTE[expert])
    left.set_xticks(range(tokens), [f"token\n{token}" for token in range(tokens)])
    left.set_title("The pairs, coloured by expert")
    lists = [[pair for pair, whose in enumerate(flat) if whose == expert] for expert in range(experts)]
    tiles = [(e, pairs[at : at + rows]) for e, pairs in enumerate(lists) for at in range(0, len(pairs), rows)]
    for number, (expert, pairs) in enumerate(tiles):
        for row in range(rows):
            cell(right, number, row, *((str(pairs[row]), PALETTE[expert]) if row < len(pairs) else ("", PALE)))
    for number in range(len(tiles), launched):
        right.add_patch(Rectangle((number - 0.46, -0.46), 0.92, rows - 0.08, fc="none", ec=GREY, ls=":"))
    right.set_xticks(range(launched), [f"expert\n{e}" for e, _ in tiles] + ["spare"] * (launched - len(tiles)))
    right.set_title("The tiles that are launched")
    for ax, width in ((left, tokens), (right, launched)):
        ax.set(xlim=(-0.6, width - 0.4), ylim=(rows - 0.4, -0.6), yticks=[])
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    left.spines["bottom"].set_position(("data", active - 0.4))
    plt.show()


def draw_blocks(whose: Sequence[int], slots: int, rows: int) -> None:
    """A step's tokens in blocks, and which slots each block is multiplied by."""
    _, ax = plt.subplots(figsize=(7.5, 1.9))
    places = [token + 0.6 * (token // rows) for token in range(len(whose))]
    for token, (x, own) in enumerate(zip(places, whose, strict=True)):
        cell(ax, x, -1.5, *((str(own), PALETTE[own]) if own >= 0 else ("–", PALE)))
        for slot in set(whose[token - token % rows :][:rows]) - {-1}:
            cell(ax, x, slot, *(("", PALETTE[slot]) if slot == own else ("0", PALE)))
    ax.set_yticks([-1.5, *range(slots)], ["token's slot", *(f"times slot {slot}" for slot in range(slots))])
    ax.set(xlim=(-0.6, places[-1] + 0.6), ylim=(slots - 0.4, -2.1), xticks=[], aspect="equal")
    ax.set_title(f"{rows} decodes and two prompts, in blocks of {rows}. Where it is blank, nothing is computed")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    plt.show()


def draw_waits(runs: Mapping[str, Sequence[tuple[str, int, int, int]]]) -> None:
    """For each rule, a line for each request: thin while it waits, and thick while it runs."""
    _, axes = plt.subplots(1, len(runs), sharex=True, sharey=True)
    for ax, (rule, lives) in zip(axes, runs.items(), strict=True):
        names = list(dict.fromkeys(name for name, *_ in lives))
        for number, (name, came, start, end) in enumerate(lives):
            colour = PALETTE[names.index(name)]
            ax.hlines(number, came, start, colour, lw=0.7)
            ax.hlines(number, start, end + 1, colour, lw=3.5, label=name if number <= 2 and number != 1 else None)
        ax.set(title=rule, xlabel="step")
    axes[0].set_ylabel("request")
    axes[0].invert_yaxis()
    axes[-1].legend(loc="upper right")
    plt.show()
