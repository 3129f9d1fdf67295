"""Triton has no macOS build. Without it the engine serves, and the kernel chapters run and print the same."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
HIDE = "import sys; sys.modules['triton'] = None  # importing it fails, and find_spec finds nothing\n"

SERVE = """
import pytest

from book.tiny import greedy, oracle, tiny_checkpoint
from engine import LLM, SamplingParams
from engine.config import ConfigError

model, prompt = tiny_checkpoint("llama"), [5, 6, 7, 8]
with LLM(model, device="cpu") as llm:
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
assert list(result.outputs[0].token_ids) == greedy(oracle(model), prompt, 8)
with pytest.raises(ConfigError, match="Triton is not installed"):
    LLM(model, device="cpu", ops="triton")
"""

CHAPTERS = """
import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

for name in ["30_kernels", "31_attention", "32_sampling_kernel", "33_backends"]:
    namespace = {"__name__": "__main__"}
    for cell in json.loads(Path(f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            with redirect_stdout(StringIO()) as printed:
                exec(compile("".join(cell["source"]), f"{name}, cell {cell['id']}", "exec"), namespace)
            stored = "".join("".join(output.get("text", [])) for output in cell["outputs"])
            assert printed.getvalue() == stored, (name, printed.getvalue(), stored)
    assert namespace["HAS_TRITON"] is False
"""


@pytest.mark.parametrize("script", [SERVE, CHAPTERS], ids=["the engine serves", "the chapters run"])
def test_without_triton(script):
    command, environment = [sys.executable, "-c", HIDE + script], os.environ | {"MPLBACKEND": "Agg"}
    run = subprocess.run(command, cwd=ROOT / "nbs", env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
