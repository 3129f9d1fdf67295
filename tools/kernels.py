"""Start the chapters' kernels as forks of a process that has imported the large libraries, which takes some seconds.

That process imports nothing of `engine` or `book` and runs no cell, so each chapter still starts from nothing of ours.
"""

import gc
import importlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import pytest
from jupyter_client.launcher import launch_kernel

from tools.startup import hasten_children

LIBRARIES = [
    "ipykernel.kernelapp",
    "matplotlib.pyplot",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "fastapi",
    "httpx",
    "openai",
    "uvicorn",
]
# Triton reads its variable when it is imported, and a chapter that lists the imported modules must find only its own.
NEEDS_NEW_PROCESS = re.compile(rb"TRITON_INTERPRET|sys\.modules")


class Fork(psutil.Process):
    """As much of a `Popen` as Jupyter uses, for a process that is not our child."""

    stdin = stdout = stderr = None

    def poll(self) -> int | None:
        return None if self.is_running() else 0


class Launcher:
    """A pytest plugin that starts nbval's kernels. A run of one chapter gains nothing from a fork, and gets none."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        # tests/conftest.py chooses Triton's interpreter, but a chapter must do so itself.
        self.environment = {name: value for name, value in environment.items() if name != "TRITON_INTERPRET"}
        self.parent: subprocess.Popen[str] | None = None
        self.forking: set[Path] = set()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        chapters = {item.path for item in session.items if item.path.suffix == ".ipynb"}
        if len(chapters) > 1 and sys.platform == "linux":  # macOS's own libraries do not survive a fork
            self.forking = {path for path in chapters if not NEEDS_NEW_PROCESS.search(path.read_bytes())}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if item.path.suffix != ".ipynb":
            return (yield)
        launch = self.forked if item.path in self.forking else self.new
        with patch("jupyter_client.provisioning.local_provisioner.launch_kernel", launch):
            return (yield)

    def pytest_unconfigure(self) -> None:
        if self.parent:
            self.parent.communicate()

    def new(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start a kernel as Jupyter does."""
        return launch_kernel(command, **options | {"env": dict(self.environment)})

    def forked(self, command: list[str], cwd: str, **options: Any) -> Fork:
        """Start the same kernel as a fork."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.parent = self.parent or subprocess.Popen(
            [sys.executable, "-m", __name__], env=self.environment, start_new_session=True, **pipes
        )
        print(json.dumps([cwd, *command[command.index("-f") :]]), file=self.parent.stdin, flush=True)
        return Fork(int(self.parent.stdout.readline()))


def main() -> None:
    """For each line that comes in, with a folder and arguments, fork a kernel and print its process id."""
    os.environ["JPY_PARENT_PID"] = str(os.getpid())  # a kernel ends when this process does
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")  # a kernel sets it too late
    hasten_children()
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, lambda *_: os.wait())  # there is one kernel at a time
    for line in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()  # before Jupyter learns of it, since Jupyter ends a kernel's whole group
            print(os.getpid(), flush=True)
            with open(os.devnull, "r+") as nowhere:
                for stream in range(3):
                    os.dup2(nowhere.fileno(), stream)
            folder, *arguments = json.loads(line)
            os.chdir(folder)
            sys.modules["ipykernel.kernelapp"].launch_new_instance(arguments)
            break


if __name__ == "__main__":
    main()
