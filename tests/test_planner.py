"""Profiles, the keys that feed them, and the planner."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from book.catalogue import write_llama
from engine.config import ConfigError
from engine.pool.config import GIB, DeviceEntry, ModelEntry, PoolConfig, ServerConfig
from engine.pool.planner import Call, plan, seats_for, simulate, sparse_trace
from engine.pool.profiles import FORMAT, ProfileFile, find_profile, profile_folder, read_profile, save_profile
from engine.pool.simulated import SimulatedStage
from engine.pool.turns import Profile
from engine.pool.worker import Worker

CARD = "NVIDIA H100 80GB HBM3"
SLOW = Profile(((1, 0.04), (1001, 0.14)), 0.0, 0.0, 0.3, weight_bytes=16 * 10**9, token_bytes=10**5)


@pytest.fixture
def pool(tmp_path):
    llama = write_llama(tmp_path)

    def make(names="A", devices=(), server=None, **keys):
        models = tuple(ModelEntry(name, llama, **keys) for name in names)
        return PoolConfig(ServerConfig(**server or {}), models, devices, profiles=str(tmp_path / "profiles"))

    return make


def store(config, *parts, profile=SLOW):
    return save_profile(Path(config.profiles, *parts), ProfileFile(FORMAT, "m", CARD, {}, profile))


def found(config):
    return find_profile(config, CARD, config.models[0])


def test_params_stands_for_the_checkpoints_count(pool):
    usual, doubled = found(pool()), found(pool(params=2 * 8.03e9 / 2**30))
    assert usual.weight_bytes == pytest.approx(16.06e9, rel=0.001)
    assert doubled.weight_bytes == pytest.approx(32.12e9, rel=0.001)
    assert doubled.step(1) == pytest.approx(2 * usual.step(1), rel=0.001)
    assert doubled.load_seconds == pytest.approx(2 * usual.load_seconds, rel=0.001)


def test_a_quantized_model_is_planned_at_its_own_size(pool):
    usual, narrow = found(pool()), found(pool(options={"quantization": "fp8"}))
    ends = 2 * 128256 * 4096  # the embedding and the head stay in 16 bits
    assert narrow.weight_bytes == pytest.approx(8.03e9 + ends, rel=0.002)
    assert narrow.load_seconds / usual.load_seconds == pytest.approx(narrow.weight_bytes / usual.weight_bytes)


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_so_is_a_checkpoint_that_came_quantized(pool, key):
    path = Path((config := pool()).models[0].path, "config.json")
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: settings | {"format": "float-quantized"}}))
    assert found(config).weight_bytes == pytest.approx(8.03e9 + 2 * 128256 * 4096, rel=0.002)


def test_bandwidth_sets_the_load_time_of_the_device_that_it_names(pool):
    devices = (DeviceEntry("A100", 80, bandwidth=1), DeviceEntry("H100", 80, bandwidth=10))
    assert found(pool(devices=devices)).load_seconds == pytest.approx(16.06e9 / (10 * GIB), rel=0.001)
    assert found(pool(devices=devices[:1])) == found(pool())


def test_a_models_folder_is_its_names_last_part_or_its_profile_key(pool):
    store(pool(), "base", "H100")
    assert found(pool(["acme/base"])) == found(pool(["tuned"], profile="base")) == SLOW != found(pool(["tuned"]))


def test_a_devices_folder_is_its_alias_or_shares_its_words(pool):
    config = pool()
    store(config, "A", "H10", profile=replace(SLOW, drag=1))
    store(config, "A", "lab", profile=replace(SLOW, drag=2))
    assert found(config).drag == 0 and found(config) != SLOW
    assert found(pool(devices=(DeviceEntry("H100", 80, profile="lab"),))).drag == 2
    assert save_profile(profile_folder(config, CARD, config.models[0]), ProfileFile(FORMAT, "A", CARD, {}, SLOW))
    assert found(config) == find_profile(config, "H100", config.models[0]) == SLOW


def test_a_worker_finds_its_profiles(pool):
    store(config := pool(), "A", "simulated")
    assert Worker(SimulatedStage(lambda entry: SLOW, 1e11), config).doorman.profiles(config.models[0]) == SLOW


def test_a_profile_as_an_editor_saves_it_is_the_same(pool):
    path = store(pool(), "A", "H100")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_profile(path) == SLOW


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "format is 2"),
        ('"load_seconds": 0.3', '"load_seconds": "fast"', "load_seconds"),
        ('"load_seconds": 0.3', '"load_seconds": 0', "above 0"),
        ('"drag": 0.0', '"drag": -1', "below 0"),
        ('"drag"', '"darg"', "darg"),
        ("0.14", "0.01", "never fall"),
        ("1001", "1", "rising"),
        ("}", "", "Cannot read"),
    ],
)
def test_a_bad_profile_names_the_file_and_the_cause(pool, old, new, cause):
    path = store(pool(), "A", "H100")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=cause) as error:
        found(pool())
    assert str(path) in str(error.value)


@pytest.mark.parametrize(("memory", "share", "loads"), [(80, 0.775, False), (40, 0.775, True), (80, 0.4, True)])
def test_the_devices_memory_and_its_share_decide_what_stays(pool, memory, share, loads):
    config = pool("ABC", (DeviceEntry("H100", memory),), {"memory_utilization": share})
    outcome = simulate(config, [Call(0, model, 10, 10) for model in "ABC"])
    assert any(event["kind"] == "load" for event in outcome.events) == loads


def test_a_model_that_does_not_fit_fails_and_says_why(pool):
    sizing = plan(pool(params=70), rate=1, seconds=5)
    assert sizing.gpus is None and "bytes more than the device has" in sizing.describe()


def test_an_unknown_device_needs_an_entry_and_measurements(pool):
    with pytest.raises(ConfigError, match="Add it to `devices`"):
        plan(pool(), device="A100")
    config = pool(devices=(DeviceEntry("A100", 40),))
    with pytest.raises(ConfigError, match="Run `engine profile`"):
        plan(config, device="A100")
    store(config, "A", "A100")
    assert plan(config, device="A100", rate=1, seconds=5).gpus == 1


def test_the_plan_is_the_fewest_that_pass(pool, tmp_path):
    store(config := pool("ABCDEF", profile="slow", ttft=1), "slow", "H100")
    sizing = plan(config, rate=0.3, seconds=40, output=(50, 100))
    assert 1 < sizing.gpus < 6 and sizing.tried[sizing.gpus] >= 0.9 > sizing.tried[sizing.gpus - 1]
    assert plan(config, rate=0, rates={"A": 0.3}, seconds=40, output=(50, 100)).gpus == 1
    sizing.save(tmp_path / "plan.json")
    sizing.plot(tmp_path / "plan.svg")
    assert json.loads((tmp_path / "plan.json").read_text())["gpus"] == sizing.gpus
    assert "Simulation" in (tmp_path / "plan.svg").read_text()


def test_a_split_keeps_its_proportion_and_serves_everything(pool):
    config = pool("AB", server={"num_prefill_engines": 1, "num_decode_engines": 3, "decode_work_stealing": True})
    assert [[seat.role for seat in seats_for(config, gpus)].count("prefill") for gpus in (2, None, 8)] == [1, 1, 2]
    outcome = simulate(config, sparse_trace({"A": 1, "B": 1}, seconds=5, output=(20, 50)))
    assert (outcome.attainment, outcome.failed) == (1, 0)


def test_a_failed_request_counts_as_late(pool):
    outcome = simulate(pool(max_model_len=100), [Call(0, "A", 10, 10), Call(0, "A", 90, 30)])
    assert (outcome.attainment, outcome.failed) == (0.25, 1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"rate": 0}, "above 0"),
        ({"rate": float("nan")}, "above 0"),
        ({"rates": {"AA": 1}}, "Did you mean 'A'"),
        ({"target": 90}, "at most 1"),
        ({"output": (400, 100)}, "smaller first"),
        ({"rate": 1e-9}, "no request"),
    ],
)
def test_a_bad_question_is_refused(pool, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        plan(pool(), **keys)
