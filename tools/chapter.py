"""Edit a chapter as text.

    python tools/chapter.py edit 10     open it in $EDITOR, then save it
    python tools/chapter.py open 10     write .edit/10_scheduler.py from the notebook
    python tools/chapter.py save 10     carry the text back, format, export to engine/, run, and store the outputs

To start a chapter, write .edit/NN_name.py in jupytext's percent format and save it. One that goes between NN and the
next number takes a letter, as in NNb_name.py.
"""

import argparse
import hashlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
from jupytext.combine import combine_inputs_with_outputs
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbdev.doclinks import nbdev_export

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS, TEXTS = ROOT / "nbs", ROOT / ".edit"
KERNEL = {"kernelspec": {"display_name": "python3", "language": "python", "name": "python3"}}


def find(prefix: str) -> str:
    """The one chapter whose name starts with `prefix`. A bare number does not match that number with a letter."""
    prefix += "_" * prefix.isdigit()
    names = {path.stem for path in [*NOTEBOOKS.glob(f"{prefix}*.ipynb"), *TEXTS.glob(f"{prefix}*.py")]}
    if len(names) != 1:
        sys.exit(f"'{prefix}' must match one chapter, but matches {sorted(names) or 'none'}.")
    return names.pop()


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


class Chapter:
    """A notebook, its text copy, and a record of what both held when they last agreed."""

    def __init__(self, name: str) -> None:
        self.notebook, self.text = NOTEBOOKS / f"{name}.ipynb", TEXTS / f"{name}.py"
        self.record = TEXTS / f"{name}.synced"

    def changed(self, path: Path) -> bool:
        return path.exists() and not (self.record.exists() and digest(path) in self.record.read_text().split())

    def open(self) -> None:
        if self.changed(self.text):
            print(f"{self.text} has edits that are not saved, so it is kept. Delete it to start from the notebook.")
            return
        notebook = nbformat.read(self.notebook, as_version=4)
        notebook.metadata = {"jupytext": {"notebook_metadata_filter": "-all", "cell_metadata_filter": "tags,-all"}}
        TEXTS.mkdir(exist_ok=True)
        self.text.write_text(jupytext.writes(notebook, fmt="py:percent"), encoding="utf-8")
        self.record.write_text(f"{digest(self.notebook)} {digest(self.text)}")

    def save(self) -> None:
        if not self.changed(self.text):
            self.open()
        if self.changed(self.notebook):
            sys.exit(f"{self.notebook} changed after it was opened. Move {self.text} aside and open it again.")
        notebook = jupytext.reads(self.text.read_text(encoding="utf-8-sig"), fmt="py:percent")
        if self.notebook.exists():
            notebook = combine_inputs_with_outputs(notebook, nbformat.read(self.notebook, as_version=4))
        self.write(notebook)
        for command in (["check", "--select", "I", "--fix"], ["format"]):
            subprocess.run([sys.executable, "-m", "ruff", *command, "-q", self.notebook], check=False)
        self.record.write_text(f"{digest(self.notebook)} {digest(self.text)}")
        self.open()

    def run(self) -> None:
        notebook = nbformat.read(self.notebook, as_version=4)
        os.environ.pop("MPLBACKEND", None)  # any but the kernel's own would drop the figures
        os.environ["PYTHONPATH"] = str(ROOT)
        where = {"metadata": {"path": NOTEBOOKS}}
        client = NotebookClient(notebook, resources=where, record_timing=False, coalesce_streams=True)
        client.skip_cells_with_tag = "gpu"
        client.create_kernel_manager().transport_encryption = "auto"
        try:
            client.execute(stderr=subprocess.DEVNULL)  # ipykernel may print a traceback of its own as it shuts down
        except CellExecutionError as error:
            sys.exit(f"{self.notebook.name} is saved and exported, but a cell failed:\n{error}")
        self.write(notebook)

    def write(self, notebook: nbformat.NotebookNode) -> None:
        """Store the notebook without what differs from run to run."""
        notebook.metadata = nbformat.from_dict(KERNEL)
        for cell in notebook.cells:
            cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
                for part in [cell, *cell.outputs]:
                    if "execution_count" in part:
                        part.execution_count = None
        nbformat.write(notebook, self.notebook)
        self.record.write_text(f"{digest(self.notebook)} {digest(self.text)}")


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("action", choices=["edit", "open", "save"])
    cli.add_argument("chapters", nargs="+", help="the start of each chapter's name")
    cli.add_argument("--no-run", action="store_true", help="export without running the cells")
    options = cli.parse_args()
    os.chdir(ROOT)
    chapters = [Chapter(find(prefix)) for prefix in options.chapters]
    for chapter in chapters:
        if options.action != "save":
            chapter.open()
        if options.action == "edit":
            subprocess.run([*shlex.split(os.environ.get("EDITOR", "vi")), chapter.text], check=True)
        if options.action != "open":
            chapter.save()
        print(chapter.text.relative_to(ROOT))
    if options.action != "open":
        nbdev_export.__wrapped__()
        for chapter in [] if options.no_run else chapters:
            chapter.run()


if __name__ == "__main__":
    main()
