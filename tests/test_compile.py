"""Every kernel compiles for each generation of card, within its shared memory. No card is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from engine.ops.attention import CARDS

pytestmark = pytest.mark.slow
pytest.importorskip("triton")
ROOT = Path(__file__).parent.parent
SHAPES = ["64:3:bfloat16", "96:1:float16", "128:4:bfloat16", "256:2:bfloat16", "128:4:float32"]


def launched_kernels():
    sources = "".join(path.read_text() for path in (ROOT / "engine").rglob("*.py"))
    return set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_kernels_compile_within_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "book.ahead", str(capability), *SHAPES]
    run = subprocess.run(command, cwd=ROOT / "nbs", env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    assert {entry["kernel"] for entry in compiled} == launched_kernels()
    assert [entry for entry in compiled if entry["shared"] > CARDS[capability].shared_bytes] == []
