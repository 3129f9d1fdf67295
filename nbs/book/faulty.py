"""A toy core whose steps can be made slow or stuck, and drawings of what a watchdog makes of it."""

import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from book.toy_core import ToyCore
from engine.async_llm import Steppable
from engine.config import EngineArgs
from engine.requests import Update

COMPUTE, COMPILE, DEADLOCK, SPIN, NO_MEMORY, WRONG_ADDRESS = range(101, 107)  # as a prompt's first token


def beat() -> None:
    """What a heartbeat thread does, whatever has become of the others."""
    while True:
        time.sleep(0.5)


class FaultyCore(ToyCore):
    """A prompt's first token may choose a trouble. An honest one lasts `slow` seconds, or what the second says."""

    def __init__(self, slow: float = 1.5) -> None:
        super().__init__(seconds=0.01)
        self.slow = slow
        threading.Thread(target=beat, daemon=True).start()

    def step(self) -> list[Update]:
        for request, _, made in self.running.values():
            trouble, seconds, *_ = *request.prompt, self.slow
            end = time.time() + (1e9 if trouble == SPIN else seconds)
            work = f"import time\nwhile time.time() < {end}: pass"
            if trouble in (COMPUTE, SPIN) and not made:
                exec(work)
            elif trouble == COMPILE and not made:
                subprocess.run([sys.executable, "-S", "-c", work], check=True)
            elif trouble == DEADLOCK:
                with (lock := threading.Lock()), lock:
                    pass
        return super().step()


def troubled_core(args: EngineArgs) -> Steppable:
    """A real core, in which a prompt's first token may make the step ask for a petabyte or read past a tensor's end."""
    import torch

    from engine.core import Core

    def trouble(plan: Any) -> None:
        firsts, device = {chunk.request.prompt[0] for chunk in plan.chunks}, core.device.torch
        if NO_MEMORY in firsts:
            torch.empty(2**50, dtype=torch.uint8, device=device)
        if WRONG_ADDRESS in firsts:
            torch.zeros(1, device=device)[torch.tensor([9], device=device)].item()

    core = Core(args)
    core.loop.runner.before.append(trouble)
    return core


def draw_looks(rows: Mapping[str, Sequence[bool]]) -> None:
    """For each kind of step, which looks found work."""
    import matplotlib.pyplot as plt

    from book.style import GREEN, PALE

    _, ax = plt.subplots(figsize=(7.5, 0.9 + 0.3 * len(rows)))
    for y, looks in enumerate(rows.values()):
        ax.barh(y, 0.85, left=range(len(looks)), height=0.7, color=[GREEN if look else PALE for look in looks])
    ax.set_yticks(range(len(rows)), list(rows))
    ax.set(xlabel="look", title="Green: some thread of the process, or of a child, was at work")
    ax.invert_yaxis()
    plt.show()


def draw_outages(
    health: Sequence[tuple[float, int]], replies: Sequence[tuple[float, float, bool]], faults: Mapping[str, float]
) -> None:
    """What /health said, and how a client's replies went (start, end, good), around faults at the given times."""
    import matplotlib.pyplot as plt

    from book.style import GREEN, INK, RED

    _, ax = plt.subplots(figsize=(7.5, 2.0))
    zero = replies[0][0]
    for (start, status), (end, _) in zip(health, health[1:], strict=False):
        ax.barh(0, end - start, left=start - zero, height=0.6, color=GREEN if status == 200 else RED, lw=0)
    for start, end, good in replies:
        ax.barh(1, max(end - start, 0.015), left=start - zero, height=0.6, color=GREEN if good else RED, lw=0)
    for name, moment in faults.items():
        ax.plot([moment - zero] * 2, [-0.45, 1.45], color=INK, lw=1.2)
        ax.text(moment - zero, -0.55, name, ha="center", va="bottom")
    ax.set_yticks([0, 1], ["/health", "a client's replies"])
    ax.set(xlabel="seconds", ylim=(1.5, -1), title="Green is 200, and red is 503")
    plt.show()
