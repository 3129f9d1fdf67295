"""The host's weight cache: sharing between engines, its limits, and what is left after a failure."""

import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from book.tiny import tiny_checkpoint
from engine.config import ConfigError, EngineArgs, load_model_config
from engine.device import Device
from engine.model.layers import Kit
from engine.ops.reference import TorchOps
from engine.pool import weights
from engine.pool.messages import NoRoomError
from engine.pool.weights import Lane, Lease, WeightCache, cache_limit, find_source, lay_out, machine_memory

DEVICE = Device("cpu")


def source_of(path, **options):
    args = EngineArgs(path, **options)
    return find_source(args, Kit(load_model_config(args), TorchOps()), torch.float32, DEVICE)


@pytest.fixture(scope="module")
def sources():
    return [source_of(tiny_checkpoint(seed=seed)) for seed in range(2)]


@pytest.fixture
def engine(tmp_path):
    caches = []
    yield lambda limit=0: caches.append(WeightCache(tmp_path / "weights", limit, Lane(DEVICE))) or caches[-1]
    for cache in caches:
        cache.close()
    assert not (tmp_path / "weights").exists()


def soon(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)


def images(cache):
    return sorted(path.name for path in cache.folder.iterdir() if path.name != "lock")


def test_engines_that_ask_at_once_read_once_and_share_the_memory(engine, sources):
    caches = [engine() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda cache: cache.get(sources[0]), caches)
    assert sum(cache.reads for cache in caches) == 1
    first.data[0] += 1
    assert all(torch.equal(first.data, other.data) for other in others)


@pytest.mark.parametrize("differs", [False, True])
def test_a_second_engine_opens_no_weights_even_to_learn_about_the_head(engine, monkeypatch, differs):
    path = tiny_checkpoint(tie_word_embeddings=not differs)
    source = source_of(path, hf_overrides={"tie_word_embeddings": True})
    engine().get(source)
    monkeypatch.setattr("engine.model.loader.safe_open", None)
    image = engine().get(source_of(path, hf_overrides={"tie_word_embeddings": True}, max_model_len=32))
    model, _ = lay_out(image, source.args, source.kit, DEVICE.slabs, torch.float32, 32)
    assert (model.head is not None) == differs


def test_an_evicted_image_stays_good_for_its_holder_and_an_idle_engine_lets_go(engine, sources):
    one, other = (engine(int(1.5 * sources[0].size)) for _ in range(2))
    held = one.get(sources[0])
    before = held.data.clone()
    other.get(sources[1])
    assert len(images(one)) == 1 and soon(lambda: not one.images) and torch.equal(held.data, before)
    assert torch.equal(one.get(sources[0]).data, before) and one.reads == 2


def test_the_default_limit_follows_the_machine():
    assert machine_memory() / 2 < cache_limit(0) < machine_memory() and cache_limit(123) == 123


def test_a_small_shared_memory_evicts_and_one_too_small_is_explained(engine, sources, monkeypatch):
    cache, total = engine(), int(1.5 * sources[0].size)

    def usage(folder):
        return SimpleNamespace(free=total - sum(path.stat().st_size for path in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for source in sources:
        cache.get(source)
    assert images(cache) == [f"{sources[1].key}.untied"]
    with pytest.raises(NoRoomError, match="--shm-size"):
        cache.get(source_of(tiny_checkpoint(num_hidden_layers=8)))
    assert images(cache) == [f"{sources[1].key}.untied"]


def test_space_that_runs_out_late_is_an_error_and_leaves_no_file(engine, sources, monkeypatch):
    def full(file, size):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = engine()
    monkeypatch.setattr(weights, "claim_space", full)
    with pytest.raises(NoRoomError, match="No space left.*--shm-size"):
        cache.get(sources[0])
    assert images(cache) == []


@pytest.mark.parametrize("macos", [False, True])
def test_space_is_really_claimed(tmp_path, monkeypatch, macos):
    if macos:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    weights.FileRange(tmp_path / "file", size := (1 << 24) + 5)
    assert (stat := (tmp_path / "file").stat()).st_size == size <= stat.st_blocks * 512


def test_files_that_changed_since_the_deploy_are_refused(engine):
    source = source_of(path := tiny_checkpoint())
    shutil.copy(Path(tiny_checkpoint(seed=5), "model.safetensors"), path)
    with pytest.raises(ConfigError, match="have changed"):
        engine().get(source)


@pytest.mark.slow
def test_nothing_is_left_when_every_holder_is_killed(tmp_path):
    code = "import sys, pathlib; from engine.pool.weights import Lease; held = Lease(pathlib.Path(sys.argv[1]))"
    command = [sys.executable, "-c", code + "; print(flush=True); input()", tmp_path / "node"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as holder:
        holder.stdout.readline()
        (tmp_path / "node" / "part").write_text("half an image")
        os.killpg(holder.pid, 9)
    assert soon(lambda: not (tmp_path / "node").exists())


def test_a_folder_that_is_leased_again_is_not_swept_for_its_last_life(tmp_path):
    for _ in range(5):
        Lease(tmp_path / "node").close()
    lease = Lease(tmp_path / "node")
    time.sleep(0.3)
    assert lease.folder.is_dir()
    lease.close()
