"""The router, with real workers on simulated devices: each key's effect, and what happens when things go wrong."""

import random
from dataclasses import replace
from math import inf

import pytest

from book.fleet import TOY, Rig
from engine.async_llm import Command
from engine.config import Limits
from engine.pool.config import ModelEntry
from engine.pool.fleet import SPARE_SECONDS, describe, outage
from engine.pool.messages import Failure, News
from engine.requests import Request

PD = {"num_prefill_engines": 1, "num_decode_engines": 1}


def state(rig, model):
    return rig.router.models[model].state


def commands(rig, model):
    return [(engine, order.commands[model]) for engine, order in rig.orders if model in order.commands]


def sizes(**weights):
    return lambda entry: replace(TOY, weight_bytes=int(weights.get(entry.name, 1) * TOY.weight_bytes))


def test_startup_models():
    assert [state(Rig("AB", startup_models=chosen), "B") for chosen in (None, (), ("A",), ("B",))] == [
        "ready",
        "absent",
        "absent",
        "ready",
    ]


@pytest.mark.parametrize("policy, home", [("least-loaded", 1), ("round-robin", 0)])
def test_model_placement_policy(policy, home):
    rig = Rig("ABC", num_engines=2, startup_models=("A", "B"), model_placement_policy=policy)
    rig.ask("A", "a")
    rig.router.deploy(rig.config.model("C"))
    rig.run(1)
    assert (rig.homes("A"), rig.homes("B"), rig.homes("C")) == ([0], [1], [home])


@pytest.mark.parametrize(
    "policy, engines", [("least-outstanding", [0, 1, 1]), ("round-robin", [0, 1, 0]), ("prefix-aware", [0, 0, 0])]
)
def test_request_routing_policy(policy, engines):
    rig = Rig("A", num_engines=2, request_routing_policy=policy)
    for name, tokens in {"long": 1000, "short": 1, "third": 1}.items():
        rig.ask("A", name, tokens)
        rig.run(1)
    assert [rig.where(name)[0] for name in rig.tokens] == engines


def test_a_prefix_draws_only_its_own_salt_and_not_a_crowd_and_not_after_a_reset():
    rig = Rig("A", num_engines=2, request_routing_policy="prefix-aware")
    rig.ask("A", "first")
    rig.ask("A", "salted", cache_salt="other")
    assert rig.where("salted") == [1]
    for number in range(12):
        rig.ask("A", f"r{number}")
    assert [rig.where(f"r{number}")[0] for number in (0, 8, 9)] == [0, 0, 1]
    rig.router.command("A", Command(reset_prefix_cache=True))
    assert not any(replica.prefixes for replica in rig.router.models["A"].replicas.values())


def test_a_kept_conversation_stays_on_its_engine_under_any_policy():
    rig = Rig("A", num_engines=2, request_routing_policy="round-robin")
    for turn in range(1, 4):
        rig.ask("A", f"t{turn}", 5, prompt=range(20 * turn), keep=f"t{turn}")
        rig.run(1)
    assert [rig.where(name) for name in rig.tokens] == [[0]] * 3


def test_the_samples_of_one_prompt_stay_together():
    rig = Rig("A", num_engines=2)
    rig.router.command("A", Command(add=[Request(name, [1, 2]) for name in "xyz"]))
    rig.run(1)
    assert [rig.where(name) for name in "xyz"] == [[0]] * 3


def test_engine_counts_and_nnodes():
    rig = Rig("AB", nnodes=2, num_prefill_engines=1, num_decode_engines=2)
    assert [seat.role for seat in rig.seats] == ["prefill", "decode", "decode"] * 2
    rig.ask("A", "a")
    rig.ask("B", "b")
    rig.run()
    assert (rig.where("a"), rig.where("b")) == ([0, 1], [3, 4])  # each stays in its node
    assert rig.tokens == {"a": 100, "b": 100} and rig.fleet.counts["handoffs"] == 2
    assert rig.stats["A"].generated_tokens == 100 and rig.stats["A"].computed_tokens < 130


