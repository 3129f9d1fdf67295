"""Checkpoints as people really have them load to transformers' weights, or are refused with nothing left behind."""

import hashlib
import io
import json
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _http
from ipykernel.iostream import OutStream
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_parameter_registration_hook

from book.tiny import greedy, oracle, tiny_checkpoint
from engine import LLM, SamplingParams
from engine.config import ConfigError, EngineArgs, load_model_config
from engine.core import Core
from engine.device import Device
from engine.kvcache.slabs import SlabPool
from engine.model import loader
from engine.model.families import llama
from engine.model.layers import Kit, Naming
from engine.model.loader import EMBEDDING, HEAD, INDEX, SINGLE, Foreign, load_model, targets_of
from engine.ops.reference import TorchOps
from engine.registry import ARCHITECTURES

SLAB = 1 << 16
NORM = "model.norm.weight"


def load(model, dtype=torch.float32, pool=None, **options):
    """A copy of each tensor that the model holds, by its name in the checkpoint."""
    args, pool = EngineArgs(model, **options), pool or SlabPool(torch.device("cpu"), 1 << 24, SLAB)
    decoder, arena = load_model(args, Kit(load_model_config(args), TorchOps()), pool, dtype, 64)
    assert pool.used == arena.mapped
    return {name: target.clone() for name, target in targets_of(decoder).items()}


def assert_same(ours, folder, dtype=torch.float32):
    theirs = {name: parameter.detach() for name, parameter in oracle(folder, dtype).named_parameters()}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_refused(model, message, **options):
    device = Device("cpu", slab_bytes=SLAB)
    with pytest.raises(ConfigError, match=message) as caught:
        Core(EngineArgs(model, **options), device)
    assert caught.value.__traceback__ and device.slabs.used == 0  # while the error lives on, as in a notebook


def edit(folder, change):
    """Rewrite a checkpoint. `change` maps its tensors to new ones, or to None for those to remove."""
    path = Path(folder, SINGLE)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors |= change(tensors)
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})
    return folder


def sharded(**changes):
    folder = tiny_checkpoint(**changes)
    oracle(folder).save_pretrained(folder, max_shard_size="20KB")
    Path(folder, SINGLE).unlink(missing_ok=True)
    assert len(shards(folder)) > 3
    return folder


def shards(folder):
    return sorted(Path(folder).glob("model-*.safetensors"))


@pytest.mark.parametrize("make", [tiny_checkpoint, sharded])
def test_a_folder_with_a_stray_consolidated_file(make):
    folder = make(attention_bias=True)
    save_file({"tok_embeddings.weight": torch.ones(4)}, Path(folder, "consolidated.safetensors"))
    assert_same(load(folder), folder)


def test_the_single_file_wins_over_a_stale_index():
    folder = sharded()
    oracle(tiny_checkpoint(seed=1)).save_pretrained(folder)
    Path(folder, INDEX).write_text(json.dumps({"weight_map": {NORM: "model-00001-of-00009.safetensors"}}))
    assert_same(load(folder), folder)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("wanted", [torch.bfloat16, torch.float32])
def test_types_are_converted(stored, wanted):
    folder = edit(tiny_checkpoint(), lambda tensors: {name: tensor.to(stored) for name, tensor in tensors.items()})
    assert_same(load(folder, wanted), folder, wanted)


def test_stored_rope_frequencies_are_skipped():
    folder = edit(tiny_checkpoint(), lambda _: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_same(load(folder), folder)


@pytest.mark.parametrize(
    ("change", "untied"),
    [
        (lambda tensors: {HEAD: tensors[EMBEDDING].clone()}, False),
        (lambda tensors: {HEAD: tensors[EMBEDDING], EMBEDDING: None}, False),
        (lambda tensors: {HEAD: tensors[EMBEDDING].flip(0)}, True),
    ],
    ids=["an equal head", "only the head", "another head"],
)
def test_a_tied_model_that_stores_its_head(change, untied, caplog):
    folder, prompt = edit(tiny_checkpoint(tie_word_embeddings=True), change), [5, 6, 7]
    assert (HEAD in load(folder)) == untied == ("the two differ" in caplog.text)
    with LLM(folder, device="cpu") as llm:
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    assert list(result.outputs[0].token_ids) == greedy(oracle(folder), prompt, 8)


def test_dummy_weights_need_no_file():
    folder = tiny_checkpoint("qwen3")
    Path(folder, SINGLE).unlink()
    weights = load(folder, load_format="dummy")
    assert all(0.005 < tensor.std() < 0.05 for tensor in weights.values())
    torch.testing.assert_close(weights, load(folder, load_format="dummy"), rtol=0, atol=0)
    with LLM(folder, load_format="dummy", device="cpu") as llm:
        [result] = llm.generate("a", SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0), use_tqdm=False)
    assert -40 < result.outputs[0].cumulative_logprob < -10  # four tokens, each about one in 512


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings from /proc")
def test_one_stored_tensor_is_held_at_a_time():
    folder, sources = tiny_checkpoint(), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_ and args[1].dtype == torch.bfloat16:
                assert not any(source() is not None for source in sources)
                assert folder not in Path("/proc/self/maps").read_text()
                sources.append(weakref.ref(args[1]))
            return func(*args, **(kwargs or {}))

    edit(folder, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    with Watch():
        weights = load(folder)
    assert len(sources) == len(weights)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:100],
        lambda data: b"",
        lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    ],
    ids=["in the weights", "in the header", "empty", "a git-lfs pointer"],
)
def test_a_file_cut_short(damage):
    folder = sharded()
    path = shards(folder)[-1]
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(folder, f"{path.name} is damaged or cut short")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read any file")
def test_an_unreadable_file():
    folder = tiny_checkpoint()
    Path(folder, SINGLE).chmod(0)
    assert_refused(folder, "permissions")


