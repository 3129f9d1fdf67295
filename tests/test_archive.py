"""Each key of `server.cuda_graph`, as far as a CPU can show it. The addresses are in test_residency.py."""

import errno
import json
import os
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from book.residency import serve, small_pool
from book.tiny import tiny_checkpoint
from engine.config import ConfigError, EngineArgs
from engine.core import Core
from engine.device import Device
from engine.pool.archive import Archive
from engine.pool.config import GraphConfig
from engine.pool.residency import DeviceStage
from engine.requests import Request
from engine.runner.graphs import Graphs
from engine.runner.rows import Shape

NAME = "org/model"


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint()


@pytest.fixture
def start(model, tmp_path):
    def start(mode, path=model, options=None, meanwhile=lambda: None, archive="archive", **keys):
        config = small_pool({NAME: path}, options, cuda_graph=GraphConfig(mode, str(tmp_path / archive), **keys))
        with closing(DeviceStage(config, "cpu", tmp_path)) as stage:
            if mode == "save":
                meanwhile()
            try:
                limits = stage.deploy(config.models[0], wait=True)
            except ConfigError as error:
                error.reads = stage.porter.weights.reads
                raise
            if mode != "save":
                meanwhile()
            return limits, serve(stage, {NAME: [Request("r", [1, 2, 3], 4)]})["r"].tokens

    return start


def test_only_save_writes_and_load_needs_what_it_wrote(start, tmp_path):
    plain = start("off")
    assert not (tmp_path / "archive").exists()
    with pytest.raises(ConfigError, match="cannot be read.*archive_dir.*mode: save"):
        start("load")
    assert start("save") == start("load") == plain
    assert [path.name for path in (tmp_path / "archive").iterdir()] == ["org%2Fmodel.json"]


@pytest.mark.parametrize(
    ("change", "message", "reads"),
    [
        ({"base_address": 1 << 42}, f"base_address was {0x400000000000} and is now {1 << 42}", 0),
        ({"region_size_bytes": 1 << 36}, "region_size_bytes was", 0),
        ({"scratch_size_bytes": 1 << 30}, "scratch_size_bytes was", 0),
        ({"options": {"dtype": "bfloat16"}}, "dtype was 'torch.float32' and is now 'torch.bfloat16'", 0),
        ({"options": {"hf_overrides": {"num_hidden_layers": 3}}}, "layers was 2 and is now 3", 0),
        ({"options": {"max_num_seqs": 3}}, "max_num_seqs was 64 and is now 3", 1),
    ],
)
def test_a_difference_is_named_even_without_strict(start, change, message, reads):
    start("save")
    with pytest.raises(ConfigError, match=message) as refusal:
        start("load", strict=False, **change)
    assert refusal.value.reads == reads


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: {"format": 2}, "format 2, and this version reads only 1"),
        (lambda manifest: [], "cannot be read"),
        (lambda manifest: manifest | {"files": 3}, "cannot be read"),
        (lambda manifest: manifest | {"facts": manifest["facts"] | {"torch version": "1.0"}}, "torch version was '1"),
        (lambda manifest: manifest | {"facts": manifest["facts"] | {"offset of norm.weight": 1}}, "norm.weight was 1"),
    ],
)
def test_a_manifest_from_elsewhere_is_refused(start, tmp_path, edit, message):
    start("save")
    (path,) = (tmp_path / "archive").iterdir()
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    with pytest.raises(ConfigError, match=message):
        start("load")