def test_a_prompt_goes_to_the_prefill_engine_with_the_fewest_seconds_of_work_not_the_fewest_requests():
    rig = Rig("A", num_prefill_engines=2, num_decode_engines=1)
    rig.ask("A", "long", 5, prompt=[1] * 900)
    for number in range(4):
        rig.ask("A", f"short{number}", 5, prompt=[number] * 20)
    assert [rig.where(name) for name in ["long", *(f"short{number}" for number in range(4))]] == [[0]] + [[1]] * 4
    rig.run(5)
    assert len(rig.ended) == 5 and not any(each.tokens for each in rig.router.models["A"].replicas.values())


def test_a_prompt_waits_behind_others_only_while_that_is_quicker_than_a_switch():
    rig = Rig("A", num_prefill_engines=2, num_decode_engines=1)
    rig.fleet.engines[0].load.resident, rig.fleet.engines[1].load.resident = ["A"], []
    cost = rig.fleet.engines[0].replicas["A"].cost
    for number in range(count := int(cost.load / (700 * cost.token)) + 2):
        rig.ask("A", f"r{number}", 5, prompt=[number] * 700)
    assert count > 3 and [rig.where(f"r{number}") for number in range(count)] == [[0]] * (count - 1) + [[1]]


def test_a_handoff_stays_in_its_node_although_another_is_emptier():
    rig = Rig("A", nnodes=2, request_routing_policy="prefix-aware", **PD)
    for number in range(12):
        rig.ask("A", f"r{number}", 1000)
        rig.run(0.1)
    assert {tuple(rig.where(name)) for name in rig.tokens} == {(0, 1)}


def crowded(models, **server):
    rig = Rig("AXBYCZ", num_prefill_engines=1, num_decode_engines=2, **server)
    for model in models:
        rig.ask(model, model, 500)
    rig.run()
    assert rig.tokens == dict.fromkeys(models, 500)
    return rig.fleet.counts["steals"]


def test_decode_work_stealing_and_its_gap():
    assert crowded("AB") == 0
    assert crowded("AB", decode_work_stealing=True) == 1
    assert crowded("AB", decode_work_stealing=True, decode_work_stealing_min_batch_gap=3) == 0
    assert crowded("ABC", decode_work_stealing=True, decode_work_stealing_min_batch_gap=3) == 1


def test_nothing_is_stolen_across_nodes():
    rig = Rig("AXB", nnodes=2, decode_work_stealing=True, **PD)
    rig.ask("A", "a", 500)
    rig.ask("B", "b", 500)
    rig.run()
    assert rig.where("a") == rig.where("b") == [0, 1]


def test_a_busy_model_gets_a_replica_and_loses_it_when_quiet():
    rig = Rig("AB", num_engines=2)
    for number in range(20):
        rig.ask("A", f"r{number}")
        rig.run(0.01)
        assert rig.homes("A") == ([0] if number < 8 else [0, 1])
    rig.run(SPARE_SECONDS + 10)
    assert rig.where("r19") == [1] and len(rig.homes("A")) == 1
    assert rig.stats["A"].generated_tokens == 2000  # the totals outlive the replica


def test_a_failed_deploy_leaves_the_rest_as_it_was():
    rig = Rig("AB", sizes(B=2), startup_models=("A",), **PD)
    rig.ask("A", "a")
    rig.router.deploy(rig.config.model("B"))
    rig.run()
    model = rig.router.models["B"]
    assert (model.state, model.failure.kind, model.replicas) == ("failed", "no_room", {})
    assert rig.tokens == {"a": 100} and rig.homes("A") == [0, 1]


def test_a_model_that_has_no_room_on_one_engine_goes_to_another():
    entries = [ModelEntry("P", pinned=True), ModelEntry("S"), ModelEntry("A")]
    rig = Rig(entries, sizes(S=0.1), num_engines=2)
    assert state(rig, "A") == "ready" and rig.homes("A") == [1]
    assert [event["engine"] for event in rig.fleet.events if event["kind"] == "refused"] == [0]


