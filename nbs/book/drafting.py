"""Ways to watch a drafter that is a network, and to decide when it drafts."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from engine.core import Core
from engine.requests import Request
from engine.scheduler.scheduler import Chunk, Sequence, StepPlan
from engine.speculation.verifier import Drafter, Pace


class Timetable(Pace):
    """Asks for as many drafts as a function of the step's number and the row says."""

    def __init__(self, core: Core, wanted: Callable[[int, int], int]) -> None:
        self.scheduler, self.wanted = core.loop.scheduler, wanted

    def length(self, drafter: Drafter, sequence: Sequence, most: int, others: int) -> int:
        return min(most, self.wanted(self.scheduler.totals.steps, sequence.row))


def fitful(step: int, row: int) -> int:
    """Each row wants its own number of drafts, and none at all for some steps on end."""
    return (step + row) % 5 if (step + 2 * row) % 11 < 7 else 0


class Proposal(NamedTuple):
    """A request's tokens as the device had them, and the drafts that were put behind them."""

    request: str
    tokens: list[int]
    drafts: list[int]


def watch(core: Core, wanted: Callable[[int, int], int] = lambda step, row: 99) -> list[Proposal]:
    """Make a core draft by a timetable. The list that is returned grows with every proposal."""
    runner: Any = core.loop.runner
    drafter, tables, proposals = runner.drafters[-1], runner.passes.board.tables, list[Proposal]()

    def draft(plan: StepPlan, chunks: list[Chunk]) -> None:
        type(drafter).draft(drafter, plan, chunks)
        for chunk in chunks:
            row, length = tables["tokens"][chunk.row].tolist(), int(tables["computed"][chunk.row]) + 1
            proposals.append(Proposal(chunk.request.id, row[:length], row[length : length + chunk.count - 1]))

    runner.pace, drafter.draft = Timetable(core, wanted), draft
    return proposals


def kindred_requests(number: int, vocab_size: int = 512, **options: Any) -> list[Request]:
    """Prompts that share their first 40 tokens with others, and no penalties, which a drafter would not know of."""
    rng = Random(number)
    openings = [rng.choices(range(vocab_size), k=40) for _ in range(2)]
    prompts = [rng.choice(openings) + rng.choices(range(vocab_size), k=rng.randint(1, 30)) for _ in range(number)]
    return [Request(f"r{i}", prompt, rng.randint(12, 40), seed=i, **options) for i, prompt in enumerate(prompts)]
