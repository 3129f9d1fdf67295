"""The five invariants hold under a grammar, and one request's grammar harms no other request."""

import asyncio
import gc
import re
import threading
import weakref
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
from llguidance import LLParserLimits

from book.tiny import tiny_checkpoint
from engine import AsyncLLM, EngineArgs, RequestError, RequestOutputKind, SamplingParams, grammar, masks
from engine import StructuredOutputsParams as Form
from engine.core import Core
from engine.requests import Request
from engine.server.process import start_engine
from engine.text import load_tokenizer

PATTERNS = ["([a-f]{3}-[0-9]{2};){5}", "( [a-z]{1,2}){3,12}!", "é{3}[0-9]{20}", None]
TIGHT = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 24, "max_num_seqs": 6}
checkpoint = cache(tiny_checkpoint)


def arguments(**options):
    return EngineArgs(checkpoint(), device="cpu", max_model_len=128, **options)


def open_core(**options):
    return closing(Core(arguments(**options)))


def request(number, **changes):
    pattern, prompt = PATTERNS[number % 4], [*range(1, 35), number + 1]
    options = {"temperature": number % 3 / 2, "seed": number, "grammar": pattern and f"start: /{pattern}/"}
    return Request(str(number), prompt, 45, stop_token_ids=frozenset({0}), **options | changes)


REQUESTS = [request(number) for number in range(12)]


def run(core, requests, between=lambda step: None):
    """Each request's tokens, and its last update."""
    tokens, last, step = defaultdict(list), {}, 0
    for each in requests:
        core.add(each)
    while core.busy:
        for update in core.step():
            tokens[update.request_id] += update.tokens
            last[update.request_id] = update
        between(step := step + bool(core.stats().running))
    return dict(tokens), last


@cache
def alone():
    with open_core(enable_prefix_caching=False) as core:
        return {each.id: run(core, [each])[0][each.id] for each in REQUESTS}


def assert_holds_nothing(core):
    stats, guide = core.stats(), core.loop.guide
    assert not (core.busy or stats.running or stats.waiting or stats.pages_used or guide.held or guide.cursors)


@pytest.fixture
def gate(monkeypatch):
    """Grammars do not compile until this is set."""
    alone()
    event, compile_grammar = threading.Event(), masks.compile_grammar
    monkeypatch.setattr(masks, "compile_grammar", lambda *args: event.wait() and compile_grammar(*args))
    yield event
    event.set()


def test_alone_each_matches_its_pattern():
    decode = load_tokenizer(arguments()).hf.decode
    for number in range(12):
        if pattern := PATTERNS[number % 4]:
            assert re.fullmatch(pattern + "<eos>", decode(alone()[str(number)]))


@pytest.mark.parametrize("options", [{}, TIGHT], ids=["batched", "preempted"])
def test_together_and_from_the_cache_equals_alone(options):
    with open_core(**options) as core:
        assert run(core, REQUESTS)[0] == run(core, REQUESTS)[0] == alone()
        assert core.stats().cached_tokens and bool(core.stats().preemptions) == bool(options)
        assert_holds_nothing(core)


@pytest.mark.slow
def test_the_kernel_gives_the_same_tokens():
    pytest.importorskip("triton")
    if masks.torch.cuda.is_available():
        pytest.skip("tests/gpu covers the kernel on a card")
    short = [replace(each, prompt=[1], max_tokens=2, top_k=40, top_p=0.9) for each in REQUESTS[1:4:2]]
    with open_core() as plain, open_core(ops="triton") as kernels:
        assert run(kernels, short)[0] == run(plain, short)[0]
        assert kernels.loop.guide.apply is masks.mask_in_triton


def test_cursors_survive_restarts():
    with open_core() as core:
        assert run(core, REQUESTS, lambda step: step in (4, 9, 20) and core.loop.restart())[0] == alone()


def test_aborted_requests_and_failed_steps_leave_nothing(monkeypatch):
    with open_core() as core:
        tokens, _ = run(core, REQUESTS, lambda step: step == 8 and [core.abort(name) for name in "012"])
        assert all((tokens.get(name) == whole) == (name not in ["0", "1", "2"]) for name, whole in alone().items())
        assert_holds_nothing(core)
        with monkeypatch.context() as patch:
            patch.setattr(core.loop.runner, "sample", lambda flight: 1 / 0)
            assert {update.finish_reason for update in run(core, REQUESTS)[1].values()} == {"error"}
        assert_holds_nothing(core)
        assert run(core, REQUESTS)[0] == alone()