def test_a_manifest_that_passed_through_windows_still_loads(start, tmp_path):
    saved = start("save")
    (path,) = (tmp_path / "archive").iterdir()
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert start("load") == saved


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Asks for a kernel as Triton's `compile` does, and notes whether it had to be made."""
    cache = pytest.importorskip("triton.runtime.cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    made = []

    def need(key="aa", code=b"machine code"):
        manager = cache.get_cache_manager(key)
        if not (group := manager.get_group("kernel.json") or {}).get("kernel.json"):
            made.append(key)
            group = {name: manager.put(code, name) for name in ("kernel.cubin", "kernel.json")}
            manager.put_group("kernel.json", group)
        if not manager.get_file("launcher.so"):
            manager.put(code, "launcher.so")
        with open(group["kernel.cubin"], "rb") as file:
            assert file.read() == code

    yield need, made
    assert type(cache.get_cache_manager("aa")) is cache.FileCacheManager


@pytest.mark.parametrize("warm", [False, True])
def test_a_moved_archive_supplies_the_kernels_on_a_machine_with_no_cache(start, compiler, tmp_path, warm):
    need, made = compiler
    if warm:
        need()
    start("save", meanwhile=need)
    shutil.rmtree(tmp_path / "triton")
    (tmp_path / "archive").rename(tmp_path / "moved")
    start("load", meanwhile=need, archive="moved")
    assert made == ["aa"] and not [path for path in (tmp_path / "triton").rglob("*") if path.is_file()]
    next((tmp_path / "moved").glob("kernels/*/*.cubin")).write_bytes(b"machine cod")
    with pytest.raises(ConfigError, match="kernel.cubin is missing or damaged"):
        start("load", archive="moved")


def test_strict_makes_compiling_an_error_and_otherwise_it_is_a_warning(start, compiler, caplog):
    need, _ = compiler
    start("save", meanwhile=need)
    with pytest.raises(ConfigError, match="not in the archive.*strict"):
        start("load", meanwhile=lambda: need("bb"))
    start("load", meanwhile=lambda: need("bb"), strict=False)
    assert caplog.text.count("has to be compiled") == 1


@pytest.mark.parametrize("room", [0, 3])
def test_a_full_disk_loses_no_earlier_archive(start, compiler, monkeypatch, tmp_path, room):
    (need, made), written = compiler, []
    saved = start("save", meanwhile=need)

    def fsync(file):
        if len(written) >= room:
            os.ftruncate(file, 1)
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(file)

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="No space left.*unharmed"):
        patch.setattr(os, "fsync", fsync)
        start("save", options={"max_num_seqs": 3}, meanwhile=lambda: need("bb", b"newer"))
    shutil.rmtree(tmp_path / "triton")
    assert start("load", meanwhile=need) == saved and made == ["aa", "bb"]
    assert not list((tmp_path / "archive").rglob("*.part"))


def test_scratch_lowers_an_open_budget_and_refuses_a_chosen_one(start):
    assert start("off")[0].budget == 512 and start("off", scratch_size_bytes=2 << 20)[0].budget == 64
    with pytest.raises(ConfigError, match="scratch_size_bytes"):
        start("off", options={"max_num_batched_tokens": 512}, scratch_size_bytes=2 << 20)


def test_batch_sizes_and_buckets_decide_what_is_recorded_and_twins_rehearse_once(model, monkeypatch):
    rehearsed = []
    monkeypatch.setattr(Graphs, "rehearse", lambda self, work: rehearsed.append(work))
    monkeypatch.setattr(Graphs, "capture", lambda self, key, work: self.recorded.update({key: None}))
    monkeypatch.setattr("engine.runner.runner.Passes.forward", lambda self, shape, **_: rehearsed.append(shape))
    args, device, pretend = EngineArgs(model, max_num_seqs=8), Device("cpu"), Device("cpu")
    device.lazy_graphs = pretend.is_gpu = True
    archive = Archive(GraphConfig(batch_sizes=(3, 100), seq_len_buckets=(50, 300)), pretend)
    for seed in range(2):
        rehearsed.clear()
        with closing(Core(replace(args, seed=seed), device)) as core, torch.inference_mode():
            runner = core.loop.runner
            runner.model.ops.capturable = True
            runner.warm_up(record=True)
            archive.prepare(NAME, core)
            assert {key.tokens for key in runner.graphs.recorded if isinstance(key, Shape)} == {3, 64, 384}
            assert {key for key in runner.graphs.recorded if isinstance(key, int)} == {3, 8}
            lengths = {step.tokens for step in rehearsed if isinstance(step, Shape)}
            assert not rehearsed if seed else lengths >= {50, 300}
            runner.graphs.run(1, lambda: None)  # the first step of another size records its own
            assert 1 in runner.graphs.recorded
