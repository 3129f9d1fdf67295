"""Ranks as Ray actors, on a cluster of two nodes of this machine that the engine joins by its address."""

import asyncio
import time
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from book.cluster import NODE, local_cluster
from book.fleet import TOY
from book.pools import OPTIONS, cramped_pool, three_models
from book.tiny import greedy, oracle
from engine import LLM, SamplingParams
from engine.config import ConfigError
from engine.frontend import EngineError
from engine.pool.cluster import EngineActor, RayLink, connect_to, on_node, start_pool
from engine.pool.config import ModelEntry, PoolConfig
from engine.pool.simulated import SimulatedStage
from engine.pool.worker import Worker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
PROMPT, GREEDY = {"prompt_token_ids": list(range(1, 40))}, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def cluster():
    """Each node has one CPU, so two ranks cannot be on the same. This process is not connected."""
    with patch.dict(NODE, num_cpus=1), local_cluster(2) as cluster:
        import ray

        ray.shutdown()
        yield cluster


@pytest.fixture(scope="module")
def expected():
    return greedy(oracle(three_models()["llama"]), PROMPT["prompt_token_ids"], 8)


def test_an_engine_that_hangs_is_given_up(cluster):
    def start(leases):
        stage = SimulatedStage(lambda entry: TOY, 2 * TOY.weight_bytes)
        worker = Worker(stage, PoolConfig(models=(ModelEntry("A"),)), "simple", lambda: stage.now, stage.profiles)
        worker.obey = lambda order: time.sleep(3600)
        return worker

    with ExitStack() as cleanup:
        connect_to(cluster.address, cleanup)
        link = RayLink(on_node(EngineActor, cluster.head_node.node_id, max_concurrency=2).remote(), start, 1.5)
        cleanup.callback(link.close)
        assert link.receive().ready and "a step took more than 1.5 seconds" in link.receive().ended


def test_a_pool_whose_engine_has_two_ranks(cluster, expected):
    import ray

    async def ask(llm):
        return [result async for result in llm.generate(PROMPT, GREEDY, "A")][-1]

    config = cramped_pool(tensor_parallel_size=2, worker_num_cpus=1, kv_connector="ray", startup_models=("llama",))
    with start_pool(config, cluster.address) as pool:
        assert asyncio.run(ask(pool.llm("llama"))).outputs[0].token_ids == expected
        assert pool.runtime()["engines"][0]["device"] == "cpu,cpu"
    assert not ray.is_initialized()


def test_a_rank_on_another_node_which_then_dies(cluster, expected, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    model, options = three_models()["llama"], OPTIONS | {"device": "cpu", "distributed_executor_backend": "ray"}
    with pytest.raises(ConfigError, match="the Ray cluster's number of CPUs is 2"):
        LLM(model, tensor_parallel_size=4, **options)
    with LLM(model, tensor_parallel_size=2, **options) as llm:
        assert llm.generate(PROMPT, GREEDY, use_tqdm=False)[0].outputs[0].token_ids == expected
        assert ray.get_runtime_context().get_node_id() == cluster.head_node.node_id
        cluster.remove_node(*cluster.worker_nodes, False)
        with pytest.raises(EngineError, match="Rank 1 of 2 has ended. Ray has lost it"):
            while True:  # the actor outlives its node by a moment
                llm.generate(PROMPT, GREEDY, use_tqdm=False)
    assert not ray.is_initialized()