def test_undeploy_drains():
    rig = Rig("AB", **PD)
    rig.ask("A", "old")
    rig.router.undeploy("A")
    rig.ask("A", "new")
    assert state(rig, "A") == "draining" and "not deployed" in rig.ended["new"].error
    rig.run()
    assert rig.tokens["old"] == 100 and state(rig, "A") == "absent"
    assert all(list(worker.stage.cores) == ["B"] for worker in rig.workers.values())


def test_idle_timeout():
    rig = Rig([ModelEntry("A", idle_timeout=5), ModelEntry("B")])
    rig.ask("A", "long", 1000)
    rig.run(14)
    assert state(rig, "A") == "ready"  # it is counted from the last request's end
    rig.run(3)
    assert (state(rig, "A"), state(rig, "B")) == ("idle", "ready") and list(rig.workers[0].stage.cores) == ["B"]
    rig.router.command("A", Command(calls=[(0, "builtins:id", [])]))
    rig.run(1)
    assert "idle" in rig.answers[0][1] and state(rig, "A") == "idle"
    rig.ask("A", "again")
    assert rig.stats["A"].waiting == 1
    rig.run(3)
    assert rig.tokens["again"] == 100


def test_deploying_an_idle_model_again_refuses_no_request():
    rig = Rig([ModelEntry("A", idle_timeout=5)])
    rig.run(6)
    assert state(rig, "A") == "idle"
    rig.router.deploy(rig.config.model("A"))
    rig.ask("A", "meanwhile")
    rig.run(3)
    assert rig.tokens["meanwhile"] == 100


@pytest.mark.parametrize("late", [News(deployed={"A": Limits(8, 8, 50)}), News(failed={"A": Failure("Old news.")})])
def test_a_name_that_is_tried_with_another_path_keeps_nothing_of_the_first(late):
    rig = Rig("B", **PD)
    rig.router.deploy(ModelEntry("A", "wrong"))
    rig.router.take()  # we answer for the engines, of which the second is slow
    rig.router.news(0, News(failed={"A": Failure("It is damaged.", "misconfigured")}))
    rig.router.deploy(ModelEntry("A", "right"))
    rig.router.news(1, late)
    rig.run(1)
    assert [(engine, each.path) for engine, order in rig.orders for each in order.deploy if each.name == "A"] == [
        (0, "right"),
        (1, "right"),
    ]
    assert state(rig, "A") == "ready" and rig.router.models["A"].limits.context > 50


def test_commands_reach_the_replicas_that_they_concern():
    rig = Rig("A", num_engines=2)
    rig.ask("A", "x")
    rig.ask("A", "y")
    rig.run(0.2)
    assert rig.stats["A"].running == 2
    rig.router.command("A", Command(abort=["y"], unkeep=["k"], reset_prefix_cache=True, calls=[(7, "builtins:id", [])]))
    rig.run()
    both = Command(unkeep=["k"], reset_prefix_cache=True)
    assert commands(rig, "A") == [(0, replace(both, calls=[(7, "builtins:id", [])])), (1, replace(both, abort=["y"]))]
    assert rig.answers[7] == (id(rig.workers[0].stage.core("A")), None)
    assert rig.tokens["y"] < rig.tokens["x"] == 100 and rig.stats["A"].running == 0


def test_a_request_aborted_between_engines_has_its_parcel_discarded():
    rig = Rig("A", **PD)
    rig.ask("A", "a")
    while not (news := rig.workers[0].step()).moves:
        pass
    rig.router.command("A", Command(abort=["a"]))
    rig.router.news(0, news)
    rig.run()
    assert rig.where("a") == [0]
    assert [(engine, order.discard) for engine, order in rig.orders if order.discard] == [(0, [news.moves[0].parcel])]


def test_a_call_to_an_engine_that_dies_is_answered():
    rig = Rig("A")
    rig.router.command("A", Command(calls=[(0, "builtins:id", [])]))
    rig.kill(0)
    rig.run()
    assert "ended" in rig.answers[0][1]


def test_a_dead_engines_quiet_models_wait_for_its_replacement():
    rig = Rig("ABC", num_engines=2)
    rig.ask("A", "a", 300)
    rig.run(1)
    rig.kill(0)
    rig.run()
    assert rig.where("a") == [0, 1] and rig.tokens["a"] == 300 and rig.homes("C") == [0]
    assert describe(rig.fleet)["engines"][0]["restarts"] == 1


