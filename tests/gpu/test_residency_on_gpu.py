"""Switches on a real card: copies on their own streams, slabs that are unmapped, graphs that outlive them."""

import gc
import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory

import pytest
import torch

from book.residency import room_for, serve, small_pool, take_turns
from book.tiny import tiny_checkpoint
from book.workloads import alone, differences, random_requests
from engine.core import Core
from engine.pool.config import GraphConfig
from engine.pool.residency import DeviceStage
from engine.requests import Request

OPTIONS = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 64}


@pytest.fixture(scope="module")
def paths():
    """Three models of one shape, so that kernels are compiled once. A wrong weight shows in the tokens."""
    return {name: tiny_checkpoint("llama", seed) for seed, name in enumerate("abc")}


@contextmanager
def deployed(config):
    with TemporaryDirectory(dir="/dev/shm") as folder, closing(DeviceStage(config, "cuda:0", folder)) as stage:
        for entry in config.models:
            stage.deploy(entry, wait=True)
        yield stage


def in_use(stage):
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return -torch.cuda.mem_get_info()[0] - stage.device.slabs.used * stage.device.slabs.slab_bytes


@pytest.mark.parametrize(("models", "host"), [(1, 0), (2, 0), (2, 0.001)], ids=["one", "two", "one on the host"])
def test_each_model_answers_as_it_does_alone(paths, models, host):
    config = room_for(small_pool(paths, OPTIONS, device="cuda:0", model_cache_size_gb=host), models, cache=1)
    requests, expected, outcomes = {}, {}, {}
    for seed, entry in enumerate(config.models):
        requests[entry.name] = [replace(r, id=entry.name + r.id) for r in random_requests(seed, 10, 512, 128)]
        with closing(Core(replace(config.engine_args(entry), enforce_eager=True))) as core:
            expected |= alone(core, requests[entry.name])
    with deployed(config) as stage:
        for _ in take_turns(stage, requests, outcomes):
            assert sum(stage.state(name) != "parked" for name in paths) <= models
        cache = stage.porter.weights
        assert (cache.reads > 3) == bool(host) and cache.get(stage.guests["a"].source).data.is_pinned()
    assert not differences(outcomes, expected) and stage.device.slabs.used == 0


def test_a_hundred_switches_keep_the_graphs_the_outputs_and_the_memory(paths):
    with deployed(room_for(small_pool(paths, OPTIONS, device="cuda:0"), 1, cache=1)) as stage:

        def round_of_switches():
            outcomes = serve(stage, {name: [Request(name, [5] * 9, 6, temperature=1.0)] for name in paths}, steps=2)
            graphs = [dict(stage.core(name).loop.runner.graphs.recorded) for name in paths]
            return outcomes, graphs

        first, before = round_of_switches(), in_use(stage)
        assert all(first[1]) and len({tuple(outcome.tokens) for outcome in first[0].values()}) == 3
        for _ in range(12):  # of nine switches each
            assert round_of_switches() == first
        assert in_use(stage) - before <= 2 << 20


def test_the_graph_keys_decide_what_is_recorded_and_where_a_model_lies(paths):
    graphs = GraphConfig(batch_sizes=(3,), seq_len_buckets=(40,), base_address=0x500000000000)
    with deployed(small_pool(paths, OPTIONS, device="cuda:0", cuda_graph=graphs)) as stage:
        starts = [stage.core(name).weights.range.tensor().data_ptr() for name in paths]
        assert starts == [graphs.base_address + n * graphs.region_size_bytes for n in range(3)]
        recorded = stage.core("b").loop.runner.graphs.recorded
        assert {key.tokens for key in recorded if isinstance(key, tuple)} == {3, 64} and 3 in recorded
        before = dict(recorded)
        serve(stage, {"b": [Request(str(n), [n] * 13, 5) for n in range(3)]})
        assert recorded == before


def test_dummy_weights_are_those_of_a_single_engine(paths):
    config = small_pool({"a": paths["a"]}, OPTIONS, device="cuda:0", dummy_weights=True)
    request = Request("r", [1, 2, 3], 8, logprobs=0)
    with deployed(config) as stage, closing(Core(config.engine_args(config.models[0]))) as core:
        assert not differences(serve(stage, {"a": [request]}), alone(core, [request]))


ENGINE = """
import json, sys, tempfile
from book.residency import serve, small_pool
from book.workloads import random_requests
from engine.pool.config import GraphConfig
from engine.pool.residency import DeviceStage
from engine.requests import Request

path, mode, archive = sys.argv[1:]
options = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 16, "max_num_batched_tokens": 1536}
config = small_pool({"a": path}, options, device="cuda:0", cuda_graph=GraphConfig(mode, archive))
stage = DeviceStage(config, "cuda:0", (folder := tempfile.TemporaryDirectory(dir="/dev/shm")).name)
stage.deploy(config.models[0], wait=True)
at_start = len(stage.porter.archive.kernels.used)
requests = [Request(f"long{n}", [n] * 99, 9) for n in range(15)] + random_requests(0, 20, 512, 128)
outcomes = serve(stage, {"a": requests})
outcomes |= serve(stage, {"a": [Request("letters", [1], 4, grammar="start: /[a-z]{99}/")]})
kernels = stage.porter.archive.kernels
late = [sorted(files)[0] for files in list(kernels.used.values())[at_start:]]
tokens = {name: outcome.error or outcome.tokens for name, outcome in outcomes.items()}
print(json.dumps({"tokens": tokens, "compiled": list(kernels.compiled.values()), "late": late}))
stage.close()
"""


def test_a_fresh_process_in_load_mode_compiles_nothing_and_gives_the_same_tokens(paths, tmp_path):
    def run(mode, archive, **environment):
        command = [sys.executable, "-c", ENGINE, paths["a"], mode, archive]
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    (tmp_path / "made").mkdir()
    saved = run("save", tmp_path / "made")
    assert not saved["late"], "a request needed a kernel that the rehearsal did not load"
    assert all(isinstance(tokens, list) for tokens in saved["tokens"].values()), saved["tokens"]
    moved, empty = (tmp_path / "made").rename(tmp_path / "moved"), tmp_path / "empty"
    loaded = run("load", moved, TRITON_CACHE_DIR=str(empty), CC="/bin/false")
    assert loaded == saved | {"compiled": []} and not [path for path in empty.rglob("*") if path.is_file()]
