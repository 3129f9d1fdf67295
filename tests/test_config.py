"""Options and checkpoints' descriptions, as users really give them."""

import json
import pickle
from copy import deepcopy
from dataclasses import fields
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import errors

from engine.config import AsyncEngineArgs, ConfigError, EngineArgs, Limits, choose_limits, load_model_config
from engine.registry import ARCHITECTURES
from engine.requests import RequestError

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "torch_dtype": "float16",
    "eos_token_id": 2,
    "_name_or_path": "modèle",
}
GENERATION = {"eos_token_id": [2, 7], "temperature": 0.6, "top_k": 20, "top_p": None}
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture
def load(tmp_path):
    def load(config=None, generation=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | (config or {})))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return load_model_config(EngineArgs(tmp_path, **options))

    return load


@pytest.mark.parametrize("cls", [EngineArgs, AsyncEngineArgs])
@pytest.mark.parametrize("option", fields(EngineArgs), ids=lambda option: option.name)
def test_every_option_refuses_every_wrong_type(cls, option):
    wrong = {
        str: [None, 1, True, {}],
        str | None: [1, True, {}],
        int: [None, "1", 1.5, True],
        int | None: ["1", 1.5, True],
        float: [None, "0.5", True],
        float | None: ["0.5", True],
        bool: [None, "false", 0],
        list[str]: ["a.example", 1, {}],
    }.get(option.type, ["{}", 1, False])
    for value in [*wrong, () if option.type == list[str] else [], b"x", object()]:
        with pytest.raises(ConfigError, match=f"^{option.name} must be"):
            cls(**{"model": "m", option.name: value})


@pytest.mark.parametrize(
    "name, value",
    [
        ("model", ""),
        ("dtype", torch.int8),
        ("load_format", "gguf"),
        ("max_num_seqs", 0),
        ("max_model_len", -1),
        ("max_logprobs", -1),
        ("gpu_memory_utilization", 0),
        ("gpu_memory_utilization", float("nan")),
    ],
)
def test_a_value_out_of_range_is_named(name, value):
    with pytest.raises(ConfigError, match=f"^{name} "):
        EngineArgs(**{"model": "m", name: value})


@pytest.mark.parametrize("name", ["speculative_config", "hf_overrides", "mm_processor_kwargs", "allowed_media_domains"])
def test_none_is_an_empty_collection_as_in_vllm(name):
    assert EngineArgs("m", **{name: None}) == EngineArgs("m")


def test_values_with_one_reading_become_plain():
    given = EngineArgs(Path("~/m"), tokenizer="~/t", dtype=torch.half, device=torch.device("cpu"), seed=np.int64(3))
    home = Path.home()
    assert given == EngineArgs(f"{home}/m", tokenizer=f"{home}/t", dtype="float16", device="cpu", seed=3)
    assert type(given.seed) is int


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    for name, content in {"config.json": CONFIG, "generation_config.json": GENERATION}.items():
        (tmp_path / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding, newline=newline)
    model = load_model_config(EngineArgs(tmp_path))
    assert (model.layers, model.head_dim, model.context, model.dtype) == (2, 16, 1024, "float16")
    assert (model.eos_token_ids, model.sampling_defaults) == ((2, 7), {"temperature": 0.6, "top_k": 20})


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "data, cause", [(b'{\n"a": 1,\n}', "line [23]"), (b"", "line 1"), (b"[]", "object"), (b'{"a": "\xe8"}', "utf-8")]
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, name, data, cause):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=f"/{name} .*{cause}"):
        load_model_config(EngineArgs(tmp_path))


