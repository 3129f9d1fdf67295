"""How often a draft model's guesses are accepted, by task and temperature, and what that gains one user.

python acceptance.py --out ../nbs/data/acceptance.json
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

from engine import LLM, SamplingParams
from engine.scheduler.scheduler import Chunk
from engine.speculation.verifier import Drafter, Pace

TASKS = {
    "code": [
        "Write a Python function that returns the n-th Fibonacci number.",
        "Write a Python class for a stack, with push, pop and peek.",
    ],
    "arithmetic": [
        "A box holds 12 eggs. I buy 7 boxes and break 5 eggs. How many are left? Think step by step.",
        "A train goes 60 miles in 1.5 hours. How far does it go in 4 hours? Think step by step.",
    ],
    "explaining": ["Explain why the sky is blue.", "Explain how a vaccine works."],
    "stories": ["Write a story about a lighthouse keeper.", "Write a story about a robot who learns to cook."],
}


class Tally(Pace):
    """Asks for every draft, and counts for each prompt how many were right in each step."""

    def __init__(self) -> None:
        self.counts: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self.trials: Counter[tuple[int, ...]] = Counter()

    def note(self, drafter: Drafter, chunk: Chunk, accepted: int) -> None:
        self.counts[tuple(chunk.request.prompt)][accepted] += 1
        self.trials[tuple(chunk.request.prompt)] += min(accepted + 1, chunk.count - 1)


def ask(llm: LLM, prompts: list[str], temperature: float, tokens: int) -> list[Any]:
    params = SamplingParams(temperature=temperature, max_tokens=tokens, seed=0)
    return llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params, use_tqdm=False)


def acceptance(llm: LLM, temperature: float, tokens: int) -> list[dict[str, Any]]:
    """For each task, the drafts that were tried, up to each step's first wrong one, and those that were right."""
    runner: Any = llm.llm_engine.core.loop.runner
    runner.pace = tally = Tally()
    results, rows = iter(ask(llm, sum(TASKS.values(), []), temperature, tokens)), []
    for task, prompts in TASKS.items():
        keys = [tuple(next(results).prompt_token_ids) for _ in prompts]
        counts, tried = sum((tally.counts[key] for key in keys), Counter[int]()), sum(tally.trials[k] for k in keys)
        right = sum(counts.elements())
        rows.append({"task": task, "temperature": temperature, "steps": counts.total(), "tried": tried, "right": right})
    return rows


def one_user(llm: LLM, way: str, tokens: int) -> dict[str, Any]:
    """The first prompt alone. On a CPU the clock counts this process's own time, so other work does not disturb it."""
    clock = time.perf_counter if llm.llm_engine.core.device.is_gpu else time.process_time
    ask(llm, TASKS["code"][:1], 0, 3)
    steps, start = llm.llm_engine.stats().steps, clock()
    output = ask(llm, TASKS["code"][:1], 0, tokens)[0].outputs[0].token_ids
    seconds, steps = round(clock() - start, 2), llm.llm_engine.stats().steps - steps
    return {"way": way, "seconds": seconds, "steps": steps, "tokens": len(output)}


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    cli.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.add_argument("--drafts", type=int, default=4, help="in each step")
    cli.add_argument("--tokens", type=int, default=80, help="in each answer, at most")
    cli.add_argument("--out", type=Path, help="where to write the figures")
    args = cli.parse_args()
    with LLM(args.target) as llm:
        ways = [one_user(llm, "no drafts", args.tokens)]
    with LLM(args.target, speculative_config={"model": args.draft, "num_speculative_tokens": args.drafts}) as llm:
        core = llm.llm_engine.core
        runner: Any = core.loop.runner
        ways.append(one_user(llm, "the measured pace", args.tokens))
        runner.pace = Pace()
        ways.append(one_user(llm, f"always {args.drafts} drafts", args.tokens))
        rows = [row for temperature in (0.0, 0.8) for row in acceptance(llm, temperature, args.tokens)]
        device = torch.cuda.get_device_name() if core.device.is_gpu else f"a CPU (threads: {torch.get_num_threads()})"
    made = {"script": "benchmarks/acceptance.py", "target": args.target, "draft": args.draft, "drafts": args.drafts}
    made |= {"device": device, "torch": torch.__version__, "cost": round(runner.drafters[-1].cost, 3)}
    print(*ways, *rows, sep="\n")
    if args.out:
        args.out.write_text(json.dumps({"made": made, "one_user": ways, "acceptance": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
