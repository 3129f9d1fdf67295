"""A checksum core and a simulated device that carry out a host tier's copies, and pictures of the two levels."""

from collections.abc import Mapping
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from book.checksum_core import ChecksumCore
from book.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, colour
from engine.config import PAGE, ModelConfig
from engine.kvcache.offload import HostCache, Shelf, Slot, TieredLedger, page_names
from engine.kvcache.pages import PagePool
from engine.kvcache.radix import PrefixLedger
from engine.requests import Request, Update
from engine.scheduler.scheduler import Drafts, Sequence, StepPlan, StepResult
from engine.scheduler.simulator import SimulatedDevice


def ask(name: str, words: str) -> Request:
    """A request in which each word fills a page, with a question mark after them."""
    return Request(name, list(("".join(word.ljust(PAGE) for word in words.split()) + "?").encode()), 1)


def sequence_of(request: Request) -> Sequence:
    return Sequence(request, arrival=0, tokens=list(request.prompt))


class TieredCore(ChecksumCore):
    """A checksum core with a host, on which a copy that is not late always beats the step in flight."""

    def __init__(self, pages: int, shelf: Shelf, kind: type, budget: int = 64, drafts: Drafts | None = None) -> None:
        known: dict[str, Sequence] = {}
        pool = PagePool(pages)
        ledger = kind(pool, shelf) if issubclass(kind, PrefixLedger) else kind(pool, shelf, known)
        super().__init__(ledger, budget, drafts=drafts)
        self.scheduler.sequences, self.host = known, shelf.host
        self.queued: StepPlan | None = None
        self.slots: dict[Slot, list[int]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self.queued)

    def copy(self, until_late: bool) -> None:
        while self.host.copies and not (until_late and self.host.copies[0].late):
            _, page, slot, to_host, _ = self.host.copies.popleft()
            if to_host:
                self.slots[slot] = [self.device.memory.get((page, place), 0) for place in range(PAGE)]
            else:
                self.device.memory.update({(page, place): entry for place, entry in enumerate(self.slots[slot])})

    def step(self) -> list[Update]:
        plan, previous = self.scheduler.plan(), self.queued
        assert plan.chunks or previous or not self.busy, "nothing runs, and nothing can start"
        self.copy(until_late=True)
        result = self.device.run(previous) if previous else None
        self.copy(until_late=False)
        self.queued = plan if plan.chunks else None
        self.plans += [plan] * bool(plan.chunks)
        return self.scheduler.commit(previous, result) if previous and result else []


class CopyingDevice(SimulatedDevice):
    """Makes a plan's copies, at `bus` bytes a second, between the last step and this one."""

    def __init__(self, model: ModelConfig, host: HostCache, bus: float) -> None:
        super().__init__(model)
        self.host, self.bus = host, bus

    def queue(self, plan: StepPlan, now: float) -> tuple[float, StepResult]:
        seconds = sum(copy.slot.size for copy in self.host.copies) / self.bus
        self.host.copies.clear()
        return super().queue(plan, max(now, self.spans[-1].end if self.spans else 0) + seconds)


Label = tuple[str, str]  # a page's word, and the request that first computed it


class Frame(NamedTuple):
    """What one request caused, and what it left on both levels."""

    request: Request
    cached: int
    stored: list[str]
    loaded: list[str]
    device: list[Label | None]
    host: list[Label | None]