def test_a_path_that_is_no_checkpoint(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(ConfigError, match="There is no folder"):
        load_model_config(EngineArgs(tmp_path / "missing"))
    for path in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(ConfigError, match="Cannot read the config.json .* Give the folder"):
            load_model_config(EngineArgs(path))


def hub_error(kind):
    return kind("refused", response=httpx.Response(404, request=httpx.Request("GET", "http://localhost")))


@pytest.mark.parametrize(
    "error",
    [
        hub_error(errors.RepositoryNotFoundError),
        hub_error(errors.GatedRepoError),
        hub_error(errors.RevisionNotFoundError),
        errors.LocalEntryNotFoundError("refused"),
    ],
)
def test_a_name_that_the_hub_does_not_give(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ConfigError, match="'someone/model'.*hf auth login.*refused"):
        load_model_config(EngineArgs("someone/model"))


def test_a_hub_model_at_a_revision_with_no_generation_config(monkeypatch, tmp_path):
    def download(model, name, revision):
        if (model, name, revision) != ("someone/model", "config.json", "v2"):
            raise hub_error(errors.RemoteEntryNotFoundError)
        (tmp_path / name).write_text(json.dumps(CONFIG))
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_model_config(EngineArgs("someone/model", revision="v2")).eos_token_ids == (2,)


@pytest.mark.parametrize(
    "stored",
    [{"rope_theta": 5e5, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 5e5}}],
    ids=["old file", "new file"],
)
@pytest.mark.parametrize(
    "overrides, rope, context",
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}, 4096),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}, 4096),
        ({"rope_parameters": YARN | {"rope_theta": 7.0}}, YARN | {"rope_theta": 7.0}, 4096),
        ({"rope_scaling": YARN, "rope_theta": 7.0}, YARN | {"rope_theta": 7.0}, 4096),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, YARN | {"type": "yarn", "rope_theta": 5e5}, 4096),
        ({"rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}, 1024),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5e5}, 1024),
        ({"max_position_embeddings": 2048}, LINEAR | {"rope_theta": 5e5}, 2048),
    ],
)
def test_rope_overrides_in_either_spelling(load, stored, overrides, rope, context):
    given = deepcopy(overrides)
    model = load(stored, hf_overrides=given)
    assert (model.hf.rope_parameters, model.context) == (rope, context)
    assert given == overrides


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"max_position_embedding": 9}, "Did you mean 'max_position_embeddings'"),
        ({"hidden_size": "64"}, "hf_overrides(?s:.*)hidden_size"),
        ({"rope_scaling": "yarn"}, "RoPE scaling must be a dictionary"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "hf_overrides(?s:.*)factor"),
        ({"rope_scaling": YARN | {"factor": "4"}}, "hf_overrides"),
        ({"num_key_value_heads": 3}, "multiple of kv_heads"),
        ({"num_hidden_layers": 0}, "above 0"),
    ],
)
def test_bad_overrides(load, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(hf_overrides=overrides)


@pytest.mark.parametrize(
    "config, windows",
    [
        ({"model_type": "mistral", "sliding_window": 256}, (256, 256)),
        ({"model_type": "mistral", "sliding_window": None}, ()),
        ({"model_type": "mistral", "sliding_window": 4096}, ()),
        ({"model_type": "llama", "sliding_window": 256}, ()),
        ({"model_type": "qwen2", "sliding_window": 256, "use_sliding_window": False, "max_window_layers": 1}, ()),
        ({"model_type": "qwen2", "sliding_window": 256, "use_sliding_window": True, "max_window_layers": 2}, ()),
        ({"model_type": "qwen2", "sliding_window": 256, "use_sliding_window": True, "max_window_layers": 1}, (0, 256)),
    ],
)
def test_only_a_window_in_use_counts(load, config, windows):
    assert (load(config).windows, load(config).context) == (windows, 1024)
    assert load(config, max_model_len=256).windows == ()


@pytest.mark.parametrize(
    "generation, options, eos",
    [
        (None, {}, (2,)),
        ({"eos_token_id": None}, {}, (2,)),
        ({"eos_token_id": 0}, {}, (0,)),
        ({"eos_token_id": [-1, 7, 512]}, {}, (7,)),
        (GENERATION, {"generation_config": "vllm"}, (2, 7)),
        ({"eos_token_id": 7}, {"hf_overrides": {"eos_token_id": 9}}, (9,)),
    ],
)
def test_end_tokens(load, generation, options, eos):
    model = load(generation=generation, **options)
    assert (model.eos_token_ids, model.sampling_defaults) == (eos, {})


@pytest.mark.parametrize("name, value", [("temperature", "0.6"), ("top_k", 0.5), ("eos_token_id", "</s>")])
def test_a_wrong_type_in_generation_config_is_named(load, name, value):
    with pytest.raises(ConfigError, match=f"{name} in generation_config.json must be"):
        load(generation={name: value})


@pytest.mark.parametrize(
    "family, shape", [("gpt2", (12, 12, 3072)), ("bert", (12, 12, 3072)), ("gemma3", (26, 4, 9216))]
)
def test_other_spellings_of_the_shape(tmp_path, family, shape):
    hf.AutoConfig.for_model(family).save_pretrained(tmp_path)
    model = load_model_config(EngineArgs(tmp_path))
    assert (model.layers, model.kv_heads, model.intermediate_size) == shape and model.whole_hf.model_type == family


def test_overrides_of_an_inner_config(tmp_path):
    hf.AutoConfig.for_model("gemma3", text_config={"num_key_value_heads": 2}).save_pretrained(tmp_path)
    model = load_model_config(EngineArgs(tmp_path, hf_overrides={"text_config": {"vocab_size": 99}}))
    assert (model.vocab_size, model.kv_heads) == (99, 2)
    for unread in ({"vocab_size": 99}, {"rope_theta": 7.0}, {"text_config": {"rope_theta": 7.0}}):
        with pytest.raises(ConfigError, match="hf_overrides"):
            load_model_config(EngineArgs(tmp_path, hf_overrides=unread))


@pytest.mark.parametrize("family", ["t5", "mamba", "llava", "qwen2_vl"])
def test_an_unsupported_family_is_refused_without_a_guess(tmp_path, family):
    hf.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="is not supported.*Llama") as caught:
        ARCHITECTURES.get(load_model_config(EngineArgs(tmp_path)).architecture)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize("config", [{"model_type": "homemade"}, {"model_type": None}])
