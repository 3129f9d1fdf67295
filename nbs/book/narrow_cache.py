"""An oracle for a KV cache of 8 bits, checkpoints that carry scales for one, and the drawings of its chapter."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import matplotlib.pyplot as plt
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import DynamicCache

from book.style import BLUE, ORANGE, PALE
from book.tiny import oracle

Scales = Sequence[tuple[float, float]]  # of each layer's keys and values


class RoundingCache(DynamicCache):
    """transformers' cache, which here gives back what a narrower type would have kept."""

    def __init__(self, kind: torch.dtype, scales: Scales | None) -> None:
        super().__init__()
        self.kind, self.scales = kind, scales

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **options: Any) -> Any:
        largest, scales = torch.finfo(self.kind).max, self.scales[layer] if self.scales else (1.0, 1.0)
        pairs = zip((keys, values), scales, strict=True)
        kept = [(x / scale).clamp(-largest, largest).to(self.kind).to(x.dtype) * scale for x, scale in pairs]
        return super().update(*kept, layer, *args, **options)


@torch.no_grad()
def rounded_logprobs(model: str, tokens: list[int], kind: torch.dtype, scales: Scales | None = None) -> Tensor:
    """transformers' log-probability of each token but the first, with keys and values rounded to `kind`."""
    ids = torch.tensor(tokens)
    logits = oracle(model)(ids[None], past_key_values=RoundingCache(kind, scales), use_cache=True).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]


def with_scales(model: str, names: Sequence[str], scales: Scales) -> str:
    """A copy of a tiny checkpoint, whose layers have scales under these names."""
    folder = shutil.copytree(model, mkdtemp(dir=Path(model).parent), dirs_exist_ok=True)
    tensors = load_file(path := Path(folder, "model.safetensors"))
    for layer, pair in enumerate(scales):
        for name, scale in zip(names, pair, strict=False):
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    save_file(tensors, path, {"format": "pt"})
    return str(folder)


def draw_ranges(pages: Tensor) -> None:
    """The sizes of each layer's keys and values, against what e4m3 holds. `pages` are full pages of a cache."""
    _, axes = plt.subplots(1, 2, sharey=True, figsize=(7.5, 3.2))
    info = torch.finfo(torch.float8_e4m3fn)
    for ax, part, title in zip(axes, pages.unbind(3), ("Keys", "Values"), strict=True):
        sizes = part.transpose(0, 1).flatten(1).abs()  # (layer, numbers)
        low, middle, high = sizes.quantile(torch.tensor([0.1, 0.5, 1.0]), dim=1)
        ax.axhspan(info.smallest_normal, info.max, color=PALE, label="where e4m3 keeps all its digits")
        ax.vlines(range(len(sizes)), low, high, color=BLUE, label="all but the smallest tenth")
        ax.plot(middle, "o", ms=3, color=ORANGE, label="the median")
        ax.set(title=title, xlabel="layer", yscale="log", ylim=(1e-3, 2e3))
    axes[0].set_ylabel("size")
    axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    plt.show()
