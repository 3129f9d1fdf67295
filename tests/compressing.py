"""Checkpoints that compressed-tensors itself rounds, saves and describes."""

from contextlib import contextmanager

from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file

from book.tiny import oracle


@contextmanager
def compressing(folder, preset):
    """Give the model, to have its scales set. The library then rewrites the folder, and decompresses the model."""
    model = oracle(folder).requires_grad_(False)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", "re:.*o_proj"])
    apply_quantization_config(model, config)
    yield model
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({name: each.contiguous() for name, each in model.state_dict().items()}, f"{folder}/model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
