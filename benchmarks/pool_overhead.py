"""What a pool costs when it is not needed: one busy model alone behind a process, and in a pool of two resident ones.

PYTHONPATH=. python benchmarks/pool_overhead.py /dev/shm/qwen3-0.6b

Only the folder's configuration and tokenizer are read.
"""

import asyncio
import json
import random
import statistics
import sys
import time
import uuid

from workloads import tokens

from engine import AsyncLLM, EngineArgs, RequestOutputKind, SamplingParams
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig
from engine.pool.pool import Pool
from engine.server.process import start_engine

OPTIONS = {"load_format": "dummy", "max_model_len": 1024}


async def seconds(llm: AsyncLLM, streams: int, length: int) -> float:
    """The time to stream `length` tokens to each of these many clients, after prompts of 64."""
    params = SamplingParams(temperature=0.6, max_tokens=length, ignore_eos=True, output_kind=RequestOutputKind.DELTA)

    async def stream(prompt: list[int]) -> None:
        results = llm.generate({"prompt_token_ids": prompt}, params, uuid.uuid4().hex)
        assert sum([len(result.outputs[0].token_ids) async for result in results]) == length

    prompts, start = [tokens(random.Random(), 64) for _ in range(streams)], time.perf_counter()
    await asyncio.gather(*map(stream, prompts))
    return time.perf_counter() - start


async def measure(llm: AsyncLLM, where: str) -> None:
    """Each figure is the median of three runs."""

    async def median(streams: int, length: int) -> float:
        return statistics.median([await seconds(llm, streams, length) for _ in range(3)])

    figures = {f"tokens_per_s_at_{n}": round(n * 256 / await median(n, 256)) for n in (256, 1)}
    print(
        json.dumps({"where": where, **figures, "idle_first_token_ms": round(1e3 * await median(1, 1), 1)}), flush=True
    )


def main(path: str) -> None:
    llm = start_engine(EngineArgs(path, **OPTIONS))
    asyncio.run(measure(llm, "alone"))
    llm.shutdown()
    with Pool(PoolConfig(ServerConfig(), tuple(ModelEntry(name, path, options=OPTIONS) for name in "ab"))) as pool:
        asyncio.run(measure(pool.llm("a"), "pool"))


if __name__ == "__main__":
    main(*sys.argv[1:])
