"""A router and real workers on simulated devices, stepped by hand on one clock, and a picture of what they did."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from book.style import GREY, INK, PALETTE, RED
from engine.async_llm import Command
from engine.pool.config import ModelEntry, PoolConfig, ServerConfig
from engine.pool.messages import News, Order
from engine.pool.router import Router, Seat
from engine.pool.simulated import SimulatedStage
from engine.pool.turns import Profile
from engine.pool.worker import Worker
from engine.requests import Request, Stats, Update

# A step takes 10 ms and a little for each token. Weights take 0.3 s to load, and a device has room for one model's.
TOY = Profile(((1, 0.01), (1001, 0.11)), 0.0, 0.0, 0.3, weight_bytes=10**6, token_bytes=1)
RESTART = 1.0  # seconds until a dead engine's replacement is ready


class Rig:
    """`models` are letters or entries, and `server` the keys of a pool file. `fatal` says which orders kill."""

    def __init__(
        self,
        models: Sequence[str | ModelEntry],
        profiles: Callable[[ModelEntry], Profile] = lambda _: TOY,
        **server: Any,
    ) -> None:
        entries = tuple(ModelEntry(each) if isinstance(each, str) else each for each in models)
        self.config, self.profiles, self.now = PoolConfig(ServerConfig(**server), entries), profiles, 0.0
        nodes, roles = range(self.config.server.nnodes), self.config.server.roles(1)
        self.seats = [Seat(role, node) for node in nodes for role in roles]
        self.router = Router(self.config, self.seats, lambda: self.now)
        self.fleet = self.router.fleet
        self.workers: dict[int, Worker] = {}
        self.stirred: set[int] = set()  # the engines that have had an order since their last step
        self.stepping: dict[int, News] = {}  # what each engine will say when its step is over
        self.starts = dict.fromkeys(range(len(self.seats)), 0.0)
        self.fatal: Callable[[Order], object] = lambda order: False
        self.orders: list[tuple[int, Order]] = []
        self.tokens: dict[str, int] = defaultdict(int)
        self.ended: dict[str, Update] = {}
        self.answers: dict[int, tuple[Any, str | None]] = {}
        self.stats: dict[str, Stats] = {}
        self.run(0)
        for entry in self.config.startup:
            self.router.deploy(entry)
        self.run(0)

    def ask(self, model: str, name: str, tokens: int = 100, prompt: Sequence[int] = (1,) * 20, **options: Any) -> None:
        """Send a request."""
        self.router.command(model, Command(add=[Request(name, list(prompt), tokens, **options)]))
        self.deliver()

    def kill(self, engine: int, restart: float = RESTART) -> None:
        """End an engine without warning."""
        self.workers.pop(engine, None)
        self.stepping.pop(engine, None)
        self.starts[engine] = self.now + restart
        self.router.news(engine, News(ended="It was killed."))

    def homes(self, model: str) -> list[int]:
        """The engines on which a model is ready."""
        replicas = self.router.models[model].replicas
        return sorted(engine.number for engine, replica in replicas.items() if replica.state == "ready")

    def where(self, name: str) -> list[int]:
        """The engines that a request has been sent to, in order."""
        return [engine for engine, order in self.orders for move in order.moves if move.request.id == name]

    def deliver(self) -> None:
        """Carry the router's messages."""
        orders, reports = self.router.take()
        for model, report in reports:
            self.stats[model] = report.stats
            self.answers |= {number: (value, error) for number, value, error in report.answers}
            for update in report.updates:
                assert update.request_id not in self.ended, f"{update.request_id} went on after its end"
                self.tokens[update.request_id] += len(update.tokens)
                if update.finish_reason:
                    self.ended[update.request_id] = update
        self.orders += orders
        doomed = {engine for engine, order in orders if self.fatal(order)}
        for engine, order in orders:
            if worker := self.workers.get(engine):
                worker.stage.now = max(worker.stage.now, self.now)
                worker.obey(order)
                self.stirred.add(engine)
        for engine in sorted(doomed):
            self.kill(engine)
        if doomed:
            self.deliver()

    def run(self, seconds: float = 30) -> None:
        """Let time pass."""
        end, tick = self.now + seconds, self.now
        while True:
            self.deliver()
            busy = {n: worker.stage.now for n, worker in self.workers.items() if worker.busy or n in self.stirred}
            busy |= {n: news.now for n, news in self.stepping.items()}
            engine, moment = min((busy | self.starts).items(), key=lambda pair: pair[1], default=(0, inf))
            if min(moment, tick) > end:
                self.now = end
                return
            self.now = max(self.now, min(moment, tick))
            if tick < moment:
                self.router.tick()
                tick += 0.1
            elif self.starts.pop(engine, None) is not None:
                self.start(engine)
            elif engine in self.stepping:
                self.router.news(engine, self.stepping.pop(engine))
            else:
                self.stirred.discard(engine)
                worker = self.workers[engine]
                worker.stage.now = max(worker.stage.now, self.now)
                self.stepping[engine] = worker.step()

    def start(self, engine: int) -> None:
        """Give a seat a new worker."""
        stage = SimulatedStage(self.profiles, 1.5 * TOY.weight_bytes)
        stage.now = self.now
        self.workers[engine] = Worker(stage, self.config, self.seats[engine].role, lambda: stage.now, self.profiles)
        self.router.news(engine, News(ready=True, now=self.now))


