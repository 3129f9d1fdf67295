"""The quick set of simulated worlds. benchmarks/chaos.py runs more of them, and replays one."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from book.planted import BUGS, hunt, planted
from engine.chaos.world import KINDS, World, live

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parent.parent / "benchmarks" / "chaos.py"


def test_no_world_breaks_and_every_kind_of_trouble_happens():
    counts = Counter()
    for seed in range(150):  # any change to the engine changes what a seed brings, so go on until all has happened
        counts += live(World(seed))
        if seed >= 11 and all(counts[kind] for kind in KINDS):
            break
    assert [kind for kind in KINDS if not counts[kind]] == []
    assert counts["answer"] > 2 * counts["error"]


def test_a_seed_brings_the_same_world_in_another_process():
    environment = os.environ | {"PYTHONHASHSEED": "1"}  # so that its sets of strings have another order
    printed = subprocess.run([sys.executable, SCRIPT, "--seed", "2"], env=environment, capture_output=True, check=True)
    assert json.loads(printed.stdout) == live(World(2))


@pytest.mark.parametrize("bug", ["a resumed request starts again", "an abort leaves its grammar behind"])
def test_a_planted_bug_is_caught_and_the_failure_names_its_seed(bug):
    _, broken = hunt(bug, 20_000)
    assert str(broken).endswith(f"python benchmarks/chaos.py --seed {broken.seed}")


@pytest.mark.parametrize("bug", BUGS)
def test_each_bug_can_still_be_planted(bug):
    with planted(bug):  # which raises if the line that it changes has gone
        pass
