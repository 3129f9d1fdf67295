"""The ledgers under random load: every page is accounted for after every step, and holds what its readers expect."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from book.checksum_core import VOCAB, ChecksumCore, answers, entry
from book.workloads import differences, play, random_requests, stagger
from engine.config import PAGE
from engine.kvcache.pages import PagedLedger, PagePool, pages_for
from engine.kvcache.radix import PrefixLedger
from engine.requests import Request
from engine.scheduler.policies import longest_prefix, priority
from engine.scheduler.scheduler import Sequence, fcfs

CONTEXT = 6 * PAGE


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 14), st.lists(st.tuples(st.sampled_from(["take", "give", "trim"]), st.integers(0, 6))))
def test_the_pool_gives_the_lowest_pages_that_have_memory(backed, operations):
    pool, held = PagePool(12, back=lambda page: backed), []
    for operation, number in operations:
        free = [page for page in range(1, min(backed, 12) + 1) if page not in held]
        if operation == "take":
            assert pool.shortfall(number) == max(0, number - len(free))
            pages = pool.take(number)
            assert pages == (free[:number] if number <= len(free) else None)
            held += pages or []
        elif operation == "give":
            pool.give(held[number::2])
            del held[number::2]
        else:
            assert pool.trim() == max(held, default=0)
        assert pool.used == len(held)


def test_the_pool_asks_for_no_more_memory_than_it_needs():
    asked = []
    pool = PagePool(10, back=lambda page: asked.append(page) or page)
    pool.give(pool.take(3))
    pool.take(2)
    pool.take(3)
    assert pool.take(6) is None and asked == [3, 5, 10]


def walk(node, salt=None, tokens=()):
    """Every node below this one, with the salt and the tokens that lead to it."""
    for key, child in node.children.items():
        assert child.parent is node and child.key == key
        below = (salt, tokens + key) if node.parent else (key[0][0], key[1])
        yield child, *below
        yield from walk(child, *below)


def audit_tree(ledger, memory):
    """Check the locks, the idle queue and the contents of the tree's pages, and return those pages."""
    nodes, idle = list(walk(ledger.tree.root)), list(ledger.tree.idle)
    locks = Counter(node for path in ledger.paths.values() for node in path)
    assert locks == {node: node.users for node, *_ in nodes if node.users}
    assert set(idle) == {node for node, *_ in nodes if not node.users}
    assert all(set(node.children.values()) <= set(idle[:place]) for place, node in enumerate(idle))
    for node, salt, tokens in nodes:
        assert memory.get((node.page, PAGE - 1)) == entry(Request("", [], cache_salt=salt), list(tokens))
    for sequence, path in ledger.paths.items():
        assert ledger.tables[sequence][: len(path)] == [node.page for node in path]
    return [node.page for node, *_ in nodes]


def audit(core):
    """Each page is free, in the tree, or private to one sequence, and the device has the same tables as the host."""
    ledger, running = core.scheduler.roster.ledger, core.scheduler.roster.running
    sharing = isinstance(ledger, PrefixLedger)
    shared = audit_tree(ledger, core.device.memory) if sharing else []
    private = [page for s, table in ledger.tables.items() for page in table[len(ledger.paths[s]) if sharing else 0 :]]
    assert sorted(ledger.pool.freed + shared + private) == list(range(1, ledger.pool.top + 1))
    assert ledger.pool.top <= ledger.pool.capacity and set(ledger.tables) == set(running)
    assert ledger.usage()[0] == len({page for table in ledger.tables.values() for page in table})
    for sequence, table in ledger.tables.items():
        assert pages_for(sequence.planned) <= len(table)
        assert [core.device.rows[sequence.row].table[index] for index in range(len(table))] == table