def test_a_missing_shard():
    folder = sharded()
    (path := shards(folder)[1]).unlink()
    assert_refused(folder, f"has no {path.name}")


@pytest.mark.parametrize("text", ['{"weight_map": {"a', "{}", "[]", '{"weight_map": []}'])
def test_a_damaged_index(text):
    folder = sharded()
    Path(folder, INDEX).write_text(text)
    assert_refused(folder, f"{INDEX} cannot be read")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, f"lacks 1 .* {NORM}"),
        ({HEAD: None}, f"lacks 1 .* {HEAD}"),
        ({EMBEDDING: None}, f"lacks 1 .* {EMBEDDING}"),
        ({NORM: torch.ones(1)}, r"shape \(1,\), but config.json implies \(64,\)"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias, which the model has no place for"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, "quantized to I8"),
        ({NORM: torch.ones(64).to(torch.float8_e4m3fn)}, "quantized to F8"),
    ],
)
def test_tensors_that_do_not_fit_the_config(change, message):
    assert_refused(edit(tiny_checkpoint(), lambda _: change), message)


def test_a_folder_with_only_bin_files():
    folder = tiny_checkpoint()
    torch.save(load_file(Path(folder, SINGLE)), Path(folder, "pytorch_model.bin"))
    Path(folder, SINGLE).unlink()
    assert_refused(folder, r"has no model.safetensors.*save_pretrained.*\.bin")
    oracle(folder).save_pretrained(folder)  # the advice works
    assert_same(load(folder), folder)


def test_ctrl_c_gives_the_memory_back(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loader, "copy_file", interrupt)
    pool = SlabPool(torch.device("cpu"), 1 << 24, SLAB)
    with pytest.raises(KeyboardInterrupt) as caught:
        load(tiny_checkpoint(), pool=pool)
    assert caught.value.__traceback__ and pool.used == 0


@pytest.mark.parametrize("where", ["terminal", "notebook", "log"])
def test_the_progress_bar(where, monkeypatch):
    class Stream(io.StringIO):
        __module__ = OutStream.__module__ if where == "notebook" else "io"

        def isatty(self):
            return where == "terminal"

    folder, stderr = tiny_checkpoint(), Stream()
    monkeypatch.setattr(sys, "stderr", stderr)
    load(folder)
    written = stderr.getvalue()
    if where == "log":
        assert written == ""
    else:
        assert "Loading weights" in written
        assert "\n" not in written and written.rstrip("\r").split("\r")[-1].isspace()  # it wipes itself out


class Hub:
    """Stands in for the Hugging Face hub, inside its client: no request leaves the process."""

    def __init__(self):
        self.revisions, self.asked, self.fault = {}, [], lambda request: None

    def answer(self, request):
        revision, name = request.url.path.split("/")[-2:]
        self.asked.append(name)
        if "safetensors" in name and (response := self.fault(request)):
            return response
        path, commit = Path(self.revisions[revision], name), hashlib.sha1(revision.encode()).hexdigest()
        if not path.exists():
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest(), "Content-Length": str(len(data))}
        return httpx.Response(200, headers=headers, content=data if request.method == "GET" else b"")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between attempts
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def no_connection(request):
    raise httpx.ConnectError("no route", request=request)


def dropped_download(request):
    if request.method == "GET":
        raise httpx.ReadError("the connection was reset", request=request)


@pytest.mark.parametrize("make", [tiny_checkpoint, sharded])
def test_a_hub_name_then_the_same_without_a_connection(hub, make):
    folder = hub.revisions["main"] = make()
    save_file({"tok_embeddings.weight": torch.ones(4)}, Path(folder, "consolidated.safetensors"))
    assert_same(load("tiny/model"), folder)
    assert "consolidated.safetensors" not in hub.asked
    hub.fault = no_connection
    assert_same(load("tiny/model"), folder)


