"""A request gets the same answer whatever else the engine is doing, and leaves nothing behind.

1. Streamed = not streamed.  2. From the cache = cold.  3. Preempted = uninterrupted.  4. In a batch = alone.
5. After any bad or abandoned request the engine is alive and holds nothing for it.
"""

import itertools
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import cache

import pytest
import torch

from book.tiny import greedy, oracle, tiny_checkpoint
from book.workloads import Job, Outcome, alone, bad_requests, differences, drive, play, random_requests, stagger
from engine import LLM, SamplingParams
from engine.config import PAGE, EngineArgs
from engine.core import Core
from engine.device import Device
from engine.frontend import EngineError
from engine.kvcache import radix
from engine.kvcache.pages import PagedLedger
from engine.params import RequestOutputKind
from engine.requests import Request, RequestError
from engine.runner import runner
from engine.scheduler.scheduler import Scheduler

VOCAB, CONTEXT = 512, 128
TIGHT = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 40, "max_num_seqs": 6}
COMMON = {"device": "cpu", "max_model_len": CONTEXT}
pytestmark = pytest.mark.slow
FAMILIES = ["llama", "qwen3"]
checkpoint = cache(tiny_checkpoint)


def open_core(family="llama", device=None, **options):
    return closing(Core(EngineArgs(checkpoint(family), **COMMON | options), device))


def cold(requests, family="llama"):
    with open_core(family, enable_prefix_caching=False) as core:
        return alone(core, requests)


@cache
def workload(family="llama"):
    """Random requests, and what each gets alone, cold and in one chunk."""
    requests = random_requests(FAMILIES.index(family), 40, VOCAB, CONTEXT)
    for request in requests[::5]:
        request.keep = request.id
    for request in [request for request in requests if request.prompt_logprobs is not None][::2]:
        request.score_from = max(1, len(request.prompt) * 2 // 3)
    return requests, cold(requests, family)


def assert_holds_nothing(core):
    stats, scheduler, ledger = core.stats(), core.loop.scheduler, core.loop.ledger
    assert not core.busy and (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)
    assert sorted(scheduler.roster.free_rows) == list(range(1, core.limits.rows + 1))
    core.reset_prefix_cache()
    assert not ledger.tables and ledger.pool.used == 0


@pytest.fixture
def evicted(monkeypatch):
    """The pages that the tree has given up."""
    pages, evict = [], radix.RadixTree.evict

    def spy(tree, count):
        pages.extend(freed := evict(tree, count))
        return freed

    monkeypatch.setattr(radix.RadixTree, "evict", spy)
    return pages


def fail_once(monkeypatch, owner, name, call, error):
    """Make a method raise on its call number `call`, before it has done anything."""
    real, calls = getattr(owner, name), itertools.count()

    def method(*args, **kwargs):
        if next(calls) == call:
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, method)


# The yardstick: requests that run alone agree with transformers.


def adjusted(logits, request, output):
    """One position's logits after the request's bias, penalties and min_tokens."""
    logits = logits.clone()
    for token, bias in request.logit_bias.items():
        logits[token] += bias
    seen = list({*request.prompt, *output})
    logits[seen] *= torch.where(logits[seen] > 0, 1 / request.repetition_penalty, request.repetition_penalty)
    for token, times in Counter(output).items():
        logits[token] -= request.presence_penalty + times * request.frequency_penalty
    if len(output) < request.min_tokens:
        logits[list(request.stop_token_ids)] = -torch.inf
    return logits


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_alone_equals_transformers(family):
    model, (requests, expected) = oracle(checkpoint(family)), workload(family)
    for request in requests:
        outcome, start = expected[request.id], len(request.prompt)
        output, tokens = outcome.tokens, request.prompt + outcome.tokens
        logits = model(torch.tensor([tokens])).logits[0]
        if not request.temperature:
            assert output == [adjusted(logits[start - 1 + i], request, output[:i]).argmax() for i in range(len(output))]
        stops = [i + 1 for i, token in enumerate(output) if token in request.stop_token_ids]
        assert (outcome.finish_reason, len(output)) == (("stop", stops[0]) if stops else ("length", request.max_tokens))
        assert len(output) >= request.min_tokens
        for scores, alternatives, places in [
            (outcome.prompt_scores, request.prompt_logprobs, range(request.score_from, start)),
            (outcome.scores, request.logprobs, range(start, len(tokens))),
        ]:
            for score, place in zip(scores, [] if alternatives is None else places, strict=True):
                logprobs = logits[place - 1].log_softmax(0)
                wanted = [logprobs[tokens[place]].item(), *logprobs.topk(alternatives).values.tolist()]
                assert score.token == tokens[place]
                assert [score.logprob, *score.top_logprobs] == pytest.approx(wanted, abs=2e-4)


