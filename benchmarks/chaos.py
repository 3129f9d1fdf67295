"""Run simulated pools under seeded faults, replay one, or hunt the planted bugs.

python benchmarks/chaos.py --seed 12                                   one world
python benchmarks/chaos.py --steps 1000000 --save nbs/data/chaos.json  worlds from --seed on, until so many steps
python benchmarks/chaos.py --bugs --steps 100000                       up to so many steps with each planted bug
"""

import argparse
import gc
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "nbs"))

from book.planted import BUGS, hunt
from engine.chaos.world import Broken, World, live


def explore(first: int, steps: int) -> Iterator[dict[str, Any]]:
    """Run worlds until they have taken so many steps, and sum up after each. One that breaks is printed."""
    counts, broken, seed, began = Counter(), [], first, time.process_time()
    while counts["step"] < steps:
        try:
            counts += live(World(seed))
        except Broken as error:
            print(error, flush=True)
            counts["step"] += error.step + 1
            broken.append(seed)
        seconds = round(time.process_time() - began)
        yield {"seeds": [first, seed], "broken": broken, "cpu_seconds": seconds, "counts": dict(counts.most_common())}
        seed += 1


def hunt_all(first: int, steps: int) -> list[dict[str, Any]]:
    """For each planted bug: the check that caught it, if any did, and the steps until then."""
    found = {name: hunt(name, steps, first) for name in BUGS}
    return [
        {"bug": name, "steps": taken, "seed": broken and broken.seed, "check": broken and broken.why.split(":")[0]}
        for name, (taken, broken) in found.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first world")
    parser.add_argument("--steps", type=int, help="how many steps to run; without it, one world")
    parser.add_argument("--bugs", action="store_true", help="plant each bug of nbs/book/planted.py in turn")
    parser.add_argument("--save", type=Path, help="a JSON file to add the result to")
    args = parser.parse_args()
    gc.freeze()  # or each full collection would walk all of torch
    if args.steps is None and not args.bugs:
        print(json.dumps(live(World(args.seed))))  # a failure ends here with its traceback
        return 0
    steps = max(1, args.steps or 1)
    saved = json.loads(args.save.read_text()) if args.save and args.save.exists() else {"script": "benchmarks/chaos.py"}
    for result in [hunt_all(args.seed, steps)] if args.bugs else explore(args.seed, steps):
        saved["bugs" if args.bugs else "run"] = result
        if args.save:  # after every world, so that a run can be watched, or stopped
            args.save.write_text(json.dumps(saved, indent=1) + "\n")
    print(json.dumps(result, indent=1))
    return int(not args.bugs and bool(result["broken"]))


if __name__ == "__main__":
    sys.exit(main())
