"""Keep a server under mixed load for minutes, check every answer, and see that it holds nothing more at the end.

python soak.py MODEL [--seconds 480] [--clients 64] [--out soak.json] [more flags of `engine serve`]

Each of a fixed set of seeded requests is first asked alone, cold and whole. Under load they come back streamed or not,
from the cache, preempted and swapped, and a fifth of their clients hang up. Every reply, or as much of it as came, must
equal the first.

With --deterministic that means bit for bit. Otherwise the server runs in float32, where a batch changes only the last
bits: log-probabilities may differ by the tolerance, and another token may come only at a tie. It was a tie if the
request, asked alone again with that token's logit raised by the tolerance, gives it too. The exit status is 1 if any
check fails.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from adapters import write_adapter
from served import Server, served

from engine.config import EngineArgs, load_model_config
from engine.kvcache.pages import LayerGroup
from engine.server.openai import token_name
from engine.text import load_tokenizer

MODELS = ["base", "base", "a", "b", "c"]  # three adapters, which share two slots
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "sizes": {"type": "array", "items": {"enum": [1, 20]}}},
    "required": ["name", "sizes"],
}
GRAMMARS = [{"json_schema": json.dumps(SCHEMA)}, {"regex": "( [a-z]{1,4}){5,30}"}, {"regex": "([a-f][0-9]){20}"}]
GROWTH_MIB = 32  # from the second quarter of the run to the last


@dataclass
class Choice:
    """One continuation, or as much of it as has come."""

    text: str = ""
    tokens: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: str | None = None


Answer = dict[int, Choice]


def make_case(rng: random.Random, prefixes: list[list[int]], vocab: int, longest: int) -> dict[str, Any]:
    """A request to /v1/completions or, if it has `sampling_params`, to /generate."""
    own = [rng.randrange(1, vocab) for _ in range(rng.randint(1, 2 * longest))]
    prompt, count = rng.choice([[], *prefixes]) + own, rng.randint(longest // 8, longest)
    knobs: dict[str, Any] = {"temperature": rng.choice([0, 0.1, 0.1, 0.3]), "n": rng.choice([1, 1, 1, 1, 3])}
    knobs |= rng.choice([{}, {}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.3}])
    knobs |= rng.choice([{}, {}, {"stop": ["qa", "z b", "x c"]}])
    common, seed = {"model": rng.choice(MODELS)}, rng.getrandbits(32)
    if rng.random() < 0.4:
        return common | knobs | {"prompt": prompt, "max_tokens": count, "seed": seed, "logprobs": rng.choice([0, 3])}
    knobs |= {"max_new_tokens": count, "sampling_seed": seed} | rng.choice([*GRAMMARS, *[{"ignore_eos": True}] * 4])
    scored = {"return_logprob": rng.random() < 0.6}
    if scored["return_logprob"] and rng.random() < 0.2:
        scored["logprob_start_len"] = max(0, len(prompt) - 20)
    return common | scored | {"input_ids": prompt, "sampling_params": knobs}


class Soak:
    """The clients of one server, and their verdicts."""

    def __init__(self, server: Server, names: list[str], tolerance: float) -> None:
        self.server, self.names, self.tolerance = server, names, tolerance
        self.counts: Counter[str] = Counter()
        self.wrong: list[str] = []
        self.differing: dict[tuple[int, int, int, str], int] = Counter()  # case, choice, position, token
        self.largest = 0.0  # difference of log-probabilities

    def take(self, answer: Answer, event: Any) -> None:
        """Add a reply, or one event of a stream."""
        for part in event if isinstance(event, list) else [event]:
            if "error" in part:
                raise RuntimeError(part["error"]["message"])
        if "choices" in event:
            for part in event["choices"]:
                choice = answer[part["index"]]
                choice.text, choice.finish = choice.text + part["text"], part["finish_reason"]
                choice.tokens += part["logprobs"]["tokens"]
                choice.logprobs += part["logprobs"]["token_logprobs"]
            return
        for index, part in enumerate(event if isinstance(event, list) else [event]):
            meta, tokens = part["meta_info"], [self.names[token] for token in part["output_ids"]]
            scores = [*meta.get("input_token_logprobs", []), *meta.get("output_token_logprobs", [])]
            finish = meta["finish_reason"] and meta["finish_reason"]["type"]
            answer[part.get("index", index)] = Choice(part["text"], tokens, [s[0] or 0.0 for s in scores], finish)

    async def ask(self, answer: Answer, case: dict[str, Any], stream: bool, salt: str, events: int = 0) -> None:
        """Fill in `answer` as it comes. With `events`, hang up after that many."""
        path, body = "/v1/completions" if "prompt" in case else "/generate", case | {"cache_salt": salt}
        if not stream:
            return self.take(answer, await self.server.post(path, body))
        async with self.server.http.post(path, json=body | {"stream": True}) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    self.take(answer, json.loads(line[6:]))
                    if not (events := events - 1):
                        reply.close()
                        raise TimeoutError

    async def alone(self, case: dict[str, Any]) -> Answer:
        """A request's answer with a salt of its own. Nothing else may be running."""
        answer: Answer = defaultdict(Choice)
        await self.ask(answer, case, False, uuid.uuid4().hex)
        return dict(answer)

    def judge(self, number: int, got: Answer, wanted: Answer, whole: bool) -> None:
        """Compare a reply with the first. One that takes another token is left for `settle`."""
        for index, right in wanted.items():
            choice = got.get(index, Choice())
            pairs = enumerate(zip(choice.tokens, right.tokens, strict=False))
            at = next((at for at, (one, other) in pairs if one != other), None)
            same = len(right.logprobs) - (0 if at is None else len(right.tokens) - at)
            gaps = [abs(a - b) for a, b in zip(choice.logprobs, right.logprobs[: max(same, 0)], strict=False)]
            self.largest = max([self.largest, *gaps])
            self.counts["tokens_checked"] += len(choice.tokens[:at])
            shapes = [(each.text, len(each.tokens), len(each.logprobs), each.finish) for each in (choice, right)]
            if not all(gap <= self.tolerance for gap in gaps):
                self.wrong.append(f"case {number}.{index}: log-probabilities differ by {max(gaps):.2g}")
            elif at is not None:
                self.differing[number, index, at, choice.tokens[at]] += 1
            elif shapes[0] != shapes[1] if whole else not right.text.startswith(choice.text):
                self.wrong.append(f"case {number}.{index}: {shapes[0]} is not {shapes[1]}")

    async def settle(self, cases: list[dict[str, Any]]) -> None:
        """Decide for each token that differed whether it was a tie."""
        for tried, ((number, index, at, token), times) in enumerate(self.differing.items()):
            case, tie = deepcopy(cases[number]), False
            if self.tolerance and tried < 30:  # ties are far rarer than that
                case.get("sampling_params", case)["logit_bias"] = {self.names.index(token): self.tolerance}
                tie = (await self.alone(case))[index].tokens[at : at + 1] == [token]
            self.counts["ties"] += tie * times
            self.wrong += [f"case {number}.{index}: token {at} is {token!r}"] * (not tie) * times

    async def client(self, seed: int, cases: list[dict[str, Any]], wanted: list[Answer], until: float) -> None:
        """Ask one request after another. Salts change as time passes, so that there are always cold prompts."""
        rng = random.Random(seed)
        while (now := time.monotonic()) < until:
            number, leaves, whole = rng.randrange(len(cases)), rng.random() < 0.2, False
            answer: Answer = defaultdict(Choice)
            stream, salt = rng.random() < 0.6, str(int(now / 20 - rng.random()))
            midway = leaves and stream and rng.random() < 0.7  # the others leave while they wait, wherever that is
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(rng.uniform(0, 0.1) if leaves and not midway else 120):
                        await self.ask(answer, cases[number], stream, salt, rng.randint(1, 4) * midway)
                    whole = True
                if not whole and not leaves:
                    raise RuntimeError("No answer came in two minutes.")
                self.judge(number, answer, wanted[number], whole)
            except Exception as error:
                self.wrong.append(f"case {number} failed: {error!r}")
                await asyncio.sleep(1)
            self.counts["finished" if whole else "hung_up"] += 1


