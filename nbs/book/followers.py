"""Followers that are threads, so that a split engine starts in no time, and a look at where its time goes."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from engine.llm import EXECUTORS, LLM
from engine.ranks import Post, Start, follow, start_here


class ThreadFollower:
    """A follower in this process. It ends when the leader cuts the connections."""

    def __init__(self, post: Post, start: Start, folder: str) -> None:
        self.target: Future[Any] = Future()

        def noted(group: Any) -> Any:
            self.group = group
            self.target.set_result(start(group))
            return self.target.result()

        def live() -> str:
            try:
                return follow(post, noted)
            finally:
                if self.target.done():  # a process would leave this to the system
                    self.group.left = True
                    self.target.result().close()

        threads = ThreadPoolExecutor(1)
        self.wait = threads.submit(live).result
        threads.shutdown(wait=False)

    def stop(self) -> None:
        """A thread cannot be stopped from outside."""


def threaded_llm(model: str, ranks: int = 2, **options: Any) -> LLM:
    """An `LLM` whose ranks are threads."""
    with patch.dict(EXECUTORS.parts, mp=partial(start_here, launch=ThreadFollower)):
        return LLM(model, tensor_parallel_size=ranks, **options)


def followers_of(llm: LLM) -> Any:
    """The followers of a split engine."""
    return llm.llm_engine.core.leader.watch.followers


@contextmanager
def timing(owner: Any, *methods: str) -> Iterator[dict[str, list[float]]]:
    """Note how long each call of some methods takes."""
    seconds: dict[str, list[float]] = {method: [] for method in methods}

    def timed(method: str, work: Any, *arguments: Any) -> Any:
        start, result = time.perf_counter(), work(*arguments)
        seconds[method].append(time.perf_counter() - start)
        return result

    with patch.multiple(owner, **{method: partial(timed, method, getattr(owner, method)) for method in methods}):
        yield seconds


def draw_times(cases: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """For each model, a bar for each number of ranks: what the seconds of a step went on."""
    import matplotlib.pyplot as plt

    from book.style import PALETTE

    figure, axes = plt.subplots(1, len(cases), figsize=(7.5, 1.9), sharey=True)
    for ax, (title, bars) in zip(axes, cases.items(), strict=True):
        for name, parts in bars.items():
            left = 0.0
            for colour, (part, seconds) in zip(PALETTE, parts.items(), strict=False):
                ax.barh(name, 1000 * seconds, 0.6, left, color=colour, label=part if len(parts) > 1 else None)
                left += 1000 * seconds
        ax.set(title=title, xlabel="milliseconds a step")
    ax.invert_yaxis()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    plt.show()
