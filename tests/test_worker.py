"""The worker and its policies, on the simulated stage."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from math import inf
from random import Random

import pytest

from engine.async_llm import Command
from engine.config import ConfigError
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig
from engine.pool.messages import Move, Order
from engine.pool.simulated import SimulatedStage
from engine.pool.turns import Profile, on_time
from engine.pool.worker import Worker, run_worker
from engine.requests import Request

TOY = Profile(((1, 0.02), (1001, 0.12)), 0.0, 0.0, 0.3, weight_bytes=10**6, token_bytes=1)
POLICIES = ["deadline", "rounds", "request"]


class Engine:
    """A worker on a device with room for `room` models, and all that it has said."""

    def __init__(self, models, room=1.5, policy="deadline", role="simple", believed=TOY, stage=SimulatedStage):
        entries = [ModelEntry(each) if isinstance(each, str) else each for each in models]
        self.stage = stage(lambda entry: TOY, room * TOY.weight_bytes)
        config = PoolConfig(ServerConfig(turn_policy=policy), tuple(entries))
        self.worker = Worker(self.stage, config, role, self.stage.clock, lambda entry: believed)
        self.news, self.times, self.ended = [], defaultdict(list), {}
        self.order(deploy=entries)

    def order(self, **parts):
        self.worker.obey(Order(**parts))
        return self.step()

    def ask(self, model, *names, tokens=50, prompt=10):
        requests = [Request(name, [1] * prompt, tokens) for name in names]
        self.worker.obey(Order(commands={model: Command(add=requests)}))

    def step(self):
        self.news.append(news := self.worker.step())
        for update in (update for report in news.reports.values() for update in report.updates):
            assert update.request_id not in self.ended
            self.times[update.request_id] += [self.stage.now] * len(update.tokens)
            if update.finish_reason:
                self.ended[update.request_id] = update
        return news

    def run(self, until=inf):
        while self.worker.busy and self.stage.now < until:
            self.step()
        if until < inf:
            self.stage.now = max(self.stage.now, until)

    def events(self, kind, model=None):
        return [e for news in self.news for e in news.events if e.kind == kind and model in (None, e.model)]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("model", "wait"), [("A", 0), ("B", TOY.load_seconds)])
def test_a_request_to_an_idle_engine_starts_at_once(policy, model, wait):
    engine = Engine("AB", policy=policy)
    engine.ask(model, "r", tokens=1)
    engine.run()
    assert engine.times["r"] == [pytest.approx(wait + TOY.step(10), abs=0.002)]
    assert engine.events("turn")[0].start >= wait  # the wait for the weights is not told as a turn


@pytest.mark.parametrize("policy", POLICIES)
def test_one_busy_model_keeps_the_device_a_step_ahead_and_is_rarely_asked_about(policy):
    engine = Engine("ABC", room=4, policy=policy)
    choose, asked = engine.worker.turns.policy.choose, []
    engine.worker.turns.policy.choose = lambda *arguments: asked.append(1) or choose(*arguments)
    engine.ask("B", *map(str, range(256)), tokens=100, prompt=1)
    engine.run()
    assert engine.stage.now == pytest.approx(100 * TOY.step(256), abs=0.001)  # a gap would cost 0.0005 each
    assert len(asked) < (60 if policy == "rounds" else 25)  # a round of one turn is short
    assert sum(event.tokens for event in engine.events("turn")) == 256 * 100
    assert max(event.end - event.start for event in engine.events("turn")) < 0.35


@pytest.mark.parametrize(("policy", "room"), [("deadline", 1.5), *((policy, 3.5) for policy in POLICIES)])
def test_overload_starves_no_model_and_wastes_no_load(policy, room):
    engine, rng = Engine("ABCDEFGHIJKL", room, policy), Random(0)
    for number in range(300):  # A to C are far more popular, and there is work for several devices
        engine.run(until=number / 4)
        engine.ask(rng.choice("ABC" * 6 + "DEFGHIJKL"), str(number), tokens=rng.randint(50, 150))
    overloaded = engine.stage.now
    assert len(engine.ended) < 290
    for model in "ABCDEFGHIJKL":
        starts = [event.start for event in engine.events("turn", model)]
        assert max(after - before for before, after in pairwise([0, *starts, overloaded])) < 60, model
    engine.run()
    assert len(engine.ended) == 300
    assert sum(event.end - event.start for event in engine.events("turn")) > 0.6 * engine.stage.now
    for model in "ABCDEFGHIJKL":
        kinds = [e.kind for news in engine.news for e in news.events if e.model == model and e.kind != "park"]
        assert ("load", "load") not in pairwise(kinds)


@pytest.mark.parametrize("spread", [0, 0.2, 1])
def test_a_model_that_has_arrived_goes_next_however_load_times_differ(spread):
    engine, rng = Engine("ABCDEFGH", room=4.5), Random(0)
    for name, core in engine.stage.cores.items():
        engine.worker.desk.batches[name].profile = core.profile = replace(
            TOY, load_seconds=TOY.load_seconds * (1 + spread * rng.random())
        )
        engine.ask(name, name, tokens=300)
    batches, turns, overtaken, followed = engine.worker.desk.batches.values(), engine.worker.turns, 0, 0
    while engine.worker.busy:
        before, arrived = turns.current, [batch for batch in batches if batch.fresh and batch.state == "resident"]
        engine.step()
        if arrived and before and before.promises and turns.current not in (before, None):
            followed += turns.current in arrived
            overtaken += turns.current not in arrived
    assert followed > 20 and overtaken == 0


def test_a_flood_on_one_model_leaves_its_neighbour_on_time():
    engine = Engine([ModelEntry("A", options={"max_num_seqs": 4}), "B"])
    engine.ask("A", *map(str, range(100)))
    engine.run(until=15)
    engine.ask("B", "b", tokens=100)
    engine.run()
    assert on_time(engine.times["b"], 15, 10, 0.1) == 100
    assert engine.times["99"][0] > engine.times["b"][0]


@pytest.mark.parametrize("promise", [{"ttft": 1.0}, {"tbt": 0.01}])
def test_a_tighter_promise_is_served_sooner(promise):
    ends = []
    for entry in (ModelEntry("C"), ModelEntry("C", **promise)):
        engine = Engine(["A", "B", entry], room=4)
        for model in "ABC":
            engine.ask(model, model, tokens=100)
        engine.run()
        ends.append(engine.times["C"][-1])
    assert ends[1] < 0.7 * ends[0]


def test_a_pinned_model_stays_and_keeps_a_tight_promise_among_switches():
    engine = Engine(["A", "B", "C", "D", ModelEntry("P", pinned=True, ttft=0.3)], room=3.5)
    assert engine.stage.state("P") != "parked"
    for model in "ABCD":
        engine.ask(model, model, tokens=200)
    for second in range(1, 12):
        engine.run(until=second)
        engine.ask("P", str(second), tokens=5)
    engine.run()
    assert len(engine.events("load")) > 10 and not engine.events("park", "P")
    assert all(on_time(engine.times[str(second)], second, 0.3, 0.1) == 5 for second in range(1, 12))


def test_a_deploy_without_room_leaves_the_rest_as_it_was():
    engine = Engine("AB")
    engine.ask("A", "r")
    engine.run(until=0.5)
    news = engine.order(deploy=[ModelEntry("P", pinned=True)])
    assert news.failed["P"].kind == "no_room" and not news.deployed
    engine.ask("P", "refused")
    engine.run()
    assert len(engine.times["r"]) == 50 and "not on this engine" in engine.ended["refused"].error


def test_others_are_served_while_a_model_is_read():
    class Slow(SimulatedStage):
        def deploy(self, entry):
            assert not any(core.flight for core in self.cores.values())
            return None if entry.name == "B" and self.now < 1 else super().deploy(entry)

    engine = Engine("A", room=3, stage=Slow)
    engine.ask("A", "r", tokens=100)
    engine.order(deploy=[ModelEntry("B")])
    engine.run()
    assert [round(news.now) for news in engine.news if "B" in news.deployed] == [1]
    assert engine.times["r"][-1] == pytest.approx(100 * 0.02, rel=0.01)


def test_undeploy_drains():
    engine = Engine("AB")
    engine.ask("B", "r")
    assert not engine.order(undeploy=["B"]).undeployed
    engine.run()
    assert len(engine.times["r"]) == 50 and engine.news[-1].undeployed == ["B"] and list(engine.stage.cores) == ["A"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_prefill_engine_hands_on_and_the_deadline_survives(policy):
    first, second = Engine("AB", policy=policy, role="prefill"), Engine("AB", policy=policy, role="decode")
    first.ask("B", "long", tokens=20, prompt=500)
    first.ask("B", "one", tokens=1)
    first.run()
    (move,) = [move for news in first.news for move in news.moves]
    assert (move.request.id, len(move.request.output), move.parcel.tokens) == ("long", 1, 500)
    assert first.ended["one"].finish_reason == "length" and first.stage.core("B").stats().steps == 1
    second.stage.now = 1000
    second.worker.obey(Order(moves=[move]))
    assert second.worker.desk.batches["B"].due == pytest.approx(1000 - first.stage.now + 10.1, abs=0.001)
    second.run()
    assert len(second.times["long"]) == second.stage.core("B").stats().computed_tokens == 19


def test_aegaeon_prefills_in_groups_of_eight():
    engine = Engine("AB", room=3, policy="rounds", role="prefill")
    for name in ["A0", "B0", *(f"A{n}" for n in range(1, 10))]:
        engine.stage.now += 0.001
        engine.ask(name[0], name)
    engine.run()
    assert [[move.model for move in news.moves] for news in engine.news if news.moves] == [["A"] * 8, ["B"], ["A"] * 2]


def test_request_level_switching_never_interrupts_and_lets_no_one_jump_the_queue():
    engine = Engine("AB", policy="request")
    for second, name in enumerate(["A0", "A1", "B0", "A2"]):
        engine.run(until=second)
        engine.ask(name[0], name, tokens=200)
    assert engine.step().reports["A"].stats.waiting == 1
    engine.run()
    times = engine.times
    assert times["A1"][0] < times["A0"][-1] < times["A1"][-1] < times["B0"][0] < times["B0"][-1] < times["A2"][0]


@pytest.mark.parametrize("policy", POLICIES)
def test_only_a_waiting_batch_is_given_away(policy):
    engine = Engine("ABC", room=2.5, policy=policy)
    for model in "ABC":
        engine.ask(model, model + "0", model + "1", tokens=300)
    engine.run(until=0.03)
    news = engine.order(give_away=["A"])
    assert news.gave_away and not news.moves
    news = engine.order(give_away=["A", "B", "C"])
    assert [move.request.id for move in news.moves] == ["C0", "C1"]  # B is on the device already
    assert [model for model, batch in engine.worker.desk.batches.items() if batch.promises] == ["A", "B"]
    engine.run()
    assert sorted(engine.ended) == ["A0", "A1", "B0", "B1"]


def test_times_are_corrected():
    wrong = replace(TOY, steps=((1, 0.0002), (1001, 0.0012)), load_seconds=0.003)
    engine = Engine("AB", believed=wrong)
    engine.ask("A", "a", tokens=400)
    engine.ask("B", "b", tokens=400)
    engine.run(until=18)
    batch = engine.worker.desk.batches["B"]
    assert batch.step_seconds == pytest.approx(0.02, rel=0.05) and batch.load_seconds == pytest.approx(0.3)


def test_the_load_says_who_runs_and_is_resident():
    engine = Engine("AB")
    engine.ask("A", "a")
    engine.run(until=0.1)
    engine.ask("B", "b", prompt=1000)
    load = engine.step().load
    assert (load.running, load.resident) == ("A", ["A"])


def test_a_growing_cache_parks_the_idle():
    engine = Engine("AB", room=2.001)
    engine.ask("A", "a", prompt=900, tokens=200)
    engine.run(until=1)
    assert engine.stage.state("B") == "resident"
    engine.run()
    assert len(engine.events("park", "B")) == 1


@pytest.mark.parametrize("role", ["simple", "prefill"])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_request_ends_once_and_leaves_nothing(policy, role):
    engine, rng, aborted, asked = Engine("ABCD", 2.001, policy, role), Random(1), set(), {}
    for number in range(1500):
        model, name, draw = rng.choice("ABCD"), str(number), rng.random()
        if draw < 0.15:
            asked[name] = model
            engine.ask(model, name, tokens=rng.choice([1, 2, 40, 10**7]), prompt=rng.randint(1, 400))
        elif draw < 0.25 and asked:
            aborted.add(name := rng.choice(list(asked)[-8:]))
            engine.order(commands={asked[name]: Command(abort=[name])})
        elif draw < 0.27:
            engine.order(give_away=[model])
        else:
            engine.step()
    engine.run()
    ends = Counter([*engine.ended, *(move.request.id for news in engine.news for move in news.moves)])
    assert set(ends.values()) == {1} and ends.keys() | aborted == asked.keys()
    assert not any(batch.context for batch in engine.worker.desk.batches.values())
    assert not any(core.busy or core.ledger.used for core in engine.stage.cores.values())
    assert not any(engine.worker.desk.held.values())


def test_an_engine_says_that_it_is_ready_and_why_it_ended():
    def life(policy, *orders):
        stage, said, coming = SimulatedStage(lambda entry: TOY, 1e7), [], list(orders)
        config = PoolConfig(ServerConfig(turn_policy=policy), (ModelEntry("A"),))

        def receive(wait):
            return [coming.pop(0)] if wait else []

        run_worker(lambda: Worker(stage, config, "simple", stage.clock, stage.profiles), receive, said.append)
        assert not stage.cores
        return said

    work = Order(deploy=[ModelEntry("A")]), Order(moves=[Move("A", Request("r", [1], 3))])
    first, *middle, last = life("deadline", *work, Order(stop=True))
    assert first.ready and last.ended == "The engine was shut down."
    assert sum(event.tokens for news in middle for event in news.events) == 3
    assert "IndexError" in life("deadline", *work)[-1].ended
    (only,) = life("round")
    assert only.misconfigured and "Did you mean 'rounds'" in only.ended


def test_a_profile_that_cannot_be_read_fails_only_its_deploy():
    def profiles(entry):
        if entry.name == "B":
            raise ConfigError("Cannot read it.")
        return TOY

    stage, entries = SimulatedStage(lambda entry: TOY, 1e7), (ModelEntry("A"), ModelEntry("B"))
    worker = Worker(stage, PoolConfig(models=entries), "simple", stage.clock, profiles)
    worker.obey(Order(deploy=list(entries)))
    news = worker.step()
    assert list(news.deployed) == list(stage.cores) == ["A"] and news.failed["B"].kind == "misconfigured"
