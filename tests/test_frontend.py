import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from book.tiny import SMOL
from book.toy_core import ToyCore
from engine.config import EngineArgs, load_model_config
from engine.frontend import EngineError, GrammarError, Intake, Tracker, read_prompt, tokenize
from engine.params import RequestOutputKind, SamplingParams
from engine.requests import RequestError, Update
from engine.text import load_tokenizer

EOS, DELTA = 2, RequestOutputKind.DELTA


@pytest.fixture(scope="module")
def intake():
    args = EngineArgs(SMOL)
    return Intake(args, load_model_config(args), load_tokenizer(args), context=64)


def variant(intake, model=None, **options):
    return Intake(EngineArgs(SMOL, **options), replace(intake.model, **model or {}), intake.tokenizer, 64)


def prepare(intake, prompt="Hello there", priority=0, request_id="A", **options):
    tokenize(intake.tokenizer, [checked := read_prompt(prompt)])
    return intake.prepare(request_id, checked, SamplingParams(**options), priority)


def results(intake, script, **options):
    """Everything that the user gets when the model says `script`."""
    generation, tracker, found = prepare(intake, **options), Tracker(), []
    core = ToyCore(lambda request: intake.tokenizer.encode([script])[0])
    tracker.add(generation)
    for request in generation.requests:
        core.add(request)
    while core.busy:
        ready, aborts = tracker.process(core.step())
        found += [each.output() for each in ready]
        for request_id in aborts:
            core.abort(request_id)
    assert not tracker.generations and not tracker.routes
    assert [result.finished for result in found] == [False] * (len(found) - 1) + [True]
    return found


@pytest.mark.parametrize(
    ("script", "options", "text", "tokens", "reasons"),
    [
        (" a b<|im_end|> c", {}, " a b", 3, ("stop", None)),
        (" a b<|im_end|> c", {"skip_special_tokens": False}, " a b", 3, ("stop", None)),
        (" a b<|im_end|> c", {"ignore_eos": True, "max_tokens": 4}, " a b c", 4, ("length", None)),
        (" a b, c", {"stop_token_ids": [28]}, " a b", 3, ("stop", 28)),
        (" a b, c", {"stop_token_ids": [28], "include_stop_str_in_output": True}, " a b,", 3, ("stop", 28)),
        (" a b c", {"stop": "b c"}, " a ", 3, ("stop", "b c")),
        (" a b c", {"stop": "b c", "max_tokens": 3}, " a ", 3, ("stop", "b c")),
        (" a b c", {"stop": "b c", "max_tokens": 2}, " a b", 2, ("length", None)),
        (" a b<|im_end|>", {"stop": "b c"}, " a b", 3, ("stop", None)),
        (" a b c", {"stop": "b", "min_tokens": 1}, " a ", 2, ("stop", "b")),
        (" a b c", {"stop": "b", "min_tokens": 2}, " a b c a ", 5, ("stop", "b")),
        (" a🦀", {"max_tokens": 2}, " a\ufffd", 2, ("length", None)),
        (" a b c", {"detokenize": False, "max_tokens": 2}, "", 2, ("length", None)),
    ],
)
@pytest.mark.parametrize("kind", RequestOutputKind)
def test_how_an_output_ends(intake, kind, script, options, text, tokens, reasons):
    outputs = [result.outputs[0] for result in results(intake, script, output_kind=kind, **options)]
    assert len(outputs) == (1 if kind is RequestOutputKind.FINAL_ONLY else tokens)
    outputs = outputs if kind is DELTA else outputs[-1:]
    assert "".join(output.text for output in outputs) == text
    assert sum(len(output.token_ids) for output in outputs) == tokens
    assert (outputs[-1].finish_reason, outputs[-1].stop_reason) == reasons


def test_earlier_results_do_not_change(intake):
    outputs = [result.outputs[0] for result in results(intake, " a b c", max_tokens=3, logprobs=0)]
    assert [(o.text, len(o.token_ids), len(o.logprobs)) for o in outputs[:2]] == [(" a", 1, 1), (" a b", 2, 2)]


def test_logprobs_have_ranks_text_and_a_running_total(intake):
    result = results(intake, " a b", max_tokens=2, logprobs=2, prompt_logprobs=0, n=2)[-1]
    assert result.prompt_logprobs[0] is None and list(result.prompt_logprobs[1]) == result.prompt_token_ids[1:]
    for output in result.outputs:
        chosen, other = output.logprobs[1].values()
        assert (chosen.decoded_token, chosen.rank, other.rank, output.cumulative_logprob) == (" b", 1, 2, -1.0)


def test_a_stream_starts_with_its_first_completion_and_then_sends_only_news(intake):
    generation, tracker = prepare(intake, n=2, output_kind=DELTA), Tracker()
    first, second = (request.id for request in generation.requests)
    tracker.add(generation)
    assert tracker.process([Update(second, [5])]) == ([], [])
    assert tracker.process([Update(first, [6], "length", cached_tokens=16)]) == ([generation], [])
    result = generation.output()
    assert ([o.index for o in result.outputs], result.num_cached_tokens, result.finished) == ([0, 1], 16, False)
    tracker.process([Update(second, [7], "length")])
    assert [(o.index, o.token_ids) for o in generation.output().outputs] == [(1, [7])]


