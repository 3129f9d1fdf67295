"""What speculation costs on a GPU, and how many steps it saves with a real model.

PYTHONPATH=.:nbs python benchmarks/speculation.py cost /dev/shm/llama-3.1-8b [--record nbs/data/speculation.json]
PYTHONPATH=.:nbs python benchmarks/speculation.py steps HuggingFaceTB/SmolLM2-360M-Instruct [--record FILE]
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from workloads import WORKLOADS, Work

from book.guessing import EDIT, NGRAMS, PERSON, SCHEMA, STORY, by_step
from engine import LLM, StructuredOutputsParams
from engine.config import EngineArgs
from engine.core import Core
from engine.model.loader import load_model
from engine.requests import Request
from engine.scheduler.scheduler import Sequence
from engine.speculation.pace import MeasuredPace
from engine.speculation.verifier import NGrams, Pace

Row = dict[str, Any]
STEPS = 20
LOAD = """def load(path):
    with open(path) as file:
        lines = [line.strip() for line in file if line.strip()]
    header, *rows = [line.split(",") for line in lines]
    return [dict(zip(header, row)) for row in rows]"""
QUERY = """SELECT customers.name, COUNT(orders.id) AS order_count
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.year = 2023
GROUP BY customers.name
ORDER BY order_count DESC;"""
EDITS = [
    EDIT,
    f"Rename the argument path to filename. Reply with the whole code.\n\n```python\n{LOAD}\n```",
    f"Change the year to 2024. Reply with the whole query.\n\n```sql\n{QUERY}\n```",
]
PEOPLE = [
    PERSON,
    "Describe this person in JSON: Marie Curie, born in Warsaw in 1867, was a physicist.",
    "Describe this person in JSON: Charles Darwin, born in Shrewsbury in 1809, was a naturalist.",
]


class Wrong(NGrams):
    """The worst drafter: it pays for every lookup, always has an offer, and is never right."""

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        super().guess(sequence, count)
        return [1] * count


def step_ms(core: Core, requests: int, context: int) -> float:
    """The median time of a decode step."""
    for i in range(requests):
        core.add(Request(str(i), [300 + i] * context, max_tokens=200, temperature=0.6, seed=i))
    while core.stats().waiting:
        core.step()
    times = []
    for _ in range(STEPS + 3):
        start = time.perf_counter()
        core.step()
        times.append(time.perf_counter() - start)
    for i in range(requests):
        core.abort(str(i))
    core.settle()
    return round(1e3 * statistics.median(times[3:]), 3)


def shortened(name: str, divisor: int) -> Work:
    """A workload with its prompts and outputs divided in length."""
    return [(prompt[: len(prompt) // divisor], count // divisor) for prompt, count in WORKLOADS[name](0)]


def tokens_per_s(core: Core, work: Work, temperature: float = 0.6) -> float:
    """Output tokens a second, from a cold cache. Its memory is given back afterwards."""
    gc.freeze()  # as a server does: one full collection would be several percent of a short run
    start = time.perf_counter()
    for i, (prompt, count) in enumerate(work):
        core.add(Request(str(i), prompt, count, temperature=temperature, seed=i))
    while core.busy:
        core.step()
    seconds = time.perf_counter() - start
    gc.unfreeze()
    core.reset_prefix_cache()
    return round(sum(count for _, count in work) / seconds, 1)


def checks(plain: Core, guessing: Core, shorten: int) -> Iterator[Row]:
    """A step that checks drafts for every request, against a plain one."""
    guessing.loop.runner.pace = Pace()
    for requests, context in [(1, 256), (4, 256), (16, 256), (48, 256), (1, 8192 // shorten)]:
        before = guessing.stats()
        times = {"plain_ms": step_ms(plain, requests, context), "check_ms": step_ms(guessing, requests, context)}
        after = guessing.stats()
        drafts = round((after.draft_tokens - before.draft_tokens) / (after.drafts - before.drafts), 1)
        ratio = round(times["check_ms"] / times["plain_ms"], 3)
        yield {"requests": requests, "context": context, "drafts": drafts, **times, "ratio": ratio}
    for core in plain, guessing:
        core.reset_prefix_cache()


def waste(plain: Core, guessing: Core, shorten: int) -> Iterator[Row]:
    """The workloads with a drafter that is never right, against none."""
    for name, divisor in ("single", 1), ("mixed", shorten):
        work = shortened(name, divisor)
        guessing.loop.runner.pace, before = MeasuredPace(guessing), guessing.stats()
        rates = {"plain": tokens_per_s(plain, work), "wrong": tokens_per_s(guessing, work)}
        after = guessing.stats()
        counts = {key: getattr(after, key) - getattr(before, key) for key in ("steps", "drafts", "accepted_tokens")}
        loss = round(1 - rates["wrong"] / rates["plain"], 4)
        yield {"workload": name, "shorten": divisor, **rates, "loss": loss, **counts}


def cost(model: str, options: dict[str, Any], shorten: int) -> dict[str, list[Row]]:
    """Two cores that share one copy of the weights: one plain, and one that speculates."""
    options, loaded, seconds = {"max_model_len": 16384} | options, [], [time.perf_counter()]

    def load(*arguments: Any) -> Any:
        if not loaded:
            loaded.append(load_model(*arguments))
        return loaded[0]

    with closing(Core(EngineArgs(model, **options), load=load)) as plain:
        seconds.append(time.perf_counter())
        with closing(Core(EngineArgs(model, speculative_config=NGRAMS, **options), plain.device, load)) as guessing:
            seconds.append(time.perf_counter())
            graphs = [len(core.loop.runner.graphs.recorded) for core in (plain, guessing)]
            print(
                "graphs:",
                graphs,
                f"first start {seconds[1] - seconds[0]:.1f} s, second {seconds[2] - seconds[1]:.1f} s",
            )
            guessing.loop.runner.drafters[-1] = Wrong(guessing, guessing.loop.runner.options)
            return {part.__name__: show(part(plain, guessing, shorten)) for part in (checks, waste)}


def answers(llm: LLM, questions: list[str], options: dict[str, Any]) -> tuple[list[list[int]], float]:
    """The tokens of each step, one question at a time, and the seconds of this process's own time."""
    llm.reset_prefix_cache()
    start = time.process_time()
    found = [tokens for question in questions for tokens in by_step(llm, question, 150, **options)]
    return found, round(time.process_time() - start, 1)


