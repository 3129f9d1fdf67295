"""A pytest plugin that runs the solutions of a chapter's exercises after its cells.

    python -m pytest --nbval -p tools.exercises nbs/10_scheduler.ipynb

The solutions run in order, in the kernel that has just run the chapter, which is where a reader would try them.
"""

from collections import defaultdict
from collections.abc import Generator
from itertools import takewhile

import pytest
from nbformat.v4 import new_code_cell
from nbval.plugin import IPyNbCell, IPyNbFile

from tools.check_book import HEADING, exercises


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
