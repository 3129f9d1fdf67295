"""A container's limit on memory, as Linux writes it."""

import psutil
import pytest

from book.tiny import tiny_checkpoint
from engine import LLM, ConfigError, device

MIB = 2**20


@pytest.fixture
def limit(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "CONTAINER_LIMITS", [tmp_path / "absent", path := tmp_path / "limit"])
    return lambda written: path.write_text(f"{written}\n")


@pytest.mark.parametrize("none", ["max", 9223372036854771712], ids=["v2", "v1"])
def test_without_a_limit_the_machines_memory_counts(limit, none):
    limit(none)
    assert device.host_memory() == psutil.virtual_memory().total


def test_the_default_cache_stays_under_the_limit(limit):
    limit(1536 * MIB)
    assert device.host_memory() == 512 * MIB
    with LLM(tiny_checkpoint(), device="cpu") as llm:
        page = 4 * 16 * llm.llm_engine.intake.model.kv_per_token
        assert 128 * MIB < llm.llm_engine.stats().pages_total * page < 0.9 * 512 * MIB


@pytest.mark.parametrize(("mib", "shown"), [(512, "0.50"), (1024, "1.00")])
def test_a_limit_that_leaves_nothing_is_named(limit, mib, shown):
    limit(mib * MIB)
    with pytest.raises(ConfigError, match=f"container may take {shown} GiB.*no memory for a model"):
        LLM(tiny_checkpoint(), device="cpu")


def test_a_limit_that_leaves_too_little_is_named_before_the_refusal(limit, caplog):
    limit(4096 * MIB)
    device.Device("cpu")
    assert "container" not in caplog.text
    limit(1280 * MIB)
    with pytest.raises(ConfigError, match="KV cache of 0 pages"):
        LLM(tiny_checkpoint(), device="cpu")
    assert "This container may take 1.25 GiB, and 1 is kept for the program." in caplog.text