def steps(model: str, options: dict[str, Any]) -> Iterator[Row]:
    """Steps against tokens, for n-grams and for jump-forward, and the same questions with no drafts."""
    form = {"structured_outputs": StructuredOutputsParams(json=SCHEMA)}
    for config, tasks in [
        (NGRAMS | {"num_speculative_tokens": 8}, {"edit": (EDITS, {"stop": "```\n"}), "story": ([STORY], {})}),
        ({"method": "jump_forward"}, {"schema": (PEOPLE, form)}),
    ]:
        with LLM(model, speculative_config=config, **options) as llm:
            scheduler = llm.llm_engine.core.loop.scheduler
            for task, (questions, more) in tasks.items():
                drafted, seconds = answers(llm, questions, more)
                with patch.object(scheduler, "drafts", None):
                    plain, plain_seconds = answers(llm, questions, more)
                yield {
                    "method": config["method"],
                    "task": task,
                    "questions": len(questions),
                    "plain_steps": len(plain),
                    "steps": len(drafted),
                    "saved": round(1 - len(drafted) / len(plain), 2),
                    "same_tokens": [*chain(*drafted)] == [*chain(*plain)],
                    "plain_cpu_seconds": plain_seconds,
                    "cpu_seconds": seconds,
                }


def show(rows: Iterator[Row]) -> list[Row]:
    """Print each row as it comes."""
    seen = []
    for row in rows:
        print(json.dumps(row), flush=True)
        seen.append(row)
    return seen


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("what", choices=["cost", "steps"])
    cli.add_argument("model")
    cli.add_argument("--args", type=json.loads, default={}, help='engine options, such as {"load_format": "dummy"}')
    cli.add_argument("--shorten", type=int, default=1, help="divide the long contexts and mixed's lengths by this")
    cli.add_argument("--record", help="a file for the figures")
    opts = cli.parse_args()
    if opts.what == "steps":
        made = {"script": "benchmarks/speculation.py", "model": opts.model, "threads": torch.get_num_threads()}
        tasks = show(steps(opts.model, opts.args))
        if opts.record:
            Path(opts.record).write_text(json.dumps({"made": made, "tasks": tasks}, indent=1) + "\n")
        return
    figures = cost(opts.model, opts.args, opts.shorten)
    if opts.record:
        from record import record

        record(opts.record, figures)


if __name__ == "__main__":
    main()
