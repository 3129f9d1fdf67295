"""A model that is split over CPU ranks. Followers are threads, which start at once, unless a process is the point."""

import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from comparing import crowd, expected_scores, plain_oracle

from book.followers import ThreadFollower, followers_of, threaded_llm
from book.pools import ThreadHosts, ask_crowd, assert_as_alone, cramped_pool, three_models
from book.published import by_transformers, dequantized
from book.tiny import tiny_checkpoint
from book.tuned import peft_oracle, tiny_adapter
from book.workloads import Job, Outcome, alone, bad_requests, differences, drive, random_requests, stagger
from book.zoo import specimen
from engine import LLM, LoRARequest, SamplingParams, adapters, ranks
from engine.config import ConfigError, EngineArgs, load_model_config
from engine.core import Core
from engine.device import Device
from engine.frontend import EngineError
from engine.model.loader import targets_of
from engine.pool.pool import Pool, lay_out
from engine.ranks import local_devices
from engine.requests import Request

pytestmark = pytest.mark.timeout(600)
CPU = {"device": "cpu", "max_model_len": 160, "max_num_batched_tokens": 64}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
MIXED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint()


def tokens(llm, prompt="Once upon a time", **options):
    return llm.generate(prompt, GREEDY, use_tqdm=False, **options)[0].outputs[0].token_ids


def cores_of(llm):
    return [llm.llm_engine.core.own, *(follower.target.result() for follower in followers_of(llm))]


def assert_scores_equal(llm, reference, adapter=None):
    """A long prompt and its answer get the oracle's log-probabilities."""
    request = crowd()[-1]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    [result] = llm.generate({"prompt_token_ids": request.prompt}, params, lora_request=adapter, use_tqdm=False)
    said = result.outputs[0].token_ids
    ours = [
        each.logprob for score in result.prompt_logprobs[1:] + result.outputs[0].logprobs for each in score.values()
    ]
    with torch.no_grad():
        rows, theirs = expected_scores(reference, request, Outcome(said))
    assert ours == pytest.approx(theirs.tolist(), abs=3e-4) and said == rows[-4:].argmax(-1).tolist()


