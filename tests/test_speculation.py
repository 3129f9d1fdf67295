"""Speculated = not speculated, whatever the drafts are and whatever else the engine is doing."""

import json
import re
from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
from serving import events, serve

from book.guessing import NGRAMS, foretell
from book.pictures import PLACEHOLDERS, drawing, tiny_seer
from book.tiny import tiny_checkpoint
from book.tuned import tiny_adapter
from book.workloads import Job, alone, differences, drive, random_requests, stagger
from engine import LLM, LoRARequest, SamplingParams
from engine.config import ConfigError, EngineArgs
from engine.core import Core
from engine.ops import shared
from engine.requests import Request
from engine.runner.graphs import graph_shapes
from engine.speculation.verifier import Options, Pace, read_options

VOCAB, CONTEXT = 512, 128
TIGHT = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 40, "max_num_seqs": 6}
checkpoint = cache(tiny_checkpoint)


def open_core(model=None, **options):
    return closing(Core(EngineArgs(model or checkpoint(), **{"device": "cpu", "max_model_len": CONTEXT} | options)))


def cold(requests, model=None, **options):
    with open_core(model, enable_prefix_caching=False, **options) as core:
        return alone(core, requests)


@cache
def workload(model=None):
    requests = random_requests(3, 30, VOCAB, CONTEXT)
    return requests, cold(requests, model)


def answers(outcomes):
    return {name: outcome.tokens for name, outcome in outcomes.items()}


def assert_unchanged(core, requests, expected):
    foretell(core, answers(expected))
    assert differences(drive(core, stagger(0, requests, abandoned=0.2)), expected) == {}
    stats = core.stats()
    assert stats.drafts < stats.accepted_tokens < stats.draft_tokens and not stats.pages_used
    return stats


@pytest.mark.parametrize(
    "options",
    [
        TIGHT,
        TIGHT | {"max_num_seqs": 1},
        TIGHT | {"kv_offloading_size": 0.3},
        TIGHT | {"kv_offloading_size": 0.3, "enable_prefix_caching": False},
    ],
    ids=["preempted", "one row", "host tier", "swapped"],
)
def test_every_sampling_option_in_a_crowd(options):
    with open_core(speculative_config=NGRAMS, **options) as core:
        stats = assert_unchanged(core, *workload())
        assert stats.cached_tokens and (stats.preemptions or core.limits.rows == 1)
        assert_unchanged(core, *workload())  # now from pages that steps with drafts wrote


def test_padded_steps():
    with open_core(speculative_config=NGRAMS) as core:
        runner = core.loop.runner
        runner.shapes = graph_shapes(runner.limits, runner.tiler)
        assert_unchanged(core, *workload())


def test_sliding_windows():
    model = checkpoint("mistral", sliding_window=20)
    with open_core(model, speculative_config=NGRAMS, **TIGHT | {"num_gpu_blocks_override": 6}) as core:
        assert_unchanged(core, *workload(model))


def test_a_shared_tile_never_covers_keys_that_a_draft_may_not_see(monkeypatch):
    monkeypatch.setattr(shared, "WORTHWHILE", 1)
    with open_core(speculative_config=NGRAMS, max_model_len=400) as core:
        foretell(core, {})
        runner, attention, seen = core.loop.runner, core.loop.runner.model.ops.attention, []

        def spy(queries, cache, batch, *rest):
            if batch.shared is not None:
                seen.append((batch.positions[batch.narrow[:, 0]] - batch.skips).min())
            return attention(queries, cache, batch, *rest)

        runner.tiler, runner.model.ops.attention = shared.SharingTiler(core.limits, 32), spy
        drive(core, [Job(Request("A", [*range(1, 311)], 30))])
    assert 0 <= min(seen) < 5  # it passed 320, where a prefix can be cut


def test_grammars_with_markers_and_forced_text():
    schema = {"type": "object", "properties": {"colour": {"enum": ["red", 7]}, "n": {"type": "boolean"}}}
    grammars = [
        "start: /([a-f]{3}-[0-9]{2};){5}/",
        "start: %json " + json.dumps(schema | {"required": ["colour", "n"], "additionalProperties": False}),
        'start: word " é then 日本語 follows" word\nword[max_tokens=4]: /[a-c]*/',  # it cannot be rolled back
        None,
    ]
    requests = [
        Request(
            str(i), [*range(1, 35), i], 50, 0, frozenset({0}), i % 3 / 2, seed=i, grammar=grammars[i % 4], logprobs=1
        )
        for i in range(12)
    ]
    requests += [replace(each, id=f"late {each.id}", grammar_after="e") for each in requests[:6:4] + requests[1:6:4]]
    expected = cold(requests)
    assert not any(outcome.error for outcome in expected.values())
    with open_core(speculative_config=NGRAMS, **TIGHT) as core:
        foretell(core, answers(expected))
        assert differences(drive(core, stagger(0, requests)), expected) == {}
        assert core.stats().accepted_tokens > 100 and not core.loop.guide.cursors
    with open_core(speculative_config={"method": "jump_forward"}) as core:
        core.loop.runner.pace = Pace()
        assert differences(drive(core, stagger(0, requests)), expected) == {}
        assert core.stats().accepted_tokens > 20


