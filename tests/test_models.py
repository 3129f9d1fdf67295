"""Every family and RoPE scaling gives what transformers gives, through the public interface."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from book.tiny import SMOL, greedy, oracle, tiny_checkpoint
from engine import LLM, SamplingParams
from engine.config import ConfigError, EngineArgs, load_model_config
from engine.model import families
from engine.model.rope import SCALINGS, rope_table, unscaled
from engine.registry import ARCHITECTURES

CPU = {"device": "cpu", "dtype": "float32"}


def rewrite_config(folder, drop=(), **changes):
    path = Path(folder, "config.json")
    stored = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(stored | changes))
    return folder


def assert_like_transformers(folder, lengths=(1, 17, 70), like=None, **options):
    """Prompts of these lengths, batched and in chunks, get the oracle's tokens and log-probabilities."""
    rng, reference, count = random.Random(0), oracle(like or folder), 12
    prompts = [[rng.randrange(512) for _ in range(length)] for length in lengths]
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5, prompt_logprobs=5)
    with LLM(folder, max_num_batched_tokens=48, **CPU, **options) as llm:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        assert list(output.token_ids) == greedy(reference, prompt, count), "other tokens"
        with torch.no_grad():
            expected = reference(torch.tensor([[*prompt, *output.token_ids]])).logits[0, :-1].log_softmax(-1)
        for scores, row in zip([*result.prompt_logprobs[1:], *output.logprobs], expected, strict=True):
            ours = [score.logprob for score in scores.values()]
            assert ours == pytest.approx(row[list(scores)].tolist(), abs=2e-4), "other log-probabilities"


SHAPES = {
    "llama": ("llama", {}),
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, attention biases": ("llama", {"attention_bias": True}),
    "llama, mlp biases": ("llama", {"mlp_bias": True}),
    "llama, all biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama, groups of three": ("llama", {"hidden_size": 96, "num_attention_heads": 6}),
    "llama, no groups": ("llama", {"num_key_value_heads": 4}),
    "llama, a large epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral, narrow heads": ("mistral", {"head_dim": 8}),
    "qwen2": ("qwen2", {}),
    "qwen2, one group of seven": ("qwen2", {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2, a window that is off": ("qwen2", {"sliding_window": 32, "use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3, wide heads, tied": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3, biases, a large epsilon": ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.1}),
}


@pytest.mark.parametrize(("family", "changes"), SHAPES.values(), ids=SHAPES)
def test_family(family, changes):
    assert_like_transformers(tiny_checkpoint(family, **changes))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_old_config_without_the_newer_keys(family):
    newer = ["head_dim", "mlp_bias", "attention_bias", "layer_types", "rope_parameters", "dtype"]
    assert_like_transformers(rewrite_config(tiny_checkpoint(family), newer, rope_scaling=None, torch_dtype="float32"))


def with_rope(form, theta, scaling, positions, **changes):
    """A checkpoint whose config.json gives its RoPE as transformers 4 wrote it, or as transformers 5 does."""
    if form == "rope_scaling":
        keys = {"rope_theta": theta, "rope_scaling": scaling}
    else:
        rest = {"rope_type" if key == "type" else key: value for key, value in (scaling or {}).items()}
        keys = {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | rest}
    return rewrite_config(tiny_checkpoint(**changes), ["rope_parameters"], max_position_embeddings=positions, **keys)


FORMS = pytest.mark.parametrize("form", ["rope_scaling", "rope_parameters"])
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 64}
SMALL = {  # a scaling, and max_position_embeddings
    "none": (None, 256),
    "linear": ({"type": "linear", "factor": 4.0}, 256),
    "dynamic": ({"type": "dynamic", "factor": 4.0}, 256),
    "llama3": (LLAMA3 | {ORIGINAL: 64}, 256),
    "yarn": (YARN, 256),
    "yarn, positions not raised": (YARN, 64),
    "yarn, no original context": ({"rope_type": "yarn", "factor": 4.0}, 64),
    "yarn, null factor": (YARN | {"factor": None}, 256),
    "yarn, betas": (YARN | {"beta_fast": 4.0, "beta_slow": 0.5}, 256),
    "yarn, equal betas": (YARN | {"beta_fast": 2.0, "beta_slow": 2.0, "truncate": False}, 256),
    "yarn, not truncated": (YARN | {"truncate": False}, 256),
    "yarn, attention factor": (YARN | {"attention_factor": 0.8}, 256),
    "yarn, both mscales": (YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}, 256),
    "yarn, one mscale": (YARN | {"mscale": 0.707}, 256),
}
PUBLISHED = {  # theta, a scaling, max_position_embeddings and head_dim, at the sizes of real models
    "linear": (1e5, {"type": "linear", "factor": 4.0}, 16384, 128),
    "dynamic": (1e6, {"type": "dynamic", "factor": 2.0}, 32768, 128),
    "llama 3.1": (5e5, LLAMA3 | {ORIGINAL: 8192}, 131072, 128),
    "llama 3.2": (5e5, LLAMA3 | {ORIGINAL: 8192, "factor": 32.0}, 131072, 64),
    "qwen2.5 with yarn": (1e6, YARN | {ORIGINAL: 32768}, 32768, 128),
    "qwen3 with yarn": (1000000, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 40960, 128),
}


