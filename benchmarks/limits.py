"""Time a real server's refusals past each limit, and how its work grows below them. Prints a JSON line for each.

python limits.py MODEL [--repeats 3] [more flags of `engine serve`]

The model's context must hold 8,192 tokens; `make_model.py tiny` will do. A time is the least of the repeats, from the
first byte sent to the last received. The exit status is 1 if a refusal takes a second, or ten times the input takes
over twenty times as long.
"""

import argparse
import asyncio
import io
import json
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

from served import Server, served

from engine.registry import REASONING_PARSERS, TOOL_PARSERS
from engine.server.app import MAX_BATCH, MAX_PARTS
from engine.server.guard import MAX_BODY_BYTES

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
FULL = MAX_BODY_BYTES - 1000
HELLO = [{"role": "user", "content": "Hi"}]
BRIEF = {"prompt": "a", "max_tokens": 1}


def words(size: int) -> str:
    return "lorem ipsum " * (size // 12)


def many(part: str, count: int) -> str:
    return ",".join([part] * count)


def schema(count: int) -> dict[str, Any]:
    names = [f"{uuid.uuid4().hex[:8]}_{n}" for n in range(count)]  # a new one each time, since grammars are cached
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def tools(count: int) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": schema(2)}} for n in range(count)]


PAST: dict[str, tuple[str, Callable[[], Any]]] = {  # a path, and a body as fields or as text
    "a body of 33 MiB": (TEXT, lambda: {"prompt": words(33 << 20)}),
    "a prompt of 1 MB": (TEXT, lambda: {"prompt": words(10**6)}),
    "a prompt of 32 MiB": (TEXT, lambda: {"prompt": words(FULL)}),
    "a message of 32 MiB": (CHAT, lambda: {"messages": [{"role": "user", "content": words(FULL)}]}),
    "a text of 32 MiB for /generate": ("/generate", lambda: {"text": words(FULL)}),
    "4 million token ids": (TEXT, lambda: f'{{"prompt": [{many("1", MAX_PARTS["values"][1])}]}}'),
    "65,000 messages": (CHAT, lambda: {"messages": HELLO * 65_000}),
    "a model's name of 32 MiB": (TEXT, lambda: BRIEF | {"model": words(FULL)}),
    "32 MiB of empty lists": (TEXT, lambda: f'{{"prompt": [{many("[]", FULL // 3)}]}}'),
    "32 MiB of numbers": (TEXT, lambda: f'{{"prompt": [{many("1", FULL // 2)}]}}'),
    "32 MiB of escapes and commas": (TEXT, lambda: {"prompt": '",' * (FULL // 3)}),
    "2 million keys": (TEXT, lambda: BRIEF | {"logit_bias": dict.fromkeys(range(2 * 10**6), 1)}),
    "500,000 biases": (TEXT, lambda: BRIEF | {"logit_bias": dict.fromkeys(range(500_000), 1)}),
    "JSON nested 50,000 deep": (TEXT, lambda: f'{{"prompt": {"[" * 50_000}{"]" * 50_000}}}'),
    "too many prompts": (TEXT, lambda: {"prompt": ["a"] * (MAX_BATCH + 1)}),
    "4 million prompts": (TEXT, lambda: {"prompt": ["a"] * 4 * 10**6}),
    "4 million stop strings": (TEXT, lambda: BRIEF | {"stop": ["a"] * 4 * 10**6}),
    "a million stop tokens for 1,024 choices": (TEXT, lambda: BRIEF | {"stop_token_ids": [1] * 10**6, "n": 1024}),
    "the same for 4,096 prompts of /generate": (
        "/generate",
        lambda: {"text": ["a"] * 4096, "sampling_params": {"stop_token_ids": [1] * 10**6}},
    ),
    "a schema of 32 MiB": (
        TEXT,
        lambda: BRIEF | {"structured_outputs": {"json": f'{{"enum": [{many("[]", FULL // 3)}]}}'}},
    ),
    "4 million choices of text": (TEXT, lambda: BRIEF | {"structured_outputs": {"choice": ["a"] * 4 * 10**6}}),
}
BELOW: dict[str, tuple[str, int, Callable[[int], Any]]] = {  # a path, the smaller size, and a body of a size
    "characters to tokenize": ("/tokenize", 100_000, lambda n: {"prompt": words(n)}),
    "tokens to detokenize": ("/detokenize", 100_000, lambda n: {"tokens": [40] * n}),
    "messages": ("/tokenize", 2000, lambda n: {"messages": HELLO * n}),
    "parts of a message": (
        "/v1/messages/count_tokens",
        2000,
        lambda n: {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}] * n}]},
    ),
    "tools": ("/tokenize", 300, lambda n: {"messages": HELLO, "tools": tools(n)}),
    "prompts": (TEXT, 200, lambda n: BRIEF | {"prompt": ["a"] * n}),
    "prompts of /generate": ("/generate", 200, lambda n: {"text": ["a"] * n, "sampling_params": {"max_new_tokens": 1}}),
    "n": (TEXT, 100, lambda n: BRIEF | {"n": n}),
    "stop strings": (TEXT, 25, lambda n: BRIEF | {"max_tokens": 50, "stop": [f"{i} {words(1000)}" for i in range(n)]}),
    "stop tokens": (TEXT, 100_000, lambda n: BRIEF | {"stop_token_ids": [1] * n}),
    "properties of a schema": (TEXT, 200, lambda n: BRIEF | {"structured_outputs": {"json": schema(n)}}),
}
REPLIES: dict[str, Callable[[Any, int], str]] = {  # what a model may write, for a parser and a size
    "a long argument": lambda parser, n: parser.write("f", {"x": words(n)}),
    "many calls": lambda parser, n: parser.write("f", {"x": 1}) * (n // 50),
    "white space": lambda parser, n: "a" + " " * n,
}


async def timed(server: Server, path: str, make: Callable[[], Any], repeats: int) -> tuple[int, float]:
    """A request's status, and its least time."""
    times = []
    for _ in range(repeats):
        data = io.BytesIO((body if isinstance(body := make(), str) else json.dumps(body, separators=",:")).encode())
        start = time.perf_counter()
        async with server.http.post(path, data=data) as reply:
            await reply.read()
        times.append(time.perf_counter() - start)
    return reply.status, min(times)


def parsing(make: Callable[[], Any], reply: str, repeats: int) -> float:
    """The least time in which a parser reads a reply that comes four characters at a time."""
    times = []
    for _ in range(repeats):
        parser, start = make(), time.process_time()
        for at in range(0, len(reply), 4):
            parser.push(reply[at : at + 4])
        parser.push("", last=True)
        times.append(time.process_time() - start)
    return min(times)


def grew(what: str, size: int, small: float, large: float) -> bool:
    figures = {
        "size": size,
        "seconds": round(small, 4),
        "at_ten_times": round(large, 4),
        "ratio": round(large / small, 1),
    }
    print(json.dumps({"below": what, **figures}), flush=True)
    return large < 20 * small


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=3)
    options, more = parser.parse_known_args()
    held, repeats = [], options.repeats
    async with served(options.model, "--max-model-len", 8192, *more) as server:
        await server.post(TEXT, BRIEF | {"structured_outputs": {"json": schema(1)}})  # the first has more to set up
        for what, (path, make) in PAST.items():
            status, seconds = await timed(server, path, make, repeats)
            print(json.dumps({"past": what, "status": status, "seconds": round(seconds, 3)}), flush=True)
            held.append(400 <= status < 500 and seconds < 1)
        for what, (path, size, make) in BELOW.items():
            runs = [await timed(server, path, lambda n=n, make=make: make(n), repeats) for n in (size, 10 * size)]
            assert {status for status, _ in runs} == {200}, (what, runs)
            held.append(grew(what, size, *(seconds for _, seconds in runs)))
    for name in TOOL_PARSERS.parts:
        kind = TOOL_PARSERS.get(name)
        for what, reply in REPLIES.items():
            times = [parsing(lambda kind=kind: kind({"f": {}}), reply(kind, n), repeats) for n in (10_000, 100_000)]
            held.append(grew(f"{name}: {what}", 10_000, *times))
    for what, text in {"words": words, "white space": " ".__mul__}.items():
        times = [parsing(REASONING_PARSERS.get("deepseek_r1"), f"a{text(n)}", repeats) for n in (10_000, 100_000)]
        held.append(grew(f"reasoning: {what}", 10_000, *times))
    return all(held)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
