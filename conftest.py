"""How pytest runs the chapters and the GPU tests. It imports no notebook tool: a GPU machine may have none."""

import ast
import gc
import os
from collections.abc import Generator
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tools.startup import hasten_children

ROOT = Path(__file__).parent
GPU_TESTS = ROOT / "tests" / "gpu"


def pytest_configure(config: pytest.Config) -> None:
    """Let kernels and servers that the tests start import this checkout, whichever one is installed."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if not hasattr(config, "workerinput"):
        # A process that is killed, as every kernel is, cannot remove its files. The name is short, for sockets' sake.
        scratch = TemporaryDirectory(prefix="t", ignore_cleanup_errors=True)
        config.add_cleanup(scratch.cleanup)
        os.environ["TMPDIR"] = scratch.name
    if config.getoption("nbval", False):
        from tools.kernels import Launcher

        config.pluginmanager.register(Launcher(os.environ))


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """What the test files import stays to the end, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish() -> None:
    hasten_children()
    os.environ.pop("PYTEST_ADDOPTS", None)  # this run has read it, and a pytest that a test starts must not


def marks_gpu(path: Path) -> bool:
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    return any(isinstance(node, ast.Attribute) and ast.unparse(node).endswith("mark.gpu") for node in nodes)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Under `-m gpu`, leave files with no GPU test unimported: they may need libraries that are not there."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        wanted = GPU_TESTS in collection_path.parents or marks_gpu(collection_path)
        return None if wanted else True
    return None


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Warnings and progress bars differ from run to run, so a chapter's stderr is not compared."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr",)


def pytest_itemcollected(item: pytest.Item) -> None:
    if GPU_TESTS in item.path.parents:
        item.add_marker("gpu")
    if item.path.suffix == ".ipynb":
        # Notebooks are stored without execution counts, and nbval compares no output of a cell that lacks one.
        item.cell.execution_count = 1
        if "gpu" in item.cell.metadata.get("tags", []):
            item.add_marker(pytest.mark.skip(reason="the cell is tagged gpu"))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA card")
