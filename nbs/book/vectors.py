"""Tiny models that give vectors or scores, and transformers as their oracle."""

import functools
import string
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers as hf

from book.tiny import SHAPE, tiny_tokenizer
from engine.requests import Request

MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
DECODERS = ["llama", "mistral", "qwen2", "qwen3"]
_folders = TemporaryDirectory(prefix="tiny-embedders-")


@functools.cache
def tiny_embedder(family: str, kind: str = "AutoModel") -> str:
    """The folder of a random model, which one of transformers' auto classes has made."""
    hf.logging.disable_progress_bar()
    shape, tokenizer = SHAPE, tiny_tokenizer(SHAPE["vocab_size"])
    tokenizer.pad_token = tokenizer.eos_token
    if family not in DECODERS:
        letters = string.ascii_lowercase + string.digits + string.punctuation
        words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
        tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
        shape = {name: size for name, size in SHAPE.items() if name not in ("head_dim", "num_key_value_heads")}
        shape |= {"max_position_embeddings": 128, "pad_token_id": 1, "num_labels": 1}
        if family != "bert":
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(hf, kind).from_config(hf.AutoConfig.for_model(family, **shape), dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide a forgotten one
                parameter += 0.2 * torch.randn_like(parameter)
    folder = Path(_folders.name, f"{family}-{kind}")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@functools.cache
def oracle_of(model: str, kind: str = "AutoModel") -> Any:
    """The same checkpoint as transformers runs it."""
    return getattr(hf, kind).from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def states_by_transformers(model: str, prompt: list[int]) -> torch.Tensor:
    """The last layer's hidden states for one prompt: (tokens, hidden)."""
    return oracle_of(model)(torch.tensor([prompt])).last_hidden_state[0]


def vectors_of(core: Any, requests: list[Request]) -> torch.Tensor:
    """Run requests together, and give their vectors: (requests, width)."""
    vectors = {}
    for request in requests:
        core.add(request)
    while core.busy:
        for update in core.step():
            assert not update.error, update.error
            vectors[update.request_id] = update.vector
    return torch.tensor([vectors[request.id] for request in requests])
