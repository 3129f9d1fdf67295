"""FP8 in the whole engine: every family, every published layout, and what must be refused."""

import json
import random
from pathlib import Path

import pytest
import torch
from compressing import compressing
from safetensors.torch import load_file, save_file
from transformers import FbgemmFp8Config
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear

from book.published import by_transformers, dequantized, rewritten
from book.tiny import oracle, tiny_checkpoint
from book.zoo import specimen
from engine import LLM, SamplingParams
from engine.config import ConfigError, EngineArgs, load_model_config
from engine.device import Device
from engine.model.fp8 import FP8, Fp8Linear
from engine.model.layers import Kit, Linear
from engine.model.loader import build_model, load_model
from engine.ops.reference import TorchOps
from engine.pool.weights import FilePool, Image, Lane, find_source, lay_out, write_image

CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 128}
PROMPTS = [random.Random(seed).choices(range(1, 512), k=7) for seed in range(8)]
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
FLOAT = {"type": "float", "num_bits": 8, "symmetric": True}
DEVICE = Device("cpu")


@pytest.fixture(scope="module")
def plain():
    return tiny_checkpoint("qwen2")


def cast(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8)


def by_row(x, group=None, ceiling=None):
    parts = x.unflatten(-1, (-1, group or x.shape[-1]))
    scale = parts.abs().amax(-1, keepdim=True).clamp(max=ceiling or torch.inf) * (1 / 448)
    return (cast(parts, scale).float() * scale).flatten(-2)


@torch.no_grad()
def emulate(model, weights=None, inputs=by_row):
    """transformers' model, with its layers' weights and inputs rounded by PyTorch's own conversion."""
    for name, part in model.named_modules():
        if type(part).__name__ in ("Linear", "Conv1D") and "lm_head" not in name and "lora_" not in name:
            matrix = part.weight if isinstance(part, torch.nn.Linear) else part.weight.T
            matrix.copy_(weights(matrix) if weights else matrix)
            part.register_forward_pre_hook(lambda _, args: inputs(args[0]))
        elif name.endswith(".experts"):
            for stack in (part.gate_up_proj, part.down_proj):
                stack.copy_(weights(stack) if weights else stack)
            part.forward = lambda x, chosen, shares, part=part: mix(part, inputs, x, chosen, shares)
    return model


def mix(experts, inputs, x, chosen, shares):
    gate, up = torch.einsum("th,tkoh->tko", inputs(x), experts.gate_up_proj[chosen]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", inputs(gate * gate.sigmoid() * up), experts.down_proj[chosen], shares)


@torch.no_grad()
def assert_same(folder, reference, lora_request=None, **options):
    """The median, since a number on the edge of a step may round the other way, and disturb the rest of its prompt."""
    with LLM(folder, **CPU | options) as llm:
        params, asked = SamplingParams(max_tokens=1, prompt_logprobs=0), [{"prompt_token_ids": p} for p in PROMPTS]
        results = llm.generate(asked, params, use_tqdm=False, lora_request=lora_request)
    ours = [[r.prompt_logprobs[i][r.prompt_token_ids[i]].logprob for i in range(1, 7)] for r in results]
    tokens = torch.tensor(PROMPTS)
    theirs = reference(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    assert (torch.tensor(ours) - theirs).abs().amax(1).median() < 1e-4


def loaded(folder, **options):
    args = EngineArgs(folder, **options)
    return load_model(args, Kit(load_model_config(args), TorchOps()), DEVICE.slabs, torch.float32, 64)


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": FLOAT | weights, "input_activations": inputs and FLOAT | inputs}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    return settings | {"config_groups": {"group_0": group}} | more


@pytest.mark.parametrize("family", ["qwen2", "gemma 2", "phi-3", "gpt-2", "mixtral", "qwen3_moe", "stacked experts"])
def test_any_checkpoint_is_rounded_as_it_loads(family):
    if family == "stacked experts":
        oracle(folder := tiny_checkpoint("qwen3_moe", **MOE)).save_pretrained(folder, save_original_format=False)
    elif family in (shapes := {"qwen2": {}, "mixtral": {"num_local_experts": 4}, "qwen3_moe": MOE}):
        folder = tiny_checkpoint(family, **shapes[family])
    else:
        folder = specimen(family)
    reference = oracle(folder)
    reference.set_attn_implementation("eager")
    assert_same(folder, emulate(reference, by_row), quantization="fp8")


def test_the_comparison_can_fail(plain):
    with pytest.raises(AssertionError):
        assert_same(plain, emulate(oracle(plain), by_row, inputs=lambda x: x), quantization="fp8")


@pytest.mark.parametrize("layout", ["dense", "by tensor", "experts", "stacked experts"])
def test_checkpoints_that_transformers_wrote(plain, layout):
    folder = tiny_checkpoint("qwen3_moe", **MOE) if "experts" in layout else plain
    reference = dequantized(by_transformers(folder, block := None if layout == "by tensor" else (16, 32)))
    if layout == "stacked experts":
        oracle(folder).save_pretrained(folder, save_original_format=False)
    assert_same(by_transformers(folder, block), emulate(reference, inputs=lambda x: by_row(x, block and 32)))


def test_static_scales_and_those_of_a_cache(plain):
    def convert(name, weight):
        scale, stem = weight.abs().max() / 448, name.removesuffix(".weight")
        extra = {stem.replace("k_proj", "k_scale"): torch.tensor(1.0)} if "k_proj" in name else {}
        given = torch.tensor([0.002 if "v_proj" in name else 0.004])  # low enough to cut off; a stack takes its largest
        return {name: cast(weight, scale), f"{name}_scale": scale, f"{stem}.input_scale": given} | extra

    def weights(weight):
        return cast(weight, scale := weight.abs().max() / 448).float() * scale

    reference = emulate(oracle(plain), weights, lambda x: cast(x, 0.004).float() * 0.004)
    by_tensor = {"strategy": "tensor", "dynamic": False}
    for settings in ({"quant_method": "fp8", "activation_scheme": "static"}, compressed(by_tensor, by_tensor)):
        assert_same(rewritten(plain, settings, convert), reference)


def by_channel(name, weight):
    scale = weight.abs().amax(1, keepdim=True) * (1 / 448)
    return {name: cast(weight, scale), f"{name}_scale": scale}


@pytest.mark.parametrize(
    ("settings", "inputs"),
    [
        (compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}), by_row),
        (compressed({"strategy": "channel"}, format="naive-quantized"), lambda x: x),
    ],
)
def test_scales_by_channel(plain, settings, inputs):
    assert_same(rewritten(plain, settings, by_channel), emulate(oracle(plain), by_row, inputs))


