"""Time the mixed workload on the plain model, and spread over adapters of all seven matrices. Prints a JSON line each.

python adapters.py /dev/shm/llama-3.1-8b [--adapters 8] [--rank 16] [--args '{"load_format": "dummy"}']
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
from offline import timed
from safetensors.torch import save_file
from workloads import mixed

import engine
from engine.config import ModelConfig, load_model_config


def write_adapter(folder: Path, model: ModelConfig, rank: int) -> None:
    """An adapter with random numbers, as PEFT would save it."""
    hidden, inner = model.hidden_size, model.intermediate_size
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight": (0.02 * torch.randn(shape)).bfloat16()
        for layer in range(model.layers)
        for name, (outputs, inputs) in shapes.items()
        for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(shapes)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def rate(llm: engine.LLM, adapters: list[engine.LoRARequest | None], repeats: int) -> int:
    """Output tokens a second, with the requests taking the adapters in turn, after each adapter's first use."""

    def seconds(work: list[tuple[list[int], int]]) -> float:
        chosen = [adapters[index % len(adapters)] for index in range(len(work))]
        return timed(engine, SimpleNamespace(generate=partial(llm.generate, lora_request=chosen)), work)

    seconds([([300] * 16, 4)] * len(adapters))
    return round(statistics.median(sum(n for _, n in work) / seconds(work) for work in map(mixed, range(repeats))))


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("model")
    cli.add_argument("--adapters", type=int, default=8)
    cli.add_argument("--rank", type=int, default=16)
    cli.add_argument("--repeats", type=int, default=3)
    cli.add_argument("--args", type=json.loads, default={}, help="more arguments for LLM(), as JSON")
    opts = cli.parse_args()
    options = {"max_model_len": 2048, **opts.args}
    common = {"model": Path(opts.model).name, "workload": "mixed", **opts.args}

    with engine.LLM(opts.model, **options) as llm:
        plain = rate(llm, [None], opts.repeats)
    print(json.dumps({**common, "adapters": 0, "tokens_per_s": plain}), flush=True)

    torch.manual_seed(0)
    options |= {"enable_lora": True, "max_loras": opts.adapters, "max_lora_rank": opts.rank}
    with TemporaryDirectory() as root, engine.LLM(opts.model, **options) as llm:
        folders = [Path(root, str(number)) for number in range(opts.adapters)]
        for folder in folders:
            write_adapter(folder, load_model_config(engine.EngineArgs(opts.model)), opts.rank)
        tuned = rate(llm, [engine.LoRARequest(f.name, n, str(f)) for n, f in enumerate(folders, 1)], opts.repeats)
    figures = {"adapters": opts.adapters, "rank": opts.rank, "tokens_per_s": tuned, "share": round(tuned / plain, 3)}
    print(json.dumps(common | figures))


if __name__ == "__main__":
    main()