@pytest.mark.parametrize(("reason", "failure"), [("error", EngineError), ("grammar", GrammarError)])
def test_a_failed_completion_ends_its_siblings(intake, reason, failure):
    generation, tracker = prepare(intake, n=2), Tracker()
    first, second = (request.id for request in generation.requests)
    tracker.add(generation)
    assert tracker.process([Update(first, [], reason, error="boom"), Update(second, [5])]) == ([generation], [second])
    assert [(o.finish_reason, o.stop_reason) for o in generation.output().outputs] == [("error", "boom")] * 2
    assert not tracker.generations and not tracker.routes
    with pytest.raises(EngineError, match="boom") as raised:
        generation.check()
    assert raised.type is failure


def test_an_id_is_refused_while_in_use_and_inherits_nothing_afterwards(intake):
    old, new, tracker = prepare(intake), prepare(intake), Tracker()
    tracker.add(old)
    with pytest.raises(RequestError, match="in use"):
        tracker.add(new)
    [stale] = tracker.abort(old)
    tracker.add(new)
    assert tracker.process([Update(stale, [5])]) == ([], []) and tracker.abort(old) == []
    assert tracker.generations == {"A": new} and new.output().outputs[0].token_ids == []


def test_seeds(intake):
    def seeds(source, **options):
        return [request.seed for _ in range(2) for request in prepare(source, n=2, **options).requests]

    assert seeds(intake, seed=-5)[:2] * 2 == seeds(variant(intake, seed=1), seed=-5)
    assert all(0 <= seed < 2**64 for seed in seeds(intake, seed=-5))
    assert seeds(variant(intake, seed=0)) == seeds(variant(intake, seed=0))
    assert len({*seeds(variant(intake)), *seeds(variant(intake)), *seeds(intake, seed=-1)}) == 12


def test_every_choice_reaches_the_request(intake):
    options = {"temperature": 0.5, "top_k": 3, "top_p": 0.8, "min_p": 0.1, "seed": 9, "presence_penalty": 0.2}
    options |= {"frequency_penalty": 0.3, "repetition_penalty": 1.1, "logit_bias": {4: 1.0}, "min_tokens": 2}
    options |= {"max_tokens": 5, "logprobs": 1, "prompt_logprobs": 2}
    prompt = {"prompt_token_ids": np.array([5, 6]), "cache_salt": np.str_("ann")}
    [request] = prepare(variant(intake, scheduling_policy="priority"), prompt, -3, **options).requests
    assert {name: getattr(request, name) for name in options} == options
    assert (request.prompt, type(request.prompt[0]), request.cache_salt, request.priority) == ([5, 6], int, "ann", -3)
    assert type(request.cache_salt) is str


def test_the_model_fills_open_choices_and_brings_its_end_tokens(intake):
    model = variant(intake, {"sampling_defaults": {"temperature": 0.6, "top_k": 20}, "eos_token_ids": (7, 10**6)})
    [usual], [own] = prepare(model).requests, prepare(model, temperature=1e-40, top_k=-1, ignore_eos=True).requests
    assert (usual.temperature, usual.top_k, usual.stop_token_ids) == (0.6, 20, {7, EOS})
    assert (own.temperature, own.top_k, own.stop_token_ids) == (0, 0, set())


@pytest.mark.parametrize(
    ("options", "param"),
    [
        *(({"prompt": prompt}, "prompt") for prompt in ["", None, 5, b"hi", {}, "\ud83e", "a " * 64, [-1], [2**70]]),
        ({"prompt": {"prompt": "a", "multi_modal_data": {"audio": b""}}}, "prompt"),
        *(({"prompt": {"prompt_token_ids": ids}}, "prompt_token_ids") for ids in ["ab", 5, [1.0], [True], [[1]]]),
        ({"prompt": {"prompt": "a", "cache_salt": 5}}, "cache_salt"),
        ({"request_id": 5}, "request_id"),
        *(({"priority": priority}, "priority") for priority in [1, 0.5, 2**31]),
        *(({"stop": stop}, "stop") for stop in ["", [""], [5], 5, ["x" * 2000], ["x"] * 300]),
        ({"stop": "a", "detokenize": False}, "stop"),
        *(({"stop_token_ids": ids}, "stop_token_ids") for ids in [5, ["5"], [-1], [49152]]),
        *(({"logit_bias": bias}, "logit_bias") for bias in [[5], {"5": 1}, {5: np.nan}, {5: 1e39}, {49152: 1}]),
        ({"max_tokens": 63}, "max_tokens"),
        ({"max_tokens": None, "min_tokens": 63}, "min_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"n": 0}, "n"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 2**31}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": None}, "presence_penalty"),
        ({"ignore_eos": "false"}, "ignore_eos"),
        ({"output_kind": "delta"}, "output_kind"),
    ],
)
def test_a_bad_request_is_refused_by_name(intake, options, param):
    with pytest.raises(RequestError) as refusal:
        prepare(intake, **options)
    assert refusal.value.param == param


def test_the_front_end_imports_no_torch():
    code = "import sys, engine.async_llm; sys.exit('torch' in sys.modules or 'engine.core' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