SHAPES = {
    "norms on each head, and experts in one layer": (2, lambda: tiny_checkpoint("qwen3_moe", **MIXED)),
    "one KV head for all": (4, lambda: tiny_checkpoint("qwen2", num_key_value_heads=1)),
    "three ranks, and a vocabulary that does not divide": (
        3,
        lambda: tiny_checkpoint(num_attention_heads=6, num_key_value_heads=3, hidden_size=48, intermediate_size=96),
    ),
    "stacked matrices, copied KV heads and a tied head": (4, lambda: specimen("phi-4-mini")),
    "windows, and gains that are stored less one": (2, lambda: specimen("gemma 3")),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shards_are_the_model_that_transformers_runs(shape):
    size, make = SHAPES[shape]
    with threaded_llm(folder := make(), size, **CPU) as llm:
        assert_scores_equal(llm, plain_oracle(folder))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_an_adapter_is_cut_as_its_matrices_are(family):
    folder = tiny_checkpoint(family, pad_token_id=None)
    path = tiny_adapter(folder, r=5)
    with threaded_llm(folder, 4, enable_lora=True, **CPU) as llm:
        assert_scores_equal(llm, peft_oracle(folder, path), LoRARequest("tuned", 1, path))


@pytest.mark.parametrize("block", [None, (16, 32)], ids=["a scale for each tensor", "for each block"])
def test_published_fp8_weights_and_their_scales_are_cut_alike(block):
    """The activations are left as they are, since one at the edge of a rounding step may fall either way."""
    folder = by_transformers(tiny_checkpoint(), block)
    with threaded_llm(folder, 2 if block else 4, **CPU) as llm:
        for core in cores_of(llm):
            products = [part for part in core.loop.runner.model.modules() if hasattr(part, "scheme")]
            assert len(products) == 8
            for product in products:
                product.bounds = None
        assert_scores_equal(llm, dequantized(folder))


def test_each_rank_holds_its_share_and_a_layer_makes_two_all_reduces(model):
    with threaded_llm(model, **CPU) as llm, LLM(model, **CPU) as whole:
        ours, theirs = (targets_of(each.llm_engine.core.loop.runner.model) for each in (llm, whole))
        assert all(2 * ours[name].numel() == theirs[name].numel() for name in ours if "_proj" in name or "head" in name)
        assert 2 * llm.llm_engine.core.loop.cache.page_bytes == whole.llm_engine.core.loop.cache.page_bytes
        group = llm.llm_engine.core.leader.replica.group
        with patch.object(group, "sum", wraps=group.sum) as summed:
            assert tokens(llm) == tokens(whole)
        assert summed.call_count == 2 * 2 * llm.llm_engine.stats().steps


@pytest.mark.slow
def test_a_crowd_with_bad_and_abandoned_requests_is_served_as_each_is_alone_and_unsplit(model):
    requests, options = random_requests(1, 14, 512, 96), CPU | {"max_model_len": 96}
    with closing(Core(EngineArgs(model, enable_prefix_caching=False, **options))) as whole:
        expected = alone(whole, requests)
    with threaded_llm(model, num_gpu_blocks_override=7, scheduling_policy="priority", **options) as llm:
        core = llm.llm_engine.core
        outcomes = drive(core, stagger(1, requests + bad_requests(512, 96), abandoned=0.2))
        core.settle()
        stats = [each.stats() for each in cores_of(llm)]
    assert not differences(outcomes, expected)
    assert stats[0].preemptions and stats[0].cached_tokens and not stats[0].pages_used
    assert (stats[1].computed_tokens, stats[1].pages_used) == (stats[0].computed_tokens, 0)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_sum_of_four_ranks_depends_on_a_tokens_place_unless_it_is_deterministic(model, deterministic):
    args, store = EngineArgs(model, deterministic=deterministic), ranks.dist.HashStore()
    config, terms = load_model_config(args), torch.randn(4, 64, generator=torch.Generator().manual_seed(0))

    def sum_copies(rank):
        ranks.enlist(ranks.Group(ranks.Post(rank, 4, "cpu"), store), device := Device("cpu"))
        return device.share(args, config).peers.sum(terms[rank].repeat(16, 1))

    with ThreadPoolExecutor(4) as threads:
        for total in threads.map(sum_copies, range(4)):
            torch.testing.assert_close(total, terms.sum(0).expand(16, -1))
            assert (len(total.unique(dim=0)) == 1) == deterministic


def test_a_cache_grows_only_as_far_as_it_can_on_every_rank(model):
    with threaded_llm(model, **CPU) as llm:
        first, second = (core.loop.cache.arena for core in cores_of(llm))
        pages, held = first.mapped * first.pool.slab_bytes // llm.llm_engine.core.loop.cache.page_bytes, first.mapped
        second.pool.capacity = second.pool.used
        with patch.object(Core, "reset_prefix_cache", lambda core: core.loop.cache.back(2 * pages)):
            assert llm.llm_engine.core.now("reset_prefix_cache") == pages - 1
        assert first.mapped == held and tokens(llm)


def test_an_adapter_that_one_rank_cannot_read_fails_only_its_request(model):
    path, leader = tiny_adapter(model), adapters.pieces_of

    def pieces_of(adapter, share, products):
        if share.rank:
            raise ConfigError("There is no such folder here.")
        return leader(adapter, share, products)

    with threaded_llm(model, enable_lora=True, **CPU) as llm:
        before = tokens(llm)
        with (
            patch.object(adapters, "pieces_of", pieces_of),
            pytest.raises(EngineError, match="another rank: There is no"),
        ):
            tokens(llm, lora_request=LoRARequest("tuned", 1, path))
        assert tokens(llm) == before != tokens(llm, lora_request=LoRARequest("tuned", 1, path))


@pytest.mark.parametrize("rank", [0, 2])
def test_a_step_that_fails_on_one_rank_ends_them_all_with_its_reason(rank):
    with threaded_llm(tiny_checkpoint(), 4, **CPU) as llm:
        cores_of(llm)[rank].loop.runner.model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match=f"Rank {rank} .*ZeroDivisionError"):
                tokens(llm)
        assert [bool(follower.wait()) for follower in followers_of(llm)] == [False, rank == 2, False]


def test_a_rank_that_cannot_start_is_an_error_of_the_start(model):
    def build_core(args, group, build=ranks.build_core):
        return build(args, group) if not group.rank else 1 / 0

    with patch.object(ranks, "build_core", build_core), pytest.raises(ConfigError, match="Rank 1 of 2 .*ZeroDivision"):
        threaded_llm(model, **CPU)