@pytest.mark.parametrize("server", [{}, {"num_engines": 3}, PD])
def test_a_request_that_kills_engines_fails_alone(server):
    rig = Rig("AB", **server)
    last = {number for number, seat in enumerate(rig.seats) if seat.role != "prefill"}
    for name in "xyz":
        rig.ask("A", name, 2000)
    rig.run(1)
    rig.fatal = lambda order: any(
        m.request.id == "y" and (len(last) == len(rig.seats) or m.parcel) for m in order.moves
    )
    rig.kill(rig.where("y")[-1])
    rig.run(60)
    assert "died under this request 3 times" in rig.ended["y"].error
    assert rig.tokens["x"] == rig.tokens["z"] == 2000 and rig.fleet.counts["restarts"] == 3


def test_a_model_that_kills_engines_is_given_up():
    rig = Rig("AB", startup_models=("A",))
    rig.fatal = lambda order: any(entry.name == "B" for entry in order.deploy)
    rig.router.deploy(rig.config.model("B"))
    rig.run()
    assert state(rig, "B") == "failed" and "keep dying" in rig.router.models["B"].failure.message
    rig.ask("A", "a")
    rig.run()
    assert rig.tokens["a"] == 100 and rig.fleet.counts["restarts"] == 3


def test_requests_fail_while_no_engine_can_start_and_are_served_when_one_can():
    rig = Rig("A")
    rig.ask("A", "a")
    rig.kill(0, restart=inf)
    rig.run(5)
    assert not rig.ended and "one is starting" in outage(rig.fleet)
    rig.router.news(0, News(ended="The card is gone."))
    rig.run(1)
    assert "The card is gone." in rig.ended["a"].error and "The card is gone." in outage(rig.fleet)
    rig.starts[0] = rig.now
    rig.run(1)
    rig.ask("A", "b")
    rig.run()
    assert rig.tokens["b"] == 100 and not outage(rig.fleet)


@pytest.mark.parametrize("seed", range(10))
def test_whatever_happens_each_request_ends_once_and_nothing_is_left(seed):
    draw = random.Random(seed)
    server = draw.choice([{"num_engines": 1}, {"num_engines": 3}, {"num_decode_engines": 2}, {"nnodes": 2, **PD}])
    entries = [ModelEntry("A"), ModelEntry("B", idle_timeout=0.5), ModelEntry("C"), ModelEntry("D")]
    routing = draw.choice(["least-outstanding", "round-robin", "prefix-aware"])
    rig = Rig(entries[: draw.choice([1, 4, 4])], decode_work_stealing=True, request_routing_policy=routing, **server)
    asked, aborted = {}, set()
    for number in range(150):
        entry, luck = draw.choice(rig.config.models), draw.random()
        if luck < 0.7:
            asked[f"r{number}"] = entry.name, draw.choice([1, 2, 30, 200])
            rig.ask(entry.name, f"r{number}", asked[f"r{number}"][1])
        elif luck < 0.8 and asked:
            aborted.add(name := draw.choice(list(asked)[-5:]))
            rig.router.command(asked[name][0], Command(abort=[name]))
        elif luck < 0.84 and rig.workers:
            rig.kill(draw.choice(sorted(rig.workers)))
        elif luck < 0.87:
            rig.router.undeploy(entry.name)
        else:
            rig.router.deploy(entry)
        rig.run(draw.choice([0, 0.01, 0.3]))
    rig.run(100)
    for name in asked.keys() - aborted:
        error = rig.ended[name].error
        assert rig.tokens[name] == asked[name][1] if not error else "not deployed" in error or "3 times" in error
    assert all(stats.running == stats.waiting == 0 for stats in rig.stats.values())
    for entry in rig.config.models:
        rig.router.undeploy(entry.name)
    rig.run(1)
    assert all(not (model.jobs or model.held or model.replicas) for model in rig.router.models.values())
    assert not any(engine.requests for engine in rig.router.engines) and not rig.fleet.on_trial
    assert not any(worker.stage.cores for worker in rig.workers.values())