def test_fbgemms_layout_is_the_one_that_transformers_loads(plain):
    """Its rounding needs a GPU, so transformers supplies the description, and the layer that must accept our files."""

    def convert(name, weight):
        layer, stem = FbgemmFp8Linear(weight.shape[1], weight.shape[0], bias=False), name.removesuffix("weight")
        layer.load_state_dict({key.removeprefix(stem): part for key, part in by_channel(name, weight).items()})
        return layer.state_dict(prefix=stem)

    folder = rewritten(plain, FbgemmFp8Config(activation_scale_ub=2.0).to_dict(), convert)
    assert_same(folder, emulate(oracle(plain), by_row, lambda x: by_row(x, ceiling=2.0)))


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_checkpoints_that_compressed_tensors_wrote(preset):
    """The library rounds, saves and describes the model, and reads it back."""
    folder = tiny_checkpoint(hidden_size=256, intermediate_size=384, head_dim=48)
    with compressing(folder, preset) as model:
        for name, parameter in model.named_parameters():
            if name.endswith("_scale"):
                parameter.uniform_(0.003, 0.01)
    ours, _arena = loaded(folder)
    layers = [part for part in ours.modules() if isinstance(part, Fp8Linear)]
    assert len(layers) == 6
    for layer in layers:
        parts = [model.get_submodule(name) for name in layer.sources]
        assert torch.equal(layer.matrix.widened(), torch.cat([part.weight for part in parts]))
        if preset == "FP8":
            assert layer.bounds.tolist() == [max(float(part.input_scale) for part in parts)] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["model.layers.0", "self_attn", "mlp.gate"]},
        compressed({"strategy": "channel"}, ignore=["re:.*self_attn", r"re:model\.layers\.0\."]),
        compressed({}, config_groups={"a": {"targets": ["re:.*1.mlp"], "weights": FLOAT | {"strategy": "channel"}}}),
    ],
)
def test_matrices_that_are_left_out(plain, settings):
    folder = rewritten(plain, settings, lambda name, w: by_channel(name, w) if "1.mlp" in name else {name: w})
    model, _arena = loaded(folder)
    assert [type(part) for part in model.modules() if isinstance(part, Linear)] == [Linear] * 6 + [Fp8Linear] * 2


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("published", [False, True])
def test_a_pools_image_holds_what_a_load_gives(plain, tmp_path, load_format, published):
    def with_input_scale(name, weight):
        return by_channel(name, weight) | {name.replace(".weight", ".input_scale"): torch.tensor(0.1)}

    settings = compressed({"strategy": "channel"}, {"strategy": "tensor"})
    folder = rewritten(plain, settings, with_input_scale) if published else plain
    options = {"load_format": load_format, "quantization": None if published else "fp8"}
    kit = Kit(load_model_config(args := EngineArgs(folder, **options)), TorchOps())
    source = find_source(args, kit, torch.float32, DEVICE)
    whole = find_source(EngineArgs(plain), Kit(load_model_config(EngineArgs(plain)), TorchOps()), torch.float32, DEVICE)
    assert source.key != whole.key and source.size < 0.7 * whole.size
    write_image(source, FilePool(tmp_path / "image", lambda size: None), DEVICE)
    image = Image(tmp_path / "image", Lane(DEVICE))
    model, arena = lay_out(image, args, kit, DEVICE.slabs, torch.float32, 64)
    arena.range.tensor()[: len(image.data)] = image.data
    expected, _arena = loaded(folder, **options)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert 0.01 < model.blocks[0].mlp.down.matrix.widened().std() < 0.3


