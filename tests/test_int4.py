"""4-bit checkpoints: each library's layout, every kind of grid, the kernels, and what is refused."""

import re
from functools import cache

import pytest
import torch
from compressing import compressing
from safetensors.torch import load_file

from book.batches import relative_error
from book.packers import Rounded, copy_with, in_four_bits, round_matrix, settings_for, stored_as, twin
from book.tiny import greedy, oracle, tiny_checkpoint
from book.tuned import peft_oracle, tiny_adapter
from engine import LLM, SamplingParams
from engine.adapters import LoRARequest
from engine.config import ConfigError, EngineArgs, load_model_config
from engine.device import Device
from engine.model.int4 import AWQ, COMPRESSED, GPTQ, GPTQ_V2, Linear4, Repacker, Scheme, unloaded4
from engine.model.layers import Kit
from engine.model.loader import load_model
from engine.ops.attention import CARDS
from engine.ops.int4 import Packed, linear4, matmul4, pack_grids, pack_levels, unpack
from engine.ops.kernels import HAS_TRITON
from engine.ops.matvec import FusedBlock
from engine.ops.reference import TorchOps

CT, PROMPT = "compressed-tensors", list(range(1, 20))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
tiny = cache(tiny_checkpoint)
interpreted = pytest.mark.skipif(not HAS_TRITON or torch.cuda.is_available(), reason="needs Triton's interpreter")

