"""Features work together. Each run switches many on at once, and proves of each that it acted on the same requests."""

import asyncio
import re
import shutil
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import pytest

from book.followers import ThreadFollower, threaded_llm
from book.heads import head_tensors, write_head
from book.packers import in_four_bits, twin
from book.pictures import PLACEHOLDERS, drawing, tiny_seer
from book.pools import ThreadHosts
from book.residency import room_for
from book.tiny import tiny_checkpoint
from book.tuned import tiny_adapter
from book.vectors import tiny_embedder
from book.zoo import specimen
from engine import LLM, LoRARequest, PoolingParams, SamplingParams
from engine.config import ConfigError
from engine.params import StructuredOutputsParams
from engine.pool.config import GraphConfig, ModelEntry, PoolConfig, ServerConfig
from engine.pool.pool import Pool
from engine.ranks import Group, first_share
from engine.registry import SPECULATION
from engine.speculation.verifier import Pace

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FEATURES = {"quantization", "speculation", "adapters", "grammars", "prefix cache", "tensor parallelism", "pooling"}
SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32}
EXACT = {"deterministic": True, "kv_cache_dtype": "fp8"}
TEXT = "^(?!.*visual)"  # the matrices that are rounded
P_AND_D = {"num_prefill_engines": 1, "num_decode_engines": 1}
PROMPT = "Seven at one blow!"
GRAMMARS = ["[ab]{16}", "[ a-z]{40}"]  # neither forces any text, so every draft is the method's own


@cache
def checkpoint(kind):
    makers = {
        "text": lambda: tiny_checkpoint(num_hidden_layers=3),
        "experts": lambda: tiny_checkpoint("mixtral", num_local_experts=4, num_hidden_layers=3),
        "windows": lambda: tiny_checkpoint("mistral", sliding_window=20),
        "images": lambda: tiny_seer("qwen2_5_vl"),
        "transformers' code": lambda: specimen("granite"),
        "GPT-2": lambda: specimen("gpt-2"),
        "embeddings": lambda: tiny_embedder("qwen3"),
        "encoder": lambda: tiny_embedder("bert"),
    }
    return makers[kind]()


