"""Models that take turns on a device with too little room answer as they do alone, and the books balance."""

import gc
import shutil
import threading
from dataclasses import replace

import pytest
import torch

from book.residency import holdings, room_for, serve, small_pool, take_turns
from book.tiny import tiny_checkpoint
from book.workloads import alone, differences, random_requests
from engine.config import ConfigError
from engine.core import Core
from engine.kvcache.slabs import HostRange, place
from engine.pool import residency, weights
from engine.pool.config import GIB, DeviceEntry, GraphConfig, ModelEntry
from engine.pool.messages import NoRoomError
from engine.pool.residency import DeviceStage, open_device
from engine.requests import Request

pytestmark = pytest.mark.slow
OPTIONS = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 64}


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    """On a card, new slabs hold anything, and unmapped ones nothing. Here both would be zeros, which hide faults."""

    def fill(self, index):
        self.tensor()[index * self.slab_bytes :][: self.slab_bytes] = 0x47
        return True

    monkeypatch.setattr(HostRange, "map", lambda self, index: type(self) is not HostRange or fill(self, index))


@pytest.fixture(scope="module")
def paths():
    return {
        "a": tiny_checkpoint("llama", 1),
        "b": tiny_checkpoint("qwen3", 2, num_hidden_layers=3, intermediate_size=64, tie_word_embeddings=False),
        "c": tiny_checkpoint("qwen2", 3, num_key_value_heads=4, tie_word_embeddings=True, intermediate_size=160),
    }


@pytest.fixture(scope="module")
def work(paths):
    requests, expected = {}, {}
    for seed, (name, path) in enumerate(paths.items()):
        requests[name] = [replace(r, id=name + r.id) for r in random_requests(seed, 6, 512, 128)]
        config = small_pool({name: path}, OPTIONS)
        core = Core(config.engine_args(config.models[0]))
        expected |= alone(core, requests[name])
        core.close()
    return requests, expected


@pytest.fixture
def start(tmp_path):
    stages = []

    def start(config, deploy=True):
        stages.append(stage := DeviceStage(config, "cpu", tmp_path))
        for entry in config.models if deploy else ():
            stage.deploy(entry, wait=True)
        return stage

    yield start
    for stage in stages:
        stage.close()
        assert stage.device.slabs.used == 0
    assert not (tmp_path / "weights").exists()


def present(stage):
    return sorted(name for name in stage.guests if stage.state(name) != "parked")


@pytest.mark.parametrize(
    ("models", "cache", "host_slabs", "prefix_caching"),
    [(1, None, 8, True), (1, 220_000, 8, True), (1, 220_000, 0, True), (1, 220_000, 8, False), (2, 220_000, 8, True)],
)
def test_each_model_answers_as_it_does_alone(start, paths, work, models, cache, host_slabs, prefix_caching):
    options = OPTIONS | {"enable_prefix_caching": prefix_caching}
    stage = start(room_for(small_pool(paths, options, cpu_num_slabs=host_slabs), models, cache))
    (requests, expected), outcomes, slabs, most = work, {}, stage.device.slabs, 0
    for _ in take_turns(stage, requests, outcomes):
        assert sum(map(sum, holdings(stage).values())) == slabs.used <= slabs.capacity
        assert all(holdings(stage)[name][0] == 0 for name in stage.guests if name not in present(stage))
        most = max(most, len(present(stage)))
    assert not differences(outcomes, expected) and most == models
    assert stage.porter.weights.reads == 3
    if models == 1 and cache:
        assert sum(stage.core(name).stats().preemptions for name in paths) > 0


def test_pages_stay_while_there_is_room_and_idle_ones_go_before_weights(start, paths):
    stage = start(room_for(small_pool(dict.fromkeys("abc", paths["a"]), OPTIONS), 2, 200_000))
    serve(stage, {"a": [Request("first", [1] * 100, 2)]})
    serve(stage, {"b": [Request("b", [2], 2)], "c": [Request("c", [3], 2)]})
    assert present(stage) == ["b", "c"] and holdings(stage)["a"][1] > 1
    serve(stage, {"c": [Request(str(n), [n] * 100, 2) for n in range(3)]})
    assert present(stage) == ["b", "c"] and holdings(stage)["a"] == (0, 0)
    assert serve(stage, {"a": [Request("again", [1] * 100, 2)]})["again"].cached_tokens == 96


