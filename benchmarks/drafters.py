"""What a draft model and an EAGLE-3 head cost: for each draft, and when next to none are accepted.

    PYTHONPATH=.:nbs python benchmarks/drafters.py /dev/shm/llama-3.1-8b [--record nbs/data/drafters.json]

All weights are random, so the target's folder needs only its config. The draft model has half the target's layers at
half their width, which for Llama 3.1 8B is the shape of Llama 3.2 1B. The workloads are run greedily, since two random
models that sample with the same noise often agree.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from speculation import Row, shortened, show, step_ms, tokens_per_s

from book.drafting import Timetable
from engine.config import EngineArgs
from engine.core import Core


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


def measure(core: Core, shorten: int) -> Row:
    """A lone request's step with each number of drafts, and then tokens a second at the measured pace."""
    runner: Any = core.loop.runner
    figures: Row = {"cost": round(runner.drafters[-1].cost, 3)} if core.args.speculative_config else {}
    pace = getattr(runner, "pace", None)
    for drafts in (0, 1, 4) if pace else (0,):
        runner.pace = Timetable(core, lambda step, row, drafts=drafts: drafts)
        figures[f"ms_with_{drafts}_drafts"] = step_ms(core, 1, 256)
    runner.pace, before = pace, core.stats()
    for name, divisor in ("single", 1), ("mixed", shorten):
        figures[name] = tokens_per_s(core, shortened(name, divisor), temperature=0)
    counts = {key: getattr(core.stats(), key) - getattr(before, key) for key in ("draft_tokens", "accepted_tokens")}
    return figures | {"shorten": shorten} | counts


def methods(target: str, shorten: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for method, path in {"none": None, **write_drafters(target, Path(folder))}.items():
            chosen = {"method": method, "model": str(path), "num_speculative_tokens": 4} if path else {}
            args = EngineArgs(target, load_format="dummy", max_model_len=2048, speculative_config=chosen)
            with closing(Core(args)) as core:
                yield {"method": method, **measure(core, shorten)}


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("target")
    cli.add_argument("--shorten", type=int, default=1, help="divide the lengths of `mixed` by this")
    cli.add_argument("--record", help="a file for the figures")
    opts = cli.parse_args()
    figures = {"methods": show(methods(opts.target, opts.shorten))}
    if opts.record:
        from record import record

        record(opts.record, figures)


if __name__ == "__main__":
    main()
