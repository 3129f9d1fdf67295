"""EAGLE-3 heads with random weights for the tiny checkpoints, and a forward pass that shares no code with ours."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from book.tiny import oracle

LAYER = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}


def head_tensors(words: int = 200, hidden: int = 64, embedding: bool = False, seed: int = 0) -> dict[str, Tensor]:
    """Random tensors under the names that EAGLE's authors give them, for a target of width 64 with 512 tokens."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "fc": (hidden, 3 * 64),
        "midlayer.input_layernorm": (hidden,),
        "midlayer.hidden_norm": (hidden,),
        "midlayer.self_attn.q_proj": (64, 2 * hidden),
        "midlayer.self_attn.k_proj": (16, 2 * hidden),
        "midlayer.self_attn.v_proj": (16, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, 64),
        "midlayer.post_attention_layernorm": (hidden,),
        "midlayer.mlp.gate_proj": (96, hidden),
        "midlayer.mlp.up_proj": (96, hidden),
        "midlayer.mlp.down_proj": (hidden, 96),
        "norm": (hidden,),
        "lm_head": (words, hidden),
    } | ({"embed_tokens": (512, hidden)} if embedding else {})
    spread = {"fc": 0.02}  # or the state would drown what attention adds to it
    tensors = {
        f"{name}.weight": spread.get(name, 0.2) * torch.randn(shape, generator=generator) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    chosen = torch.randperm(512, generator=generator)[:words].sort().values
    return tensors | {"d2t": chosen - torch.arange(words), "t2d": torch.isin(torch.arange(512), chosen)}


def write_head(beside: str, tensors: dict[str, Tensor], layout: str = "specforge", **changes: Any) -> str:
    """Save a head in a new folder beside a checkpoint: as its "authors", "specforge" or "speculators" would."""
    folder = Path(tempfile.mkdtemp(prefix="head-", dir=Path(beside).parent))
    layer, words = LAYER | {"hidden_size": len(tensors["norm.weight"])}, len(tensors.get("d2t", range(512)))
    if layout == "speculators":
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    else:
        config = layer | {"architectures": ["LlamaForCausalLM" if layout == "authors" else "LlamaForCausalLMEagle3"]}
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": words} | changes))
    if layout == "authors":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return str(folder)


class PlainHead:
    """The paper's arithmetic on whole sequences: no cache, no pages, and transformers for the target."""

    def __init__(
        self, target: Any, tensors: dict[str, Tensor], taps: tuple[int, ...], norm_before_residual: bool = False
    ) -> None:
        self.target = oracle(target) if isinstance(target, str) else target
        self.taps, self.norm_before_residual = taps, norm_before_residual
        borrowed = {"embed_tokens": self.target.get_input_embeddings().weight, "lm_head": self.target.lm_head.weight}
        self.w = borrowed | {name.removesuffix(".weight").rpartition(".")[2]: each for name, each in tensors.items()}

    def norm(self, x: Tensor, name: str) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + LAYER["rms_norm_eps"]).rsqrt() * self.w[name]

    def layer(self, states: Tensor, tokens: list[int]) -> Tensor:
        """The next state after each pair of a state and the token that followed it."""
        w, normed = self.w, self.norm(states, "hidden_norm")
        pairs = torch.cat([self.norm(w["embed_tokens"][tokens], "input_layernorm"), normed], dim=1)
        q, k, v = ((pairs @ w[f"{name}_proj"].T).unflatten(1, (-1, 16)).transpose(0, 1) for name in "qkv")
        angles = torch.arange(len(tokens))[:, None] * LAYER["rope_theta"] ** (-torch.arange(8) / 8)
        q, k = (torch.complex(x[..., :8], x[..., 8:]) * torch.exp(1j * angles) for x in (q, k))
        scores = (q @ k.conj().mT).real / 4 + torch.full((len(tokens),) * 2, -torch.inf).triu(1)
        x = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ w["o_proj"].T
        x = x + (normed if self.norm_before_residual else states)
        y = self.norm(x, "post_attention_layernorm")
        return x + (F.silu(y @ w["gate_proj"].T) * (y @ w["up_proj"].T)) @ w["down_proj"].T

    def states(self, tokens: list[int]) -> Tensor:
        """The target's three layer inputs after each token, mixed into one."""
        inputs = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([inputs[tap][0] for tap in self.taps], dim=1) @ self.w["fc"].T

    def logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary."""
        logits = torch.full((len(states), 512), -torch.inf)
        logits[:, self.w.get("t2d", slice(None))] = self.norm(states, "norm") @ self.w["lm_head"].T
        return logits

    @torch.no_grad()
    def drafts(self, tokens: list[int], count: int) -> list[int]:
        """Its greedy guesses of what follows these tokens, the last of which the target has not read."""
        states, following = self.states(tokens[:-1]), tokens[1:]
        for _ in range(count):
            states = torch.cat([states, self.layer(states, following)[-1:]])
            following = [*following, int(self.logits(states[-1:]).argmax())]
        return following[-count:]
