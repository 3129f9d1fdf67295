"""A decoder with no family runs on transformers' code and equals it, or is refused with the reason."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from comparing import assert_equals_transformers, plain_oracle
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.olmo2 import modeling_olmo2

from book.tiny import tiny_checkpoint
from book.zoo import BORROWED, specimen
from engine.config import ConfigError, EngineArgs
from engine.core import Core
from engine.device import Device
from engine.model.any_model import rehearse

pytestmark = pytest.mark.slow


def assert_refused(folder, message, **options):
    device = Device("cpu")
    with pytest.raises(ConfigError, match=message):
        Core(EngineArgs(folder, **options), device)
    assert device.slabs.used == 0


def edit_tensors(folder, change):
    path = Path(folder, "model.safetensors")
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})
    return folder


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize("name", BORROWED)
def test_it_equals_transformers_and_says_so(name, caplog):
    assert_equals_transformers(specimen(name))
    assert "transformers' code runs it" in caplog.text


def test_a_cap_and_a_window_reach_our_attention():
    assert_equals_transformers(specimen("gemma 2"), hf_overrides={"architectures": ["TransformersForCausalLM"]})


def test_a_checkpoint_of_the_body_alone():
    folder = specimen("starcoder2")
    reference = plain_oracle(folder)
    edit_tensors(folder, lambda tensors: {name.removeprefix("model."): t for name, t in tensors.items()})
    assert_equals_transformers(folder, reference)


def test_a_head_that_is_only_said_to_be_tied(caplog):
    folder = tiny_checkpoint("olmo2")
    reference = plain_oracle(folder)
    assert_equals_transformers(edit_config(folder, tie_word_embeddings=True), reference)
    assert "the two differ" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if "1.mlp.experts.2.up" not in k}, "lacks 1 .*experts.2.up_proj"),
        (lambda t: t | {"model.extra": torch.ones(1)}, "holds model.extra"),
        (lambda t: t | {"model.norm.weight": torch.ones(1)}, "model.norm.weight has the shape"),
    ],
)
def test_a_wrong_tensor_is_named(change, message):
    assert_refused(edit_tensors(specimen("olmoe"), change), message)


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the kind"),
        ("recurrent_gemma", {}, "is not supported"),
        ("gpt_oss", {"num_local_experts": 4}, "sinks"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("deepseek_v3", {}, "latent attention"),
        ("gptj", {"rotary_dim": 8}, "attention be replaced"),
    ],
)
def test_what_cannot_run_is_refused_without_its_weights(tmp_path, family, changes, why):
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    AutoConfig.for_model(family, **shape, **changes).save_pretrained(tmp_path)
    assert_refused(tmp_path, why)


def test_an_architecture_that_is_not_its_configs():
    assert_refused(edit_config(tiny_checkpoint(), architectures=["LlamaWithATwist"]), "LlamaWithATwist is not supp")


def leaky(plain):
    return lambda self, x: plain(self, x + 0.1 * x.roll(1, dims=1))


def counting(plain):
    return lambda self, x, position_ids: plain(self, x, torch.arange(x.shape[1])[None])


def biased(plain):
    return lambda self, *args, **options: plain(self, *args, **options, position_bias=torch.ones(1))


def unmasked(plain):
    return lambda self, *args, **options: plain(self, *args, **options | {"attention_mask": None})


@pytest.mark.parametrize(
    ("part", "twist", "why"),
    [
        (modeling_olmo2.Olmo2MLP, leaky, "outside attention"),
        (modeling_olmo2.Olmo2RotaryEmbedding, counting, "outside attention"),
        (modeling_olmo2.Olmo2Attention, biased, "takes position_bias"),
        (modeling_olmo2.Olmo2Attention, unmasked, "mask of layer 0"),
    ],
)
def test_the_rehearsal_catches_what_no_config_shows(monkeypatch, part, twist, why):
    folder = specimen("olmo 2")
    monkeypatch.setattr(part, "forward", twist(part.forward))
    assert_refused(folder, why)


@pytest.mark.parametrize(("name", "recordable"), [("olmo 2", True), ("cohere 2", True), ("olmoe", False)])
def test_only_code_that_never_waits_is_recorded(name, recordable):
    with closing(Core(EngineArgs(specimen(name), device="cpu", dtype="bfloat16"))) as core, torch.no_grad():
        assert rehearse(core.loop.runner.model.borrowed.module, core.model_config, core.device.torch) == recordable


REMOTE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({ran!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
    def forward(self, *args, **options):
        output = super().forward(*args, **options)
        output.logits = 0.5 * output.logits
        return output
"""


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    folder, ran = tiny_checkpoint(), tmp_path / "ran"
    reference = plain_oracle(folder)
    reference.lm_head.weight *= 0.5
    Path(folder, "own.py").write_text(REMOTE.format(ran=str(ran)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(folder, model_type=model_type, architectures=["OwnForCausalLM"], auto_map=classes)
    assert_refused(folder, "trust_remote_code")
    assert not ran.exists()
    assert_equals_transformers(folder, reference, trust_remote_code=True)
    assert ran.exists()