async def can_fail(soak: Soak, case: dict[str, Any]) -> bool:
    """Whether the check notices one wrong token early in a prompt, and a missing adapter."""
    case = case | {"model": "a"}
    right, noticed = await soak.alone(case), []
    for change in ({"prompt": [case["prompt"][0] + 1, *case["prompt"][1:]]}, {"model": "base"}):
        trial = Soak(soak.server, soak.names, soak.tolerance)
        trial.judge(0, await soak.alone(case | change), right, whole=True)
        await trial.settle([case])
        noticed.append(bool(trial.wrong))
    return all(noticed)


async def run(server: Server, options: argparse.Namespace, names: list[str], tolerance: float) -> dict[str, Any]:
    """The soak itself, and its figures."""
    rng, soak, vocab = random.Random(0), Soak(server, names, tolerance), len(names) - 1
    prefixes = [[rng.randrange(1, vocab) for _ in range(options.longest * times)] for times in (1, 2, 3, 6)]
    cases = [make_case(rng, prefixes, vocab, options.longest) for _ in range(options.cases)]
    wanted = [await soak.alone(case) for case in cases]
    sensitive = await can_fail(soak, {"prompt": prefixes[0], "max_tokens": 16, "temperature": 0, "logprobs": 0})

    before, start, samples = await server.post("/probe/vitals"), time.monotonic(), []
    print("The first answers are in. Soaking.", file=sys.stderr, flush=True)
    clients = asyncio.gather(*(soak.client(n, cases, wanted, start + options.seconds) for n in range(options.clients)))
    while time.monotonic() < start + options.seconds:
        samples.append(server.memory() | {"device_mib": (await server.post("/probe/vitals"))["device_mib"]})
        if len(samples) % 6 == 0:  # so that a run which is cut short still says something
            so_far = {"seconds": round(time.monotonic() - start), "wrong": len(soak.wrong), **soak.counts}
            so_far |= {"unsettled": len(soak.differing)} | {name: round(mib) for name, mib in samples[-1].items()}
            print(json.dumps(so_far), file=sys.stderr, flush=True)
        await asyncio.sleep(options.seconds / 96)
    await clients
    await asyncio.sleep(1)  # for the last hang-ups to arrive
    after = await server.post("/probe/vitals")
    await soak.settle(cases)

    parts = [samples[n * len(samples) // 4 : (n + 1) * len(samples) // 4] for n in range(4)]
    memory = {name: [round(statistics.median(s[name] for s in part), 1) for part in parts] for name in samples[0]}
    totals = ["steps", "generated_tokens", "cached_tokens", "preemptions", "pages_to_host", "pages_from_host"]
    work = {name: after[name] - before[name] for name in totals}
    checks = {
        "no wrong answer": not soak.wrong,
        "the check can fail": sensitive,
        "nothing is held at the end": after["pages_held"] == after["requests_held"] == 0,
        "memory is flat": all(quarters[3] - quarters[1] < GROWTH_MIB for quarters in memory.values()),
        "the engine lived and logged no error": after["pid"] == before["pid"] and "ERROR" not in server.log.read_text(),
        "the cache, preemption and the host were used": all(work.values()),
    }
    verdicts = {"wrong": len(soak.wrong), "ties": 0, **soak.counts, "largest_logprob_difference": soak.largest}
    figures = {"device": after["device"], "tolerance": tolerance, **verdicts, **work, "pages_held": after["pages_held"]}
    return figures | {"memory_by_quarter": memory, "checks": checks, "first_wrong": soak.wrong[:8]}


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=480)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cases", type=int, default=80)
    parser.add_argument("--longest", type=int, default=96, help="the most tokens in an answer")
    parser.add_argument("--out", type=Path)
    options, more = parser.parse_known_args()

    args, exact = EngineArgs(options.model), "--deterministic" in more
    config, tokenizer = load_model_config(args), load_tokenizer(args)
    names = [token_name(tokenizer, token) for token in range(len(tokenizer.hf))]
    pages = options.longest * max(options.clients, 8) // 12  # about half of what the clients would like
    host = 2 * pages * LayerGroup.of(config).page_bytes(4) / 2**30
    with TemporaryDirectory() as folder:
        torch.manual_seed(0)
        for name in "abc":
            write_adapter(Path(folder, name), config, 16)
        flags = ["--served-model-name", "base", "--max-model-len", 10 * options.longest, "--max-num-seqs", 64]
        flags += ["--num-gpu-blocks-override", pages, "--kv-offloading-size", host, "--enable-lora", "--max-loras", 2]
        flags += ["--lora-modules", *(f"{name}={folder}/{name}" for name in "abc")]
        async with served(options.model, *flags, *([] if exact else ["--dtype", "float32"]), *more) as server:
            figures = await run(server, options, names, 0.0 if exact else 1e-3)
            if not (passed := all(figures["checks"].values())):
                print(server.log.read_text()[-3000:], file=sys.stderr)
    made = {"model": Path(options.model).name, "seconds": options.seconds, "clients": options.clients, "flags": more}
    print(text := json.dumps(made | {"torch": torch.__version__} | figures))
    if options.out:
        options.out.write_text(text + "\n")
    return passed


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
