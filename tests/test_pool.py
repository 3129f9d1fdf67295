"""A pool of real engines answers as each model does alone. The engines are threads, but for one test."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from book.pools import CROWD, OPTIONS, STORY, ThreadHosts, ask_crowd, assert_as_alone, cramped_pool, three_models
from book.tiny import tiny_checkpoint
from book.web import eventually
from engine.async_llm import Command, EngineDeadError
from engine.config import ConfigError
from engine.params import SamplingParams
from engine.pool.config import GraphConfig, ModelEntry
from engine.pool.pool import NoRoom, NotReady, Pool, lay_out, visible_devices
from engine.server.live import snapshot

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ENDLESS = SamplingParams(max_tokens=400, ignore_eos=True)


def in_threads(config):
    return Pool(config, ThreadHosts(config))


def loads(pool, engine):
    return [event["model"] for event in pool.events() if (event["kind"], event["engine"]) == ("load", engine)]


async def answer(pool, model, prompt=STORY, params=CROWD[-1][1]):
    return [result async for result in pool.llm(model).generate(prompt, params, "one")][-1]


def kept(core):
    return sorted(core.loop.ledger.claims)


def test_simple_mode():
    with in_threads(cramped_pool()) as pool:
        assert_as_alone(asyncio.run(ask_crowd(pool, three_models())))
        assert len(loads(pool, 0)) > 3 and len(pool.runtime()["engines"][0]["resident"]) == 1


def test_prefill_and_decode_mode():
    async def check(pool):
        result = await answer(pool, "qwen2", STORY[::-1] * 2, SamplingParams(max_tokens=5, ignore_eos=True))
        assert pool.llm("qwen2").stats().computed_tokens < len(result.prompt_token_ids) + 5 + 16  # the pages came along
        assert result.num_cached_tokens == 0
        assert_as_alone(await ask_crowd(pool, three_models()))

    with in_threads(cramped_pool(num_prefill_engines=1, num_decode_engines=1)) as pool:
        asyncio.run(check(pool))
        assert pool.runtime()["counts"]["handoffs"] == 1 + 3 * 5 and len(loads(pool, 1)) > 3


def test_stealing():
    with in_threads(cramped_pool(num_decode_engines=2, decode_work_stealing=True)) as pool:
        assert_as_alone(asyncio.run(ask_crowd(pool, ["llama", "qwen2"])))  # these two were placed together
        steals = [event for event in pool.events() if event["kind"] == "steal"]
        assert steals and (steals[0]["source"], steals[0]["engine"]) == (1, 2)
        assert_as_alone(asyncio.run(ask_crowd(pool, three_models())))


def test_a_killed_process_is_replaced_and_its_requests_go_on():
    async def check(pool):
        assert_as_alone(await ask_crowd(pool, three_models(), victim.kill, "llama"))
        await eventually(lambda: pool.runtime()["engines"][1]["state"] == "up")

    with Pool(cramped_pool(num_prefill_engines=1, num_decode_engines=1)) as pool:
        victim = pool.exchange.links[1].process
        asyncio.run(check(pool))
        counts, processes = pool.runtime()["counts"], [link.process for link in pool.exchange.links.values()]
        assert counts["resumed"] > 0 and (counts["restarts"], counts["failed"]) == (1, 0)
    assert all(process.poll() is not None for process in processes) and not pool.exchange.hosts.folder.exists()


def test_deploy_and_undeploy_while_serving():
    async def check(pool):
        with pytest.raises(NotReady, match="Deploy it first"):
            pool.llm("qwen3")
        running = asyncio.create_task(answer(pool, "llama", params=ENDLESS))
        await eventually(lambda: llama.stats().generated_tokens)
        with pytest.raises(NoRoom, match="'huge' could not be deployed"):
            await pool.deploy(ModelEntry("huge", huge, id=3, options=OPTIONS))
        with pytest.raises(ConfigError, match="'lost': There is no folder"):
            await pool.deploy(ModelEntry("lost", "/no/such/folder", id=4))
        await asyncio.gather(pool.deploy("qwen3"), pool.deploy("qwen3"), pool.undeploy("llama"))
        assert len((await running).outputs[0].token_ids) == 400
        assert pool.deployed() == ["qwen3"] and fitted == ["llama", "qwen3"]
        with pytest.raises(ConfigError, match="other settings"):
            await pool.deploy(replace(pool.config.model("llama"), path=huge))
        await pool.deploy("llama")
        assert pool.llm("llama") is llama and llama.stats().generated_tokens == 400
        assert_as_alone(await ask_crowd(pool, ["llama", "qwen3"]))

    huge, fitted = tiny_checkpoint(hidden_size=512), []
    with in_threads(cramped_pool(startup_models=("llama",))) as pool:
        llama = pool.llm("llama")
        pool.on_llm(lambda name, llm: fitted.append(name))
        asyncio.run(check(pool))


def test_an_idle_model_comes_back_and_a_pinned_one_stays():
    async def check(pool):
        await eventually(lambda: not pool.runtime()["models"][0]["replicas"])
        assert_as_alone(await ask_crowd(pool, ["llama", "qwen3"]))

    config = cramped_pool()
    llama, qwen3, _ = config.models
    roomy = replace(config, models=(replace(llama, idle_timeout=0.2), replace(qwen3, pinned=True)), devices=())
    with in_threads(roomy) as pool:
        asyncio.run(check(pool))
        assert {event["model"] for event in pool.events() if event["kind"] in ("undeploy", "park")} == {"llama"}


def test_one_model_on_two_engines_keeps_every_feature():
    async def check(pool, llm):
        assert_as_alone(await ask_crowd(pool, ["llama"]))
        assert {event["engine"] for event in pool.events() if event["kind"] == "turn"} == {0, 1}
        assert (await answer(pool, "llama")).num_cached_tokens > 0
        await llm.reset_prefix_cache()
        assert [(await answer(pool, "llama")).num_cached_tokens for _ in range(2)] == [0, 0]  # one on each engine

        for name in "ab":
            generation = await llm.prepare(STORY, CROWD[-1][1], name)
            generation.requests[0].keep = name
            assert [result async for result in llm.stream(generation)]
        assert await llm.call(kept) == ["a", "b"]
        llm.receiver.send(Command(unkeep=["a"]))
        assert await llm.call(kept) == ["b"] and (await llm.call(snapshot))["budget"] == 64

        before, streams = llm.stats().generated_tokens, [llm.generate("Hi", ENDLESS, name) for name in "xy"]
        await asyncio.gather(*map(anext, streams))
        await asyncio.gather(*(stream.aclose() for stream in streams))
        await eventually(lambda: not llm.stats().running)
        assert llm.stats().pages_used == 0 and llm.stats().generated_tokens < before + 800

        await anext(last := llm.generate("Hi", ENDLESS, "last"))
        pool.close()
        with pytest.raises(EngineDeadError, match="shut down"):
            await anext(last)

    config = cramped_pool(num_engines=2, request_routing_policy="round-robin")
    with in_threads(replace(config, models=config.models[:1])) as pool:
        asyncio.run(check(pool, pool.llm("llama")))


def test_engines_are_dealt_out_to_the_visible_devices(monkeypatch):
    def seats(**server):
        config = cpu.with_server(**{"device": "auto"} | server)
        return [
            (seat.role, seat.device, seat.sharing) for seat in lay_out(config, visible_devices(config.server.device))
        ]

    cpu = cramped_pool()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert seats() == [("simple", "cuda:0", 1), ("simple", "cuda:1", 1)]
    assert seats(num_decode_engines=2) == [("prefill", "cuda:0", 2), ("decode", "cuda:1", 1), ("decode", "cuda:0", 2)]
    assert seats(num_engines=2, device="cuda:1") == [("simple", "cuda:1", 2)] * 2
    assert seats(device="cpu") == [("simple", "cpu", 1)]


@pytest.mark.parametrize(
    "server, entry, message",
    [
        ({"nnodes": 2}, {}, "nnodes above 1 needs a Ray cluster"),
        ({"kv_connector": "ray"}, {}, "kv_connector: ray needs a Ray cluster"),
        ({"kv_connector": "shared_memroy"}, {}, "Did you mean 'shared_memory'"),
        ({"cuda_graph": GraphConfig("load", "/no/archive")}, {}, "archive_dir: there is no folder"),
        ({"startup_models": ()}, {"path": "/no/such/folder"}, "'qwen2': There is no folder"),
        ({}, {"options": {}, "max_model_len": 5000}, "'qwen2': max_model_len is 5000"),
        ({}, {"options": {"tokenizer": "/no/such/tokenizer"}}, "'qwen2': Cannot load a tokenizer"),
    ],
)
def test_a_mistake_is_found_before_any_weight_loads(server, entry, message, monkeypatch):
    config, deployed = cramped_pool().with_server(**server), []
    monkeypatch.setattr("engine.pool.residency.DeviceStage.deploy", lambda _, entry: deployed.append(entry))
    with pytest.raises(ConfigError, match=message):
        in_threads(replace(config, models=(*config.models[:2], replace(config.models[2], **entry))))
    assert not deployed


def test_a_checkpoint_that_cannot_be_read_stops_the_start():
    config, broken = cramped_pool(), tiny_checkpoint()
    os.truncate(Path(broken, "model.safetensors"), 1000)
    with pytest.raises(ConfigError, match="'broken' could not be deployed"):
        in_threads(replace(config, models=(ModelEntry("broken", broken, options=OPTIONS),)))