# A matrix of 8 outputs and 32 inputs, and the words that AutoAWQ 0.2.7, GPTQModel 7.7 and compressed-tensors 0.11 and
# 0.21 make of it. They are the first 8 outputs of 32, since AutoAWQ packs no fewer.
OUT, IN = torch.arange(8)[:, None], torch.arange(32)
KNOWN = Rounded(
    ((3 * OUT + IN * (OUT % 3 * 2 + 1) + IN // 8) % 16).int(),
    ((OUT + 1) / 64).half(),
    torch.tensor([3, 0, 15, 8, 1, 0, 7, 12]).int()[:, None],
    torch.zeros(32).int(),
)
AWQ_WORDS = """
5f932c60 84a63fb1 b9b94202 eecc5553 13df68a4 48e27bf5 7df58e46 a2089197 e82cb5f9 1d3fc84a 4242db9b 7755eeec ac68f13d
d17b048e 068e17df 3b912a20 71b54e82 a6c851d3 dbdb6424 00ee7775 35f18ac6 6a049d17 9f17a068 c42ab3b9 0a4ed71b 3f51ea6c
6464fdbd 9977000e ce8a135f f39d26a0 28a039f1 5db34c42"""
GPTQ_WORDS = """
76543210 852fc963 94fa50b6 0fedcba9 1eb852fc 2d83e94f 98765432 a741eb85 0fedcba9 1eb852fc 2d83e94f 98765432 a741eb85
b61c72d8 210fedcb 30da741e 98765432 a741eb85 b61c72d8 210fedcb 30da741e 4fa50b61 ba987654 c9630da7 210fedcb 30da741e
4fa50b61 ba987654 c9630da7 d83e94fa 43210fed 52fc9630"""
CT_WORDS = """
76543210 0fedcba9 98765432 210fedcb 852fc963 1eb852fc a741eb85 30da741e 94fa50b6 2d83e94f b61c72d8 4fa50b61 0fedcba9
98765432 210fedcb ba987654 1eb852fc a741eb85 30da741e c9630da7 2d83e94f b61c72d8 4fa50b61 d83e94fa 98765432 210fedcb
ba987654 43210fed a741eb85 30da741e c9630da7 52fc9630"""


def words(text, rows):
    return torch.tensor([int(word, 16) for word in text.split()]).int().view(rows, -1)


def repacked(scheme, tensors, outputs, inputs):
    ours = Packed(*(torch.empty_like(like, device="cpu") for like in unloaded4(scheme, "m", [outputs], inputs)))
    tensors, orders = {f"m.{end}": tensor for end, tensor in tensors.items()}, [torch.arange(inputs)]
    targets = Repacker(scheme, "m", inputs, ours, orders.append).targets(tensors)
    for name, tensor in tensors.items():
        assert targets[name].shape == tensor.shape
        targets[name].copy_(tensor)
    return unpack(ours, torch.float32)[:, orders[-1].argsort()]


@pytest.mark.parametrize(
    ("style", "kind", "levels", "zeros"),
    [
        ("awq", AWQ, words(AWQ_WORDS, 32), "c08071f3"),
        ("gptq", GPTQ, words(GPTQ_WORDS, 4), "b5f07df2"),
        ("gptq_v2", GPTQ_V2, words(GPTQ_WORDS, 4), "c7018f03"),
        (CT, COMPRESSED, words(CT_WORDS, 8), "c7018f03"),
    ],
)
def test_words_from_the_libraries_own_packers(style, kind, levels, zeros):
    theirs = {kind.names["levels"]: levels, kind.names["zeros"]: words(zeros, 1)}
    ours = stored_as(style, KNOWN)
    assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())
    assert torch.equal(repacked(Scheme(kind, 32), ours | theirs, 8, 32), KNOWN.weights)


@pytest.mark.parametrize(("group", "inputs"), [(32, 64), (96, 192), (128, 576), (256, 512), (-1, 384), (128, 64)])
@pytest.mark.parametrize("ordered", [False, True])
def test_any_group_size_with_tensors_in_any_order(group, inputs, ordered):
    torch.manual_seed(0)
    rounded = round_matrix(torch.randn(16, inputs), group, seed=0 if ordered else None)
    tensors = list(stored_as("gptq", rounded).items())
    for arrival in (tensors, tensors[::-1]):
        assert torch.equal(repacked(Scheme(GPTQ, group, ordered), dict(arrival), 16, inputs), rounded.weights)


@interpreted
@pytest.mark.parametrize(("group", "inputs"), [(32, 32), (64, 576), (128, 1152)])
@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_kernels_at_awkward_sizes(group, inputs, dtype, allowed):
    torch.manual_seed(0)
    rounded, bias = round_matrix(torch.randn(24, inputs), group), torch.randn(24, dtype=dtype)
    matrix = Packed(pack_levels(rounded.levels), pack_grids(rounded.scales, rounded.zeros))
    for tokens in (1, 17):
        x = torch.randn(tokens, inputs, dtype=dtype)
        assert relative_error(linear4(x, matrix, bias, CARDS[90]), x.float() @ rounded.weights.T + bias) < allowed
    if inputs < 1000:
        assert torch.equal(matmul4(x, matrix, steady=True)[:1], matmul4(x[:1], matrix, steady=True))


def continuation(folder, count=6, adapter=None, **options):
    with LLM(folder, device="cpu", dtype="float32", max_model_len=64, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        lora = adapter and LoRARequest("a", 1, adapter)
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False, lora_request=lora)
    return result.outputs[0].token_ids


def load(folder, **options):
    args = EngineArgs(folder, **options)
    return load_model(args, Kit(load_model_config(args), TorchOps()), Device("cpu").slabs, torch.float32, 64)


@pytest.mark.parametrize(
    ("family", "style", "group", "options"),
    [
        ("llama", "awq", 64, {}),
        ("qwen2", "gptq", -1, {"symmetric": True}),
        ("qwen3", "gptq_v2", 32, {"ordered": True}),
        ("llama", CT, 32, {"ordered": True}),
        ("llama", CT, -1, {}),
        ("mixtral", "awq", 32, {}),
    ],
)
def test_tokens_are_those_of_the_rounded_weights(family, style, group, options):
    expected = greedy(oracle(twin(tiny(family), group, **options)), PROMPT, 6)
    assert continuation(in_four_bits(tiny(family), style, group, **options)) == expected


def test_a_checkpoint_whose_matrices_are_stacked_already():
    model = tiny("phi3", pad_token_id=0)
    assert continuation(in_four_bits(model, "gptq", 32)) == greedy(oracle(twin(model, 32)), PROMPT, 6)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("family", "shape", "ordered"), [("qwen2", {}, False), ("qwen2", {}, True), ("qwen3_moe", EXPERTS, False)]
)
def test_the_kernels_in_a_model(family, shape, ordered):
    model = tiny(family, num_hidden_layers=1, hidden_size=32, intermediate_size=64, num_attention_heads=2, **shape)
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0)
    with LLM(in_four_bits(model, "gptq", 32, ordered=ordered), dtype="float32", max_model_len=64, ops="triton") as llm:
        assert shape or isinstance(llm.llm_engine.core.loop.runner.model.blocks[0], FusedBlock)
        output = llm.generate({"prompt_token_ids": PROMPT[:3]}, params, use_tqdm=False)[0].outputs[0]
    logits = oracle(twin(model, 32, ordered=ordered))(torch.tensor([PROMPT[:3] + output.token_ids[:1]])).logits
    assert output.cumulative_logprob == pytest.approx(logits[0, 2:].log_softmax(1).amax(1).sum().item(), abs=1e-4)


