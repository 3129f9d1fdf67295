"""Runs first in each process that a test or a chapter starts, and spares it a quarter of its imports' time."""

import gc
import sys

# Importing makes a million objects that all stay, and the collector would walk them again and again.
gc.set_threshold(100_000)

# transformers imports these if it finds them. Only the tests' oracles bring them along: a user's server has neither.
sys.modules.update(scipy=None, sklearn=None)
