"""A folder for the import path of the processes that tests and chapters start: Python runs its sitecustomize.py."""

import os
import sys


def hasten_children() -> None:
    """Put this folder on the path of every process that this one starts from now on."""
    os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
    sys.path.append(os.path.dirname(__file__))  # the engine hands its children this instead
