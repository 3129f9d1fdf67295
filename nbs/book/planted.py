"""Bugs that could have been written, each as one change to the source of a real function."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from types import CodeType
from typing import NamedTuple

from engine.chaos.world import Broken, World, live


class Bug(NamedTuple):
    where: str
    right: str
    wrong: str


BUGS = {
    "a late result is believed": Bug(
        "scheduler.scheduler:Scheduler.commit", "sequence is None or sequence.ticket != chunk.ticket", "not sequence"
    ),
    "wrong drafts count as computed": Bug(
        "scheduler.scheduler:Scheduler.commit", "sequence.planned -= chunk.samples - len(tokens)", "pass"
    ),
    "preemption keeps a prompt's scores": Bug(
        "scheduler.scheduler:Roster.remove", "sequence.prompt_scores = []", "pass"
    ),
    "the tree ignores the adapter": Bug(
        "kvcache.radix:page_key", "(request.cache_salt, request.adapter)", "request.cache_salt"
    ),
    "a failed admission keeps its lock": Bug("kvcache.radix:PrefixLedger.admit", "self.tree.unlock(path)", "pass"),
    "a replaced twin is not freed": Bug("kvcache.radix:PrefixLedger.publish", "self.pool.give([node.page])", "pass"),
    "a window slides past drafts": Bug(
        "kvcache.windows:WindowLedger.grow", "min(sequence.planned, len(sequence.tokens) - 1)", "sequence.planned"
    ),
    "a copy overtakes the step in flight": Bug(
        "kvcache.offload:TieredLedger.release", "self.shelf.hot.update(self.tables[sequence])", "pass"
    ),
    "a step overtakes a copy": Bug("kvcache.offload:HostTier.run", "self.lead_steps()", "pass"),
    "the host's pages outlive a failed step": Bug(
        "kvcache.offload:attach", "shelf.clear()\n        tier.follow_steps()", "tier.follow_steps()"
    ),
    "a failed step kills its engine": Bug("core:Loop.step", "or not self.alone", "or self.alone"),
    "a lost parcel's slots are believed": Bug("pool.handoff:unpack", "ledger.shelf.drop(unfilled)", "pass"),
    "one adapter too many is admitted": Bug("model.lora:Turnstile.__call__", "<= self.slots", "<= self.slots + 1"),
    "an abort leaves its grammar behind": Bug("masks:Guide.abort", "self.cursors.pop(request_id, None)", "pass"),
    "parking forgets the last row": Bug("pool.parking:worth_keeping", "[: top + 1]", "[:top]"),
    "a resumed request starts again": Bug("pool.fleet:send", "output=job.output[:]", "output=[]"),
    "a draining model gets no new engine": Bug("pool.fleet:wanted", " or bool(model.jobs)", ""),
    "an aborted request's parcel is kept": Bug("pool.router:take_moves", "discard(fleet, move.parcel, engine)", "pass"),
    "an engine is robbed only once": Bug("pool.router:take_moves", "engine.thief = None", "pass"),
}


@contextmanager
def planted(name: str) -> Iterator[None]:
    """Within this context, a real function runs with a bug. Its file is not touched."""
    where, right, wrong = BUGS[name]
    function = inspect.unwrap(resolve_name(f"engine.{where}"))
    source, usual = inspect.getsource(function), function.__code__
    assert source.count(right) == 1, f"{where} has changed. Plant {name!r} anew in nbs/book/planted.py."
    is_method = source.startswith(" ")
    code = compile("class Planted:\n" * is_method + source.replace(right, wrong), f"<{where}, with a bug>", "exec")
    for wanted in ["Planted"] * is_method + [function.__name__]:
        code = next(part for part in code.co_consts if isinstance(part, CodeType) and part.co_name == wanted)
    function.__code__ = code
    try:
        yield
    finally:
        function.__code__ = usual


def hunt(name: str, most: int, seed: int = 0) -> tuple[int, Broken | None]:
    """Run worlds with a bug until one breaks, or `most` steps have passed. Return the steps, and the failure."""
    steps = 0
    with planted(name):
        while steps < most:
            try:
                steps += live(World(seed))["step"]
            except Broken as broken:
                return steps + broken.step, broken
            seed += 1
    return steps, None
