"""Check the book's rules: engine/ is what the notebooks export, no chapter imports a later one, links work, and
every exercise has a solution that checks something.

python tools/check_book.py
"""

import ast
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import resolve_name
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

EXPORT = "from nbdev.doclinks import nbdev_export; nbdev_export.__wrapped__()"
HEADING = "## Exercises\n"
CHECKERS = {"refused", "pytest.raises", "torch.testing.assert_close"}


def notebooks(root: Path) -> list[Path]:
    """The notebooks in reading order. The index sorts last, so it may show the finished engine."""
    return sorted((root / "nbs").glob("*.ipynb"))


def cells(notebook: Path, kind: str) -> list[str]:
    return [cell.source for cell in nbformat.read(notebook, as_version=4).cells if cell.cell_type == kind]


def package_files(root: Path) -> dict[Path, str]:
    """The package's Python. The files of the page at /, in engine/server/page/, are source and are not compared."""
    paths = (path for path in (root / "engine").rglob("*.py") if path.name != "_modidx.py")
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in paths}


def export_faults(root: Path) -> Iterator[str]:
    """Export into an empty folder and compare, because nbdev never deletes a module that has lost its notebook."""
    with TemporaryDirectory() as folder:
        copy = Path(folder)
        (copy / "nbs").mkdir()
        for path in [root / "settings.ini", *notebooks(root)]:
            shutil.copy(path, copy / path.relative_to(root))
        subprocess.run([sys.executable, "-c", EXPORT], cwd=copy, check=True)
        fresh, stored = package_files(copy), package_files(root)
    for path in sorted(fresh | stored):
        if path not in fresh:
            yield f"{path} comes from no notebook. Delete it."
        elif fresh[path] != stored.get(path):
            yield f"{path} is not what its notebook exports. Make any change in the notebook, then run `make export`."


def exported_module(notebook: Path) -> str | None:
    found = re.search(r"^#\s*\|\s*default_exp\s+(\S+)", "\n".join(cells(notebook, "code")), re.MULTILINE)
    return f"engine.{found[1]}" if found else None


def imports(source: str, module: str) -> Iterator[str]:
    """The dotted name of everything that `source`, a part of `module`, imports at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def reached(root: Path, source: str, module: str, seen: set[str]) -> Iterator[tuple[str, str]]:
    """What `source` imports, itself or through the helpers in nbs/book/, each with the module that does it."""
    for name in imports(source, module):
        yield name, module
        helper = ".".join(name.split(".")[:2])
        path = root / "nbs" / f"{helper.replace('.', '/')}.py"
        if helper not in seen and path.exists():
            seen.add(helper)
            yield from reached(root, path.read_text(encoding="utf-8"), helper, seen)


def import_faults(root: Path) -> Iterator[str]:
    """Imports of later chapters, whether in exported cells, in demonstrations or inside functions."""
    modules = {notebook: exported_module(notebook) for notebook in notebooks(root)}
    owners = {module.removesuffix(".__init__"): notebook for notebook, module in modules.items() if module}
    for notebook, module in modules.items():
        source = "\n".join(map(TransformerManager().transform_cell, cells(notebook, "code")))
        for name, importer in reached(root, source, module or "", set()):
            owner = owners.get(name) or owners.get(name.rpartition(".")[0])
            if owner and owner > notebook:
                through = "" if importer == (module or "") else f" through {importer}"
                yield f"{notebook.name} imports {name}{through}, but {owner.name} comes later."


def link_faults(root: Path) -> Iterator[str]:
    for notebook in notebooks(root):
        for target in re.findall(r"\]\((\w+\.ipynb)[#)]", "\n".join(cells(notebook, "markdown"))):
            if not notebook.with_name(target).exists():
                yield f"{notebook.name} links to {target}, which does not exist."


@dataclass(frozen=True)
class Exercise:
    number: int
    solution: str  # what is folded away; empty if nothing is

    @property
    def code(self) -> str:
        return "\n".join(re.findall(r"^```python\n(.*?)^```$", self.solution, re.MULTILINE | re.DOTALL))


def exercises(notebook: nbformat.NotebookNode) -> list[Exercise]:
    """What follows the heading "Exercises", cut at each bold number."""
    prose = "\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    _, *parts = re.split(r"^\*\*(\d+)\.\*\*", prose.partition(HEADING)[2], flags=re.MULTILINE)
    folded = re.compile(r"<details><summary>Solution</summary>(.*?)</details>", re.DOTALL)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [Exercise(int(number), "".join(folded.findall(text))) for number, text in pairs]


def checks(code: str) -> bool:
    """Whether some code has an assertion, or a call that stands for one. `assert True` and its like do not count."""
    nodes = list(ast.walk(ast.parse(code)))
    asserts = any(isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant) for node in nodes)
    return asserts or any(isinstance(node, ast.Call) and ast.unparse(node.func) in CHECKERS for node in nodes)


def exercise_faults(root: Path) -> Iterator[str]:
    """The chapters are the notebooks with a number. To run the solutions, see exercises.py."""
    for notebook in (path for path in notebooks(root) if path.name[0].isdigit()):
        found = exercises(nbformat.read(notebook, as_version=4))
        if not found or [each.number for each in found] != list(range(1, len(found) + 1)):
            yield f"{notebook.name} must end with `## Exercises`, numbered **1.**, **2.** and so on."
        for exercise in found:
            name = f"Exercise {exercise.number} of {notebook.name}"
            try:
                if not exercise.solution:
                    yield f"{name} has no solution. Put one in <details><summary>Solution</summary>."
                elif not checks(exercise.code):
                    yield f"{name} has no check. Give its solution a python block that asserts something."
            except SyntaxError as error:
                yield f"{name} has a solution that is not Python: {error.msg}, in its line {error.lineno}."


def main(root: Path) -> int:
    faults = dict.fromkeys([*export_faults(root), *import_faults(root), *link_faults(root), *exercise_faults(root)])
    sound = f"{len(notebooks(root))} notebooks: the export is fresh, and imports, links and exercises are in order."
    print("\n".join(faults) or sound)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent.parent))
