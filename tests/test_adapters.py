"""LoRA adapters equal PEFT, take turns at the slots, and are refused by name when they do not fit."""

import asyncio
import codecs
import json
import random
import re
import shutil
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from book.batches import relative_error
from book.tiny import greedy, tiny_checkpoint
from book.tuned import peft_oracle, tiny_adapter
from engine import LLM, AsyncLLM, ConfigError, EngineArgs, LoRARequest, RequestError, SamplingParams
from engine.adapters import Inspector
from engine.config import load_model_config
from engine.core import Core
from engine.kvcache.room import adapter_bytes
from engine.model.lora import Stack, correct_in_torch, correct_in_triton
from engine.ops.reference import TorchOps
from engine.requests import Request
from engine.server.adapters import ALLOW
from engine.server.serve import ServerArgs, build_app

PROMPT = list(range(1, 41))
OPTIONS = [
    {"r": 16, "lora_alpha": 4, "use_rslora": True},
    {"r": 1, "lora_alpha": 2, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    {"r": 4, "rank_pattern": {"v_proj": 24, r"layers\.0\.mlp\..*": 2}, "alpha_pattern": {"^model.layers.1.*o_proj": 1}},
    {"r": 8, "target_modules": r".*\.0\..*_proj", "exclude_modules": ["gate_proj"], "lora_dropout": 0.5},
]
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these on the card")


@pytest.fixture(scope="module")
def base():
    return tiny_checkpoint("qwen2")


@pytest.fixture(scope="module")
def paths(base):
    return [None, *(tiny_adapter(base, seed, **options) for seed, options in enumerate(OPTIONS))]


@pytest.fixture(scope="module")
def oracles(base, paths):
    return {path: peft_oracle(base, path) for path in paths}


@pytest.fixture(scope="module")
def llm(base):
    options = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 12, "max_model_len": 96}
    with LLM(base, device="cpu", enable_lora=True, max_loras=2, max_cpu_loras=2, max_lora_rank=24, **options) as llm:
        yield llm


@pytest.fixture
def copied(paths, tmp_path):
    return Path(shutil.copytree(paths[1], tmp_path / "my adapter: v2"))


def generate(llm, prompts, paths, count=8, **params):
    chosen = [path and LoRARequest("name", 1, path) for path in paths]
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **params)
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, lora_request=chosen, use_tqdm=False)


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_equal_to_peft_through_few_slots_the_prefix_cache_and_preemption(llm, paths, oracles):
    rng = random.Random(0)
    prompts = [PROMPT[:33] + [rng.randrange(1, 512) for _ in range(rng.randint(1, 14))] for _ in range(15)]
    expected = [greedy(oracles[path], ids, 24) for path, ids in zip(paths * 3, prompts, strict=True)]
    assert tokens(generate(llm, prompts, paths * 3, 24)) == expected
    stats = llm.llm_engine.stats()
    assert stats.cached_tokens and stats.preemptions and not stats.pages_used


@torch.no_grad()
def test_prompt_scores_equal_peft(llm, paths, oracles):
    for path, result in zip(paths, generate(llm, [PROMPT] * len(paths), paths, 1, prompt_logprobs=0), strict=True):
        expected = oracles[path](torch.tensor([PROMPT])).logits[0].log_softmax(1)[range(39), PROMPT[1:]]
        ours = [entry[token].logprob for token, entry in zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True)]
        assert torch.allclose(torch.tensor(ours), expected, atol=2e-3)


def test_chat_takes_an_adapter(llm, paths, oracles):
    params, chosen = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True), LoRARequest("a", 1, paths[1])
    (result,) = llm.chat([{"role": "user", "content": "hi"}], params, use_tqdm=False, lora_request=chosen)
    assert tokens([result]) == [greedy(oracles[paths[1]], result.prompt_token_ids, 6)]


