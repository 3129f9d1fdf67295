"""A drafter that has been told the answers, for trying the verifier on models whose text no one could guess."""

from collections.abc import Mapping
from random import Random

from engine.core import Core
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
