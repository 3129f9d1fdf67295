"""Adapters with random weights for the tiny checkpoints. PEFT writes them, and is their oracle."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from book.tiny import oracle


def tiny_adapter(model: str, seed: int = 0, spread: float = 0.2, **options: Any) -> str:
    """Write an adapter for a tiny checkpoint, beside it. The options are those of PEFT's LoraConfig."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        tuned = peft.get_peft_model(oracle(model), peft.LoraConfig(**{"target_modules": "all-linear"} | options))
        for name, parameter in tuned.named_parameters():
            if ".lora_" in name:  # B starts as zeros, which would change nothing
                parameter.normal_(0, spread)
    folder = tempfile.mkdtemp(prefix="adapter-", dir=Path(model).parent)
    tuned.save_pretrained(folder)
    return folder


def peft_oracle(model: str, adapter: str | Path | None, dtype: torch.dtype = torch.float32) -> Any:
    """A checkpoint as PEFT runs it with an adapter, or as transformers runs it with none."""
    plain = oracle(model, dtype)
    return peft.PeftModel.from_pretrained(plain, str(adapter), torch_device="cpu").eval() if adapter else plain


def draw_ranks(matrices: Sequence[str], adapter: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Which of a model's matrices an adapter corrects, and at what rank."""
    import matplotlib.pyplot as plt

    from book.routing import cell
    from book.style import BLUE, ORANGE, PALE

    _, ax = plt.subplots(figsize=(7.5, 1.7))
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in matrices))
    ranks, layers = {name: len(a) for name, (a, _) in adapter.items()}, len(matrices) // len(kinds)
    for index, name in enumerate(matrices):
        rank = ranks.get(name)
        fill = PALE if not rank else BLUE if rank == min(ranks.values()) else ORANGE
        cell(ax, index % len(kinds), index // len(kinds), f"rank {rank}" if rank else "zeros", fill)
    ax.set_xticks(range(len(kinds)), kinds)
    ax.set_yticks(range(layers), [f"layer {layer}" for layer in range(layers)])
    ax.set(xlim=(-0.6, len(kinds) - 0.4), ylim=(layers - 0.4, -0.6), title="What our adapter puts in a slot")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    plt.show()


def draw_reuse(requests: Sequence[tuple[str, str, int]], length: int) -> None:
    """For each request (the model asked for, the weights behind it, tokens cached), where its prompt came from."""
    import matplotlib.pyplot as plt

    from book.style import GREEN, GREY

    _, ax = plt.subplots(figsize=(7.5, 2.4))
    places, cached = range(len(requests)), [count for *_, count in requests]
    ax.bar(places, cached, color=GREEN, label="from the cache")
    ax.bar(places, [length - count for count in cached], bottom=cached, color=GREY, label="computed")
    ax.set_xticks(places, [f'"{model}"\n{weights}' for model, weights, _ in requests])
    ax.set(ylabel="prompt tokens", title="Seven requests in turn: the name asked for, and the weights behind it")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()
