"""What the simulator expects of pool.py: the same arrivals and lengths, on the first N models of a pool file.

python predict.py POOL.yaml 12 16 20 [--policy request] [--profiles profiles] [--device H100] [--rate 0.1]
"""

import argparse
import json
from dataclasses import replace

from engine.pool.planner import simulate, sparse_trace
from engine.pool.profiles import FILE, profile_folder
from engine.pool.reading import read_pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--policy", help="in place of the file's turn_policy")
    parser.add_argument("--profiles", default="profiles")
    parser.add_argument("--device", default="H100")
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=120)
    args = parser.parse_args()
    whole = replace(read_pool(args.pool), profiles=args.profiles)
    whole = whole.with_server(turn_policy=args.policy or whole.server.turn_policy, startup_models=None)
    if not 0 < min(args.sizes) <= max(args.sizes) <= len(whole.models):
        parser.error(f"The file has {len(whole.models)} models, so each size must be from 1 to that.")
    for size in args.sizes:
        config = replace(whole, models=whole.models[:size])
        trace = sparse_trace({entry.name: args.rate for entry in config.models}, args.seconds)
        outcome = simulate(config, trace, args.device)
        profiled = all((profile_folder(config, args.device, entry) / FILE).exists() for entry in config.models)
        run = dict(workload="pool", simulated=True, profiled=profiled, policy=config.server.turn_policy, models=size)
        result = dict(requests=outcome.requests, failed=outcome.failed, attainment=round(outcome.attainment, 3))
        print(json.dumps(run | dict(rate=args.rate) | result), flush=True)


if __name__ == "__main__":
    main()
