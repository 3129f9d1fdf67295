"""An engine with a KV cache of 8 bits, against transformers with its keys and values rounded in the same way."""

from contextlib import closing

import pytest
import torch

from book.narrow_cache import rounded_logprobs, with_scales
from book.tiny import tiny_checkpoint
from book.vectors import tiny_embedder
from book.workloads import Job, alone, drive
from book.zoo import specimen
from engine import LLM, ConfigError
from engine.config import EngineArgs, load_model_config
from engine.core import Core
from engine.pool.residency import needs_of
from engine.requests import Request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
TEXT = [7 * i % 500 for i in range(1, 50)]
SMALL = {"device": DEVICE, "dtype": "float32", "max_model_len": 128, "max_num_seqs": 2, "kv_cache_dtype": "fp8"}


def logprobs(model, **options):
    with closing(Core(EngineArgs(model, max_num_batched_tokens=24, **SMALL | options))) as core:
        outcome = drive(core, [Job(Request("A", TEXT, 1, prompt_logprobs=0))])["A"]
    return torch.tensor([score.logprob for score in outcome.prompt_scores])


def assert_rounds_as(ours, model, kind, scales=None):
    """A number on the edge between two codes may go either way, so we ask for a tenth of the rounding's effect."""
    expected, unrounded = rounded_logprobs(model, TEXT, kind, scales), rounded_logprobs(model, TEXT, torch.float32)
    assert (ours - expected).abs().mean() < 0.1 * (unrounded - expected).abs().mean()


@pytest.mark.parametrize(
    ("name", "asked", "kind"),
    [
        ("gemma 3", "fp8", torch.float8_e4m3fn),
        ("starcoder2", "fp8_e4m3", torch.float8_e4m3fn),
        ("smollm3", "fp8_e5m2", torch.float8_e5m2),
    ],
)
def test_equals_transformers_with_rounded_keys_and_values(name, asked, kind):
    model = specimen(name)
    assert_rounds_as(logprobs(model, kv_cache_dtype=asked), model, kind)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ("k_scale", "v_scale")),
        ("qwen3", ("k_proj.k_scale", "v_proj.v_scale")),
        ("llama", ("k_proj.output_scale", "v_proj.output_scale")),
        ("llama", ("kv_scale",)),
    ],
)
def test_a_checkpoints_scales_are_used(family, names):
    model = tiny_checkpoint(family)
    scales = [(0.003, 0.011), (1.3, 0.004)] if len(names) == 2 else [(0.003, 0.003), (0.7, 0.7)]
    scaled = with_scales(model, names, scales)
    assert_rounds_as(logprobs(scaled), model, torch.float8_e4m3fn, scales)
    assert torch.equal(logprobs(scaled, kv_cache_dtype="auto"), logprobs(model, kv_cache_dtype="auto"))


@pytest.mark.parametrize("bad", [0.0, -1.0, float("nan")])
def test_a_scale_that_is_no_scale_is_refused(bad):
    with pytest.raises(ConfigError, match=r"layers\.0\.self_attn\.k_scale must be a number above 0"):
        logprobs(with_scales(tiny_checkpoint(), ("k_scale", "v_scale"), [(bad, 1.0)]))


@pytest.mark.parametrize(("asked", "advice"), [("fp8_e4m4", "Did you mean 'fp8_e4m3'"), ("bfloat16", "in float32")])
def test_other_types_are_refused(asked, advice):
    with pytest.raises(ConfigError, match=advice):
        logprobs(tiny_checkpoint(), kv_cache_dtype=asked)


def test_an_encoder_has_no_cache_to_narrow():
    with pytest.raises(ConfigError, match="keeps no KV cache"):
        LLM(tiny_embedder("bert"), device=DEVICE, kv_cache_dtype="fp8")


def test_the_same_bytes_hold_more_pages():
    model, found = tiny_checkpoint(), {}
    for asked in ("auto", "fp8"):
        args = EngineArgs(model, kv_cache_memory_bytes=1 << 20, **SMALL | {"kv_cache_dtype": asked})
        with closing(Core(args)) as core:
            found[asked] = core.stats().pages_total
            in_a_pool = needs_of(args, load_model_config(args), torch.float32, 0, False).arenas[-1]
            assert in_a_pool == 2 * core.loop.cache.page_bytes
    assert found == {"auto": 128, "fp8": 512}


def test_pages_come_back_from_the_host():
    args = EngineArgs(tiny_checkpoint(), num_gpu_blocks_override=5, kv_offloading_size=0.001, **SMALL)
    with closing(Core(args)) as core:
        got = alone(core, [Request("A", TEXT, 9), Request("B", TEXT[::-1] + TEXT[:20], 9), Request("C", TEXT, 9)])
    assert got["C"].cached_tokens == 48 and got["C"].tokens == got["A"].tokens