def test_a_revision(hub):
    hub.revisions = {"main": sharded(), "v2": sharded(seed=1)}
    assert_same(load("tiny/model", revision="v2"), hub.revisions["v2"])


@pytest.mark.parametrize("make", [tiny_checkpoint, sharded])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (no_connection, "couldn't connect"),
        (dropped_download, "connection was reset"),
        (lambda request: httpx.Response(503), "couldn't connect|503"),
        (lambda request: httpx.Response(403, headers={"X-Error-Code": "GatedRepo"}), "gated"),
    ],
    ids=["no connection", "dropped", "server error", "gated"],
)
def test_a_failed_download_names_its_cause_and_can_be_repeated(hub, make, fault, cause):
    hub.revisions["main"], hub.fault = make(), fault
    assert_refused("tiny/model", f"Cannot download .*({cause})")
    hub.fault = lambda request: None
    assert_same(load("tiny/model"), hub.revisions["main"])


def test_a_hub_model_without_safetensors(hub):
    folder = hub.revisions["main"] = tiny_checkpoint()
    Path(folder, SINGLE).rename(Path(folder, "pytorch_model.bin"))
    assert_refused("tiny/model", "(?s)does not appear to have.*published as safetensors")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt_oss", {}, "GptOssForCausalLM is not supported"),
        ("llama", {"hf_overrides": {"hidden_act": "gelu"}}, "'gelu' is not supported"),
        ("llama", {"hf_overrides": {"vocab_size": 1 << 40}}, "no room for the model's weights.*bfloat16"),
    ],
)
def test_refusals_that_come_before_the_download(hub, family, options, message):
    hub.revisions["main"] = tiny_checkpoint(family)
    assert_refused("tiny/model", message, **options)
    assert "config.json" in hub.asked and not [name for name in hub.asked if "safetensors" in name]


@pytest.fixture
def seeing(monkeypatch):
    """A Llama under a prefix, with transposed matrices, a part to skip and a foreign module."""

    def build(kit):
        model = llama(kit)
        model.eye = Foreign("eye", lambda: torch.nn.BatchNorm1d(4))
        model.eye.module.register_buffer("table", torch.arange(3.0), persistent=False)
        model.naming = Naming({r"^text\.": ""}, skip=r"^ear\.", transposed=r"k_proj\.weight")
        return model

    def change(tensors):
        moved = {f"text.{name}": t.T.contiguous() if "k_proj" in name else t for name, t in tensors.items()}
        eye = {f"eye.{name}": tensor + 2 for name, tensor in torch.nn.BatchNorm1d(4).state_dict().items()}
        return dict.fromkeys(tensors) | moved | eye | {"ear.weight": torch.ones(2)}

    monkeypatch.setitem(ARCHITECTURES.parts, "LlamaForCausalLM", build)
    return edit(tiny_checkpoint(), change)


def test_other_names_and_a_foreign_module(seeing):
    ours = load(seeing)
    assert ours["eye.weight"].tolist() == ours["eye.running_var"].tolist() == [3, 3, 3, 3]
    assert_same({name: tensor for name, tensor in ours.items() if not name.startswith("eye.")}, tiny_checkpoint())


def test_every_constant_is_in_the_arena(seeing):
    args, pool = EngineArgs(seeing), SlabPool(torch.device("cpu"), 1 << 24, SLAB)
    model, arena = load_model(args, Kit(load_model_config(args), TorchOps()), pool, torch.bfloat16, 64)
    assert model.eye.module.table.tolist() == [0, 1, 2] and model.eye.module.table.dtype == torch.float32
    arena.range.tensor().zero_()
    assert not any(tensor.any() for tensor in [*model.parameters(), *model.buffers(), model.rope])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eye.bias": None}, "lacks 1 .* eye.bias"),
        ({"text.model.extra": torch.ones(1)}, "holds text.model.extra, which"),
        ({f"text.{NORM}": torch.ones(1)}, f"text.{NORM} has the shape"),
        ({NORM: torch.ones(64)}, "is the same tensor"),
    ],
)
def test_faults_are_named_under_other_names(seeing, change, message):
    assert_refused(edit(seeing, lambda _: change), message)


def test_a_foreign_module_is_built_while_another_thread_makes_a_parameter():
    built = []

    def meanwhile(module, name, parameter):
        if not built:
            built.append(None)
            with ThreadPoolExecutor(1) as other:
                built.append(other.submit(Foreign, "", lambda: torch.nn.Linear(2, 2)).result())

    hooked = register_module_parameter_registration_hook
    with hooked(meanwhile), hooked(lambda *_: None):  # torch is midway through its hooks when the other thread builds
        own = torch.nn.Linear(2, 2)
    assert built[1].module.weight.is_meta and not own.weight.is_meta