@pytest.mark.parametrize(
    ("allowance", "victims", "spilled", "staying"),
    [(3, "d", "abc", "abcd"), (2, "d", "ab", "abc"), (0, "d", "a", "abc"), (0, "", "abc", "abcd")],
)
def test_a_victim_goes_rather_than_many_idle_pages_at_once(
    start, paths, monkeypatch, allowance, victims, spilled, staying
):
    stage = start(room_for(small_pool(dict.fromkeys("abcd", paths["a"]), OPTIONS), 4, 400_000))
    serve(stage, {name: [Request(name, [1] * 100, 2)] for name in "abc"})
    slabs, each = stage.house.slabs, stage.guests["a"].idle_slabs
    monkeypatch.setattr(residency, "SPILL_BYTES", allowance * each * slabs.slab_bytes)
    stage.house.clear(wanted := slabs.spare + 3 * each, list(victims))
    assert slabs.spare >= wanted and present(stage) == list(staying)
    assert [name for name in "abc" if not stage.guests[name].idle_slabs] == list(spilled)


def test_a_cache_grows_at_the_expense_of_victims_but_not_to_keep_idle_pages(start, paths):
    stage = start(room_for(small_pool(dict.fromkeys("ab", paths["a"]), OPTIONS), 2, 100_000))
    for n in range(8):
        serve(stage, {"a": [Request(str(n), [n] * 100, 2)]})
    assert present(stage) == ["a", "b"]
    serve(stage, {"a": [Request(str(n), [n + 10] * 100, 20) for n in range(6)]}, steps=100)
    assert present(stage) == ["a"] and stage.core("a").stats().preemptions == 0


def test_a_fetch_that_cannot_succeed_parks_no_one(start, paths):
    stage = start(room_for(small_pool(paths, OPTIONS)))
    before = holdings(stage)
    assert not stage.fetch("a", []) and not stage.fetch("a", ["b"]) and holdings(stage) == before
    assert stage.load_seconds("c") > 0


def test_a_step_in_flight_survives_parking(start, paths, work):
    stage, request = start(room_for(small_pool(paths, OPTIONS))), Request("r", [1, 2, 3], 1)
    expected = serve(stage, {"c": [request]})["r"].tokens
    stage.core("c").add(request)
    assert stage.run("c", []) == [] and stage.fetch("a", ["c"])
    assert [update.tokens for update in stage.settle("c")] == [expected]


def test_a_feature_s_arena_is_found_and_kept_unless_it_is_scratch(start, paths):
    stage, made = start(room_for(small_pool(paths, OPTIONS))), {}

    def feature(plan):
        for name in {"kept", "scratch"} - made.keys():
            arena, placed = place(stage.device.slabs, {"x": torch.empty(100, device="meta")}, name)
            arena.scratch, made[name] = name == "scratch", (arena, placed["x"].fill_(7))

    stage.core("c").loop.runner.before.append(feature)
    serve(stage, {"c": [Request("c", [1], 1)]})
    serve(stage, {"a": [Request("a", [1], 1)]})
    assert [arena.mapped for arena, _ in made.values()] == [0, 0]
    assert stage.fetch("c", ["a"]) and (made["kept"][1] == 7).all() and (made["scratch"][1] == 0).all()


def test_memory_and_utilization_decide_how_many_stay(start, paths):
    tight = room_for(small_pool(paths, OPTIONS, memory_utilization=0.25))
    assert len(present(start(tight))) == 1
    assert len(present(start(tight.with_server(memory_utilization=1.0)))) == 3
    assert len(present(start(replace(tight, devices=(DeviceEntry("cpu", 4 * tight.devices[0].memory),))))) == 3


@pytest.mark.parametrize("devices", [(), (DeviceEntry("cpu", weights.machine_memory() / GIB),)])
def test_engines_that_share_a_device_leave_a_tenth_of_it(paths, devices):
    _, slabs, _ = open_device(replace(small_pool(paths), devices=devices), "cpu", sharing=2)
    assert slabs.limit == pytest.approx(0.45 * weights.machine_memory())


def test_every_model_gets_the_cache_that_it_would_have_alone(start, paths):
    stage = start(room_for(small_pool(dict.fromkeys("abc", paths["a"]), OPTIONS)))
    assert len({stage.core(name).stats().pages_total for name in "abc"}) == 1
    assert stage.porter.weights.reads == 1
    assert len({stage.core(name).weights.range.tensor().data_ptr() for name in "abc"}) == 3


def test_a_pinned_model_stays_and_must_leave_room_for_the_others(start, paths):
    config = room_for(small_pool(dict.fromkeys("abc", paths["a"]), OPTIONS), 2, 100_000)
    stage, (a, b, c) = start(config, deploy=False), config.models
    for entry in (replace(a, pinned=True), b, c):
        stage.deploy(entry, wait=True)
    serve(stage, {name: [Request(name, [1] * 100, 20)] for name in "bc"})
    assert "a" in present(stage)
    with pytest.raises(NoRoomError, match="pin fewer"):
        stage.deploy(replace(a, name="d", pinned=True), wait=True)


