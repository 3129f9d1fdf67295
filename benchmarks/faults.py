"""Time a real server's response to faults and overload. Prints a JSON line for each trial.

python faults.py MODEL [--pool] [--trials idle overload neighbours kill freeze deadlock] [more flags of `engine serve`]

The model's context must hold 8,192 tokens; `make_model.py tiny` will do. The pool has a single engine.
"""

import argparse
import asyncio
import io
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from served import Server, served

PLACES = 32
LONG = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
Figures = dict[str, Any]


class Stream:
    """A client that reads one long reply after another, and notes when each token came, until one fails."""

    def __init__(self, server: Server) -> None:
        self.times: list[float] = []
        self.failed: float | None = None
        self.task = asyncio.create_task(self.read(server))

    async def read(self, server: Server) -> None:
        while True:
            async with server.http.post("/v1/completions", json=LONG) as reply:
                async for line in reply.content:
                    if b'{"error"' in line:
                        self.failed = time.monotonic()
                        return
                    self.times += [time.monotonic()] * line.startswith(b"data: {")


async def until(condition: Callable[[], object]) -> float:
    """The time at which something came true."""
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(0.01)
    return time.monotonic()


async def health_says(server: Server, status: int) -> float:
    """The time at which /health first gave this status."""
    async with asyncio.timeout(300):
        while True:
            async with server.http.get("/health") as reply:
                if reply.status == status:
                    return time.monotonic()
            await asyncio.sleep(0.02)


async def engine_of(server: Server) -> psutil.Process:
    """The process of the server's core."""
    return psutil.Process((await server.post("/probe/vitals"))["pid"])


async def idle(server: Server) -> Figures:
    family = [server.process, *server.process.children(recursive=True)]
    before = sum(sum(each.cpu_times()[:2]) for each in family)
    await asyncio.sleep(20)
    return {"percent_of_a_core": 100 * (sum(sum(each.cpu_times()[:2]) for each in family) - before) / 20}


async def overload(server: Server) -> Figures:
    """Ten clients for each place. One that is refused waits as long as it is told to."""
    counts, memory, end = Counter[str](), [], time.monotonic() + 20

    async def client() -> None:
        while time.monotonic() < end:
            body = {"prompt": "word " * 40, "max_tokens": 64, "ignore_eos": True}
            async with server.http.post("/v1/completions", json=body) as reply:
                said = await reply.json()
            whole = reply.status == 200 and said["usage"]["completion_tokens"] == 64
            counts["finished" if whole else "refused" if reply.status == 429 else "failed"] += 1
            await asyncio.sleep(int(reply.headers["Retry-After"]) if reply.status == 429 else 0)

    clients = asyncio.gather(*(client() for _ in range(10 * PLACES)))
    while not clients.done():
        memory.append(sum(server.memory().values()))
        await asyncio.sleep(0.5)
    await clients
    halves = {"peak_mib_first_half": max(memory[: len(memory) // 2]), "peak_mib": max(memory)}
    return {"failed": 0, **counts, "mib_before": memory[0], **halves}


async def neighbours(server: Server) -> Figures:
    """Beside each bad neighbour, the longest gap in a stream and the longest wait for a one-token reply, in ms."""

    async def never_reads() -> str:
        async with server.http.post("/v1/completions", json=LONG | {"logprobs": 20, "n": 4}) as reply:
            reply.connection.transport.pause_reading()
            await asyncio.sleep(10)
            return str(reply.status)

    async def sends(body: Figures | bytes) -> str:
        data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
        async with server.http.post("/v1/completions", data=data) as reply:
            return str(reply.status)

    def schema(count: int) -> Figures:
        fields = {f"field_{n}": {"type": "string", "pattern": f"^[a-z]{{1,{1 + n % 50}}}{n}$"} for n in range(count)}
        return {"prompt": "a", "structured_outputs": {"json": {"type": "object", "properties": fields}}}

    await sends(schema(1))  # the first grammar has more to set up
    bad: dict[str, Callable[[], Awaitable[str]]] = {
        "nobody": partial(asyncio.sleep, 3, ""),
        "a client that never reads": never_reads,
        "a prompt of 1 MB": partial(sends, {"prompt": "lorem ipsum " * 83_334}),
        "32 MiB of empty lists": partial(sends, b'{"prompt": [%b[]]}' % (b"[]," * 11_000_000)),
        "a schema of 5,000 patterns": partial(sends, schema(5000)),
    }
    stream, figures = Stream(server), {}
    await until(lambda: stream.times)
    for name, neighbour in bad.items():
        first, waits, task = len(stream.times) - 1, [], asyncio.ensure_future(neighbour())
        while not task.done():
            start = time.monotonic()
            await server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})
            waits.append(time.monotonic() - start)
        gap = max(b - a for a, b in pairwise([*stream.times[first:], time.monotonic()]))
        figures[name] = {"status": task.result(), "gap_ms": round(1e3 * gap), "wait_ms": round(1e3 * max(waits))}
    stream.task.cancel()
    return figures


async def fault(how: str, server: Server) -> Figures:
    """Seconds from a fault until /health says 503, until it says 200 again, and until eight streams have heard."""
    streams, engine = [Stream(server) for _ in range(8)], await engine_of(server)
    start = await until(lambda: all(stream.times for stream in streams))
    if how == "deadlock":
        async with server.http.post("/probe/deadlock"):  # answered when the hang has been found
            pass
    else:
        (engine.kill if how == "kill" else engine.suspend)()
    seen = await health_says(server, 503)
    well = await health_says(server, 200)
    resumed = await until(lambda: all(stream.failed or stream.times[-1] > well for stream in streams))
    errors = [stream.failed for stream in streams if stream.failed]
    for stream in streams:
        stream.task.cancel()
    await server.post("/v1/completions", {"prompt": "a"})
    heard = {"last_error_s": max(errors) - start} if errors else {"resumed_s": resumed - start}
    return {"health_503_s": seen - start, "errors": len(errors), **heard, "health_200_s": well - start}


async def orphan(server: Server) -> Figures:
    """Seconds that a frozen engine outlives the HTTP process."""

    def gone() -> bool:
        with suppress(psutil.NoSuchProcess):
            return engine.status() == psutil.STATUS_ZOMBIE
        return True

    (engine := await engine_of(server)).suspend()
    start = time.monotonic()
    server.process.kill()
    return {"engine_gone_s": await until(gone) - start}


TRIALS = {"idle": idle, "overload": overload, "neighbours": neighbours}
TRIALS |= {how: partial(fault, how) for how in ("kill", "freeze", "deadlock")}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--pool", action="store_true")
    parser.add_argument("--trials", nargs="*", choices=TRIALS, default=[*TRIALS])
    options, more = parser.parse_known_args()
    with TemporaryDirectory() as folder:
        pool = {"server": {"num_engines": 1}, "models": [{"name": "only", "path": options.model}]}
        (file := Path(folder, "pool.yaml")).write_text(json.dumps(pool))
        what = ["--config", file] if options.pool else [options.model]
        async with served(*what, "--max-num-queued-reqs", PLACES, "--max-model-len", 8192, *more) as server:
            for name, trial in [*((name, TRIALS[name]) for name in options.trials), ("orphan", orphan)]:
                figures = {key: round(n, 2) if isinstance(n, float) else n for key, n in (await trial(server)).items()}
                print(json.dumps({"trial": name, **figures}), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
