"""Embedding models and cross-encoders through the offline API, against their libraries."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from book.tiny import tiny_checkpoint
from book.vectors import CROSS_ENCODER, MINILM, states_by_transformers, tiny_embedder
from engine import LLM, AsyncLLM, ConfigError, EngineArgs, RequestError
from engine.embeddings import PoolingParams, encode
from engine.server import embeddings as routes
from engine.text import Tokenizer

TEXTS = ["a", "Tea, or coffee?", "  Tea, or coffee? " * 5, "Ünïcode ☕ stays text", "NA", "tea or milk", "x" * 40]
CLASSIFIER = "AutoModelForSequenceClassification"


def embed(llm, prompts, **options):
    return np.array([result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False, **options)])


def score(llm, *texts, **options):
    return [result.outputs.score for result in llm.score(*texts, use_tqdm=False, **options)]


def published(folder, family, mode="mean", steps=("Pooling", "Normalize"), **files):
    """A tiny model with the files of sentence-transformers, as its older versions wrote them."""
    shutil.copytree(tiny_embedder(family), folder, dirs_exist_ok=True)
    modules = [("Transformer", ""), *((step, f"{index}_{step}") for index, step in enumerate(steps, 1))]
    files = {
        "modules": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{step}"}
            for index, (step, path) in enumerate(modules)
        ],
        "1_Pooling/config": {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False}
        | {f"pooling_mode_{ {'mean': 'mean_tokens', 'cls': 'cls_token', 'max': 'max_tokens'}.get(mode, mode) }": True},
        "sentence_bert_config": {"max_seq_length": 100},
    } | files
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


@pytest.fixture(scope="module")
def bert():
    with LLM(tiny_embedder("bert"), device="cpu", max_num_batched_tokens=50) as llm:
        yield llm


@pytest.fixture(scope="module")
def ranker():
    with LLM(tiny_embedder("bert", CLASSIFIER), device="cpu") as llm:
        yield llm


@pytest.mark.parametrize(
    ("family", "mode", "steps"),
    [
        ("bert", "cls", ["Pooling", "Normalize"]),
        ("xlm-roberta", "mean", ["Pooling"]),
        ("mpnet", "max", ["Pooling", "Normalize"]),
        ("distilbert", "lasttoken", ["Pooling"]),
        ("qwen3", "lasttoken", ["Pooling", "Normalize"]),
        ("mistral", "lasttoken", ["Pooling"]),
    ],
)
def test_embeddings_equal_sentence_transformers(tmp_path, family, mode, steps):
    folder = published(tmp_path, family, mode, steps)
    expected = SentenceTransformer(folder, device="cpu").encode(TEXTS, batch_size=1)
    with LLM(folder, device="cpu", max_num_batched_tokens=60) as llm:
        for _ in ("cold", "again"):
            np.testing.assert_allclose(embed(llm, TEXTS), expected, atol=1e-4)


def test_a_model_as_the_library_saves_it_today_with_a_default_prompt(tmp_path):
    old = published(tmp_path / "old", "qwen3", "lasttoken")
    model = SentenceTransformer(old, device="cpu", prompts={"query": "Find: "}, default_prompt_name="query")
    model.save(str(tmp_path / "new"))
    with LLM(str(tmp_path / "new"), device="cpu") as llm:
        np.testing.assert_allclose(embed(llm, TEXTS), model.encode(TEXTS, batch_size=1), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "pool"),
    [
        (lambda: tiny_embedder("bert", "AutoModelForMaskedLM"), lambda states: states.mean(0)),
        (lambda: tiny_checkpoint("llama"), lambda states: states[-1]),
    ],
    ids=["masked", "causal"],
)
def test_runner_pooling_drops_a_models_head(model, pool, caplog):
    folder, tokens = model(), list(range(5, 45))
    with LLM(folder, device="cpu", runner="pooling") as llm:
        expected = torch.nn.functional.normalize(pool(states_by_transformers(folder, tokens)), dim=0)
        np.testing.assert_allclose(embed(llm, {"prompt_token_ids": tokens})[0], expected, atol=1e-5)
    assert "No modules.json says how" in caplog.text


@pytest.mark.parametrize(("family", "longest"), [("bert", 128), ("xlm-roberta", 126), ("qwen3", 1024)])
def test_a_prompt_may_fill_the_context_and_no_more(family, longest):
    folder, tokens = tiny_embedder(family), [5 + n % 100 for n in range(longest)]
    states = states_by_transformers(folder, tokens)
    expected = torch.nn.functional.normalize(states[-1] if family == "qwen3" else states.mean(0), dim=0)
    with LLM(folder, device="cpu") as llm:
        np.testing.assert_allclose(embed(llm, tokens)[0], expected, atol=1e-4)
        with pytest.raises(RequestError, match=f"{longest + 1} tokens, and this model reads {longest}"):
            embed(llm, [*tokens, 5])


def test_dimensions_and_truncation_equal_the_librarys(bert):
    library, long = SentenceTransformer(tiny_embedder("bert"), device="cpu"), ["word " * 100, "a"]
    expected = library.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embed(bert, TEXTS, pooling_params=PoolingParams(dimensions=8)), expected, atol=1e-5)
    for library.max_seq_length, most in [(128, -1), (10, 10)]:
        expected = library.encode(long, normalize_embeddings=True)
        np.testing.assert_allclose(embed(bert, long, truncate_prompt_tokens=most), expected, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_scores_equal_the_librarys(tmp_path, family):
    folder = tiny_embedder(family, CLASSIFIER)
    library = CrossEncoder(folder, device="cpu", max_length=40)
    with LLM(folder, device="cpu", max_num_batched_tokens=60) as llm:
        expected = library.predict([("tea?", text) for text in TEXTS])
        assert score(llm, "tea?", TEXTS, truncate_prompt_tokens=40) == pytest.approx(expected, abs=1e-5)
        expected = library.predict(list(zip(TEXTS, TEXTS[::-1], strict=True)))
        assert score(llm, TEXTS, TEXTS[::-1], truncate_prompt_tokens=40) == pytest.approx(expected, abs=1e-5)
    CrossEncoder(folder, device="cpu", activation_fn=torch.nn.Identity()).save(str(tmp_path))
    with LLM(str(tmp_path), device="cpu") as llm:
        assert score(llm, "a", "b") == pytest.approx(CrossEncoder(str(tmp_path)).predict([("a", "b")]), abs=1e-5)


def test_the_wrong_kind_of_request_says_what_the_model_is_for(bert, ranker):
    with LLM(tiny_checkpoint(), device="cpu") as writer:
        for call, message in [
            (lambda: bert.generate("a"), "cannot generate.*LLM.embed"),
            (lambda: bert.chat([{"role": "user", "content": "a"}]), "cannot generate.*LLM.embed"),
            (lambda: bert.score("a", "b"), "cannot score.*LLM.embed"),
            (lambda: ranker.embed("a"), "cannot embed.*LLM.score"),
            (lambda: ranker.generate("a"), "cannot generate.*LLM.score"),
            (lambda: writer.embed("a"), "generates text"),
            (lambda: writer.score("a", "b"), "generates text"),
            (lambda: writer.llm_engine.add_request("A", "a", PoolingParams()), "generates text"),
        ]:
            with pytest.raises(RequestError, match=message):
                call()


def test_bad_requests_are_refused_and_leave_nothing(bert, ranker):
    for call, message in [
        (lambda: embed(bert, ["a", "b " * 200]), "Prompt 1: .*truncate_prompt_tokens"),
        (lambda: embed(bert, ["a", {"prompt_token_ids": [512]}]), "token id 512"),
        (lambda: embed(bert, {"prompt_token_ids": []}), "empty"),
        (lambda: embed(bert, "a", pooling_params=PoolingParams(dimensions=65)), "dimensions .* 1 to 64"),
        (lambda: embed(bert, "a", pooling_params={"dimensions": 8}), "Give PoolingParams"),
        (lambda: embed(bert, "a", truncate_prompt_tokens=2), "truncate_prompt_tokens .* 3 to 128"),
        (lambda: embed(bert, {"prompt": "a", "multi_modal_data": {"image": b""}}), "Only text"),
        (lambda: score(ranker, ["a", "b"], ["c", "d", "e"]), "3 prompts but 2 queries"),
        (lambda: score(ranker, "a", ["b", None]), "must be a string"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()
    for stats in (bert.llm_engine.stats(), ranker.llm_engine.stats()):
        assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)


def test_a_huge_text_is_refused_before_it_is_tokenized_whole(bert, ranker):
    huge = "a " * 500_000
    for ask in (lambda: embed(bert, huge), lambda: score(ranker, huge, "b"), lambda: score(ranker, "b", huge)):
        with pytest.raises(RequestError, match="has over 128 tokens"):
            ask()


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_text_is_truncated_without_being_tokenized_whole(ranker, monkeypatch, side):
    tokenizer, huge = ranker.llm_engine.intake.tokenizer, " ".join(map(str, range(30_000)))
    monkeypatch.setattr(tokenizer.hf, "truncation_side", side)
    pairs = [(huge, "b"), ("b", huge)]
    expected = [tokenizer.hf(*pair, truncation=True, max_length=40)["input_ids"] for pair in pairs]
    monkeypatch.setattr(tokenizer, "hf", spy := Mock(wraps=tokenizer.hf, truncation_side=side))
    results = [ranker.score(*pair, truncate_prompt_tokens=40, use_tqdm=False)[0] for pair in pairs]
    assert [result.prompt_token_ids for result in results] == expected
    assert max(len(text) for call in spy.call_args_list for [text] in call.args) < len(huge) / 4


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_truncation_equals_the_tokenizers_own(family, side):
    ours, theirs = (AutoTokenizer.from_pretrained(tiny_embedder(family), truncation_side=side) for _ in range(2))
    ours, odd = Tokenizer(ours), f"a{ours.all_special_tokens[0]}b \N{HOT BEVERAGE} c"
    texts = ["q", "qrs", "abcdefg", "hijklmn", "t u v w x y z 1 2 3", odd]
    for given, framed, most in product([*product(texts), *product(texts, texts)], [True, False], range(6, 18)):
        expected = theirs(*given, add_special_tokens=framed, truncation=True, max_length=most)
        types = expected.get("token_type_ids", []) if given[1:] else []
        assert encode(ours, [*given], framed, most) == (expected["input_ids"], types), (given, framed, most)


def test_a_huge_text_of_few_tokens_holds_up_no_other(monkeypatch):
    huge, reading, go_on = " " * 100_000 + "tea", threading.Event(), threading.Event()

    def slowly(texts, *pair, **options):
        if huge in texts:
            reading.set()
            assert go_on.wait(60)
        return hf(texts, *pair, **options)

    async def by_route(text):
        return (await routes.embed(engine, routes.EmbeddingBody(input=text)))["data"][0]["embedding"]

    async def by_engine(text):
        [result] = [each async for each in engine.encode(text, PoolingParams(truncate_prompt_tokens=-1), text[-9:])]
        return result.outputs.embedding

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        held = asyncio.gather(by_engine(huge), by_route(huge))
        try:
            while not reading.is_set():
                await asyncio.sleep(0.01)
            short = await asyncio.wait_for(asyncio.gather(by_engine("tea"), by_route("tea")), 30)
        finally:
            go_on.set()
        assert len(await by_engine("a " * 100_000)) == len(short[0])  # cut, as it asked, and not refused
        return await held, short

    with closing(AsyncLLM(EngineArgs(tiny_embedder("bert"), device="cpu"))) as engine:
        hf = engine.tokenizer.hf
        monkeypatch.setattr(engine.tokenizer, "hf", Mock(wraps=hf, side_effect=slowly, truncation_side="right"))
        np.testing.assert_allclose(*asyncio.run(main()), atol=1e-5)


def test_a_query_is_counted_once_for_each_document():
    with pytest.raises(RequestError, match="characters of the query"):
        asyncio.run(routes.rerank(None, routes.RerankBody(query="a" * 2**14, documents=["b"] * 2**11)))


def test_a_cross_encoder_shares_no_prefix_and_so_needs_no_salt(ranker):
    results = [ranker.score("a " * 40, ["b", "c"], use_tqdm=False) for _ in range(2)]
    assert [result.num_cached_tokens for both in results for result in both] == [0] * 4


def test_what_would_give_wrong_vectors_is_refused(tmp_path):
    both_ways = published(tmp_path / "c", "qwen3", "lasttoken")
    config = Path(both_ways, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"is_causal": False}))
    for folder, message in [
        (published(tmp_path / "a", "bert", steps=["Pooling", "Dense"]), "Dense step"),
        (published(tmp_path / "b", "qwen3", "mean"), "pools by mean"),
        (both_ways, "cannot be run for embeddings"),
        (published(tmp_path / "d", "bert", modules={"type": 1}), "modules.json must list steps"),
        (tiny_embedder("qwen3", CLASSIFIER), "cannot be run for scores"),
    ]:
        with pytest.raises(ConfigError, match=message):
            LLM(folder, device="cpu")


def test_the_asynchronous_engine_encodes(bert):
    async def encode(engine, text):
        [result] = [result async for result in engine.encode(text, PoolingParams(), request_id=text)]
        return result.outputs.embedding

    async def together(engine):
        return await asyncio.gather(*(encode(engine, text) for text in TEXTS))

    with closing(AsyncLLM(EngineArgs(tiny_embedder("bert"), device="cpu"))) as engine:
        np.testing.assert_allclose(asyncio.run(together(engine)), embed(bert, TEXTS), atol=1e-5)


@pytest.mark.slow
def test_real_models_equal_their_library():
    texts = [*TEXTS, "", "The history of tea is long. " * 100]
    with LLM(MINILM, device="cpu") as llm:
        expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
        np.testing.assert_allclose(embed(llm, texts, truncate_prompt_tokens=-1), expected, atol=1e-5)
    with LLM(CROSS_ENCODER, device="cpu") as llm:
        expected = CrossEncoder(CROSS_ENCODER, device="cpu").predict([("Is tea old?", text) for text in texts])
        assert score(llm, "Is tea old?", texts, truncate_prompt_tokens=-1) == pytest.approx(expected, abs=1e-4)
