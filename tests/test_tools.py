"""The repository's own checks and the chapter editor, tried on a book of two chapters with faults planted in it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell

from tools.check_book import import_faults, link_faults

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PYTEST = ["-m", "pytest", "-p", "no:schemathesis"]  # which is slow to load
FIRST = """\
# %%
#| default_exp first

# %%
#| exports
ANSWER = 42

# %%
import sys

print("noise", file=sys.stderr)
print(ANSWER)

# %% tags=["gpu"]
raise RuntimeError("no card")
"""
SECOND = """\
# %%
#| default_exp parts.second

# %%
#| exports
from engine.first import ANSWER

DOUBLE = 2 * ANSWER
"""
EXERCISES = """
# %% [markdown]
# ## Exercises
#
# **1.** Is it even?
#
# <details><summary>Solution</summary>
#
# ```python
# assert ANSWER % 2 == 0
# ```
#
# </details>
"""


def run(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def nbval(book, chapter="10_first.ipynb"):
    return run(book, *PYTEST, "-q", "--nbval", "--nbval-current-env", f"nbs/{chapter}")


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def append(path, cell):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(cell)
    nbformat.write(notebook, path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("book")
    for name in ("settings.ini", "pyproject.toml", "conftest.py"):
        shutil.copy(ROOT / name, root)
    shutil.copytree(ROOT / "tools", root / "tools")
    (root / "nbs" / "book").mkdir(parents=True)
    (root / ".edit").mkdir()
    (root / ".edit/10_first.py").write_text(FIRST + EXERCISES)
    (root / ".edit/20_second.py").write_text(SECOND + EXERCISES)
    saved = run(root, "tools/chapter.py", "save", "10", "20")
    assert (saved.returncode, saved.stderr) == (0, "")
    return root


@pytest.fixture
def book(original, tmp_path):
    return shutil.copytree(original, tmp_path / "book")


def test_a_sound_book_passes(book):
    assert run(book, "tools/check_book.py").returncode == 0


@pytest.mark.parametrize(
    "plant, message",
    [
        (lambda book: replace(book / "engine/first.py", "42", "43"), "engine/first.py is not what"),
        (lambda book: replace(book / "nbs/10_first.ipynb", "= 42", "= 43"), "engine/first.py is not what"),
        (lambda book: (book / "engine/parts/second.py").unlink(), "engine/parts/second.py is not what"),
        (lambda book: (book / "nbs/20_second.ipynb").unlink(), "engine/parts/second.py comes from no notebook"),
        (lambda book: append(book / "nbs/10_first.ipynb", new_code_cell("import engine.parts.second")), "comes later"),
    ],
    ids=["module edited", "notebook edited", "module missing", "orphan", "forward import"],
)
def test_a_planted_fault_fails_the_check(book, plant, message):
    plant(book)
    result = run(book, "tools/check_book.py")
    assert result.returncode == 1 and message in result.stdout


@pytest.mark.parametrize(
    "source",
    [
        "from engine.parts.second import DOUBLE",
        "from engine.parts import second",
        "import os, engine.parts.second as later",
        "def lazy():\n    from engine.parts.second import DOUBLE",
        "def lazy():\n    from .parts.second import DOUBLE",
        "%matplotlib inline\nimport engine.parts.second\nawait something()",
        "from book.outer import draw",
        "from engine import LLM",
    ],
)
def test_every_form_of_forward_import_is_found(book, source):
    (book / "nbs/book/outer.py").write_text("from book import inner")
    (book / "nbs/book/inner.py").write_text("import book.outer\nfrom engine.parts.second import DOUBLE")
    package = nbformat.v4.new_notebook(cells=[new_code_cell("#| default_exp __init__")])
    nbformat.write(package, book / "nbs/99_package.ipynb")
    append(book / "nbs/20_second.ipynb", new_code_cell("from engine import first\nLAZY = 'engine:LLM'"))
    assert list(import_faults(book)) == []
    append(book / "nbs/10_first.ipynb", new_code_cell(source))
    (fault,) = import_faults(book)
    assert fault.startswith("10_first.ipynb imports engine.")


def test_a_dead_link_is_found(book):
    append(book / "nbs/10_first.ipynb", new_markdown_cell("See [one](20_second.ipynb) and [two](30_third.ipynb#top)."))
    assert list(link_faults(book)) == ["10_first.ipynb links to 30_third.ipynb, which does not exist."]


def test_nbval_compares_stdout_ignores_stderr_and_skips_gpu_cells(book):
    result = nbval(book)
    assert result.returncode == 0 and "3 passed, 1 skipped" in result.stdout
    replace(book / "nbs/10_first.ipynb", "= 42", "= 43")
    result = nbval(book)
    assert result.returncode == 1 and "Cell outputs differ" in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="kernels are forked only on Linux")
def test_forked_kernels_share_only_libraries_and_leave_no_files(book):
    start = "import os, sys, tempfile\nloaded = getattr(sys, 'modules')\n"
    forked = start + "assert 'torch' in loaded and 'engine' not in loaded and not hasattr(os, 'touched')\n"
    forked += "import engine.first\nos.touched = open('made', 'a').write(tempfile.mkdtemp() + '\\n')"
    new = start + "assert 'torch' not in loaded and 'TRITON_INTERPRET' not in os.environ"
    (book / "nbs/more").mkdir()
    for name, source in {"a": forked, "b": forked, "c": new, "d": "print('not stored')"}.items():
        nbformat.write(nbformat.v4.new_notebook(cells=[new_code_cell(source)]), book / f"nbs/more/{name}.ipynb")
    result = nbval(book, "more")
    assert "1 failed, 3 passed" in result.stdout and "FAILED nbs/more/d.ipynb" in result.stdout, result.stdout
    assert [Path(folder).exists() for folder in (book / "nbs/more/made").read_text().splitlines()] == [False] * 2


def test_gpu_tests_are_collected_without_importing_the_others(book):
    (book / "tests/gpu").mkdir(parents=True)
    (book / "tests/gpu/test_card.py").write_text("def test_card(): ...")
    (book / "tests/test_mixed.py").write_text("import pytest\n@pytest.mark.gpu\ndef test_a(): ...\ndef test_b(): ...")
    (book / "tests/test_web.py").write_text("import a_library_that_is_missing  # no pytest.mark.gpu here")
    result = run(book, *PYTEST, "-p", "no:nbval", "-m", "gpu", "--collect-only", "-q", "tests")
    assert result.returncode == 0
    assert result.stdout.split()[:2] == ["tests/gpu/test_card.py::test_card", "tests/test_mixed.py::test_a"]


def test_saving_without_edits_changes_nothing(book):
    files = [book / "nbs/10_first.ipynb", book / "engine/first.py"]
    before = [path.read_bytes() for path in files]
    shutil.rmtree(book / ".edit")
    assert run(book, "tools/chapter.py", "save", "10").returncode == 0
    assert [path.read_bytes() for path in files] == before


def test_an_edit_keeps_cell_ids_and_reaches_the_module_and_the_outputs(book):
    path, text = book / "nbs/10_first.ipynb", book / ".edit/10_first.py"
    ids = [cell.id for cell in nbformat.read(path, as_version=4).cells]
    edited = "# %% [markdown]\n# Café\n\n" + text.read_text().replace("42", "43")
    text.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert run(book, "tools/chapter.py", "save", "10").returncode == 0
    title, *cells = nbformat.read(path, as_version=4).cells
    assert title.source == "Café" and [cell.id for cell in cells] == ids
    assert [output.text for output in cells[2].outputs] == ["43\n"]
    assert "ANSWER = 43" in (book / "engine/first.py").read_text()


def test_edits_on_both_sides_lose_neither(book):
    replace(book / "nbs/10_first.ipynb", "= 42", "= 43")
    replace(book / ".edit/10_first.py", "= 42", "= 44")
    result = run(book, "tools/chapter.py", "save", "10")
    assert result.returncode == 1 and "changed after it was opened" in result.stderr
    assert "= 43" in (book / "nbs/10_first.ipynb").read_text() and "= 44" in (book / ".edit/10_first.py").read_text()


def test_the_real_gpu_tests_need_no_notebook_or_web_library():
    missing = ["nbval", "nbdev", "nbformat", "nbclient", "jupytext", "IPython", "fastapi", "uvicorn", "openai"]
    script = f"""
import os, sys, pytest
sys.modules.update(dict.fromkeys({missing}))
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
sys.exit(pytest.main(["-q", "--collect-only", "-m", "gpu", "tests"]))
"""
    result = run(ROOT, "-c", script)
    assert result.returncode == 0, result.stdout
    assert "tests/gpu/" in result.stdout


def test_an_installed_package_called_tools_does_not_hide_ours(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").touch()
    result = run(ROOT, "-c", f"import sys; sys.path.append({str(tmp_path)!r}); import conftest")
    assert result.returncode == 0, result.stderr