# The tests of grammars, handoffs, adapters, images and embeddings check the invariants for these.
ELSEWHERE = {"grammar", "grammar_after", "output", "adapter", "marks", "pictures", "pooling", "token_types"}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_workload_has_every_kind_of_request(family):
    requests, expected = workload(family)
    for name, default in asdict(Request("", [])).items():
        if name not in ELSEWHERE:
            assert any(getattr(request, name) != default for request in requests), name
    assert {outcome.finish_reason for outcome in expected.values()} == {"stop", "length"}
    assert any(len(request.prompt) + len(expected[request.id].tokens) == CONTEXT for request in requests)


# Invariants 2 to 5, on the core.

CROWDS = [
    ("llama", "fcfs", True, {}),
    ("llama", "priority", True, {"max_num_batched_tokens": 7, "max_num_seqs": 3, "num_gpu_blocks_override": 8}),
    ("llama", "lpm", True, {"max_num_batched_tokens": 512, "max_num_seqs": 32, "num_gpu_blocks_override": 24}),
    ("llama", "fcfs", False, {"max_num_batched_tokens": 16}),
    ("qwen3", "fcfs", True, {"max_num_seqs": 2, "num_gpu_blocks_override": 8}),
    ("qwen3", "priority", True, {"max_num_batched_tokens": 100, "max_num_seqs": 16}),
    ("qwen3", "lpm", True, {"max_num_batched_tokens": 17}),
    ("qwen3", "priority", False, {}),
    ("qwen3", "lpm", False, {"max_num_batched_tokens": 512}),
]


@contextmanager
def crowd(seed):
    """A core that has served one of the crowds, what its requests got, and how that differs from their runs alone."""
    family, policy, sharing, options = CROWDS[seed]
    requests, expected = workload(family)
    with open_core(family, scheduling_policy=policy, enable_prefix_caching=sharing, **TIGHT | options) as core:
        outcomes = drive(core, stagger(seed, requests + bad_requests(VOCAB, CONTEXT), abandoned=0.2))
        yield core, outcomes, differences(outcomes, expected)


@pytest.mark.parametrize("seed", range(len(CROWDS)))
def test_in_a_crowd_equals_alone(seed, evicted):
    with crowd(seed) as (core, outcomes, wrong):
        assert wrong == {}
        assert all(outcomes[request.id].finish_reason == "error" for request in bad_requests(VOCAB, CONTEXT))
        assert any(outcome.finish_reason == "abort" for outcome in outcomes.values())
        assert core.stats().preemptions > 0
        assert bool(evicted) == bool(core.stats().cached_tokens) == core.args.enable_prefix_caching
        assert_holds_nothing(core)


def test_a_second_turn_reuses_the_first_answer():
    requests, first = workload()
    turns = [replace(r, prompt=r.prompt + first[r.id].tokens + [7], prompt_logprobs=None) for r in requests]
    turns = [replace(r, max_tokens=2, min_tokens=0, logprobs=1) for r in turns if len(r.prompt) <= CONTEXT - 2]
    with open_core(max_num_batched_tokens=64) as core:
        drive(core, stagger(0, requests))
        outcomes = drive(core, stagger(1, turns))
    assert differences(outcomes, cold(turns)) == {}
    for turn in turns:  # all but the 7 and the answer's last token have been through the model
        assert outcomes[turn.id].cached_tokens >= (len(turn.prompt) - 2) // PAGE * PAGE