def test_an_adapter_sees_the_inputs_in_their_own_order():
    adapter, packed = tiny_adapter(tiny()), in_four_bits(tiny(), "gptq", 32, ordered=True)
    expected = greedy(peft_oracle(twin(tiny(), 32, ordered=True), adapter), PROMPT, 6)
    assert continuation(packed, adapter=adapter, enable_lora=True) == expected != continuation(packed)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM"])
def test_checkpoints_that_compressed_tensors_wrote(preset):
    """The library rounds, packs and describes the model, and reads it back. The scales are exact in 16 bits."""
    folder = tiny_checkpoint(hidden_size=256, intermediate_size=384, head_dim=32, num_hidden_layers=1)
    generator = torch.Generator().manual_seed(0)
    with compressing(folder, preset) as model:
        for name, parameter in model.named_parameters():
            if name.endswith("_scale"):
                parameter.copy_(torch.randint(8, 32, parameter.shape, generator=generator) / 1024)
            elif name.endswith("_zero_point") and preset == "W4A16_ASYM":
                parameter.random_(-8, 8, generator=generator)
    ours, _arena = load(folder)
    layers = [part for part in ours.modules() if isinstance(part, Linear4)]
    assert len(layers) == 3
    for layer in layers:
        theirs = torch.cat([model.get_submodule(name).weight for name in layer.sources])
        assert torch.equal(unpack(Packed(layer.words, layer.grids), torch.float32), theirs)
        assert len(theirs.unique()) > 100


def changed(style, settings=None, weights=None, tensors=None, ordered=False, **options):
    folder, config = (
        in_four_bits(tiny(), style, 32, ordered=ordered, **options),
        settings_for(style, 32, False, ordered),
    )
    if weights:
        config["config_groups"]["group_0"]["weights"] |= weights
    stored = load_file(f"{folder}/model.safetensors") | (tensors or {})
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    return copy_with(folder, stored, quantization_config=config | (settings or {}))


MLP_ONLY = {"group_0": settings_for(CT, 32)["config_groups"]["group_0"] | {"targets": ["re:.*mlp.*"]}}


@pytest.mark.parametrize(
    ("style", "settings"),
    [
        ("awq", {"modules_to_not_convert": ["self_attn"], "version": "GEMM"}),
        ("gptq", {"dynamic": {"-:.*self_attn": {}, r"+:.*\.mlp": {"bits": 4}}, "bits": 8}),
        ("gptq", {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]}),
        ("gptq", {"modules_in_block_to_quantize": ["mlp.up_proj", "mlp.gate_proj", "mlp.down_proj"]}),
        (CT, {"ignore": ["lm_head", "re:.*self_attn"]}),
        (CT, {"config_groups": MLP_ONLY}),
    ],
)
def test_matrices_left_in_16_bits(style, settings):
    expected = greedy(oracle(twin(tiny(), 32, only="mlp")), PROMPT, 6)
    assert continuation(changed(style, settings, only="mlp")) == expected


