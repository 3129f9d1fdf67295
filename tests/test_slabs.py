"""Arenas keep their addresses and their pool's count, on a CPU and against a stand-in for CUDA's driver."""

import subprocess
import sys
from random import Random
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import torch

from engine.config import ConfigError
from engine.device import Device
from engine.kvcache.slabs import Arena, SlabPool, place
from engine.pool.parking import Region, SharedSlabs

SLAB = 1 << 16
OUT_OF_MEMORY = 2


def cpu_pool(slabs):
    return SlabPool(torch.device("cpu"), slabs * SLAB, SLAB)


@pytest.mark.parametrize("seed", range(3))
def test_arenas_keep_their_contents_and_never_overdraw_the_pool(seed):
    rng, pool = Random(seed), cpu_pool(12)
    arenas = [Arena(pool, 8 * SLAB) for _ in range(3)]
    views = [arena.view((8, SLAB), torch.uint8) for arena in arenas]
    for _ in range(100):
        which, size = rng.randrange(3), rng.randint(0, 9 * SLAB)
        arena, needed = arenas[which], -(-size // SLAB)
        before, free = arena.mapped, pool.capacity - pool.used
        if rng.random() < 0.6:
            assert arena.grow(size) == SLAB * max(before, min(needed, 8, before + free))
            views[which][before : arena.mapped] = which + 1
        else:
            arena.shrink(size)
            assert arena.mapped == min(before, needed)
        assert pool.used == sum(each.mapped for each in arenas) <= 12
        for mark, each in enumerate(arenas, 1):
            assert (each.view((8, SLAB), torch.uint8)[: each.mapped] == mark).all()


def test_placed_tensors_are_aligned_and_apart():
    kinds = [((3,), torch.uint8), ((100, 333), torch.bfloat16), ((7, 5), torch.float32), ((1,), torch.int64)]
    wanted = {str(i): torch.empty(shape, dtype=dtype, device="meta") for i, (shape, dtype) in enumerate(kinds)}
    arena, placed = place(cpu_pool(4), wanted, "a test")
    for mark, tensor in enumerate(placed.values()):
        tensor.fill_(mark)
    assert [(tensor.shape, tensor.dtype) for tensor in placed.values()] == kinds and arena.mapped == 2
    assert all(tensor.data_ptr() % 256 == 0 and (tensor == mark).all() for mark, tensor in enumerate(placed.values()))


@pytest.mark.parametrize("size", [4 * SLAB + 1, 1 << 60])
def test_what_does_not_fit_is_refused_and_takes_nothing(size):
    pool = cpu_pool(4)
    with pytest.raises(ConfigError, match="no room for the weights.*gpu_memory_utilization"):
        place(pool, {"weights": torch.empty(size, dtype=torch.uint8, device="meta")}, "the weights")
    assert pool.used == 0


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ConfigError, match="no device 'cuda:99'.*cpu"):
        Device("cuda:99")


@pytest.fixture
def card(monkeypatch):
    """A driver with memory for three slabs, and a pool that believes in ten."""
    driver = MagicMock()
    driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY = OUT_OF_MEMORY
    driver.cuMemAddressReserve.return_value = (0, 1 << 40)
    driver.cuMemCreate.side_effect = [(0, 101), (0, 102), (0, 103), (OUT_OF_MEMORY, None)]
    for call in (driver.cuMemMap, driver.cuMemRelease, driver.cuMemSetAccess, driver.cuMemUnmap):
        call.return_value = (0,)
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
    monkeypatch.setattr(torch.cuda, "synchronize", driver.synchronize)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * SLAB, 10 * SLAB))
    return driver, SlabPool(torch.device("cuda:0"), 10 * SLAB, SLAB)


def test_a_card_that_runs_out_early_stops_the_growth(card):
    driver, pool = card
    arena = Arena(pool, 8 * SLAB)
    assert arena.grow(5 * SLAB) == 3 * SLAB and pool.used == 3
    assert [call.args[0] - (1 << 40) for call in driver.cuMemMap.call_args_list] == [0, SLAB, 2 * SLAB]
    arena.shrink()
    assert [call.args[0] for call in driver.cuMemRelease.call_args_list] == [101, 102, 103]


def test_weights_that_the_card_cannot_hold_are_unmapped_again(card):
    driver, pool = card
    with pytest.raises(ConfigError, match="no room for the weights"):
        Arena(pool, 5 * SLAB).require(5 * SLAB, "the weights")
    assert pool.used == 0 and driver.cuMemUnmap.call_count == 3


