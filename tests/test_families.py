"""The families with windows, caps and other layouts equal transformers, through the prefix cache and preemption."""

import json
from contextlib import closing
from copy import deepcopy
from pathlib import Path

import pytest
from comparing import assert_equals_transformers, expected_scores, plain_oracle
from safetensors.torch import load_file, save_file

from book.tiny import tiny_checkpoint
from book.workloads import Job, Outcome, differences, drive
from book.zoo import NO_PAD, OWN, PHI4, seeing_gemma, specimen
from engine import LLM, SamplingParams
from engine.config import ConfigError, EngineArgs, load_model_config
from engine.core import Core
from engine.requests import Request

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", OWN)
def test_family(name):
    assert_equals_transformers(specimen(name))


def test_windows_without_the_prefix_cache():
    assert_equals_transformers(specimen("gemma 2"), enable_prefix_caching=False)


@pytest.mark.parametrize("published", [True, False], ids=["as published", "as transformers 5 holds it"])
def test_the_text_of_a_gemma_that_sees(tmp_path, published):
    reference = seeing_gemma(str(tmp_path), save_original_format=published)
    assert_equals_transformers(str(tmp_path), reference)


def test_gemma_3_with_its_rope_as_first_published():
    folder = specimen("gemma 3")
    reference, path = plain_oracle(folder), Path(folder, "config.json")
    stored = {k: v for k, v in json.loads(path.read_text()).items() if k not in ("rope_parameters", "layer_types")}
    old = {"rope_theta": 1e6, "rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    path.write_text(json.dumps(stored | old | {"sliding_window_pattern": 3}))
    assert_equals_transformers(folder, reference)


def test_longrope_is_long_only_when_asked(caplog):
    folder = tiny_checkpoint("phi3", original_max_position_embeddings=64, **NO_PAD, **deepcopy(PHI4))
    assert load_model_config(EngineArgs(folder)).context == 64 and "up to 1024" in caplog.text
    request = Request("A", list(range(100)), max_tokens=8, logprobs=0)
    with closing(Core(EngineArgs(folder, device="cpu", max_model_len=128))) as core:
        outcome = drive(core, [Job(request)])["A"]
    expected = expected_scores(plain_oracle(folder), request, outcome)[1][-8:].tolist()
    assert [score.logprob for score in outcome.scores] == pytest.approx(expected, abs=3e-4)
    assert "even short requests" in caplog.text


@pytest.mark.parametrize("name", ["mistral with a window", "gemma 2", "phi-4-mini", "gpt-2"])
def test_on_the_kernels_with_every_shortcut(name):
    pytest.importorskip("triton")
    narrow = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "vocab_size": 260}
    narrow |= {"num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": 3}  # the interpreter is slow
    folder, results = tiny_checkpoint(OWN[name][0], **deepcopy(OWN[name][1]) | narrow), []
    for ops in ("torch", "triton"):
        with closing(Core(EngineArgs(folder, ops=ops, dtype="float32", max_model_len=64))) as core:
            results.append(drive(core, [Job(Request("A", list(range(5)), max_tokens=2, logprobs=0))]))
    assert not differences(*results)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gemma 2", {"dtype": "float16"}, "overflows in float16"),
        ("gemma 2", {"hf_overrides": {"hidden_activation": "relu"}}, "hidden_activation='relu'"),
        ("gemma 3", {"hf_overrides": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ("gemma 3", {"num_gpu_blocks_override": 3}, "at least 4 pages"),
        ("phi-3", {"hf_overrides": {"hidden_act": "gelu"}}, "hidden_act='gelu'"),
        ("gpt-2", {"hf_overrides": {"activation_function": "relu"}}, "activation_function='relu'"),
    ],
)
def test_what_would_be_wrong_is_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        Core(EngineArgs(specimen(name), device="cpu", **options))


def test_a_gpt_2_tensor_the_wrong_way_round_is_named():
    path, name = Path(specimen("gpt-2"), "model.safetensors"), "transformer.h.1.mlp.c_fc.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: tensors[name].T.contiguous()}, path)
    with pytest.raises(ConfigError, match=rf"{name} has the shape \(256, 64\)"):
        Core(EngineArgs(path.parent, device="cpu"))


def test_gpt_2_with_its_real_weights():
    model, texts = "openai-community/gpt2", ["The capital of France is", "Größe, 日本語 and 🙂 are", "one two " * 40]
    with LLM(model, device="cpu") as llm:
        results = llm.generate(texts, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0))
    reference = plain_oracle(model)
    for result in results:
        output = result.outputs[0]
        rows, scores = expected_scores(reference, Request("A", result.prompt_token_ids), Outcome(output.token_ids))
        assert list(output.token_ids) == rows[-12:].argmax(-1).tolist()
        assert output.cumulative_logprob == pytest.approx(float(scores[-12:].sum()), abs=2e-3)