@pytest.mark.parametrize(
    ("family", "changes", "targets"),
    [
        ("mixtral", {"num_local_experts": 4}, ["q_proj", "o_proj"]),
        ("gemma2", {"sliding_window": 20, "attn_logit_softcapping": None, "tie_word_embeddings": False}, "all-linear"),
        ("phi3", {"pad_token_id": 0}, "all-linear"),
        ("gpt2", {"num_key_value_heads": 4}, "all-linear"),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_other_families(family, changes, targets):
    base = tiny_checkpoint(family, **changes)
    paths = [tiny_adapter(base, target_modules=targets), None]
    with LLM(base, device="cpu", enable_lora=True) as llm:
        ours = tokens(generate(llm, [PROMPT] * 2, paths))
    assert ours == [greedy(peft_oracle(base, path), PROMPT, 8) for path in paths] and ours[0] != ours[1]


@pytest.mark.slow
@needs_interpreter
def test_the_engine_on_the_kernels(base, paths, oracles, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(TorchOps, "capturable", True)  # the adapters' kernels only, since the interpreter is slow
    with LLM(base, device="cpu", enable_lora=True, max_loras=2) as llm:
        ours = tokens(generate(llm, [PROMPT[:7]] * 3, paths[:3], 2))
    assert ours == [greedy(oracles[path], PROMPT[:7], 2) for path in paths[:3]]


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize(
    ("count", "rank", "sizes"), [(3, 16, [200]), (70, 32, [130, 8, 8]), (1030, 16, [8, 8]), (9, 128, [70])]
)
def test_every_setting_in_float16(count, rank, sizes):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    stack = Stack(0.1 * torch.randn(2, len(sizes) * rank, 300).half(), torch.randn(2, rank, sum(sizes)).half(), sizes)
    x, out, slots = (
        torch.randn(count, 300).half(),
        torch.randn(count, sum(sizes)).half(),
        torch.arange(count).int() % 3 - 1,
    )
    expected = out.clone()
    correct_in_torch(expected, x, slots, stack)
    correct_in_triton(out, x, slots, stack)
    assert relative_error(out, expected) < 3e-3


def edit_config(**changes):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_tensors(change):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)

    return edit


UP = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
HEAD = "base_model.model.lm_head.lora_A.weight"
FAULTS = {
    "use_dora=True": edit_config(use_dora=True),
    "modules_to_save=['lm_head']": edit_config(modules_to_save=["lm_head"]),
    "bias='all'": edit_config(bias="all"),
    "peft_type='IA3'": edit_config(peft_type="IA3"),
    "init_lora_weights='olora'": edit_config(init_lora_weights="olora"),
    "use_something_new=1": edit_config(use_something_new=1),
    "field 'r'": edit_config(r="16"),
    "above 0": edit_config(r=0),
    "adapter_config.json is not valid: missing )": edit_config(rank_pattern={"((": 4}),
    "the rank imply (8, 128)": edit_config(r=8),
    "adapter_config.json is not valid": lambda folder: (folder / "adapter_config.json").write_text("[]"),
    f"{UP} is missing": edit_tensors(lambda tensors: {name: each for name, each in tensors.items() if name != UP}),
    f"{UP} has the shape (96, 16)": edit_tensors(lambda tensors: tensors | {UP: tensors[UP][:96]}),
    f"{UP} must hold finite": edit_tensors(lambda tensors: tensors | {UP: tensors[UP] / 0}),
    f"no place for {HEAD}": edit_tensors(lambda tensors: tensors | {HEAD: torch.zeros(16, 64)}),
    "layers.1.self_attn.q_proj.lora_A.weight is missing": edit_tensors(
        lambda tensors: {name: each for name, each in tensors.items() if ".0." in name}
    ),
    "damaged": lambda folder: (path := folder / "adapter_model.safetensors").write_bytes(path.read_bytes()[:-9]),
    ".bin file is not read": lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"),
    "no such folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_adapter_is_refused_by_name_and_nothing_runs(llm, copied, message):
    FAULTS[message](copied)
    steps = llm.llm_engine.stats().steps
    with pytest.raises(RequestError, match=re.escape(message)):
        generate(llm, [PROMPT] * 2, [None, copied])
    assert llm.llm_engine.stats().steps == steps and not llm.llm_engine.core.busy


def test_a_config_saved_on_windows(llm, copied, paths, oracles):
    path = copied / "adapter_config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert tokens(generate(llm, [PROMPT], [copied])) == [greedy(oracles[paths[1]], PROMPT, 8)]


def test_an_adapter_of_another_model_of_the_same_shape_is_named_in_the_log(llm, copied, caplog):
    generate(llm, [PROMPT], [copied], 1)
    assert "was made for" not in caplog.text
    edit_config(base_model_name_or_path="someone/its-twin")(copied)
    generate(llm, [PROMPT], [copied], 1)
    assert "was made for someone/its-twin" in caplog.text


def test_a_model_without_a_family_is_refused():
    with pytest.raises(ConfigError, match="not supported for Olmo2ForCausalLM"):
        LLM(tiny_checkpoint("olmo2"), device="cpu", enable_lora=True)


def test_options_that_cannot_work(base, paths, llm):
    for options, message in [({}, "enable_lora"), ({"enable_lora": True}, "rank of 24, above 16")]:
        with LLM(base, device="cpu", **options) as other, pytest.raises(RequestError, match=message):
            generate(other, [PROMPT], [paths[3]])
    with pytest.raises(RequestError, match="Give LoRARequest"):
        llm.generate("a", lora_request=paths[1])
    for options in ({"max_lora_rank": 513}, {"max_loras": 2, "max_cpu_loras": 1}):
        with pytest.raises(ConfigError, match=[*options][-1]):
            LLM(base, device="cpu", enable_lora=True, **options)


def finish(core, *requests):
    for request in requests:
        core.add(request)
    updates = []
    while core.busy:
        updates += core.step()
    return {r.id: [t for u in updates if u.request_id == r.id for t in u.tokens] for r in requests}, updates


def test_a_core_finds_an_adapter_from_the_request_alone_and_notices_changed_files(base, paths, oracles, copied):
    args = EngineArgs(base, device="cpu", enable_lora=True)
    inspector = Inspector(args, load_model_config(args))
    good, stale = (inspector.identify(LoRARequest("name", 1, path)) for path in (paths[2], copied))
    shutil.copytree(paths[2], copied, dirs_exist_ok=True)
    core, expected = Core(args), greedy(oracles[paths[2]], PROMPT, 8)
    slots = core.loop.runner.before[-1].__self__
    assert slots.memory.nbytes == adapter_bytes(args, core.model_config, torch.float32)
    resumed = Request("resumed", PROMPT, 8, adapter=good, output=expected[:3])
    outputs, updates = finish(core, Request("stale", PROMPT, 8, adapter=stale), resumed)
    assert outputs == {"stale": [], "resumed": expected[3:]}
    assert [update.request_id for update in updates if "files have changed" in (update.error or "")] == ["stale"]
    core.close()
    assert core.device.slabs.used == 0


@pytest.fixture(scope="module")
def served(base):
    llm = AsyncLLM(EngineArgs(base, device="cpu", enable_lora=True, max_lora_rank=24))
    yield llm
    llm.shutdown()


def test_the_asynchronous_engine(served, paths, oracles):
    async def main():
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        return [each async for each in served.generate(PROMPT, params, "a", lora_request=LoRARequest("a", 1, paths[2]))]

    assert tokens(asyncio.run(main())[-1:]) == [greedy(oracles[paths[2]], PROMPT, 8)]


def client(llm, *modules):
    app = build_app(llm, ServerArgs(served_model_name=["base"], lora_modules=modules))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


def test_adapters_over_http(served, paths, oracles, copied, monkeypatch):
    monkeypatch.setenv(ALLOW, "True")
    decode, ask = served.get_tokenizer().decode, {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    texts = {path: decode(greedy(oracles[path], PROMPT, 8)) for path in paths}

    async def main(http):
        async def complete(model):
            reply = (await http.post("/v1/completions", json={"model": model, "prompt": PROMPT, **ask})).json()
            assert reply["model"] == model
            return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        async def load(name, path, **more):
            body = {"lora_name": name, "lora_path": str(path), **more}
            return (await http.post("/v1/load_lora_adapter", json=body)).status_code

        assert await load("new", copied) == 200
        cards = (await http.get("/v1/models")).json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [("base", None), ("a", "base"), ("new", "base")]
        replies = await asyncio.gather(*map(complete, ["new", "base", "a"]))
        assert [text for text, _ in replies] == [texts[paths[1]], texts[None], texts[paths[3]]]

        shutil.copytree(paths[4], copied, dirs_exist_ok=True)
        refused = [load("new", copied), load("base", copied, load_inplace=True), load("", copied)]
        assert await asyncio.gather(*refused, load("new", copied / "absent", load_inplace=True)) == [400] * 4
        assert await complete("new") == (texts[paths[1]], 32)
        assert await load("new", copied, load_inplace=True) == 200
        assert await complete("new") == (texts[paths[4]], 0)

        messages = [{"role": "user", "content": "hi"}]
        prompt = (await http.post("/tokenize", json={"model": "a", "messages": messages})).json()["tokens"]
        reply = (await http.post("/v1/chat/completions", json={"model": "a", "messages": messages, **ask})).json()
        assert reply["choices"][0]["message"]["content"] == decode(greedy(oracles[paths[3]], prompt, 8))

        for status in (200, 404):
            assert (await http.post("/v1/unload_lora_adapter", json={"lora_name": "new"})).status_code == status
        assert (await http.post("/v1/completions", json={"model": "new", "prompt": "a"})).status_code == 404

    asyncio.run(main(client(served, json.dumps({"name": "a", "path": paths[3], "base_model_name": "base"}))))


def test_every_api_applies_the_adapter(served, paths):
    ask, messages = {"temperature": 0, "max_tokens": 6}, [{"role": "user", "content": "hi"}]

    async def answers(http, model):
        async def post(route, **body):
            return (await http.post(route, json={"model": model, **body})).json()

        chat = await post("/v1/chat/completions", messages=messages, **ask)
        anthropic = await post("/v1/messages", messages=messages, **ask)
        response = await post("/v1/responses", input="hi", temperature=0, max_output_tokens=6)
        native = await post(
            "/generate", text="user: hi\nassistant:", sampling_params={"temperature": 0, "max_new_tokens": 6}
        )
        texts = [chat["choices"][0]["message"]["content"], anthropic["content"][0]["text"], native["text"]]
        return {*texts, response["output"][0]["content"][0]["text"]}

    http = client(served, f"a={paths[1]}")
    tuned, plain = (asyncio.run(answers(http, model)) for model in ("a", "base"))
    assert len(tuned) == len(plain) == 1 and tuned != plain


def test_loading_while_serving_is_off_by_default(served, paths, monkeypatch):
    monkeypatch.delenv(ALLOW, raising=False)

    async def main(http):
        for route in ("load", "unload"):
            reply = await http.post(f"/v1/{route}_lora_adapter", json={"lora_name": "a", "lora_path": paths[1]})
            assert reply.status_code == 403 and ALLOW in reply.text
        assert len((await http.get("/v1/models")).json()["data"]) == 2

    asyncio.run(main(client(served, f"a={paths[1]}")))


def test_bad_modules_stop_the_start(served, paths, tmp_path):
    other = json.dumps({"name": "a", "path": paths[1], "base_model_name": "other"})
    cases = {
        "NAME=PATH": [paths[1]],
        "in use": [f"a={paths[1]}"] * 2,
        "PEFT saved": [f"a={tmp_path}"],
        "for 'other'": [other],
    }
    for message, modules in cases.items():
        with pytest.raises(ConfigError, match=message):
            client(served, *modules)