def test_unmapping_waits_for_the_card_and_comes_before_freeing_the_addresses(card):
    driver, pool = card
    arena = Arena(pool, 8 * SLAB)
    arena.grow(2 * SLAB)
    driver.reset_mock()
    del arena
    calls = [call[0] for call in driver.method_calls]
    assert calls == ["synchronize", *["cuMemUnmap", "cuMemRelease"] * 2, "cuMemAddressFree"]


@pytest.mark.parametrize(("slabs", "passed", "created"), [(35, 2, [3]), (16, 1, []), (50, 2, [16, 2]), (0, 0, [])])
def test_a_switch_passes_whole_blocks_on_and_releases_each_block_once(card, slabs, passed, created):
    driver, pool, handles = card[0], SharedSlabs(torch.device("cuda:0"), 100 << 20), iter(range(1000))
    driver.cuMemCreate.side_effect, slab = lambda *_: (0, next(handles)), pool.slab_bytes
    pool.wait, pool.grant, arenas = lambda: None, lambda arena, slabs: slabs, []
    for start, size in ((1 << 40, 35), (2 << 40, slabs or 35)):
        pool.region = Region(start, 60 * slab)
        arenas.append(Arena(pool, size * slab))
    leaving, coming = arenas
    leaving.grow(leaving.size)
    driver.reset_mock()
    with pool.relay.passing(coming.slabs // 16):
        leaving.shrink()
        coming.grow(slabs * slab)  # with none, the newcomer has given up
    assert sum(call.args[3] < 3 for call in driver.cuMemMap.call_args_list) == passed
    assert [call.args[0] // slab for call in driver.cuMemCreate.call_args_list] == created
    coming.shrink()
    assert sorted(call.args[0] for call in driver.cuMemRelease.call_args_list) == list(range(3 + len(created)))


def test_any_other_failure_of_the_driver_is_raised(card):
    driver, pool = card
    driver.cuMemCreate.side_effect = [(999, None)]
    with pytest.raises(RuntimeError, match="999"):
        Arena(pool, SLAB).grow(SLAB)
    assert pool.used == 0


@pytest.mark.parametrize("granted", [1, 16, 17, 35])
def test_a_model_s_arenas_lie_in_one_reservation_and_are_unmapped_as_they_were_mapped(card, granted):
    driver, pool = card[0], SharedSlabs(torch.device("cuda:0"), 100 << 20)
    driver.cuMemCreate.side_effect, slab, base = lambda *_: (0, 101), pool.slab_bytes, 1 << 40
    pool.region, pool.wait, pool.grant = Region(base, 40 * slab), lambda: None, lambda arena, slabs: slabs

    def blocks(call):
        return [((each.args[0] - base) // slab, each.args[1] // slab) for each in call.call_args_list]

    weights, cache = Arena(pool, 35 * slab), Arena(pool, 4 * slab)
    assert [call.args[:3] for call in driver.cuMemAddressReserve.call_args_list] == [(40 * slab, 0, base)]
    assert (weights.grow(granted * slab), cache.grow(2 * slab)) == (granted * slab, 2 * slab)
    mapped = [block for block in [(0, 16), (16, 16), (32, 3)] if block[0] < granted] + [(35, 1), (36, 1)]
    assert blocks(driver.cuMemMap) == blocks(driver.cuMemSetAccess) == mapped
    assert [call.args[0] // slab for call in driver.cuMemCreate.call_args_list] == [size for _, size in mapped]
    for arena, keep in ((weights, 0), (cache, slab), (cache, 0)):
        arena.shrink(keep)
    assert sorted(blocks(driver.cuMemUnmap)) == mapped and pool.used == 0
    with pytest.raises(ConfigError, match="region_size_bytes"):
        Arena(pool, 2 * slab)


def test_a_process_can_fork_with_more_addresses_than_the_machine_has_memory():
    size = 4 << 30
    count = 4 * (psutil.virtual_memory().total + psutil.swap_memory().total) // size
    arenas = [Arena(SlabPool(torch.device("cpu"), size), size) for _ in range(count)]
    assert subprocess.run(["true"], preexec_fn=lambda: None).returncode == 0  # a real fork, as Ray makes
    assert sum(arena.mapped for arena in arenas) == 0