Q = "model.layers.0.self_attn.q_proj"


def test_an_old_gptq_file_with_biases_of_zero_and_no_g_idx():
    old = changed("gptq", {"checkpoint_format": None}, tensors={f"{Q}.bias": torch.zeros(64), f"{Q}.g_idx": None})
    assert continuation(old, quantization="gptq_marlin") == greedy(oracle(twin(tiny(), 32)), PROMPT, 6)


@pytest.mark.parametrize(
    ("style", "changes", "reason"),
    [
        ("awq", {"settings": {"bits": 8}}, "bits=8"),
        ("awq", {"settings": {"version": "gemv"}}, "version='gemv'"),
        ("awq", {"settings": {"group_size": 16}}, "groups of 16"),
        ("awq", {"settings": {"group_size": "32"}}, "group_size must be"),
        ("awq", {"settings": {"group_size": 64}}, "config.json implies"),
        ("gptq", {"settings": {"checkpoint_format": "marlin"}}, "checkpoint_format='marlin'"),
        ("gptq", {"settings": {"modules_in_block_to_quantize": [1]}}, "modules_in_block_to_quantize must be text"),
        ("gptq", {"settings": {"lm_head": True}}, "lm_head=True"),
        ("gptq", {"settings": {"rotation": "hadamard"}}, "rotation='hadamard'"),
        ("gptq", {"settings": {"dynamic": {".*q_proj": {"group_size": 64}}}}, "different settings"),
        ("gptq", {"settings": {"dynamic": {"-:(": {}}}}, "Mend"),
        ("gptq", {"ordered": True, "settings": {"desc_act": False}}, "Check desc_act"),
        ("gptq", {"ordered": True, "tensors": {f"{Q}.g_idx": None}}, "lacks 1"),
        ("gptq", {"ordered": True, "tensors": {f"{Q}.g_idx": torch.zeros(64).int()}}, "groups of 32"),
        ("gptq", {"ordered": True, "tensors": {f"{Q}.g_idx": torch.arange(64).int() % 2}}, "a different g_idx"),
        ("gptq", {"tensors": {f"{Q}.bias": torch.ones(64)}}, "is not zero"),
        (CT, {"weights": {"num_bits": 8}}, "num_bits=8"),
        (CT, {"weights": {"type": "float"}}, "type='float'"),
        (CT, {"weights": {"strategy": "tensor"}}, "strategy='tensor'"),
        (CT, {"weights": {"symmetric": True}}, "no place for"),
        (CT, {"settings": {"transform_config": {"config_groups": {}}}}, "a transform_config"),
    ],
)
def test_refusals_give_the_reason(style, changes, reason):
    with pytest.raises(ConfigError, match=re.escape(reason)):
        load(changed(style, **changes))


def test_refusals_of_whole_models():
    with pytest.raises(ConfigError, match="quantized beforehand"):
        load(tiny(), quantization="awq")
    with pytest.raises(ConfigError, match="activation order"):
        load(copy_with(tiny("mixtral"), quantization_config=settings_for("gptq", 32, ordered=True)))
    with pytest.raises(ConfigError, match="multiple of 32"):
        load(copy_with(tiny(), intermediate_size=80, quantization_config=settings_for("awq", 32)))


@pytest.mark.parametrize("settings", [settings_for("awq", 32), settings_for(CT, 32, symmetric=True, ordered=True)])
def test_invented_weights_need_only_a_config(settings):
    model, _arena = load(copy_with(tiny(), quantization_config=settings), load_format="dummy")
    layers = [part for part in model.modules() if isinstance(part, Linear4)]
    assert len(layers) == 8 and all(0.01 < layer(torch.eye(layer.inputs)).std() < 0.03 for layer in layers)