def test_others_run_while_a_grammar_compiles(gate):
    with open_core() as core:
        for each in REQUESTS[:2] + REQUESTS[3:4]:
            core.add(each)
        free = [token for _ in range(50) for update in core.step() for token in update.tokens]
        assert free == alone()["3"] and core.busy and (core.stats().waiting, core.stats().running) == (2, 0)
        with pytest.raises(RequestError, match="in use"):
            core.add(request(0, grammar=None))
        core.abort("1")
        gate.set()
        assert run(core, [])[0] == {"0": alone()["0"]}
        assert_holds_nothing(core)


def test_closing_does_not_wait_for_a_grammar_and_frees_the_model(gate):
    with open_core() as core:
        core.add(REQUESTS[0])
        model, threads = weakref.ref(core.loop.runner.model), core.loop.guide.compiler.pool._threads
    gc.collect()
    assert model() is None
    gate.set()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_only_constrained_rows_get_masks_and_a_grammar_compiles_once(monkeypatch):
    rows, fill, thinker = [], masks.fill_masks, request(7, grammar='start: "a"', grammar_after="</never>")
    monkeypatch.setattr(masks, "fill_masks", lambda cursors, *rest: rows.extend(cursors) or fill(cursors, *rest))
    with open_core() as core:
        tokens, _ = run(core, [request(0), request(3), request(4), thinker])
        assert len(rows) == len(tokens["0"]) + len(tokens["4"])
        assert core.loop.guide.compiler.submit.cache_info().misses == 2


def test_a_request_that_another_engine_began_goes_on_in_its_grammar():
    with open_core() as core:
        free = alone()["3"]
        run(core, [request(0)])
        pieces = core.loop.guide.compiler.submit('start: "a"', None).result().pieces
        marker = next(pieces[token] for token in free[4:] if pieces[token].isalpha()).decode()
        thinker = request(3, grammar="start: /[a-f]{6}-[0-9]{6}/", grammar_after=marker)
        for each in [request(4), thinker]:
            whole = run(core, [each])[0][each.id]
            for cut in range(1, len(whole), 2):
                assert run(core, [replace(each, output=whole[:cut])])[0][each.id] == whole[cut:]
        assert whole[:4] == free[:4] and whole != free[: len(whole)]
        assert run(core, [request(0, output=[500, 500])])[1]["0"].finish_reason == "grammar"
        assert_holds_nothing(core)


def test_a_grammar_that_fails_ends_only_its_own_request(monkeypatch):
    alone()
    monkeypatch.setattr(grammar, "LIMITS", LLParserLimits(max_items_in_row=30, verbose_errors=False))
    broken = request(20, grammar="start: missing")
    dead_end = request(21, grammar='start: "ab" loop\nloop: loop "c"')
    ambiguous = request(22, grammar='start: "ab" s "!"{99}\ns: s s | "c" | s s s', logit_bias={1: -100})
    with open_core() as core:
        tokens, last = run(core, [broken, dead_end, ambiguous, *REQUESTS])
        assert {name: tokens[name] for name in alone()} == alone()
        assert [last[name].finish_reason for name in ("20", "21", "22")] == ["grammar"] * 3
        assert "missing" in last["20"].error and tokens["21"] and len(tokens["22"]) > 2
        assert_holds_nothing(core)


@pytest.mark.slow
@pytest.mark.parametrize("start", [AsyncLLM, start_engine], ids=["thread", "process"])
def test_streamed_equals_whole_and_a_slow_check_holds_up_no_one(start, monkeypatch):
    form, checked, read = Form(regex=PATTERNS[2]), threading.Event(), grammar.Reader.read
    monkeypatch.setattr(grammar.Reader, "read", lambda *args: checked.wait() and read(*args))

    async def ask(name, **options):
        found = defaultdict(str)
        async for result in llm.generate("a", SamplingParams(n=3, seed=1, max_tokens=45, **options), name):
            for output in result.outputs:
                found[output.index] += output.text
        return found

    async def main():
        kinds = [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY]
        both = asyncio.gather(*(ask(kind.name, structured_outputs=form, output_kind=kind) for kind in kinds))
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(ask("free"), 120)
        finally:
            checked.set()
        with pytest.raises(RequestError, match="unclosed"):
            await ask("bad", structured_outputs=Form(regex="("))
        return await both

    with closing(start(arguments())) as llm:
        streamed, whole = asyncio.run(main())
    assert streamed == whole and len(set(whole.values())) == 3
    assert all(re.fullmatch(PATTERNS[2], text) for text in whole.values())
