"""Mixtures of experts equal transformers, in every layout and on both back ends."""

import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from book.batches import relative_error
from book.routing import QWEN_30B
from book.tiny import greedy, oracle, tiny_checkpoint
from engine import LLM, ConfigError, EngineArgs, SamplingParams
from engine.config import Limits, load_model_config
from engine.cost import matmul_work
from engine.kvcache.room import working_bytes
from engine.model import experts
from engine.ops.attention import CARDS
from engine.ops.reference import TorchOps
from engine.runner.graphs import MIXED_SIZES, seat_sizes

pytestmark = pytest.mark.slow
QWEN = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "mixtral with a window": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "qwen3": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "attention_bias": True}),
    "qwen3, partly dense": (
        "qwen3_moe",
        QWEN | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
}


@pytest.fixture(scope="module")
def folders():
    return {name: tiny_checkpoint(family, **changes) for name, (family, changes) in MODELS.items()}


def generate(llm, prompts, count):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    return [result.outputs[0].token_ids for result in results]


@pytest.mark.parametrize("name", MODELS)
def test_equal_to_transformers_through_the_prefix_cache_and_preemption(folders, name):
    rng, model = random.Random(0), oracle(folders[name])
    prompts = [list(range(1, 34)) + [rng.randrange(1, 512) for _ in range(rng.randint(1, 14))] for _ in range(5)]
    options = {"max_num_batched_tokens": 40, "num_gpu_blocks_override": 8, "max_model_len": 96}
    with LLM(folders[name], device="cpu", **options) as llm:
        assert generate(llm, prompts, 24) == [greedy(model, ids, 24) for ids in prompts]
        stats, config = llm.llm_engine.stats(), llm.llm_engine.model_config
    assert stats.cached_tokens and (stats.preemptions or "window" in name)
    assert config.parameters == sum(tensor.numel() for tensor in model.parameters() if tensor.dim() > 1)


@pytest.mark.parametrize("name", ["mixtral", "qwen3"])
def test_both_layouts_load(folders, name, tmp_path):
    shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True)
    (model := oracle(folders[name])).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert any(".experts.3." in key for key in load_file(Path(folders[name], "model.safetensors")))
    with LLM(tmp_path, device="cpu") as llm:
        assert generate(llm, [[5, 6, 7]], 12) == [greedy(model, [5, 6, 7], 12)]


def test_a_missing_expert_is_named(folders, tmp_path):
    shutil.copytree(folders["mixtral"], tmp_path, dirs_exist_ok=True)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    save_file({key: tensor.clone() for key, tensor in tensors.items() if key != name}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=re.escape(name)):
        LLM(tmp_path, device="cpu")


def test_more_active_experts_than_there_are(folders):
    with pytest.raises(ConfigError, match="5 of 4 experts"):
        LLM(folders["mixtral"], device="cpu", hf_overrides={"num_experts_per_tok": 5})


def test_the_published_spelling_of_the_count(folders, tmp_path):
    text = Path(folders["qwen3"], "config.json").read_text()
    (tmp_path / "config.json").write_text(text.replace("num_local_experts", "num_experts"))
    assert load_model_config(EngineArgs(tmp_path)).experts == 12


def test_costs_and_memory_count_experts():
    assert round(QWEN_30B.parameters / 1e8) == 305
    dense, limits = replace(QWEN_30B, expert_layers=(), experts=0, active_experts=0), Limits(8192, 1, 16)
    assert matmul_work(QWEN_30B, [(0, 1)]).bytes == pytest.approx(matmul_work(dense, [(0, 1)]).bytes, rel=0.01)
    assert working_bytes(QWEN_30B, limits, torch.bfloat16) > working_bytes(dense, limits, torch.bfloat16)


needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these on the card")


@needs_interpreter
def test_the_engine_on_the_kernels(folders, monkeypatch):
    pytest.importorskip("triton")
    prompts, model = [list(range(1, 20)), [9, 8]], oracle(folders["qwen3"])
    monkeypatch.setattr(TorchOps, "capturable", True)  # the experts' kernels only, since the interpreter is slow
    with LLM(folders["qwen3"], device="cpu") as llm:
        assert generate(llm, prompts, 2) == [greedy(model, ids, 2) for ids in prompts]


@needs_interpreter
@pytest.mark.parametrize("tokens", [1, 30, 70, 100])
def test_every_tiling_in_float16(tokens):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    x, scores = torch.randn(tokens, 136).half(), torch.randn(tokens, 3)
    gate_up, down = 0.1 * torch.randn(3, 2 * 136, 136).half(), 0.1 * torch.randn(3, 136, 136).half()
    ours = experts.mix_in_triton(x, experts.route_in_triton(scores, 2, True), gate_up, down)
    assert relative_error(ours, experts.mix_in_torch(x, *experts.route(scores, 2, True), gate_up, down)) < 3e-3


@pytest.mark.parametrize(("count", "active"), [(8, 2), (128, 8), (256, 1)])
def test_the_warm_up_meets_every_tiling(count, active):
    def tilings(sizes):
        return {tuple(experts.choose_tilings(tokens, active, count, 2, CARDS[90])) for tokens in sizes}

    assert tilings(range(1, 8193)) == tilings([*seat_sizes(256), *MIXED_SIZES, 8192])