def drafts(method):
    """A `speculative_config`. The draft model has no tokenizer, so it may draft for any model with 512 tokens."""
    bare = shutil.copytree(checkpoint("text"), mkdtemp(dir=Path(checkpoint("text")).parent), dirs_exist_ok=True)
    Path(bare, "tokenizer.json").unlink()
    own = {
        "ngram": lambda: {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
        "draft_model": lambda: {"model": bare},
        "eagle3": lambda: {
            "model": write_head(checkpoint("text"), head_tensors(512), eagle_aux_hidden_state_layer_ids=[0, 1, 2])
        },
    }
    return {"speculative_config": {"method": method, "num_speculative_tokens": 3} | own[method]()}


@dataclass
class Run:
    """A pool of two copies of one model, with room for one."""

    kind: str
    weights: str | None  # "fp8", or a layout of 4 bits
    method: str | None
    server: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    ranks: int = 2
    adapted: list[str] | str | None = "all-linear"
    cached: bool = True
    parked: bool = True

    @property
    def features(self):
        """What it claims to cover. `test_together` finds out."""
        claims = {
            "quantization": self.weights,
            "speculation": self.method,
            "adapters": self.adapted,
            "grammars": self.method,
            "prefix cache": self.cached,
            "tensor parallelism": self.ranks > 1,
            "pooling": self.parked,
        }
        return {name for name, on in claims.items() if on}


# FP8 rounds activations, and one at the edge of a step falls either way with the batch, unless that is deterministic.
RUNS = {
    "FP8 and a draft model": Run("text", "fp8", "draft_model", options=EXACT),
    "AWQ and EAGLE-3, handed over": Run("text", "awq", "eagle3", P_AND_D),
    "experts in GPTQ and n-grams": Run("experts", "gptq", "ngram", adapted=["q_proj", "o_proj"]),
    "windows, handed over": Run("windows", "awq", "ngram", P_AND_D, cached=False),
    "images, handed over": Run("images", "awq", "draft_model", P_AND_D, adapted=None),
    "transformers' code": Run("transformers' code", None, "draft_model", options=EXACT, ranks=1, adapted=None),
    "embeddings": Run("embeddings", "fp8", None, P_AND_D, EXACT, adapted=None),
    "an encoder": Run(
        "encoder", None, None, P_AND_D, {"deterministic": True}, ranks=1, adapted=None, cached=False, parked=False
    ),
}


def questions(run):
    """Pairs of a prompt and its parameters."""
    if not run.method:
        return [(PROMPT, PoolingParams())]
    prompt = PROMPT
    if run.kind == "images":
        picture = {"image": drawing("square", "red", (48, 32))}
        prompt = {"prompt": f"{PLACEHOLDERS['qwen2_5_vl']} {PROMPT}", "multi_modal_data": picture}
    hot = {"temperature": 4, "seed": 1, "max_tokens": 10, "logprobs": 0}  # a drafter has the same noise, which decides
    return [
        (prompt, SamplingParams(structured_outputs=StructuredOutputsParams(regex=each), **hot)) for each in GRAMMARS
    ]


def numbers(results):
    """Vectors, or else each token and its log-probability."""
    if not isinstance(results[0].outputs, list):
        return [float(number) for result in results for number in result.outputs.embedding]
    scores = [score for result in results for score in result.outputs[0].logprobs]
    return [number for score in scores for token, each in score.items() for number in (token, each.logprob)]


def plainly(llm, run, adapter=None):
    prompts, params = map(list, zip(*questions(run), strict=True))
    if not run.method:
        return numbers(llm.embed(prompts, use_tqdm=False))
    return numbers(llm.generate(prompts, params, lora_request=adapter, use_tqdm=False))


def references(run, adapter):
    """What a plain engine says: as the run should, without the adapter, and without quantization."""
    base, options = checkpoint(run.kind), SMALL | run.options | {"device": "cpu", "enable_prefix_caching": False}
    options |= {"enable_lora": bool(adapter)}
    if run.weights == "fp8":  # each rank scales its own activations, so the number of ranks matters
        same = threaded_llm(base, run.ranks, quantization="fp8", **options)
    else:
        same = LLM(twin(base, 32, only=TEXT) if run.weights else base, **options)
    with same, LLM(base, **options) as unrounded:
        return plainly(same, run, adapter), plainly(same, run), plainly(unrounded, run, adapter)


def pool_of(run, archive):
    base, options = checkpoint(run.kind), SMALL | run.options | {"enable_lora": bool(run.adapted)}
    options |= {"quantization": "fp8"} if run.weights == "fp8" else {}
    options |= drafts(run.method) if run.method else {}
    path = base if run.weights in (None, "fp8") else in_four_bits(base, run.weights, 32, only=TEXT)
    server = ServerConfig(
        device="cpu",
        cpu_slab_size_bytes=1 << 20,
        tensor_parallel_size=run.ranks,
        cuda_graph=GraphConfig("save", str(archive)),
        **run.server,
    )
    entries = tuple(ModelEntry(name, path, ttft=0.01, tbt=0.01, options=options) for name in "AB")
    with patch("book.residency.load_model_config", first_share):  # the room is a rank's
        return room_for(PoolConfig(server, entries))


async def ask(pool, model, run, adapter, count=None):
    async def one(number, prompt, params):
        return [each async for each in pool.llm(model).generate(prompt, params, str(number), lora_request=adapter)][-1]

    return await asyncio.gather(*(one(number, *question) for number, question in enumerate(questions(run)[:count])))


@pytest.fixture
def sizes(monkeypatch):
    """Ranks are threads, and every draft is checked whether or not it pays. Gives the size of each new group."""
    found, init = [], Group.__init__
    monkeypatch.setattr("engine.pool.spread.LocalFollower", ThreadFollower)
    monkeypatch.setitem(SPECULATION.parts, "pace", lambda core: Pace())
    monkeypatch.setattr(Group, "__init__", lambda self, post, store: found.append(post.size) or init(self, post, store))
    return found


@pytest.mark.parametrize("name", RUNS)
def test_together(name, sizes, tmp_path):
    run = RUNS[name]
    adapter = run.adapted and LoRARequest("tuned", 1, tiny_adapter(checkpoint(run.kind), target_modules=run.adapted))
    expected, unadapted, unrounded = references(run, adapter)

    async def serve(pool):
        cold = await asyncio.gather(*(ask(pool, model, run, adapter) for model in "AB"))
        await ask(pool, "B", run, adapter, 1)  # so A has been parked since it filled its cache
        return *cold, await ask(pool, "A", run, adapter)

    config = pool_of(run, tmp_path)
    sizes.clear()
    with Pool(config, ThreadHosts(config)) as pool:
        rounds = asyncio.run(serve(pool))
        stats, counts, events = pool.llm("A").stats(), pool.runtime()["counts"], pool.events()

    same = pytest.approx(expected, abs=0 if run.options.get("deterministic") else 3e-4)
    assert all(numbers(results) == same for results in rounds)
    texts = [result.outputs[0].text for result in rounds[-1]] if run.method else []
    kinds = [event["kind"] for event in events if event.get("model") == "A"]
    acted = {
        "quantization": unrounded != pytest.approx(expected, abs=1e-3),
        "speculation": stats.accepted_tokens > 0,
        "adapters": unadapted != pytest.approx(expected, abs=1e-3),
        "grammars": texts
        and all(re.fullmatch(each.split("{")[0] + "+", text) for each, text in zip(GRAMMARS, texts, strict=True)),
        "prefix cache": all(result.num_cached_tokens for result in rounds[-1]),
        "tensor parallelism": set(sizes) == {2},
        "pooling": "park" in kinds[kinds.index("turn") :],
    }
    assert {feature for feature, did in acted.items() if did} >= run.features
    assert bool(counts["handoffs"]) == bool(run.server and run.method) and not counts["failed"] + counts["restarts"]
    assert (tmp_path / "A.json").exists()


def test_the_runs_cover_all_21_pairs():
    covered = {pair for run in RUNS.values() for pair in combinations(sorted(run.features), 2)}
    assert covered == set(combinations(sorted(FEATURES), 2)) and len(covered) == 21


def test_a_split_pool_starts_from_its_archive_and_an_unsplit_one_refuses_it(sizes, tmp_path):
    run = Run("text", "fp8", "ngram")
    saving = pool_of(run, tmp_path)
    loading = saving.with_server(cuda_graph=GraphConfig("load", str(tmp_path)))
    answers = []
    for config in (saving, loading):
        with Pool(config, ThreadHosts(config)) as pool:
            answers.append(numbers(asyncio.run(ask(pool, "A", run, None, 1)))[::2])
    assert answers[0] == answers[1]
    whole = loading.with_server(tensor_parallel_size=1)
    with pytest.raises(ConfigError, match="heads was 2 and is now 4"):
        Pool(whole, ThreadHosts(whole))


OPTIONS = {
    "quantized weights": lambda: {"quantization": "fp8"},
    "FP8 cache": lambda: {"kv_cache_dtype": "fp8"},
    "n-grams, jump-forward": lambda: drafts("ngram"),
    "draft model": lambda: drafts("draft_model"),
    "EAGLE-3": lambda: drafts("eagle3"),
    "adapters": lambda: {"enable_lora": True},
    "tensor parallelism": lambda: {"tensor_parallel_size": 2},
    "KV offloading": lambda: {"kv_offloading_size": 0.01},
}
NO_TOKENS = "gives no tokens|does not show its hidden states"
REASONS = {
    "quantized weights": "cannot be quantized",
    "FP8 cache": "keeps no KV cache",
    "n-grams, jump-forward": NO_TOKENS,
    "draft model": f"sliding windows let those go|{NO_TOKENS}",
    "EAGLE-3": f"sliding windows let those go|{NO_TOKENS}",
    "adapters": "Adapters are not supported",
    "tensor parallelism": "cannot be split",
    "KV offloading": "cannot be offloaded",
}


def refusals():
    """Each "no" in the manual's table."""
    lines = (Path(__file__).parents[1] / "docs/combinations.md").read_text().partition("## By kind of model")[2]
    (_, *kinds), _, *rows = (
        [cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", lines.split("\n## ")[0], re.M)
    )
    return [(kind, row[0]) for row in rows for kind, cell in zip(kinds, row[1:], strict=True) if cell == "no"]


@pytest.mark.parametrize(("kind", "option"), refusals())
def test_what_the_manual_rules_out_is_refused_at_the_start(kind, option):
    model, runner = (checkpoint("text"), "pooling") if kind == "embeddings" else (checkpoint(kind), "auto")
    with pytest.raises(ConfigError, match=REASONS[option]):
        LLM(model, device="cpu", runner=runner, **SMALL | OPTIONS[option]())
