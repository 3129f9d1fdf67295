"""How well a model predicts a fixed text: six short passages, written for this book."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from book.tiny import SMOL
from engine.llm import LLM
from engine.params import SamplingParams

PASSAGES = (Path(__file__).parents[1] / "data" / "prose.txt").read_text(encoding="utf-8").strip().split("\n\n")


def surprises(model: str = SMOL, passages: int = len(PASSAGES), **options: Any) -> Tensor:
    """Minus the log-probability of each token but a passage's first. The options are `LLM`'s."""
    with LLM(model, **{"device": "cpu", "dtype": "float32", "max_model_len": 1024} | options) as llm:
        results = llm.generate(PASSAGES[:passages], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = [zip(result.prompt_token_ids, result.prompt_logprobs, strict=True) for result in results]
    return torch.tensor([-scores[token].logprob for passage in scored for token, scores in passage if scores])


def perplexity(surprise: Tensor) -> float:
    """The number of equally likely tokens that would leave a model as unsure as it was on average."""
    return float(surprise.mean().exp())