def test_missing_weights_are_reported_as_they_are_without_ranks(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ConfigError, match="has no model.safetensors"):
        threaded_llm(str(tmp_path), **CPU)


REFUSED = {
    "heads is 4, .* one of: 1, 2, 4": lambda: (tiny_checkpoint(), {"tensor_parallel_size": 3}),
    "its blocks are not built of the engine's own": lambda: (specimen("gpt-2"), {}),
    "its quantization needs them in multiples of 32": lambda: (
        by_transformers(tiny_checkpoint(), (32, 32)),
        {"tensor_parallel_size": 4},
    ),
    "Choose from: mp, ray": lambda: (tiny_checkpoint(), {"distributed_executor_backend": "threads"}),
    "needs a tensor_parallel_size above 1": lambda: (
        tiny_checkpoint(),
        {"tensor_parallel_size": 1, "distributed_executor_backend": "ray"},
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_split_is_refused_before_any_process_starts(reason):
    folder, options = REFUSED[reason]()
    with patch("subprocess.Popen", side_effect=AssertionError), pytest.raises(ConfigError, match=reason):
        LLM(folder, **CPU | {"tensor_parallel_size": 2} | options)


@pytest.mark.parametrize("backend", ["mp", ""])
def test_one_rank_is_a_plain_core(model, backend):
    with LLM(model, distributed_executor_backend=backend, **CPU) as llm:
        assert type(llm.llm_engine.core) is Core


def test_cards_are_dealt_to_ranks_and_to_a_pools_engines():
    with patch("engine.ranks.find_device", torch.device), patch("torch.cuda.device_count", return_value=2):
        assert local_devices("cuda", 2) == ["cuda:0", "cuda:1"] and local_devices("cuda:1", 4) == ["cuda:1"] * 4
        with pytest.raises(ConfigError, match="the number of cards here is 2"):
            local_devices("cuda", 4)
    config, cards = cramped_pool().with_server(tensor_parallel_size=2, device="cuda"), [f"cuda:{n}" for n in range(5)]
    assert [seat.device for seat in lay_out(config, cards)] == ["cuda:0,cuda:1", "cuda:2,cuda:3"]
    with pytest.raises(ConfigError, match="the number of cards is 1"):
        lay_out(config, cards[:1])


@pytest.mark.slow
def test_a_follower_in_a_process_listens_on_loopback_and_its_death_is_an_error(model):
    with LLM(model, **CPU) as whole, LLM(model, tensor_parallel_size=2, **CPU) as llm:
        assert tokens(llm) == tokens(whole)
        [follower] = followers_of(llm)
        sockets = psutil.Process(follower.process.pid).net_connections()
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        assert os.stat(follower.note.parent).st_mode & 0o077 == 0
        llm.llm_engine.core.loop.runner.model.blocks[1].register_forward_pre_hook(lambda *_: follower.process.kill())
        with pytest.raises(EngineError, match="Rank 1 of 2 has ended.*was killed"):
            drive(llm.llm_engine.core, [Job(Request("A", [1, 2, 3]))])
    assert not Path(follower.note).parent.exists()


@pytest.mark.slow
def test_a_follower_leaves_and_tidies_up_when_its_leader_vanishes(model):
    with LLM(model, tensor_parallel_size=2, **CPU) as llm:
        [follower] = followers_of(llm)
        llm.llm_engine.core.leader.replica.group.cut()  # as the system closes a dead leader's sockets, and its pipe
        follower.process.stdin.close()
        assert follower.process.wait(60) == 0 and not follower.note.parent.exists()


@pytest.mark.slow
def test_a_pool_replaces_an_engine_whose_rank_has_failed_and_its_requests_go_on():
    followers = []

    def launch(*arguments):
        followers.append(ThreadFollower(*arguments))
        return followers[-1]

    def fail():
        followers[0].target.result().run = None

    config, name = cramped_pool(tensor_parallel_size=2), next(iter(three_models()))
    with patch("engine.pool.spread.LocalFollower", launch), Pool(config, ThreadHosts(config)) as pool:
        assert_as_alone(asyncio.run(ask_crowd(pool, [name], fail, name)))
        counts = pool.runtime()["counts"]
    assert counts["resumed"] > 0 and (counts["restarts"], counts["failed"]) == (1, 0) and len(followers) == 2
