"""Engines that share one card, each with room for one of three models, answer as each model does alone."""

import asyncio

import pytest

from book.pools import ask_crowd, assert_as_alone, cramped_pool, three_models
from engine.pool.pool import Pool

pytestmark = pytest.mark.gpu


def test_prefill_and_decode_on_one_card():
    with Pool(cramped_pool("cuda:0", num_prefill_engines=1, num_decode_engines=1)) as pool:
        answers = asyncio.run(ask_crowd(pool, three_models()))
        runtime, loads = pool.runtime(), [event for event in pool.events() if event["kind"] == "load"]
        computed = {model: pool.llm(model).stats().computed_tokens for model in answers}
    print(runtime["counts"], len(loads), "loads; computed tokens:", computed)
    assert_as_alone(answers, "cuda:0")
    assert runtime["counts"] == {"handoffs": 15, "steals": 0, "resumed": 0, "failed": 0, "restarts": 0}, runtime
    assert {event["engine"] for event in loads} == {0, 1}, f"An engine had room for all three models: {runtime}"
