"""What a draft model and an EAGLE-3 head cost: for each draft, and when next to none are accepted.

    python drafters.py /dev/shm/llama-3.1-8b [--shorten 4]

All weights are random, so the target's folder needs only its config and tokenizer. The draft model has half the
target's layers at half their width, which for Llama 3.1 8B is the shape of Llama 3.2 1B.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from offline import timed
from workloads import WORKLOADS

import engine
from engine.speculation.verifier import Pace


def write_drafters(target: str, folder: Path) -> dict[str, Path]:
    """A folder with a config.json for each method."""
    config = json.loads(Path(target, "config.json").read_bytes())
    hidden, layers = config["hidden_size"] // 2, config["num_hidden_layers"] // 2
    small = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    changes = {
        "draft_model": small | {"head_dim": hidden // config["num_attention_heads"], "tie_word_embeddings": True},
        "eagle3": {"num_hidden_layers": 1, "draft_vocab_size": min(32000, config["vocab_size"])},
    }
    for method, change in changes.items():
        (folder / method).mkdir()
        (folder / method / "config.json").write_text(json.dumps(config | change))
    return {method: folder / method for method in changes}


def measure(llm: Any, shorten: int) -> dict[str, Any]:
    """Tokens a second on `single` and `mixed`, and then a step's milliseconds with each number of drafts."""
    figures, runner = {}, llm.llm_engine.core.loop.runner
    timed(engine, llm, [([300] * 16, 64)])
    for name in ("single", "mixed"):
        work = [(ids, count if name == "single" else count // shorten) for ids, count in WORKLOADS[name](1)]
        figures[name] = round(sum(count for _, count in work) / timed(engine, llm, work))
    stats = llm.llm_engine.stats()
    figures |= {"steps": stats.steps, "drafted": stats.draft_tokens, "accepted": stats.accepted_tokens}
    for most in (0, 1, 4) if hasattr(runner, "pace") else (0,):
        runner.pace = Pace()
        runner.pace.length = lambda *_, most=most: most
        before = llm.llm_engine.stats().steps
        seconds = timed(engine, llm, [([300 + most] * 16, 64)])
        figures[f"ms_with_{most}_drafts"] = round(1000 * seconds / (llm.llm_engine.stats().steps - before), 2)
    return figures


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("target")
    cli.add_argument("--shorten", type=int, default=1, help="divide the outputs of `mixed` by this")
    args = cli.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for method, path in {"none": None, **write_drafters(args.target, Path(folder))}.items():
            chosen = {"method": method, "model": str(path), "num_speculative_tokens": 4} if path else {}
            with engine.LLM(args.target, load_format="dummy", max_model_len=16384, speculative_config=chosen) as llm:
                print(json.dumps({"method": method, **measure(llm, args.shorten)}), flush=True)


if __name__ == "__main__":
    main()