def run(kind, seed):
    """Serve a random workload on random limits, with an audit after every step."""
    rng, requests, outcomes = Random(seed), random_requests(seed, 24, VOCAB, CONTEXT), {}
    backed, guesses = rng.randint(CONTEXT // PAGE, 20), rng.choice([0, 0, 3, 20])
    ledger = kind(PagePool(rng.choice([backed, 100]), back=lambda page: min(page, backed)))
    policy = rng.choice([fcfs, priority, longest_prefix])
    core = ChecksumCore(ledger, rng.choice([5, 16, 33, 200]), rng.randint(2, 8), policy, lambda sequence: guesses)
    for _ in play(core, stagger(seed, requests, abandoned=0.2), outcomes):
        if rng.random() < 0.01:
            ledger.forget()
            top = ledger.pool.trim()
            core.device.memory = {at: value for at, value in core.device.memory.items() if at[0] <= top}
        audit(core)
    assert differences(outcomes, answers(requests)) == {}
    assert all(0 < page <= backed for page, _ in core.device.memory)
    ledger.forget()
    assert ledger.pool.trim() == 0
    return core.scheduler.stats()


@pytest.mark.parametrize(("kind", "seeds"), [(PagedLedger, 20), (PrefixLedger, 60)])
def test_random_workloads_keep_every_page_right(kind, seeds):
    stats = [run(kind, seed) for seed in range(seeds)]
    assert sum(each.preemptions for each in stats) > seeds
    assert any(each.cached_tokens for each in stats) == (kind is PrefixLedger)


class Leaks(PrefixLedger):
    def release(self, sequence):
        self.pool.take(1)
        super().release(sequence)


class PublishesUnplanned(PrefixLedger):
    def release(self, sequence):
        sequence.planned = len(sequence.tokens)
        super().release(sequence)


class LocksLate(PrefixLedger):
    def admit(self, sequence):
        path = self.tree.match(sequence)
        if not self.open(sequence, [node.page for node in path]):
            return None
        self.tree.lock(path)
        self.paths[sequence] = path
        return len(path) * PAGE


class ParentsFirst(PrefixLedger):
    def __init__(self, pool):
        super().__init__(pool)
        unlock = self.tree.unlock
        self.tree.unlock = lambda path: unlock(path[::-1])


@pytest.mark.parametrize("kind", [Leaks, PublishesUnplanned, LocksLate, ParentsFirst])
def test_a_planted_bug_is_caught(kind):
    with pytest.raises(AssertionError):
        for seed in range(10):
            run(kind, seed)


def sequence_of(prompt, **options):
    return Sequence(Request("", prompt, **options), 0, list(prompt))


def start(ledger, prompt, **options):
    sequence = sequence_of(prompt, **options)
    assert ledger.admit(sequence) is not None
    sequence.planned = len(prompt)
    ledger.publish(sequence)
    return sequence


def test_a_refusal_evicts_nothing_and_keeps_no_lock():
    ledger, known = PrefixLedger(PagePool(5)), [1] * 2 * PAGE + [0]
    ledger.release(start(ledger, known))
    running = start(ledger, [2] * (PAGE + 1))
    ledger.changes()
    assert ledger.admit(sequence_of(known + [3] * PAGE)) is None
    assert not ledger.grow(running, 6 * PAGE)
    assert ledger.cached(sequence_of(known)) == 2 * PAGE and ledger.usage() == (2, 5) and ledger.changes() == []
    assert ledger.grow(running, 5 * PAGE) and ledger.cached(sequence_of(known)) == 0


def test_eviction_takes_the_end_of_the_prefix_that_was_used_longest_ago():
    ledger, prompts = PrefixLedger(PagePool(5)), [[token] * (2 * PAGE + 1) for token in (1, 2)]
    for prompt in [*prompts, prompts[0], [3] * (PAGE + 1)]:
        ledger.release(start(ledger, prompt))
    assert [ledger.cached(sequence_of(prompt)) for prompt in prompts] == [2 * PAGE, PAGE]


def test_what_follows_a_twin_in_use_is_kept_for_the_next_turn():
    ledger, prompt = PrefixLedger(PagePool(20)), [1] * 2 * PAGE
    start(ledger, prompt)
    ledger.release(start(ledger, prompt + [2] * PAGE, prompt_logprobs=0))
    assert ledger.cached(sequence_of(prompt + [2] * PAGE + [3])) == 3 * PAGE and ledger.pool.used == 3
