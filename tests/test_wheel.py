"""The wheel holds the whole package, and asks for none of the book's tools."""

import re
import shutil
import subprocess
import sys
from email import message_from_bytes
from zipfile import ZipFile

import pytest
from serving import ROOT

pytestmark = pytest.mark.slow


def test_the_wheel_has_every_file_of_the_package_and_needs_no_notebook_tool(tmp_path):
    shutil.copytree(ROOT / "engine", tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)

    with ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
        [metadata] = [wheel.read(name) for name in wheel.namelist() if name.endswith("/METADATA")]
    assert {"engine/py.typed", "engine/server/page/index.html"} <= files
    needs = [each for each in message_from_bytes(metadata).get_all("Requires-Dist") if "extra ==" not in each]
    assert "torch>=2.11" in needs and not [each for each in needs if re.match("nb|jupy|ipy|fastcore|pytest", each)]