def serve(ledger: TieredLedger, requests: list[Request]) -> list[Frame]:
    """Admit and release each request in turn, on a host of one slab."""
    host, frames, labels = ledger.shelf.host, [], dict[bytes, Label]()
    for request in requests:
        sequence = sequence_of(request)
        for name, word in zip(page_names(sequence), bytes(request.prompt).decode().split(), strict=False):
            labels.setdefault(name, (word, request.id))
        before = {node.page: labels[ledger.name(node)][0] for node in ledger.tree.idle}
        cached, sequence.planned = ledger.admit(sequence) or 0, len(sequence.tokens)
        ledger.release(sequence)
        pages = {node.page: labels[ledger.name(node)] for node in ledger.tree.idle}
        slots = {slot.offset: labels[name] for (_, name), slot in host.pages.items()}
        stored = [before[copy.page] for copy in host.copies if copy.to_host]
        loaded = [pages[copy.page][0] for copy in host.copies if not copy.to_host]
        host.copies.clear()
        on_device = [pages.get(page + 1) for page in range(ledger.pool.capacity)]
        frames.append(
            Frame(request, cached, stored, loaded, on_device, [*map(slots.get, range(host.slots.slab_bytes))])
        )
    return frames


def box(ax: Axes, x: float, y: float, width: float, text: str, fill: str) -> None:
    ax.add_patch(Rectangle((x, y - 0.32), width, 0.64, fc=fill, ec="white"))
    ax.text(x + width / 2, y, text, ha="center", va="center", color="white")


def draw_tiers(frames: list[Frame]) -> None:
    """A row for each request. A page has the colour of the request that first computed it."""
    _, ax = plt.subplots(figsize=(8.5, 0.55 * len(frames) + 0.5))
    middle = len(frames[0].device)
    for y, frame in enumerate(frames):
        words = " ".join(bytes(frame.request.prompt[:-1]).decode().split())
        ax.text(-0.2, y, f"{frame.request.id}: {words}", ha="right", va="center", color=colour(frame.request.id))
        for first, labels in [(0, frame.device), (middle + 3.4, frame.host)]:
            for x, label in enumerate(labels):
                box(ax, first + x, y, 1, label[0] if label else "", colour(label[1]) if label else PALE)
        trips = [f"{' '.join(frame.stored)} →"] * bool(frame.stored) + [f"← {' '.join(frame.loaded)}"] * bool(
            frame.loaded
        )
        ax.text(middle + 1.7, y, "\n".join(trips), ha="center", va="center", color=INK)
    for x, title in [
        (middle / 2, "device"),
        (middle + 1.7, "copies"),
        (middle + 3.4 + len(frames[0].host) / 2, "host"),
    ]:
        ax.text(x, -0.65, title, ha="center", color=GREY)
    ax.set(xlim=(-2.8, middle + 3.5 + len(frames[0].host)), ylim=(len(frames) - 0.5, -1))
    ax.axis("off")
    plt.show()


def draw_streams() -> None:
    """The two waits, for the copies of step 2's plan."""
    _, axes = plt.subplots(2, figsize=(7.5, 2.9))
    for ax, late in zip(axes, (False, True), strict=True):
        start = 5.3 if late else 1
        second = max(5, start + 3.3)
        box(ax, 0, 0, 5, "step 1", BLUE)
        box(ax, second, 0, 5, "step 2", BLUE)
        box(ax, start, 1, 1.5, "store", ORANGE)
        box(ax, start + 1.5, 1, 1.5, "load", GREEN)
        for tail, head in [((start + 3, 1), (second, 0.3))] + [((5, 0.3), (start, 1))] * late:
            ax.annotate("", head, tail, arrowprops={"arrowstyle": "->", "color": INK})
        ax.set_title("Late copies: step 1 may be using the page" if late else "Copies of idle pages hide behind step 1")
        ax.set(xlim=(0, 14), ylim=(1.5, -0.5), xticks=[], yticks=[0, 1], yticklabels=["steps", "copies"])
    axes[1].set_xlabel("time; an arrow is a wait")
    plt.show()


def draw_rates(sizes: list[int], rates: Mapping[str, list[float]]) -> None:
    """Requests served in a second against the room on the device."""
    _, ax = plt.subplots()
    for name, values in rates.items():
        ax.plot(sizes, values, marker="o", label=name)
    ax.set(xlabel="documents that the device has room for", ylabel="requests a second (simulated)", xticks=sizes)
    ax.set_ylim(0)
    ax.legend()
    plt.show()
