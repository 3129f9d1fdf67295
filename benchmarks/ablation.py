"""Throughput as each idea is switched on, by `engine bench`'s measure, and a profile of the whole engine.

PYTHONPATH=. python benchmarks/ablation.py /dev/shm/qwen3-0.6b nbs/data/ablation.json
"""

import sys
from collections import Counter
from typing import Any

import torch
from record import record
from torch.profiler import ProfilerActivity, profile
from workloads import WORKLOADS, Work

from engine import LLM
from engine.bench.measure import Job, figures, run_offline

NOTHING = {
    "ops": "torch",
    "max_num_seqs": 1,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "disable_cascade_attn": True,
}
IDEAS: dict[str, dict[str, Any]] = {
    "PyTorch, one at a time": {},
    "Triton kernels": {"ops": "triton-plain"},
    "CUDA graphs": {"enforce_eager": False},
    "continuous batching": {"max_num_seqs": None},
    "prefix tree": {"enable_prefix_caching": True},
    "fused products": {"ops": "triton"},
    "shared prefix read once": {"disable_cascade_attn": False},
}
KINDS = {  # a kernel belongs to the first kind that has a word of its name
    "attention": ("attention_kernel", "shared_kernel", "merge_kernel"),
    "matrix products": ("matvec_kernel", "few_kernel", "nvjet", "gemm", "cublas", "cutlass"),
    "norm, RoPE, gate": ("add_rmsnorm_kernel", "rope_and_cache_kernel", "swiglu_kernel"),
    "sampling": ("race_kernel", "judge_kernel"),
    "rows and copies": ("",),
}


def throughput(llm: LLM, work: Work) -> float:
    outcomes = run_offline(llm, [Job(prompt, count) for prompt, count in work], temperature=0.6, ignore_eos=True)
    result = figures(outcomes, {})
    assert not result["failed"], result["errors"]
    return round(result["output_throughput"], 1)


def where_time_goes(llm: LLM, work: Work) -> dict[str, float]:
    """The card's milliseconds by kind of kernel. One that was launched early is charged from its predecessor's end."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        throughput(llm, work)
    events = profiler.profiler.kineto_results.events()
    kernels = sorted(
        (e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type() == torch.autograd.DeviceType.CUDA
    )
    kinds = {
        name: next(k for k, words in KINDS.items() if any(w in name for w in words)) for name in {k[2] for k in kernels}
    }
    spent, now = Counter[str](), kernels[0][0]
    for start, end, name in kernels:
        spent["idle"] += max(0, start - now)
        spent[kinds[name]] += max(0, end - max(start, now))
        now = max(now, end)
    return {kind: round(spent[kind] / 1e6, 1) for kind in [*KINDS, "idle"]}


def main(model: str, path: str) -> None:
    options, ideas, profiles = dict(NOTHING), [], []
    for idea, change in IDEAS.items():
        options |= change
        with LLM(model, max_model_len=16384, **options) as llm:
            throughput(llm, [([300] * 4200, 4)])
            for name in ("single", "shared"):
                work = WORKLOADS[name](0)
                if options["max_num_seqs"] == 1:  # one at a time, the first request stands for them all
                    work = [(prompt, 64 if options["enforce_eager"] else count) for prompt, count in work[:1]]
                ideas.append({"idea": idea, "workload": name, "requests": len(work), "rate": throughput(llm, work)})
                llm.reset_prefix_cache()
            for name, workload in WORKLOADS.items() if idea == list(IDEAS)[-1] else ():
                record(path, {"ideas": ideas, "profiles": profiles})  # so that an interrupted run keeps what it has
                profiles.append({"workload": name, **where_time_goes(llm, workload(1))})
                llm.reset_prefix_cache()
    record(path, {"ideas": ideas, "profiles": profiles})


if __name__ == "__main__":
    main(*sys.argv[1:])
