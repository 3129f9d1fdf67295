"""A pool on a Ray cluster of two nodes, both on this machine."""

import asyncio
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from book.cluster import add_node, local_cluster
from book.pools import STORY, ask_crowd, assert_as_alone, cramped_pool, three_models
from book.web import eventually
from engine.config import ConfigError
from engine.params import SamplingParams
from engine.pool.cluster import Node, ObjectStore, choose_nodes, live_nodes, on_node, start_pool
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def chosen(nodes, **server):
    return [node.id for node in choose_nodes(PoolConfig(ServerConfig(**server), (ModelEntry("a"),)), nodes)]


def test_nnodes_and_worker_num_cpus_choose_the_nodes():
    nodes = [Node("head", "a", 64, 0), Node("small", "b", 16, 2), Node("large", "c", 32, 2)]
    assert chosen(nodes) == ["large"]  # two cards, so two engines of 16 CPUs each
    assert chosen(nodes, worker_num_cpus=8, nnodes=2) == ["small", "large"]
    assert chosen(nodes, device="cpu", nnodes=3) == ["head", "small", "large"]
    with pytest.raises(ConfigError, match="worker_num_cpus is 16, which Ray can never grant.*Set it to 8 or less"):
        chosen(nodes, nnodes=2)
    with pytest.raises(ConfigError, match="nnodes is 3, but .* nodes with a GPU is 2"):
        chosen(nodes, nnodes=3)


def test_ray_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match="needs Ray. Install"):
        start_pool(PoolConfig(models=(ModelEntry("a"),)), "127.0.0.1:1")


def test_a_node_is_killed_midway():
    """One test, since a cluster is slow to start."""

    class Sender:
        def put(self, pieces):
            return ObjectStore(Path()).put([memoryview(piece) for piece in pieces])

    def states():
        return [engine["state"] for engine in pool.runtime()["engines"]]

    async def check():
        assert ray.available_resources()["CPU"] == 4 - 4 * 0.5
        with pytest.raises(ConfigError, match="On the node 127.0.0.1: The model 'lost': There is no folder"):
            await pool.deploy(ModelEntry("lost", "/no/such/folder", id=3))
        llm, params = pool.llm("qwen3"), SamplingParams(max_tokens=5, ignore_eos=True)
        [*_, result] = [result async for result in llm.generate(STORY[::-1] * 2, params, "one")]
        assert llm.stats().computed_tokens < len(result.prompt_token_ids) + 5 + 16  # the pages came through the store

        sender, store, into = (
            on_node(Sender, live_nodes()[1].id).remote(),
            ObjectStore(Path()),
            [bytearray(3), bytearray(2**20)],
        )
        key, orphan = ray.get([sender.put.remote([b"ab", b"cd" * 2**20]) for _ in range(2)])
        assert store.get(key, [*map(memoryview, into)]) and into == [b"abc", b"dc" * 2**19]
        assert not store.get(key, [memoryview(bytearray(2**22))])
        store.discard(key)
        assert not store.get(key, [memoryview(bytearray(1))])

        [second] = cluster.worker_nodes
        assert {replica["engine"] for replica in pool.runtime()["models"][1]["replicas"]} == {2, 3}
        answers = await ask_crowd(pool, three_models(), lambda: cluster.remove_node(second, False), "qwen3")
        assert_as_alone(answers)
        counts = pool.runtime()["counts"]
        assert counts["resumed"] > 0 and counts["failed"] == 0 and not pool.fault()
        assert not store.get(orphan, [memoryview(bytearray(1))])

        await eventually(lambda: states() == ["up", "up", "down", "down"], 300)
        add_node(cluster)
        await eventually(lambda: states() == ["up"] * 4, 300)

    config = cramped_pool(nnodes=2, num_prefill_engines=1, num_decode_engines=1, worker_num_cpus=0.5)
    with local_cluster(2) as cluster:
        import ray

        config = replace(config, ray_address=cluster.address)
        for key, value in {"worker_num_cpus": 16, "nnodes": 3, "kv_connector": "shared_memory"}.items():
            with pytest.raises(ConfigError, match=f"server.{key}"):
                start_pool(config.with_server(**{key: value}))
        with start_pool(config) as pool:
            asyncio.run(check())
