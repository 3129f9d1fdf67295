"""A device that live pages have filled. Every request is still served."""

from contextlib import closing
from dataclasses import replace

import pytest

from book.fleet import TOY
from book.residency import holdings, room_for, small_pool
from book.tiny import tiny_checkpoint
from book.zoo import specimen
from engine.async_llm import Command
from engine.pool.messages import Order
from engine.pool.residency import DeviceStage
from engine.pool.simulated import SimulatedStage
from engine.pool.worker import Worker
from engine.requests import Request

OPTIONS = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 256, "dtype": "float32"}
CROWD = [Request(str(n), [n + 1] * 200, 40, temperature=1.0, seed=n) for n in range(16)]


def pinned_and_other():
    config = small_pool(dict.fromkeys(["pinned", "other"], tiny_checkpoint()), OPTIONS)
    pinned, other = config.models
    models = replace(pinned, pinned=True, ttft=1000), replace(other, ttft=0.001)
    return room_for(replace(config, models=models), 2, 200_000)


def interrupted(worker, config, late):
    """Each request's tokens, when `late` comes for the other model after the crowd has pushed that off the device."""
    tokens = {request.id: [] for request in CROWD + late}
    for entry in config.models:
        worker.obey(Order(deploy=[entry]))
        while worker.busy:
            assert not worker.step().failed
    worker.obey(Order(commands={"pinned": Command(add=CROWD)}))
    while worker.busy:
        for update in (update for report in worker.step().reports.values() for update in report.updates):
            assert not update.error, update.error
            tokens[update.request_id] += update.tokens
        if late and worker.stage.state("other") == "parked" and len(tokens["0"]) > 20:
            worker.obey(Order(commands={"other": Command(add=late)}))
            late = []
    return tokens


def test_a_pinned_models_pages_give_way_to_a_model_whose_turn_it_is(tmp_path):
    config, answers = pinned_and_other(), []
    for late in ([], [Request("late", [1, 2, 3], 5)]):
        with closing(Worker(DeviceStage(config, "cpu", tmp_path), config, profiles=lambda entry: TOY)) as worker:
            answers.append(interrupted(worker, config, late))
            assert worker.stage.state("pinned") == "resident"
    assert len(answers[1].pop("late")) == 5 and answers[1] == answers[0]


@pytest.mark.parametrize("policy", ["deadline", "rounds"])
def test_and_so_they_do_in_the_simulation(policy):
    config, profile = pinned_and_other().with_server(turn_policy=policy), replace(TOY, token_bytes=200)
    stage = SimulatedStage(lambda entry: profile, 2.1 * TOY.weight_bytes)
    tokens = interrupted(
        Worker(stage, config, "simple", stage.clock, stage.profiles), config, [Request("late", [1], 5)]
    )
    assert [len(each) for each in tokens.values()] == [40] * 16 + [5]
    assert not stage.core("pinned").swapped


def test_the_live_pages_of_a_model_with_windows_are_not_counted_as_idle(tmp_path):
    config = room_for(small_pool(dict.fromkeys("abc", specimen("gemma 3")), OPTIONS), 2, 1_000_000)
    with closing(DeviceStage(config, "cpu", tmp_path)) as stage:
        stage.deploy(config.models[0], wait=True)
        stage.core("a").add(CROWD[0])
        stage.run("a", [])
        assert holdings(stage)["a"][1] > 1 and stage.guests["a"].idle_slabs == 0
        stage.settle("a")
        stage.core("a").abort("0")
        assert stage.guests["a"].idle_slabs > 0


@pytest.mark.parametrize("policy", ["deadline", "rounds"])
def test_models_that_take_each_others_pages_still_get_on(policy, tmp_path):
    """With no host tier, a turn that ended before its prompt was computed again would begin from nothing next time."""
    options, now, tokens = OPTIONS | {"max_num_batched_tokens": 16}, 0.0, {"a": 0, "b": 0}
    config = small_pool(dict.fromkeys(tokens, tiny_checkpoint()), options, cpu_num_slabs=0, turn_policy=policy)
    stage = DeviceStage(room_for(config, 1, 160_000), "cpu", tmp_path)
    with closing(Worker(stage, config, clock=lambda: now, profiles=lambda entry: TOY)) as worker:
        for entry in config.models:
            stage.deploy(entry, wait=True)
            worker.obey(Order(deploy=[entry]))
        worker.obey(Order(commands={name: Command(add=[Request(name, [1] * 200, 3)]) for name in tokens}))
        while worker.busy and (now := now + 5) < 1000:
            for update in (update for report in worker.step().reports.values() for update in report.updates):
                tokens[update.request_id] += len(update.tokens)
        assert stage.core("a").stats().preemptions and tokens == {"a": 3, "b": 3}