def test_unknown_models_are_refused(load, config):
    with pytest.raises(ConfigError, match="is not supported. Use"):
        load(config)


def test_layers_of_several_shapes_are_refused(tmp_path):
    hf.AutoConfig.for_model("gemma4").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="Gemma4.* layers differ in shape"):
        load_model_config(EngineArgs(tmp_path))


def test_a_config_saved_without_weights_still_has_an_architecture(load):
    assert load({"architectures": None, "model_type": "qwen3"}).architecture == "Qwen3ForCausalLM"


def test_limits(load, caplog):
    model = load()
    assert choose_limits(EngineArgs("m", max_num_seqs=600), model, on_gpu=False) == Limits(600, 600, 1024)
    assert choose_limits(EngineArgs("m", max_num_batched_tokens=8), model, on_gpu=True) == Limits(8, 8, 1024)
    assert "Only 8 requests" not in caplog.text
    assert choose_limits(EngineArgs("m", max_num_batched_tokens=8, max_num_seqs=9), model, on_gpu=True).rows == 8
    assert "Only 8 requests" in caplog.text
    with pytest.raises(ConfigError, match="1025.*1024"):
        choose_limits(EngineArgs("m", max_model_len=1025), model, on_gpu=False)


def test_errors_and_configurations_cross_to_another_process(load):
    sent = ConfigError("no"), RequestError("too long", "prompt"), EngineArgs("m", seed=1), load(generation=GENERATION)
    config_error, request_error, *rest = pickle.loads(pickle.dumps(sent))
    assert (type(config_error), str(config_error)) == (ConfigError, "no")
    assert (type(request_error), str(request_error), request_error.param) == (RequestError, "too long", "prompt")
    assert tuple(rest) == sent[2:]
