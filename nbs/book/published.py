"""Tiny checkpoints in the published FP8 layouts."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Quantize

MATRICES = r"(_proj|\.w[123])(\.weight)?$"


def rewritten(model: str, settings: dict[str, Any], convert: Callable[[str, Tensor], dict[str, Tensor]]) -> str:
    """A copy of a checkpoint, beside it, with a quantization_config and with each of the layers' matrices converted."""
    folder = Path(shutil.copytree(model, tempfile.mkdtemp(dir=Path(model).parent), dirs_exist_ok=True))
    tensors = {}
    for name, tensor in load_file(Path(model, "model.safetensors")).items():
        tensors |= convert(name, tensor) if re.search(MATRICES, name) else {name: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return str(folder)


def by_transformers(model: str, block: tuple[int, int] | None) -> str:
    """The checkpoint as transformers rounds it, with a scale for each block or else for each tensor."""
    theirs = Fp8Quantize(SimpleNamespace(quantization_config=hf.FineGrainedFP8Config(weight_block_size=block)))
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return rewritten(model, settings, lambda name, tensor: theirs.convert({name: tensor}))


def dequantized(model: str) -> hf.PreTrainedModel:
    """Such a checkpoint as transformers reads it back into float32."""
    config = hf.AutoConfig.from_pretrained(model)
    config.quantization_config["dequantize"] = True
    return hf.AutoModelForCausalLM.from_pretrained(model, config=config, dtype=torch.float32).eval()
