"""Tiny checkpoints of many families, each with settings that make its peculiarities matter."""

from copy import deepcopy
from typing import Any

import torch
import transformers as hf

from book.tiny import SHAPE, tiny_checkpoint, tiny_tokenizer

WINDOW, NO_PAD = {"sliding_window": 24}, {"pad_token_id": None}
GEMMA = WINDOW | {"query_pre_attn_scalar": 8}
STRETCHED = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [3.0] * 6}
PHI4 = {"partial_rotary_factor": 0.75, "rope_parameters": LONGROPE, "tie_word_embeddings": True}
MULTI_HEAD = {"num_key_value_heads": 4}

OWN: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral with a window": ("mistral", WINDOW),
    "qwen2, one layer of three windowed": (
        "qwen2",
        WINDOW | {"use_sliding_window": True, "num_hidden_layers": 3, "max_window_layers": 2},
    ),
    "gemma 2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma 2, heads of 256": ("gemma2", WINDOW | {"head_dim": 256, "attn_logit_softcapping": 5.0}),
    "gemma 3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 7, "sliding_window_pattern": 3, "rope_parameters": STRETCHED},
    ),
    "phi-3": ("phi3", NO_PAD | {"sliding_window": 47}),
    "phi-4-mini": ("phi3", NO_PAD | PHI4 | {"original_max_position_embeddings": 512}),
    "smollm3": ("smollm3", NO_PAD | {"num_hidden_layers": 4}),
    "gpt-2": ("gpt2", MULTI_HEAD | {"scale_attn_by_inverse_layer_idx": True}),
}
BORROWED: dict[str, tuple[str, dict[str, Any]]] = {
    "olmo 2": ("olmo2", {}),
    "granite": ("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.4, "embedding_multiplier": 3.0}),
    "gpt-neox": ("gpt_neox", MULTI_HEAD),
    "starcoder2": ("starcoder2", WINDOW),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "cohere 2": ("cohere2", WINDOW | {"num_hidden_layers": 4, "logit_scale": 0.5}),
    "phi-2": ("phi", {}),
    "stablelm": ("stablelm", {}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
}


def specimen(name: str) -> str:
    """The folder of one of the checkpoints above."""
    family, changes = (OWN | BORROWED)[name]
    return tiny_checkpoint(family, **deepcopy(changes))


def seeing_gemma(folder: str, **saving: Any) -> Any:
    """Write a Gemma 3 with a vision tower, and return it."""
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SHAPE | deepcopy(OWN["gemma 3"][1])
    config = hf.Gemma3Config(text_config=text, vision_config=tower | {"image_size": 32}, mm_tokens_per_image=4)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = hf.Gemma3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(folder, **saving)
    tiny_tokenizer(512).save_pretrained(folder)
    return model
