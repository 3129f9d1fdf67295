"""Every option that changes what a model takes changes the doctor's sums too."""

from dataclasses import replace

import pytest
from typer.testing import CliRunner

from book.packers import in_four_bits
from book.tiny import tiny_checkpoint
from engine import cli
from engine.commands.doctor import budget
from engine.config import ConfigError, EngineArgs
from engine.core import Core
from engine.device import Device


@pytest.fixture(scope="module")
def plain():
    return EngineArgs(tiny_checkpoint(), device="cpu", max_model_len=128, max_num_seqs=4)


def small_device():
    device = Device("cpu", slab_bytes=1 << 14)
    device.slabs.capacity = 1024
    return device


def doctor(*words):
    return CliRunner().invoke(cli.app, ["doctor", *map(str, words), "--device", "cpu"], catch_exceptions=False).output


@pytest.mark.parametrize("change", ["fp8 weights", "4-bit checkpoint", "fp8 cache", "draft model"])
def test_the_pages_are_those_that_a_core_gets(plain, change):
    options, more = {
        "fp8 weights": lambda: ({"quantization": "fp8"}, True),
        "4-bit checkpoint": lambda: ({"model": in_four_bits(plain.model, "awq", 32)}, True),
        "fp8 cache": lambda: ({"kv_cache_dtype": "fp8"}, True),
        "draft model": lambda: ({"speculative_config": {"model": plain.model, "num_speculative_tokens": 2}}, False),
    }[change]()
    args, usual = replace(plain, **options), budget(plain, small_device()).pages
    core = Core(args, small_device())
    pages = core.stats().pages_total
    core.close()
    assert budget(args, small_device()).pages == pages
    assert pages > usual if more else pages < usual


def test_a_rank_holds_its_share(plain):
    whole, half = (budget(replace(plain, tensor_parallel_size=ranks), small_device()) for ranks in (1, 2))
    assert half.page == whole.page // 2 and whole.weights / 2 < half.weights < 0.7 * whole.weights


def test_ranks_on_one_device_divide_its_memory(plain, monkeypatch):
    monkeypatch.setattr("engine.device.CPU.memory_limit", lambda self, device, share: int(share * 4 * 2**30))
    line = plain.model, "--gpu-memory-utilization", 1, "-tp", 2
    assert all(words in doctor(*line) for words in ("2, on cpu, cpu", "may take 2.00 GiB", "It fits"))
    assert "may take 4.00 GiB" in doctor(*line, "--distributed-executor-backend", "ray")


def test_what_would_stop_the_engine_stops_the_doctor(plain):
    with pytest.raises(ConfigError, match="cannot be split over 3"):
        doctor(plain.model, "-tp", 3)
    with pytest.raises(ConfigError, match="needs num_speculative_tokens"):
        doctor(plain.model, "--speculative-config", '{"method": "ngram"}')


def test_a_pool_of_split_models_is_weighed_by_the_share(tmp_path):
    model = tiny_checkpoint(intermediate_size=2**15)  # 48 MiB in its MLPs
    (path := tmp_path / "pool.yaml").write_text(f"models: [{{name: a, path: {model}, max_num_batched_tokens: 64}}]")
    whole, split = doctor("--config", path), doctor("--config", path, "-tp", 2)
    assert "a: 0.05 GiB of weights," in whole and "a: 0.02 GiB of weights on each device" in split
    assert "The weights take 0.05 GiB" in whole and "The weights take 0.05 GiB" in split
