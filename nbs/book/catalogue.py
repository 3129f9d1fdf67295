"""A checkpoint that is only a description, for planning."""

import json
from pathlib import Path

from book.shapes import LLAMA_8B


def write_llama(folder: Path) -> str:
    """Write the config.json of Llama 3.1 8B's shape into a folder, and return the folder."""
    model = LLAMA_8B
    sizes = {"hidden_size": model.hidden_size, "intermediate_size": model.intermediate_size}
    sizes |= {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads}
    sizes |= {"num_hidden_layers": model.layers, "vocab_size": model.vocab_size}
    described = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": model.context}
    (folder / "config.json").write_text(json.dumps(described | sizes))
    return str(folder)
