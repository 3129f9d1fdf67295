"""Three tiny models, a crowd of requests for them, and the check that a pool answers it as each model does alone."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from book.residency import room_for
from book.tiny import tiny_checkpoint
from engine.async_llm import drain
from engine.llm import LLM
from engine.params import RequestOutput, SamplingParams, StructuredOutputsParams
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig
from engine.pool.messages import News, Order
from engine.pool.pool import LocalHosts, Pool, start_worker
from engine.pool.worker import Worker, run_worker

OPTIONS = {"dtype": "float32", "max_model_len": 496, "max_num_seqs": 8, "max_num_batched_tokens": 64}
STORY = "Once upon a time there were three models, and only one of them could stay. "
LONG = {"max_tokens": 150, "ignore_eos": True}
PAIRS = StructuredOutputsParams(regex="([a-f][0-9]){60}")
CROWD = [
    (STORY, SamplingParams(temperature=0, logprobs=2, prompt_logprobs=1, **LONG)),
    (
        STORY + "The first",
        SamplingParams(seed=1, n=2, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.2, **LONG),
    ),
    ("Pairs of a letter and a digit:", SamplingParams(seed=2, max_tokens=150, structured_outputs=PAIRS)),
    ("Hi", SamplingParams(seed=3, top_k=20, **LONG)),
    (STORY, SamplingParams(temperature=0, max_tokens=1)),
]


@cache
def three_models() -> dict[str, str]:
    """Checkpoints of much the same size, whose pages all differ in shape."""
    return {
        "llama": tiny_checkpoint("llama", 1),
        "qwen3": tiny_checkpoint("qwen3", 2, num_hidden_layers=3, num_key_value_heads=1, intermediate_size=64),
        "qwen2": tiny_checkpoint("qwen2", 3, head_dim=32, intermediate_size=64),
    }


def cramped_pool(device: str = "cpu", **server: Any) -> PoolConfig:
    """The three models, on engines that have room for one. Their deadlines are tight, so that they take many turns."""
    settings = ServerConfig(**{"device": device, "cpu_slab_size_bytes": 1 << 20} | server)
    entries = [ModelEntry(name, path, ttft=0.01, tbt=0.01, options=OPTIONS) for name, path in three_models().items()]
    return room_for(PoolConfig(settings, tuple(entries)))


@cache
def alone(model: str, device: str = "cpu") -> list[RequestOutput]:
    """What a model answers to the crowd when it has a device to itself."""
    prompts, params = zip(*CROWD, strict=True)
    with LLM(three_models()[model], device=device, kv_cache_memory_bytes=1 << 24, **OPTIONS) as llm:
        return llm.generate(list(prompts), list(params), use_tqdm=False)


async def ask_crowd(
    pool: Pool, models: Iterable[str], midway: Callable[[], object] | None = None, watched: str | None = None
) -> dict[str, list[RequestOutput]]:
    """Send each model the whole crowd at once. `midway` is called when the `watched` model is into its first answer."""

    async def ask(model: str, number: int) -> RequestOutput:
        nonlocal midway
        async for result in pool.llm(model).generate(*CROWD[number], str(number)):
            if midway and (model, number) == (watched, 0) and len(result.outputs[0].token_ids) >= 10:
                act, midway = midway, None
                act()
        return result

    asking = {model: asyncio.gather(*(ask(model, number) for number in range(len(CROWD)))) for model in models}
    return {model: await results for model, results in asking.items()}


def assert_as_alone(answers: Mapping[str, list[RequestOutput]], device: str = "cpu") -> None:
    """The same tokens, text and endings as alone, and the same log-probabilities but for rounding."""
    for model, results in answers.items():
        for number, (got, wanted) in enumerate(zip(results, alone(model, device), strict=True)):
            where = f"{model}'s request {number}"
            scores = list(zip((got.prompt_logprobs or [])[1:], (wanted.prompt_logprobs or [])[1:], strict=True))
            for one, other in zip(got.outputs, wanted.outputs, strict=True):
                assert one.token_ids == other.token_ids, f"{where}: {one.token_ids} is not {other.token_ids}"
                assert (one.text, one.finish_reason) == (other.text, other.finish_reason), where
                scores += zip(one.logprobs or [], other.logprobs or [], strict=True)
            for ours, theirs in scores:
                assert ours.keys() == theirs.keys(), where
                assert all(abs(ours[token].logprob - theirs[token].logprob) < 1e-3 for token in ours), where


class ThreadEngine:
    """An engine in a thread of this process, which starts in no time."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        self.orders: SimpleQueue[Order] = SimpleQueue()
        self.news: SimpleQueue[News] = SimpleQueue()
        self.send, self.receive = self.orders.put, self.news.get
        self.thread = Thread(target=run_worker, args=(start, partial(drain, self.orders), self.news.put), daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.send(Order(stop=True))
        self.thread.join()


class ThreadHosts(LocalHosts):
    """This machine, with a thread for each engine."""

    def launch(self, number: int) -> ThreadEngine:
        return ThreadEngine(partial(start_worker, self.config, self.seats[number], self.folder, len(self.seats)))