def test_arrivals_in_one_step_compute_their_prefix_once_for_each_salt():
    salts = [None, None, "red", "", "red", None]
    requests = [Request(str(i), [*range(2 * PAGE), i], 1, logprobs=1, cache_salt=salt) for i, salt in enumerate(salts)]
    with open_core() as core:
        outcomes = drive(core, [Job(request) for request in requests])
        assert core.stats().steps == 1
    assert [outcome.cached_tokens // PAGE for outcome in outcomes.values()] == [0, 2, 0, 0, 2, 2]
    assert differences(outcomes, cold(requests)) == {}


def test_a_preempted_request_does_not_count_its_own_pages_as_cached():
    requests = [Request("A", [1, 2, 3, 4], 20), Request("B", list(range(96)), 1, cache_salt="its own")]
    with open_core(num_gpu_blocks_override=7, max_num_batched_tokens=4, max_num_seqs=2) as core:
        outcomes = drive(core, [Job(request) for request in requests])
        assert core.stats().preemptions and outcomes["B"].cached_tokens == 0


def stage(core, name):
    sequence = core.loop.scheduler.sequences.get(name)
    if sequence is None:
        return "finished"
    if not sequence.ticket:
        return "preempted" if sequence.generated else "waiting"
    if sequence.generated + sequence.expected == sequence.request.max_tokens:
        return "last step in flight"
    return "decoding" if sequence.generated else "prefilling"


def test_an_abort_at_any_step_frees_the_id_and_harms_no_one():
    prompt = list(range(100, 140))
    requests = [Request("A", prompt[:29], 8, logprobs=1), Request("B", prompt[:20] + prompt[:10], 8, logprobs=1)]
    heir = Request("B", prompt, 2, logprobs=1)  # takes B's id at once, while B's last step may still be out
    expected, stages = cold(requests), set()
    inherited = cold([heir])
    with open_core(max_model_len=48, num_gpu_blocks_override=3, max_num_batched_tokens=12) as core:
        for leaves in range(22):
            outcomes = {"A": Outcome(), "B": Outcome()}
            for request in requests:
                core.add(request)
            for step in itertools.count():
                if step == leaves:
                    stages.add(stage(core, "B"))
                    core.abort("B")
                    core.add(heir)
                    outcomes["B"] = Outcome()
                if step > leaves and not core.busy:
                    break
                for update in core.step():
                    outcomes[update.request_id].absorb(update)
            assert differences(outcomes, expected | inherited) == {}
            assert_holds_nothing(core)
    assert stages == {"waiting", "prefilling", "decoding", "preempted", "last step in flight", "finished"}


def test_an_id_in_use_is_refused_and_its_owner_goes_on():
    requests, expected = workload()
    with open_core() as core:
        outcomes = {}
        for step in play(core, [Job(requests[0])], outcomes):
            if step == 0:
                with pytest.raises(RequestError, match="in use"):
                    core.add(replace(requests[1], id=requests[0].id))
    assert differences(outcomes, {requests[0].id: expected[requests[0].id]}) == {}


# The crowds notice a bug.


def wrong_page(monkeypatch):
    real = PagedLedger.open
    monkeypatch.setattr(PagedLedger, "open", lambda self, sequence, hit: real(self, sequence, hit[:1] * len(hit)))


def wrong_position(monkeypatch):
    real = Scheduler.plan

    def plan(self):
        made = real(self)
        made.admissions = [entry._replace(start=max(0, entry.start - 1)) for entry in made.admissions]
        return made

    monkeypatch.setattr(Scheduler, "plan", plan)


def unsent_page(monkeypatch):
    real = PagedLedger.changes
    monkeypatch.setattr(PagedLedger, "changes", lambda self: [change for change in real(self) if not change.first])


def published_too_soon(monkeypatch):
    real = radix.PrefixLedger.release

    def release(self, sequence):
        sequence.planned = len(sequence.tokens)
        real(self, sequence)

    monkeypatch.setattr(radix.PrefixLedger, "release", release)


@pytest.mark.parametrize("plant", [wrong_page, wrong_position, unsent_page, published_too_soon])
def test_a_planted_bug_is_caught(plant, monkeypatch):
    for family in FAMILIES:
        workload(family)  # the expected answers come from the engine without the bug
    plant(monkeypatch)
    for seed in range(len(CROWDS)):
        with crowd(seed) as (_, _, wrong):
            if "tokens" in wrong.values():
                return
    pytest.fail("Every crowd got the right tokens.")


# Faults.


@pytest.mark.parametrize("where", ["mid-forward", "sample", "result"])
def test_a_failed_step_ends_its_own_requests_and_no_others(where, monkeypatch):
    requests, expected = workload()
    with open_core(**TIGHT) as core:
        owner, name, call = {
            "mid-forward": (core.loop.runner.model.ops, "attention", 2),  # the second step's first layer
            "sample": (core.loop.runner, "sample", 30),
            "result": (runner.Flight, "result", 30),
        }[where]
        fail_once(monkeypatch, owner, name, call, RuntimeError("out of luck"))
        outcomes = drive(core, [Job(request) for request in requests])
        failed = {name for name, outcome in outcomes.items() if outcome.finish_reason == "error"}
        assert 0 < len(failed) <= core.limits.rows
        assert all("out of luck" in outcomes[name].error for name in failed)
        outcomes |= drive(core, [Job(request) for request in requests if request.id in failed])
        assert differences(outcomes, expected) == {}
        assert_holds_nothing(core)


def test_pages_that_a_failed_step_never_wrote_are_not_reused(monkeypatch):
    first = Request("A", list(range(3 * PAGE + 1)), 4, logprobs=1)
    second = replace(first, id="B")
    with open_core(max_num_seqs=1) as core:
        fail_once(monkeypatch, core.loop.runner.model.ops, "attention", 0, RuntimeError("out of luck"))
        outcomes = drive(core, [Job(first), Job(second)])
    assert outcomes["A"].finish_reason == "error" and outcomes["B"].cached_tokens == 0
    assert differences(outcomes, cold([second])) == {}


@pytest.mark.parametrize("where", ["plan", "mid-forward", "sample", "result"])
def test_stepping_on_after_ctrl_c_loses_nothing(where, monkeypatch):
    requests, expected = workload()
    requests = requests[:12]
    outcomes = {request.id: Outcome() for request in requests}
    with open_core(**TIGHT) as core:
        owner, name = {
            "plan": (PagedLedger, "grow"),
            "sample": (core.loop.runner, "sample"),
            "mid-forward": (core.loop.runner.model.ops, "attention"),
            "result": (runner.Flight, "result"),
        }[where]
        fail_once(monkeypatch, owner, name, 20, KeyboardInterrupt())
        for request in requests:
            core.add(request)
        interrupts = 0
        while core.busy:
            try:
                for update in core.step():
                    outcomes[update.request_id].absorb(update)
            except KeyboardInterrupt:
                interrupts += 1
        assert interrupts == 1
        assert differences(outcomes, {name: expected[name] for name in outcomes}) == {}
        assert_holds_nothing(core)


# Memory.


def test_two_cores_share_a_device_and_give_it_all_back():
    device, outcomes = Device("cpu", slab_bytes=1 << 16), {family: {} for family in FAMILIES}
    with open_core("llama", device, **TIGHT) as first:
        at_start = device.slabs.used
        with open_core("qwen3", device, **TIGHT) as second:
            both = device.slabs.used
            players = [
                play(core, stagger(0, workload(family)[0][:20]), outcomes[family])
                for core, family in zip([first, second], FAMILIES, strict=True)
            ]
            for _ in itertools.zip_longest(*players):
                pass
            assert device.slabs.used > both > at_start > 0  # the caches grew on demand
            second.add(Request("unfinished", [1, 2, 3]))
            second.step()
        first.reset_prefix_cache()
        assert device.slabs.used == at_start
        outcomes["llama"] |= drive(first, stagger(0, workload()[0][20:]))
    assert device.slabs.used == 0
    assert differences(outcomes["llama"], workload()[1]) == {}
    assert len(outcomes["qwen3"]) == 20 and differences(workload("qwen3")[1], outcomes["qwen3"]) == {}


def test_a_cache_that_cannot_grow_evicts_and_preempts_instead(evicted):
    (requests, expected), device = workload(), Device("cpu", slab_bytes=1 << 16)
    with open_core("llama", device, num_gpu_blocks_override=1000) as core:
        device.slabs.capacity = device.slabs.used + 1  # as if a neighbour took the rest: 15 pages in all
        assert differences(drive(core, stagger(0, requests)), expected) == {}
        assert evicted and core.stats().preemptions
        assert_holds_nothing(core)


def test_a_request_that_the_device_cannot_hold_fails_alone():
    device = Device("cpu", slab_bytes=1 << 16)
    requests = [Request("long", [1] * 120, 4), Request("growing", [2] * 110, 10), Request("short", [3] * 20, 4)]
    with open_core("llama", device, num_gpu_blocks_override=1000) as core:
        device.slabs.capacity = device.slabs.used  # one slab: 7 pages
        outcomes = drive(core, [Job(request) for request in requests])
        assert_holds_nothing(core)
    assert "too little free memory" in outcomes["long"].error and "too little free memory" in outcomes["growing"].error
    assert differences(outcomes, cold(requests[2:])) == {}


def test_forgetting_prefixes_between_steps_changes_no_answer():
    (requests, expected), outcomes = workload(), {}
    with open_core("llama", Device("cpu", slab_bytes=1 << 16), num_gpu_blocks_override=40) as core:
        for step in play(core, stagger(0, requests), outcomes):
            if step % 3 == 0:
                core.reset_prefix_cache()
    assert differences(outcomes, expected) == {}


def test_a_context_longer_than_the_cache_is_lowered(caplog):
    prompt, room = list(range(1, 21)), 3 * PAGE - 20
    with LLM(checkpoint("llama"), device="cpu", num_gpu_blocks_override=3) as llm:
        assert "context is lowered" in caplog.text
        with pytest.raises(RequestError, match=f"context holds {3 * PAGE}"):
            llm.generate({"prompt_token_ids": [1] * 3 * PAGE}, use_tqdm=False)
        params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": prompt}] * 3, params, use_tqdm=False)
    assert [result.outputs[0].token_ids for result in results] == [
        greedy(oracle(checkpoint("llama")), prompt, room)
    ] * 3


# The same through the front end, with text, stop strings and several continuations.


def as_users_ask(index, request):
    options = {name: value for name, value in asdict(request).items() if hasattr(SamplingParams, name)}
    params = SamplingParams(**options, n=2 if index % 4 == 0 else 1, stop=["e ", " b"] if index % 3 == 0 else None)
    return {"prompt_token_ids": request.prompt, "cache_salt": request.cache_salt}, params


def summary(result):
    return [(output.text, output.token_ids, output.finish_reason, output.stop_reason) for output in result.outputs]


@cache
def conversations():
    """Prompts, their parameters, and what `LLM` answers to each alone and cold."""
    prompts, params = zip(*itertools.starmap(as_users_ask, enumerate(workload()[0][:24])), strict=True)
    with LLM(checkpoint("llama"), enable_prefix_caching=False, **COMMON) as llm:
        answers = [summary(llm.generate(*pair, use_tqdm=False)[0]) for pair in zip(prompts, params, strict=True)]
    assert any(isinstance(stop_reason, str) for answer in answers for *_, stop_reason in answer)
    return prompts, params, answers


@pytest.fixture
def llm():
    with LLM(checkpoint("llama"), **COMMON | TIGHT) as llm:
        yield llm
        assert not llm.llm_engine.has_unfinished_requests() and not llm.llm_engine.tracker.routes
        assert_holds_nothing(llm.llm_engine.core)


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE])
def test_streamed_equals_not_streamed(kind, llm, evicted):
    (prompts, params, answers), engine = conversations(), llm.llm_engine
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, replace(params[index], output_kind=kind))
    engine.add_request("abandoned", prompts[0], SamplingParams(n=3, max_tokens=None, ignore_eos=True))
    streams = {}
    while engine.has_unfinished_requests():
        for result in engine.step():
            if result.request_id == "abandoned":
                engine.abort_request("abandoned")
                continue
            for output in result.outputs:
                key = int(result.request_id), output.index
                text, tokens, *_ = streams.get(key, ("", []))
                if kind is RequestOutputKind.CUMULATIVE:
                    assert output.text.startswith(text)  # nothing that was shown is taken back
                    text, tokens = "", []
                streams[key] = text + output.text, tokens + output.token_ids, output.finish_reason, output.stop_reason
    assert [[streams[index, i] for i in range(each.n)] for index, each in enumerate(params)] == answers
    assert evicted and engine.stats().preemptions


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (RuntimeError("out of luck"), EngineError)]
)
def test_generate_works_again_after_it_was_cut_short(fault, raised, llm, monkeypatch):
    prompts, params, answers = conversations()
    fail_once(monkeypatch, runner.Runner, "sample", 15, fault)
    with pytest.raises(raised):
        llm.generate(prompts, params, use_tqdm=False)
    assert_holds_nothing(llm.llm_engine.core)
    with pytest.raises(RequestError, match="Prompt 1"):
        llm.generate([prompts[0], {"prompt_token_ids": [VOCAB]}], use_tqdm=False)
    assert [summary(result) for result in llm.generate(prompts, params, use_tqdm=False)] == answers