def test_a_failed_deploy_leaves_the_rest_as_it_was(start, paths, work, tmp_path):
    stage = start(room_for(small_pool(paths, OPTIONS)))
    broken = shutil.copytree(paths["a"], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    before, capacity = holdings(stage), stage.device.slabs.capacity
    with pytest.raises(ConfigError, match="damaged"):
        stage.deploy(ModelEntry("x", str(broken), options=OPTIONS), wait=True)
    with pytest.raises(NoRoomError, match="memory_utilization"):
        stage.deploy(ModelEntry("x", tiny_checkpoint(num_hidden_layers=12), options=OPTIONS), wait=True)
    assert holdings(stage) == before and stage.porter.weights.reads == 3
    with pytest.raises(ConfigError, match="kv_cache_memory_bytes"):  # this one fails late, with its arenas made
        stage.deploy(ModelEntry("x", paths["a"], options=OPTIONS | {"kv_cache_memory_bytes": GIB}), wait=True)
    gc.collect()
    assert sum(map(sum, holdings(stage).values())) == stage.device.slabs.used
    assert stage.device.slabs.capacity == capacity and not differences(serve(stage, work[0]), work[1])


def test_the_others_are_served_while_a_model_is_read(start, paths, monkeypatch):
    config, go, load = small_pool(paths, OPTIONS), threading.Event(), weights.load_model
    stage = start(config, deploy=False)
    stage.deploy(config.models[0], wait=True)
    monkeypatch.setattr(weights, "load_model", lambda *args: go.wait(60) and load(*args))
    assert stage.deploy(config.models[1]) is None
    assert len(serve(stage, {"a": [Request("r", [1], 5)]})["r"].tokens) == 5 and stage.deploy(config.models[1]) is None
    go.set()
    assert stage.deploy(config.models[1], wait=True).context == 128
    stage.undeploy("b")
    assert stage.device.slabs.used == sum(holdings(stage)["a"])


def test_weights_that_overflow_the_host_are_read_again(start, paths, work):
    stage = start(room_for(small_pool(paths, OPTIONS, model_cache_size_gb=1e6 / GIB)))
    assert not differences(serve(stage, work[0], steps=20), work[1]) and stage.porter.weights.reads > 3


def test_a_checkpoint_that_has_gone_fails_only_its_own_requests(start, paths, work, tmp_path):
    gone = shutil.copytree(paths["a"], tmp_path / "gone")
    stage = start(room_for(small_pool({"a": str(gone), "b": paths["b"]}, OPTIONS, model_cache_size_gb=1e6 / GIB)))
    (gone / "model.safetensors").unlink()
    outcomes = serve(stage, {"a": [Request("lost", [1], 5)], "b": work[0]["b"]}, steps=1)
    assert "cannot be loaded" in outcomes["lost"].error
    assert not differences(outcomes, {request.id: work[1][request.id] for request in work[0]["b"]})


def test_dummy_weights_need_no_checkpoint_and_follow_the_seed(start, paths, tmp_path):
    (folder := tmp_path / "config").mkdir()
    shutil.copy(f"{paths['a']}/config.json", folder)
    config = small_pool(dict.fromkeys("ab", str(folder)), OPTIONS, dummy_weights=True)
    config = replace(config, models=(*config.models, ModelEntry("c", str(folder), id=2, options=OPTIONS | {"seed": 1})))
    stage, request = start(config), Request("r", [1, 2, 3], 8, logprobs=0)
    a, b, c = (serve(stage, {name: [request]}) for name in "abc")
    single = Core(config.engine_args(config.models[0]))
    assert a == b == alone(single, [request]) and differences(c, a) and stage.porter.weights.reads == 2
    with pytest.raises(ConfigError, match="model.safetensors"):
        start(config.with_server(dummy_weights=False))


def test_the_host_slab_keys_bound_the_tier(start, paths, work):
    stage = start(room_for(small_pool(paths, OPTIONS, cpu_num_slabs=2, cpu_slab_size_bytes=1 << 16), 1, 220_000))
    assert stage.porter.tier.used_bytes == 0
    assert not differences(serve(stage, work[0]), work[1]) and stage.porter.tier.used_bytes == 2 << 16


def test_each_model_lies_in_a_region_of_its_own(start, paths):
    graphs = GraphConfig(base_address=1 << 41, region_size_bytes=8 << 20, scratch_size_bytes=4 << 20)
    config = replace(small_pool(paths, OPTIONS, cuda_graph=graphs), devices=(DeviceEntry("cpu", 0.05),))
    stage = start(config)
    regions = [guest.region for guest in stage.guests.values()]
    assert [region.start - (1 << 41) for region in regions] == [0, 8 << 20, 16 << 20]
    assert all(4 << 20 < region.taken <= 8 << 20 for region in regions)  # the cache takes what the region leaves
    with pytest.raises(ConfigError, match="region_size_bytes"):
        stage.deploy(ModelEntry("x", tiny_checkpoint(num_hidden_layers=50), options=OPTIONS), wait=True)
