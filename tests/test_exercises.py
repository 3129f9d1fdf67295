"""The rule that every exercise has a checked solution, and the plugin that runs those solutions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tools.check_book import exercise_faults

ROOT = Path(__file__).parent.parent


def exercise(number, code, summary="Solution"):
    folded = f"<details><summary>{summary}</summary>\n\nBecause.\n\n```python\n{code}\n```\n\n</details>"
    return f"**{number}.** Why?\n\n{folded}\n\n"


def chapter(root, text, before=(), after=()):
    cells = [*map(new_code_cell, before), new_markdown_cell(f"## Exercises\n\n{text}"), *map(new_code_cell, after)]
    (root / "nbs").mkdir()
    nbformat.write(new_notebook(cells=cells), path := root / "nbs" / "10_first.ipynb")
    return path


@pytest.mark.parametrize(
    "code",
    ["assert await ask() == 2", "with refused(KeyError):\n    ask()", "with pytest.raises(KeyError):\n    ask()"],
)
def test_each_form_of_check_is_accepted(tmp_path, code):
    chapter(tmp_path, exercise(1, code))
    assert list(exercise_faults(tmp_path)) == []


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "must end with `## Exercises`"),
        ("1. Why?", "must end with `## Exercises`"),
        (exercise(1, "assert x") + exercise(3, "assert x"), "numbered **1.**, **2.**"),
        (exercise(1, "assert x") + "**2.** Why?", "Exercise 2 of 10_first.ipynb has no solution"),
        (exercise(1, "assert x", summary="Hint"), "has no solution"),
        (exercise(1, "print(x)  # assert x") + exercise(2, "assert x"), "Exercise 1 of 10_first.ipynb has no check"),
        (exercise(1, "assert True"), "has no check"),
        (exercise(1, "assert x =="), "is not Python"),
    ],
)
def test_a_faulty_exercise_is_named(tmp_path, text, message):
    chapter(tmp_path, text)
    [fault] = exercise_faults(tmp_path)
    assert message in fault


@pytest.mark.slow
def test_solutions_run_between_the_chapter_and_its_tidying_up(tmp_path):
    text = exercise(1, "print(answer)\nassert answer == 42") + exercise(2, "assert answer == 43")
    path = chapter(tmp_path, text, before=["answer = 42"], after=["del answer"])
    command = [sys.executable, "-m", "pytest", "-v", "--nbval", "--nbval-current-env", "-p", "tools.exercises", path]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ROOT}, capture_output=True, text=True)
    assert re.findall(r" (PASSED|FAILED) ", done.stdout) == ["PASSED", "PASSED", "FAILED", "PASSED"]
    assert "::Exercise 2" in done.stdout
