"""Ctrl-C at any line of a step loses no token and repeats none. At any line of `generate`, it leaves the LLM usable."""

import gc
import signal
import sys
from contextlib import nullcontext
from random import Random

import pytest

from book.tiny import tiny_checkpoint
from engine import LLM, SamplingParams
from engine.chaos.audits import audit_pages, audit_requests
from engine.chaos.oracle import Client, alone, draw_request
from engine.chaos.stand_ins import Fate, open_stage, stand_ins
from engine.pool.config import ModelEntry, PoolConfig

FILES = ("core.py", "scheduler.py", "pages.py", "radix.py", "windows.py", "offload.py", "masks.py", "grammar.py")
FILES += ("lora.py", "runner.py", "verifier.py", "jump.py", "pace.py")
TIGHT = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 12}
NGRAMS = {"method": "ngram", "prompt_lookup_max": 1, "num_speculative_tokens": 3}


class Finger:
    """Presses Ctrl-C at each line of some files, the first time that the line is reached."""

    def __init__(self, files=FILES):
        self.files, self.pressed, self.armed = files, set(), False

    def trace(self, frame, event, argument):
        code = frame.f_code
        if not self.armed or not code.co_filename.endswith(self.files) or "site-packages" in code.co_filename:
            return None
        place = code.co_qualname, frame.f_lineno
        returning = code.co_qualname == "Loop.step" and "stuck" in frame.f_locals  # the updates pass to the caller
        if event == "line" and place not in self.pressed and not returning:
            self.pressed.add(place)
            self.armed = False
            signal.raise_signal(signal.SIGINT)
        return self.trace

    def during(self, work):
        """What the work returns, or nothing if it was interrupted."""
        self.armed, usual = True, sys.gettrace()
        sys.settrace(self.trace)
        try:
            results = work()
            assert self.armed, "The Ctrl-C was swallowed."
            return results
        except KeyboardInterrupt:
            return []
        finally:
            sys.settrace(usual)


def serve_with_interrupts(model, options):
    entry, rng, finger, texts = ModelEntry(model, options=TIGHT | options), Random(0), Finger(), []
    with stand_ins(fate := Fate(0)):
        stage = open_stage(PoolConfig(models=(entry,)).with_server(cpu_slab_size_bytes=1 << 16))
        stage.deploy(entry, wait=True)
        core = stage.core(model)
        for _ in range(4):
            requests = [draw_request(rng, str(name), entry, texts) for name in range(8)]
            clients = {request.id: Client(model, request, alone(model, request), []) for request in requests}
            for request in requests:
                core.add(request)
                texts.append(request.prompt)
            while core.busy:
                fate.looks = 0
                for update in finger.during(core.loop.step):
                    clients[update.request_id].hear(update, [])
                audit_pages(core)
                audit_requests(core, {name for name, client in clients.items() if not client.ended})
            assert all(client.ended for client in clients.values())
        stage.close()
    return {function for function, _ in finger.pressed}


@pytest.mark.parametrize(
    ("model", "options"), [("plain", {"enable_lora": True}), ("window", {}), ("plain", {"speculative_config": NGRAMS})]
)
def test_ctrl_c_at_every_line_of_a_step(model, options):
    functions = serve_with_interrupts(model, options)
    assert {"Scheduler.commit", "accept", "Roster.remove", "Planner.give", "Guide.follow", "Guide.admit"} <= functions


def test_tokens_are_lost_if_it_is_not_put_off(monkeypatch):
    monkeypatch.setattr("engine.core.uninterrupted", nullcontext)
    with pytest.raises(AssertionError, match="Tokens|Requests|Ending"):
        serve_with_interrupts("plain", {})


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_checkpoint(num_hidden_layers=1), device="cpu", max_model_len=64) as llm:
        yield llm


def generate(llm):
    params = SamplingParams(n=2, seed=0, max_tokens=2, stop=["zz"])
    results = llm.generate(["One", "Another"], params, use_tqdm=False)
    return [(output.text, output.token_ids) for result in results for output in result.outputs]


def assert_at_rest(llm):
    engine = llm.llm_engine
    assert not (engine.tracker.generations or engine.tracker.routes or engine.core.busy) and gc.isenabled()
    audit_pages(engine.core)
    audit_requests(engine.core, set())


def test_ctrl_c_at_every_line_of_generate(llm):
    expected, finger = generate(llm), Finger(("engine/llm.py", "engine/frontend.py", "engine/core.py"))
    while not (answers := finger.during(lambda: generate(llm))):
        assert_at_rest(llm)
    assert answers == expected
    assert {"Tracker.add", "Tracker.process", "Loop.step", "run_to_end"} <= {name for name, _ in finger.pressed}


def test_a_second_ctrl_c_at_every_line_of_the_cleaning_up(llm, monkeypatch):
    expected, finger, engine = generate(llm), Finger(("engine/frontend.py", "engine/core.py")), llm.llm_engine

    def step_then_ctrl_c():
        engine.core.step()
        raise KeyboardInterrupt

    def cancel(generations, real=engine.cancel):
        finger.during(lambda: real(generations))

    while not finger.armed:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine, "step", step_then_ctrl_c)
            patch.setattr(engine, "cancel", cancel)
            generate(llm)
        assert generate(llm) == expected
        assert_at_rest(llm)
    assert {"Tracker.abort", "Core.abort"} <= {name for name, _ in finger.pressed}