def draw_events(ax: Axes, events: Sequence[dict[str, Any]], lanes: Sequence[str], models: Sequence[str]) -> None:
    """A lane for each engine: its turns in their models' colours, its loads below them, its steals and its deaths."""
    colours = dict(zip(models, PALETTE, strict=False))
    for event in events:
        y, time = -(event["engine"] or 0), event["time"]
        if event["kind"] in ("turn", "load"):
            box, alpha = ((y - 0.15, 0.5), 1) if event["kind"] == "turn" else ((y - 0.33, 0.14), 0.5)
            ax.broken_barh([(time, event["end"] - time)], box, color=colours[event["model"]], alpha=alpha, lw=0)
        elif event["kind"] == "steal":
            ax.annotate("", (time, y), (time, -event["source"]), arrowprops={"arrowstyle": "-|>", "color": INK})
        elif event["kind"] == "died":
            ax.plot(time, y + 0.1, "X", color=RED, mec="white", ms=11)
    ax.set_yticks([-number for number in range(len(lanes))], lanes)
    ax.set_ylim(0.45 - len(lanes), 0.55)
    ax.spines["left"].set_visible(False)
    ax.tick_params(left=False)


def draw_runs(runs: dict[str, tuple[Sequence[dict[str, Any]], Sequence[Seat]]], models: Sequence[str]) -> None:
    """One panel for each run's events and seats, on one axis of time."""
    heights = [len(seats) for _, seats in runs.values()]
    size = (7.5, 0.7 + 0.35 * len(runs) + 0.42 * sum(heights))
    figure, axes = plt.subplots(len(runs), figsize=size, sharex=True, squeeze=False, height_ratios=heights)
    for ax, (title, (events, seats)) in zip(axes[:, 0], runs.items(), strict=True):
        draw_events(ax, events, [f"{number}: {seat.role}" for number, seat in enumerate(seats)], models)
        ax.set_title(title)
    axes[-1, 0].set_xlabel("seconds")
    keys = [Patch(color=colour, label=name) for name, colour in zip(models, PALETTE, strict=False)]
    figure.legend(handles=[*keys, Patch(color=GREY, alpha=0.5, label="thin: a load")], loc="outside right center")
    plt.show()


def draw_rigs(rigs: dict[str, Rig]) -> None:
    """What the engines of some rigs did."""
    models = list(next(iter(rigs.values())).router.models)
    draw_runs({title: (list(rig.fleet.events), rig.seats) for title, rig in rigs.items()}, models)