@FORMS
@pytest.mark.parametrize(("scaling", "positions"), SMALL.values(), ids=SMALL)
def test_outputs_beyond_the_original_context(form, scaling, positions):
    assert_like_transformers(with_rope(form, 500.0, scaling, positions), [240])


@FORMS
@pytest.mark.parametrize(("theta", "scaling", "positions", "head_dim"), PUBLISHED.values(), ids=PUBLISHED)
def test_table_at_real_sizes(form, theta, scaling, positions, head_dim):
    folder = with_rope(form, theta, scaling, positions, head_dim=head_dim)
    config, rotary = load_model_config(EngineArgs(folder)), LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))
    assert config.context == (131072 if ORIGINAL in scaling else positions)
    places = torch.tensor([0, 1, 1000, config.context // 2, config.context - 1])
    cos, sin = rope_table(config, config.context)[places].chunk(2, dim=1)
    torch.testing.assert_close(torch.atan2(sin[1], cos[1]), rotary.inv_freq, rtol=1e-6, atol=0)
    rounding = 1e-6 + 3e-7 * places[:, None] * rotary.inv_freq  # an angle is a float32, good to two or three last bits
    for ours, theirs in zip((cos, sin), rotary(cos, places[None]), strict=True):
        assert ((ours - theirs[0, :, : head_dim // 2]).abs() <= rounding).all()


@pytest.mark.parametrize("kind", ["linear", "llama3", "yarn"])
def test_the_comparison_notices_a_forgotten_scaling(kind, monkeypatch):
    monkeypatch.setitem(SCALINGS, kind, unscaled)
    with pytest.raises(AssertionError, match="other (tokens|log-probabilities)"):
        assert_like_transformers(with_rope("rope_scaling", 500.0, *SMALL[kind]), [240])


def test_dynamic_scaling_stops_where_its_frequencies_would_change():
    folder = with_rope("rope_scaling", 500.0, {"type": "dynamic", "factor": 4.0}, 64)
    assert_like_transformers(folder, [52])
    with pytest.raises(ConfigError, match="context is 64"):
        LLM(folder, max_model_len=65, **CPU)


@FORMS
def test_yarn_can_be_switched_on_by_an_override(form):
    plain, stretched = with_rope(form, 500.0, None, 64), with_rope(form, 500.0, YARN, 64)
    assert_like_transformers(plain, [240], like=stretched, hf_overrides={"rope_scaling": YARN})


def test_a_linear_scaling_serves_more_positions_when_told_to():
    folder = with_rope("rope_scaling", 500.0, {"type": "linear", "factor": 4.0}, 64)
    assert_like_transformers(folder, [240], hf_overrides={"max_position_embeddings": 256})


def test_a_null_partial_rotary_factor_means_the_whole_head():
    assert_like_transformers(with_rope("rope_parameters", 500.0, {"partial_rotary_factor": None}, 256))


LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": LONGROPE}, "scaling 'longrope'"),
        ({"rope_scaling": {"type": "linear", "factor": 0.0}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": "4"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not supported"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        LLM(rewrite_config(tiny_checkpoint(), **changes), **CPU)


def test_a_registered_family_is_served(monkeypatch, caplog):
    folder = tiny_checkpoint("seed_oss")

    def seed_oss(kit):
        hf = kit.config.hf
        return families.dense_decoder(kit, hf.mlp_bias, qkv_bias=hf.attention_bias, out_bias=hf.attention_out_bias)

    monkeypatch.setattr(ARCHITECTURES, "parts", dict(ARCHITECTURES.parts))
    ARCHITECTURES.register("SeedOssForCausalLM", seed_oss)
    assert_like_transformers(folder)
    assert "has no family" not in caplog.text


@pytest.mark.slow
def test_smollm2_equals_transformers():
    texts = ["The capital of France is", "def fibonacci(n):\n", "Größe, 日本語 and 🙂 are"]
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Tell me a story.")]
    params = SamplingParams(temperature=0, max_tokens=32)
    with LLM(SMOL, **CPU) as llm:
        tokenizer = llm.get_tokenizer()
        results = llm.generate(texts, params, use_tqdm=False) + llm.chat(chats, params, use_tqdm=False)
    prompts = tokenizer(texts).input_ids + tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    reference = oracle(SMOL)
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0, len(prompt) :]
        assert result.prompt_token_ids == prompt
        assert list(result.outputs[0].token_ids) == expected.tolist()
        assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert {result.outputs[0].finish_reason for result in results} == {"stop", "length"}