def repeating(**more):
    """A bias keeps the output to three tokens, so that n-grams are often right and often wrong."""
    return SamplingParams(temperature=0, max_tokens=40, logit_bias={70: 20, 71: 20, 72: 20}, **more)


def assert_same_outputs(model, ask, **options):
    outputs = []
    for config in ({}, NGRAMS):
        with LLM(model, device="cpu", speculative_config=config, **options) as llm:
            llm.llm_engine.core.loop.runner.pace = Pace()
            outputs.append([result.outputs[0] for result in ask(llm)])
            stats = llm.llm_engine.stats()
    assert outputs[0] == outputs[1] and 0 < stats.accepted_tokens < stats.draft_tokens
    return outputs[0]


def test_adapters_and_stop_strings():
    adapter = LoRARequest("a", 1, tiny_adapter(checkpoint(), 0, r=4))
    params = [repeating(), repeating(), repeating(stop=["ff", "gg", "ee"], min_tokens=20)]
    plain, tuned, stopped = assert_same_outputs(
        checkpoint(),
        lambda llm: llm.generate(["One"] * 3, params, lora_request=[None, adapter, None], use_tqdm=False),
        enable_lora=True,
    )
    assert plain.token_ids != tuned.token_ids and stopped.finish_reason == "stop"


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_a_picture_at_the_very_end_of_the_prompt(family):
    prompt = {
        "prompt": f"See {PLACEHOLDERS[family]}",
        "multi_modal_data": {"image": drawing("square", "red", (48, 32))},
    }
    assert_same_outputs(tiny_seer(family), lambda llm: llm.generate([prompt], repeating(), use_tqdm=False))


def test_a_step_that_fails_leaves_no_drafts_booked(monkeypatch):
    requests, expected = workload()
    with open_core(speculative_config=NGRAMS, **TIGHT) as core:
        psychic = foretell(core, answers(expected))
        core.add(Request("doomed", [1, 2, 3], 20))
        core.step()
        with monkeypatch.context() as patch:
            patch.setattr(psychic, "draft", lambda plan, chunks: 1 / 0)
            assert [update.finish_reason for update in core.step()] == ["error"]
        assert_unchanged(core, requests, expected)


def test_vllms_spellings():
    def read(**config):
        return read_options(EngineArgs("any", speculative_config=config))

    assert read(model="[ngram]", num_speculative_tokens=3, prompt_lookup_max=2, revision=None) == Options(
        "ngram", 3, {"prompt_lookup_max": 2}
    )
    assert read(method="jump_forward") == Options("jump_forward", 15)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_speculative_tokens": 3}, "needs a method"),
        ({"method": "ngrams", "num_speculative_tokens": 3}, "Did you mean 'ngram'"),
        ({"method": ["ngram"]}, "must be text"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
        (NGRAMS | {"num_speculative_tokens": 64}, "from 1 to 63"),
        (NGRAMS | {"num_speculative_tokens": "4"}, "whole number"),
        (NGRAMS | {"num_speculative_tokens": True}, "whole number"),
        (NGRAMS | {"prompt_lookup": 3}, "Did you mean 'prompt_lookup_m"),
        (NGRAMS | {"model": "small"}, "no use for 'model'"),
        (NGRAMS | {"prompt_lookup_min": 5}, "from 1 to prompt_lookup_max"),
        ({"method": "jump_forward", "prompt_lookup_max": 3}, "no use for 'prompt_lookup_max'"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        open_core(speculative_config=config)


def test_an_embedding_model_is_refused():
    with pytest.raises(ConfigError, match="gives no tokens"):
        open_core(speculative_config=NGRAMS, runner="pooling")


@pytest.mark.slow
def test_a_server_streams_the_same_text_and_counts_its_drafts():
    options = {"temperature": 0, "max_tokens": 120, "logit_bias": repeating().logit_bias}  # outlasts the first misses
    with LLM(checkpoint(), device="cpu") as llm:
        expected = llm.generate("One", SamplingParams(**options), use_tqdm=False)[0].outputs[0].text
    with serve(checkpoint(), "--device", "cpu", "--speculative-config", json.dumps(NGRAMS)) as server:
        chunks = events(server.http.post("/v1/completions", json={"prompt": "One", "stream": True, **options}))
        found = dict(re.findall(r"vllm:spec_decode_num_(\w+)_total\{.*\} (\S+)", server.http.get("/metrics").text))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
    assert 0 < float(found["accepted_tokens"]) < float(found["draft_tokens"]) <= 4 * float(found["drafts"])
