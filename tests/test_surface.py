"""What programs rely on: no public name, argument, default, flag, route or key goes or moves unnoticed."""

import subprocess
import sys

import pytest
from serving import environment
from surface import PINNED, arguments, pinned

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def today():
    """From a process of its own, since other tests register parts."""
    command = [sys.executable, "-c", "from surface import surface; print(*surface(), sep='\\n')"]
    return set(subprocess.check_output(command, env=environment(), cwd=PINNED.parent, text=True).splitlines())


def test_nothing_that_was_promised_has_gone_or_changed(today):
    assert not sorted(pinned() - today), "Programs rely on these. Keep them working."


def test_everything_public_is_pinned(today):
    assert not sorted(today - pinned()), "If these are meant to be public for good, run `make surface`."


@pytest.mark.parametrize("broken", [lambda b=1, a=0: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a, c=1: 0])
def test_an_argument_that_moves_or_changes_is_noticed_and_a_new_last_one_is_not(broken):
    promised = set(arguments("f", lambda a, b=1: 0))
    assert promised - set(arguments("f", broken))
    assert promised <= set(arguments("f", lambda a, b=1, c=2: 0))
