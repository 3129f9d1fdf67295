"""Read a chapter's exercises, and run their solutions after its cells.

    python -m pytest --nbval -p tools.exercises nbs/10_scheduler.ipynb

The solutions run in order, in the kernel that has just run the chapter, which is where a reader would try them.
"""

import re
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from itertools import takewhile

import pytest
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell
from nbval.plugin import IPyNbCell, IPyNbFile

HEADING = "## Exercises\n"


@dataclass(frozen=True)
class Exercise:
    number: int
    solution: str  # what is folded away; empty if nothing is

    @property
    def code(self) -> str:
        return "\n".join(re.findall(r"^```python\n(.*?)^```$", self.solution, re.MULTILINE | re.DOTALL))


def exercises(notebook: NotebookNode) -> list[Exercise]:
    """What follows the heading "Exercises", cut at each bold number."""
    prose = "\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    _, *parts = re.split(r"^\*\*(\d+)\.\*\*", prose.partition(HEADING)[2], flags=re.MULTILINE)
    folded = re.compile(r"<details><summary>Solution</summary>(.*?)</details>", re.DOTALL)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [Exercise(int(number), "".join(folded.findall(text))) for number, text in pairs]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Add a cell for each solution, ahead of any that tidy up. Its assertions judge it, and not its output."""
    report = yield
    if isinstance(collector, IPyNbFile) and report.passed:
        before = takewhile(lambda cell: HEADING not in cell.source, collector.nb.cells)
        place = sum(cell.cell_type == "code" for cell in before)
        report.result[place:place] = [
            IPyNbCell.from_parent(
                collector,
                name=f"Exercise {exercise.number}",
                cell_num=place,
                cell=new_code_cell(exercise.code),
                options=defaultdict(bool),
            )
            for exercise in exercises(collector.nb)
        ]
    return report
