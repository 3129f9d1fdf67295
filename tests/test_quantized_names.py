"""A quantized checkpoint lists its modules by its own names, which need not be ours."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from book.packers import copy_with, settings_for
from book.pictures import tiny_seer
from book.tiny import tiny_checkpoint
from engine.config import EngineArgs, load_model_config
from engine.model.layers import Kit, Linear
from engine.model.loader import skeleton
from engine.model.schemes import spellings
from engine.ops.reference import TorchOps

seer, tiny = cache(tiny_seer), cache(tiny_checkpoint)
FP8 = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
INT4 = settings_for("compressed-tensors", 32)["config_groups"]["group_0"]
DOWN = "model.layers.0.mlp.down_proj"
THEIRS = "model.language_model.layers.0.mlp.down_proj"


def compressed(group, targets=("Linear",), ignore=()):
    layout = "float-quantized" if group is FP8 else "pack-quantized"
    groups = {"group_0": group | {"targets": [*targets]}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": [*ignore]}


def built(folder, settings, key="quantization_config"):
    args = EngineArgs(copy_with(folder, **{key: settings}))
    return skeleton(args, load_model_config(args), torch.bfloat16)


def plain_and_quantized(model):
    layers = [part for part in model.blocks.modules() if isinstance(part, Linear)]
    plain = {name for part in layers if type(part) is Linear for name in part.sources}
    return plain, {name for part in layers for name in part.sources} - plain


@pytest.mark.parametrize("group", [FP8, INT4], ids=["fp8", "int4"])
@pytest.mark.parametrize(
    "entry", [DOWN, THEIRS, "re:.*language_model.*0.mlp.down", r"re:model\.language_model\..*0.*down"]
)
def test_targets_and_exceptions_under_either_name(group, entry):
    assert plain_and_quantized(built(seer("qwen2_5_vl"), compressed(group, targets=[entry]))[0])[1] == {DOWN}
    assert plain_and_quantized(built(seer("qwen2_5_vl"), compressed(group, ignore=[entry]))[0])[0] == {DOWN}


def test_gptqs_rules_under_the_published_name():
    settings = settings_for("gptq", 32) | {"dynamic": {f"-:{THEIRS}": {}}}
    assert plain_and_quantized(built(seer("qwen2_5_vl"), settings)[0])[0] == {DOWN}


@pytest.mark.parametrize(
    ("architecture", "name", "others"),
    [
        ("LlamaForCausalLM", DOWN, []),
        ("Gemma3ForConditionalGeneration", DOWN, [THEIRS, f"language_model.{DOWN}"]),
        ("Idefics3ForConditionalGeneration", DOWN, ["model.text_model.layers.0.mlp.down_proj"]),
        ("GPT2LMHeadModel", "h.0.mlp.c_fc", ["transformer.h.0.mlp.c_fc"]),
    ],
)
def test_each_familys_published_names(architecture, name, others):
    config = replace(load_model_config(EngineArgs(tiny())), architecture=architecture)
    assert spellings(Kit(config, TorchOps()), name) == [name, *others]


def test_the_older_key_of_compressed_tensors():
    (model, size), (_, whole) = (
        built(tiny(), settings, "compression_config") for settings in (compressed(FP8, targets=[DOWN]), None)
    )
    assert plain_and_quantized(model)[1] == {DOWN}
    outputs, inputs = model.config.hidden_size, model.config.intermediate_size
    assert whole - size == pytest.approx(outputs * (inputs - 4), abs=8)  # a byte less a weight, and a scale a row


def test_weights_that_are_only_sparse_stay_as_they_are():
    settings = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    assert not plain_and_quantized(built(tiny(), settings, "compression_config")[0])[1]
