"""For trying speculation: a drafter that has been told the answers, and tasks for a real model."""

from collections.abc import Mapping
from random import Random
from typing import Any
from unittest.mock import patch

from engine.core import Core
from engine.llm import LLM
from engine.params import SamplingParams
from engine.requests import Update
from engine.scheduler.scheduler import Sequence
from engine.speculation.verifier import Guesser, Pace

NGRAMS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4}


class Psychic(Guesser):
    """Knows each request's output, and gives each token of it rightly with the chance `accuracy`."""

    def __init__(self, core: Core, answers: Mapping[str, list[int]], accuracy: float) -> None:
        super().__init__(core.loop.runner.passes.board)
        self.answers, self.accuracy, self.rng = answers, accuracy, Random(0)
        self.vocab_size = core.model_config.vocab_size

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        """The answer from the confirmed tokens on, with mistakes. It goes on past the answer's end."""
        truth = [*self.answers.get(sequence.request.id, [])[sequence.generated :], *[1] * count][:count]
        return [token if self.rng.random() < self.accuracy else (token + 1) % self.vocab_size for token in truth]


def foretell(core: Core, answers: Mapping[str, list[int]], accuracy: float = 0.8, paced: bool = False) -> Psychic:
    """Put a `Psychic` in the place of a speculating core's drafter. Unless `paced`, it drafts in every step."""
    runner = core.loop.runner
    runner.drafters[-1] = psychic = Psychic(core, answers, accuracy)
    runner.pace = runner.pace if paced else Pace()
    return psychic


CODE = """def describe(orders):
    total = sum(order.price * order.quantity for order in orders)
    largest = max(orders, key=lambda order: order.price)
    print("There are", len(orders), "orders, and the largest is", largest.name)
    return total"""
EDIT = f"Rename the function to summarize. Reply with the whole code.\n\n```python\n{CODE}\n```"
STORY = "Write a short story about a lighthouse."
PERSON = "Describe this person in JSON: Ada Lovelace, born in London in 1815, was a mathematician."
FIELDS = {"first_name": "string", "last_name": "string", "city_of_birth": "string", "year_of_birth": "integer"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in (FIELDS | {"main_occupation": "string"}).items()},
    "required": [*FIELDS, "main_occupation"],
}


def by_step(llm: LLM, question: str, max_tokens: int = 100, **options: Any) -> list[list[int]]:
    """The greedy answer to a question: the tokens that each step gave."""
    engine, params = llm.llm_engine, SamplingParams(temperature=0, max_tokens=max_tokens, **options)
    steps: list[list[int]] = []
    step = engine.core.step

    def watched() -> list[Update]:
        updates = step()
        steps.extend(update.tokens for update in updates)
        return updates

    with patch.object(engine.core, "step", watched):
        llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
    return steps
