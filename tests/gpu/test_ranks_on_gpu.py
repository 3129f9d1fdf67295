"""Two ranks on one card, which exchange through the host, and NCCL in CUDA graphs with a single rank."""

import asyncio
from contextlib import closing

import pytest
import torch

from book.followers import followers_of, threaded_llm
from book.pools import OPTIONS, ThreadHosts, ask_crowd, assert_as_alone, cramped_pool, three_models
from book.tiny import greedy, oracle
from book.tuned import peft_oracle, tiny_adapter
from book.workloads import Job, drive
from engine import LLM, LoRARequest, SamplingParams
from engine.config import EngineArgs
from engine.frontend import EngineError
from engine.model.shards import Summed
from engine.pool.pool import Pool
from engine.ranks import Group, Post, build_core, dist
from engine.requests import Request

pytestmark = pytest.mark.gpu
CARD = "cuda:0"
SMALL = OPTIONS | {"device": CARD, "kv_cache_memory_bytes": 1 << 24}
PROMPTS = [list(range(1, 100)), [*range(1, 50), 7], [5, 6, 7] * 6]


def generate(llm, prompts, adapter=None, **params):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, **params)
    asked = [{"prompt_token_ids": ids} for ids in prompts]
    return llm.generate(asked, params, lora_request=adapter, use_tqdm=False)


def tokens(llm, prompts, adapter=None):
    return [result.outputs[0].token_ids for result in generate(llm, prompts, adapter)]


@pytest.fixture(scope="module")
def model():
    return three_models()["llama"]


@pytest.fixture(scope="module")
def expected(model):
    return [greedy(oracle(model), prompt, 12) for prompt in PROMPTS]


def test_two_processes_equal_transformers_until_one_is_killed(model, expected):
    with LLM(model, tensor_parallel_size=2, **SMALL) as llm:
        assert tokens(llm, PROMPTS) == expected
        assert tokens(llm, PROMPTS[:1]) == expected[:1]  # from the cache, on the kernels for a lone token
        followers_of(llm)[0].process.kill()
        with pytest.raises(EngineError, match="Rank 1 of 2 has ended"):
            tokens(llm, PROMPTS)


def test_an_adapter_and_drafts_equal_peft(model):
    path, drafts = tiny_adapter(model), {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with threaded_llm(model, enable_lora=True, speculative_config=drafts, **SMALL) as llm:
        ours = tokens(llm, PROMPTS, LoRARequest("tuned", 1, path))
        assert llm.llm_engine.stats().draft_tokens
    assert ours == [greedy(peft_oracle(model, path), prompt, 12) for prompt in PROMPTS]


def test_fp8_shards_on_the_kernels_are_as_near_the_model_as_on_pytorch(model):
    errors, reference = {}, oracle(model).requires_grad_(False)
    for ops in ("triton", "torch"):
        with threaded_llm(model, quantization="fp8", ops=ops, **SMALL | {"dtype": "bfloat16"}) as llm:
            [result] = generate(llm, PROMPTS[:1], logprobs=0, prompt_logprobs=0)
        said, scores = result.outputs[0].token_ids, result.prompt_logprobs[1:] + result.outputs[0].logprobs
        text = torch.tensor(PROMPTS[0] + said)
        exact = reference(text[None, :-1]).logits[0].log_softmax(-1).gather(1, text[1:, None])[:, 0]
        ours = torch.tensor([score[int(token)].logprob for score, token in zip(scores, text[1:], strict=True)])
        errors[ops] = float((ours - exact).abs().mean())
    assert errors["triton"] < 1.5 * errors["torch"] < 1, errors


def test_a_pool_of_split_models_takes_turns():
    config = cramped_pool(CARD, tensor_parallel_size=2)
    with Pool(config, ThreadHosts(config)) as pool:
        answers = asyncio.run(ask_crowd(pool, ["llama", "qwen2"]))
        assert any(event["kind"] == "park" for event in pool.events())
    assert_as_alone(answers, CARD)


def test_nccls_exchanges_are_recorded_in_graphs(model, expected):
    """With one rank NCCL moves nothing between cards, but torch's side of every call is the same."""
    group = Group(Post(0, 1, CARD), dist.HashStore())
    with closing(build_core(EngineArgs(model, **SMALL), group)) as core:
        runner = core.loop.runner
        assert group.nccl and runner.graphs.recorded
        assert sum(isinstance(part, Summed) for part in runner.model.modules()) == 4
        outcomes = drive(core, [Job(Request(str(i), prompt, 12)) for i, prompt in enumerate(PROMPTS)])
    group.nccl.shutdown()
    assert [outcome.tokens for outcome in outcomes.values()] == expected
