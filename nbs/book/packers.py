"""Write a checkpoint in 4 bits, by rounding to the nearest level, in each of the published layouts."""

import json
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple
from zlib import crc32

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

MATRICES = r"layers\..*(_proj|\.w[123])\.weight$"
_folders = TemporaryDirectory(prefix="packed-models-")


class Rounded(NamedTuple):
    """A matrix on its grids."""

    levels: Tensor  # (outputs, inputs)
    scales: Tensor  # (outputs, groups)
    zeros: Tensor  # (outputs, groups)
    groups: Tensor  # (inputs,): the group of each

    @property
    def weights(self) -> Tensor:
        """What the levels stand for."""
        return (self.levels - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def round_matrix(matrix: Tensor, group: int, symmetric: bool = False, seed: int | None = None) -> Rounded:
    """Round in groups of neighbours, or with a seed, in groups drawn at random. A group of -1 is a whole row."""
    matrix, inputs = matrix.float(), matrix.shape[1]
    ranks = (
        torch.arange(inputs) if seed is None else torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
    )
    groups = ranks // (inputs if group == -1 else group)
    members = matrix[:, ranks.argsort()].split(inputs if group == -1 else group, dim=1)
    low = torch.stack([some.amin(1) for some in members], dim=1).clamp(max=-1e-4)
    high = torch.stack([some.amax(1) for some in members], dim=1).clamp(min=1e-4)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    levels = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return Rounded(levels.int(), scales, zeros.int(), groups.int())


def words(nibbles: Tensor, columns: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Every eight columns as one int32. `columns` names them from the lowest bits to the highest."""
    packed = torch.zeros_like(nibbles[:, ::8])
    for place, column in enumerate(columns):
        packed |= nibbles[:, column::8] << 4 * place
    return packed


def stored_as(style: str, matrix: Rounded, symmetric: bool = False, ordered: bool = False) -> dict[str, Tensor]:
    """A matrix's tensors in "awq", "gptq", "gptq_v2" or "compressed-tensors"."""
    levels, scales, zeros, groups = matrix
    if style == "awq":
        columns = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(levels.T, columns), "qzeros": words(zeros.T, columns), "scales": scales.T}
    if style in ("gptq", "gptq_v2"):
        qzeros = words(zeros.T) - (0x11111111 if style == "gptq" else 0)
        return {"qweight": words(levels).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}
    tensors = {"weight_packed": words(levels), "weight_scale": scales, "weight_shape": torch.tensor(levels.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    return tensors | ({"weight_g_idx": groups} if ordered else {})


def settings_for(style: str, group: int, symmetric: bool = False, ordered: bool = False) -> dict[str, Any]:
    """The quantization_config of such a checkpoint."""
    if style == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    if style in ("gptq", "gptq_v2"):
        common = {"quant_method": "gptq", "bits": 4, "group_size": group}
        return common | {"sym": symmetric, "desc_act": ordered, "checkpoint_format": style}
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "actorder": "group" if ordered else None}
    weights |= (
        {"strategy": "channel", "group_size": None} if group == -1 else {"strategy": "group", "group_size": group}
    )
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": style, "format": "pack-quantized", "config_groups": groups, "ignore": ["lm_head"]}


def copy_with(folder: str, tensors: dict[str, Tensor] | None = None, **config: Any) -> str:
    """A copy of a checkpoint with other tensors, or other entries in config.json. It lasts as long as this process."""
    copy = Path(mkdtemp(dir=_folders.name))
    for file in Path(folder).iterdir():
        if file.is_file() and not (tensors and file.suffix == ".safetensors"):
            shutil.copyfile(file, copy / file.name)
    if tensors:
        separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(separate, copy / "model.safetensors", {"format": "pt"})
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | config))
    return str(copy)


def in_four_bits(
    folder: str, style: str, group: int, symmetric: bool = False, ordered: bool = False, only: str = MATRICES
) -> str:
    """A checkpoint with the matrices that `only` matches in 4 bits. Those that share an input share their groups."""
    tensors = {}
    for name, rounded in round_all(folder, group, symmetric, ordered, only).items():
        if isinstance(rounded, Rounded):
            stored = stored_as(style, rounded, symmetric, ordered)
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}
        else:
            tensors[name] = rounded
    return copy_with(folder, tensors, quantization_config=settings_for(style, group, symmetric, ordered))


def twin(folder: str, group: int, symmetric: bool = False, ordered: bool = False, only: str = MATRICES) -> str:
    """An ordinary checkpoint with the weights that `in_four_bits` stands for. transformers can run it."""
    tensors = round_all(folder, group, symmetric, ordered, only).items()
    return copy_with(folder, {name: each.weights if isinstance(each, Rounded) else each for name, each in tensors})


def round_all(folder: str, group: int, symmetric: bool, ordered: bool, only: str) -> dict[str, Rounded | Tensor]:
    """A checkpoint's tensors, with its matrices rounded."""
    tensors: dict[str, Any] = load_file(Path(folder, "model.safetensors"))
    for name in [name for name in tensors if re.search(MATRICES, name) and re.search(only, name)]:
        seed = crc32(re.sub(r"\b(q|k|v|gate|up)_proj", "", name).encode()) if ordered else None
        tensors[name] = round_matrix(tensors[name], group, symmetric, seed)
    return tensors