@pytest.mark.parametrize(
    ("settings", "asked", "message"),
    [
        (None, "fp4", "'fp4' is not supported. Choose from: .*fp8"),
        (None, "compressed-tensors", "is not quantized"),
        (None, "fbgemm_fp8", "is not quantized"),
        ({"quant_method": "fp8"}, "awq", "quantized by 'fp8'. Leave it out"),
        ({"load_in_8bit": True}, None, "is not supported"),
        ("fp8", None, "config.json"),
        ({"quant_method": "fp8", "activation_scheme": "none"}, None, "activation_scheme 'none'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128, 96]}, None, "blocks of"),
        ({"quant_method": "fp8", "weight_block_size": 128}, None, "blocks of"),
        ({"quant_method": "fp8", "ignored_layers": "lm_head"}, None, "must be a list"),
        ({"quant_method": "fp8", "ignored_layers": ["re:*"]}, None, "Mend 're:"),
        ({"quant_method": "fp8", "ignored_layers": ["up_proj"]}, None, "up_proj left out and some not"),
        (compressed({}, format="int-quantized"), None, "format 'int-quantized'"),
        (compressed({"strategy": "channel", "num_bits": 4}), None, "4-bit float weights"),
        (compressed({"strategy": "channel"}, {"type": "int"}), None, "8-bit int activations"),
        (compressed({"strategy": "channel", "symmetric": False}), None, "asymmetric"),
        (compressed({"strategy": "tensor_group"}), None, "tensor_group"),
        (compressed({"strategy": "channel"}, {"strategy": "group", "dynamic": True}), None, "activations by group"),
        (compressed({"strategy": "channel"}, transform_config={"config_groups": {}}), None, "transform_config"),
        (compressed({"strategy": "channel"}, sparsity_config={"format": "sparse-24-bitmask"}), None, "sparse"),
        (compressed({}, config_groups={}), None, "0 different schemes"),
    ],
)
def test_what_cannot_be_computed_is_refused(plain, tmp_path, settings, asked, message):
    config = json.loads(Path(plain, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    with pytest.raises(ConfigError, match=message):
        build_model(args := EngineArgs(tmp_path, quantization=asked), Kit(load_model_config(args), TorchOps()))


def test_files_that_contradict_their_config_are_refused(plain):
    def other_type(name, weight):
        return by_channel(name, weight) | {name: weight.to(torch.float8_e5m2)}

    for settings, convert, message in [
        ({"quant_method": "fbgemm_fp8"}, other_type, "stored as F8_E5M2, but config.json implies F8_E4M3"),
        ({"quant_method": "fp8"}, by_channel, "has the shape"),
        ({"quant_method": "fp8"}, lambda name, weight: {name: weight}, "lacks 14 of its tensors"),
    ]:
        with pytest.raises(ConfigError, match=message):
            loaded(rewritten(plain, settings, convert))


def test_a_row_of_zeros_stays_zero_and_one_that_is_not_finite_is_refused():
    path, name = Path(tiny_checkpoint(), "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name][0] = 0
    save_file(tensors, path)
    model, _arena = loaded(path.parent, quantization="fp8")
    down = model.blocks[0].mlp.down
    assert not down(torch.ones(1, 128))[0, 0] and not down(torch.zeros(1, 128)).any()
    tensors[name][0, 0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(ConfigError, match="down_proj.weight holds numbers that are not finite"):
        loaded(path.parent, quantization="fp8")


@pytest.mark.parametrize("spelt", ["none", "None"])
def test_none_leaves_the_choice_to_the_checkpoint(plain, spelt):
    for folder, kind in [(plain, Linear), (by_transformers(plain, None), Fp8Linear)]:
        model, _arena = loaded(folder, quantization=spelt)
        assert type(model.blocks[0].mlp.down) is kind


def test_a_borrowed_model_is_refused():
    with pytest.raises(ConfigError, match="cannot be quantized"):
        loaded(specimen("olmo 2"), quantization="fp8")
