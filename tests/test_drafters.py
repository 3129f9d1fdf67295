"""A drafter's mistakes never show in the output. So these tests look at the drafts themselves."""

import re
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from book.drafting import fitful, kindred_requests, watch
from book.heads import PlainHead, head_tensors, write_head
from book.residency import small_pool
from book.tiny import greedy, oracle, tiny_checkpoint
from book.tuned import peft_oracle, tiny_adapter
from book.workloads import Job, alone, differences, drive, random_requests, stagger
from engine import LLM, LoRARequest, SamplingParams
from engine.config import ConfigError, EngineArgs
from engine.core import Core
from engine.device import Device
from engine.kvcache.slabs import HostRange
from engine.params import StructuredOutputsParams
from engine.pool.residency import DeviceStage
from engine.requests import Request
from engine.speculation import draft_model

pytestmark = pytest.mark.slow
TAPS = (2, 3, 4)  # of seven layers, the third, the middle one and the third from the end
TIGHT = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 30, "max_num_seqs": 5}
CROWDS = {
    "preempted": TIGHT,
    "no prefix cache": TIGHT | {"enable_prefix_caching": False},
    "host tier": TIGHT | {"kv_offloading_size": 0.01},
    "swapped": TIGHT | {"kv_offloading_size": 0.01, "enable_prefix_caching": False},
}
small, reference = cache(tiny_checkpoint), cache(oracle)


def deep():
    return small(num_hidden_layers=7)


def drafts_by(model, method="draft_model"):
    return {"method": method, "model": model, "num_speculative_tokens": 4}


@cache
def head():
    return drafts_by(write_head(deep(), head_tensors()), "eagle3")


def both():
    return {"draft_model": drafts_by(small(head_dim=8, num_key_value_heads=1)), "eagle3": head()}


def open_core(model, config, device=None, **options):
    options = {"device": "cpu", "max_model_len": 128, "speculative_config": config} | options
    return closing(Core(EngineArgs(model, **options), device))


def assert_all_accepted(core):
    stats = core.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 20


def assert_plain(proposals, plain):
    assert len(proposals) > 10
    assert [each.drafts for each in proposals] == [plain.drafts(each.tokens, len(each.drafts)) for each in proposals]


@pytest.fixture(autouse=True)
def dirty_slabs(monkeypatch):
    def fill(self, index):  # on a card, a new slab holds anything
        if type(self) is HostRange:
            self.tensor()[index * self.slab_bytes :][: min(self.slab_bytes, 1 << 20)] = 0xFF
        return True

    monkeypatch.setattr(HostRange, "map", fill)


@pytest.mark.parametrize("crowd", CROWDS)
def test_a_model_that_drafts_for_itself_is_always_right(crowd, monkeypatch):
    monkeypatch.setattr(draft_model, "PIECES", [8, 24])
    with open_core(small(), drafts_by(small()), **CROWDS[crowd]) as core:
        watch(core, fitful)
        drive(core, stagger(0, kindred_requests(7, temperature=0.9, top_p=0.9), abandoned=0.2))
        drive(core, [Job(Request(f"long{i}", [i] * 20, 45)) for i in range(3)])  # too long to end side by side
        assert_all_accepted(core)
        assert core.stats().preemptions


def test_a_draft_model_reads_a_shared_prefix_once_and_nothing_while_it_is_off():
    first, second = (replace(each, prompt=[*range(96), each.seed]) for each in kindred_requests(2))
    with open_core(small(), drafts_by(small()), max_model_len=160) as core:
        drafter, read = core.loop.runner.drafters[-1], []
        drafter.model.taps[0] = lambda x, residual, batch: read.extend(batch.positions[batch.rows > 0].tolist())
        watch(core, lambda step, row: 0)
        alone(core, [first])
        assert not read
        watch(core)
        alone(core, [first])  # the target finds the prompt in its cache, and the draft model does not
        assert min(read) == 0
        read.clear()
        alone(core, [second])
        assert min(read) == 96
        assert_all_accepted(core)


@pytest.mark.parametrize("crowd", CROWDS)
def test_a_heads_drafts_are_those_of_the_plain_forward_pass(crowd):
    with open_core(deep(), head(), **CROWDS[crowd]) as core:
        proposals = watch(core, fitful)
        drive(core, stagger(1, kindred_requests(7), abandoned=0.1))
        assert core.stats().preemptions
    assert_plain(proposals[::2], PlainHead(deep(), head_tensors(), TAPS))


def test_a_heads_drafts_are_the_same_when_the_target_goes_one_token_at_a_time():
    with open_core(deep(), head(), deterministic=True) as core:
        proposals = watch(core)
        drive(core, [Job(Request("A", list(range(5, 25)), 12)), Job(Request("B", [7, 3, 9], 12))])
    assert_plain(proposals, PlainHead(deep(), head_tensors(), TAPS))


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


LISTED = {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}
LAYOUTS = {
    "speculators": (head_tensors(embedding=True), "speculators", LISTED, (0, 2, 5), True),
    "norm after": (head_tensors(), "speculators", {"norm_before_residual": False}, TAPS, False),
    "outputs listed": (head_tensors(), "specforge", {"eagle_config": LISTED}, (1, 3, 6), False),
    "narrower": (head_tensors(hidden=32, embedding=True), "authors", {"target_hidden_size": 64}, TAPS, False),
    "all borrowed": (without(head_tensors(512), "lm_head.weight", "d2t", "t2d"), "specforge", {}, TAPS, False),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_published_layout_of_a_head(name):
    tensors, layout, changes, taps, norm_before_residual = LAYOUTS[name]
    chosen = drafts_by(write_head(deep(), tensors, layout, **changes), "eagle3")
    with open_core(deep(), chosen, trust_remote_code=layout == "authors") as core:
        proposals = watch(core)
        alone(core, [replace(kindred_requests(1)[0], max_tokens=30)])
    assert_plain(proposals, PlainHead(deep(), tensors, taps, norm_before_residual))


def test_a_head_goes_on_from_the_last_accepted_token():
    favourites = dict.fromkeys((7, 8), 100.0)  # all that the target says, and all that the head can say
    tensors = head_tensors(2) | {
        "d2t": torch.tensor([7, 7]),
        "t2d": torch.isin(torch.arange(512), torch.tensor([7, 8])),
    }
    with open_core(deep(), drafts_by(write_head(deep(), tensors), "eagle3"), **TIGHT) as core:
        proposals = watch(core)
        drive(core, stagger(0, kindred_requests(5, logit_bias=favourites)))
        assert 20 < core.stats().accepted_tokens < core.stats().draft_tokens
    assert_plain(proposals, PlainHead(deep(), tensors, TAPS))


@cache
def workload():
    requests = [
        replace(each, max_tokens=min(each.max_tokens, 14), min_tokens=0) for each in random_requests(5, 10, 512, 128)
    ]
    with open_core(deep(), {}, enable_prefix_caching=False) as core:
        return requests, alone(core, requests)


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_the_output_is_unchanged_and_the_memory_comes_back(method):
    (requests, expected), device = workload(), Device("cpu", slab_bytes=1 << 16)
    with open_core(deep(), both()[method], device, **TIGHT) as core:
        watch(core, fitful)
        assert differences(drive(core, stagger(0, requests, abandoned=0.2)), expected) == {}
        assert core.stats().draft_tokens > 40
    assert not device.slabs.used


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_the_last_page_fits_beside_the_drafter(method):
    device = Device("cpu", slab_bytes=1 << 14)
    device.slabs.capacity = 1000
    options = {"max_num_seqs": 64, "max_num_batched_tokens": 64}
    with open_core(deep(), {}, device, **options) as core:
        core.loop.cache.back(core.loop.cache.pages)
        spare = device.slabs.capacity - device.slabs.used
    with open_core(deep(), both()[method], device, **options) as core:
        assert core.loop.cache.back(core.loop.cache.pages) == core.loop.cache.pages
        assert abs(device.slabs.capacity - device.slabs.used - spare) <= 3


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_a_drafter_parks_with_its_target(method, tmp_path):
    chosen = head() if method == "eagle3" else drafts_by(deep())
    config = small_pool({"a": deep()}, {"max_model_len": 128, "speculative_config": chosen, **TIGHT})
    with closing(DeviceStage(config, "cpu", tmp_path)) as stage:
        stage.deploy(config.models[0], wait=True)
        core, guest = stage.core("a"), stage.guests["a"]
        proposals = watch(core)
        for request in kindred_requests(3):
            core.add(request)
        while core.busy:
            stage.park("a")
            assert core.device.slabs.used == guest.cache.arena.mapped and stage.fetch("a", [])
            stage.run("a", []), stage.settle("a")
        if method == "eagle3":
            assert_plain(proposals[::3], PlainHead(deep(), head_tensors(), TAPS))
        else:
            assert_all_accepted(core)


def test_a_head_reads_the_states_of_an_adapted_target():
    adapter = tiny_adapter(deep())
    with LLM(deep(), device="cpu", enable_lora=True, speculative_config=head()) as llm:
        proposals, params = watch(llm.llm_engine.core), SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
        llm.generate("Once upon a time", params, lora_request=LoRARequest("a", 1, adapter), use_tqdm=False)
    assert_plain(proposals, PlainHead(peft_oracle(deep(), adapter), head_tensors(), TAPS))


def test_a_draft_model_catches_up_with_text_that_a_grammar_forced():
    schema = {"type": "object", "required": ["a_long_key", "another_key"], "additionalProperties": False}
    schema["properties"] = dict.fromkeys(schema["required"], {"type": "string", "minLength": 12, "maxLength": 12})
    params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=StructuredOutputsParams(json=schema))
    with LLM(small(), device="cpu") as llm:
        expected = llm.generate("Go", params, use_tqdm=False)[0].outputs[0].token_ids
    with LLM(small(), device="cpu", speculative_config=drafts_by(small())) as llm:
        proposals = watch(llm.llm_engine.core)
        assert llm.generate("Go", params, use_tqdm=False)[0].outputs[0].token_ids == expected
        assert 5 < len(proposals) < llm.llm_engine.core.stats().drafts  # the grammar made the others
    assert [each.drafts for each in proposals] == [
        greedy(reference(small()), each.tokens, len(each.drafts)) for each in proposals
    ]


def retokenized():
    path = Path(tiny_checkpoint(seed=1), "tokenizer.json")
    path.write_text(path.read_text().replace('"Ġb"', '"Ġbee"'))
    return str(path.parent)


def bad_head(tensors=None, **changes):
    return lambda: drafts_by(write_head(deep(), tensors or head_tensors(), "specforge", **changes), "eagle3")


REFUSED = {
    "has 600 tokens, and the target has 512": lambda: drafts_by(small(vocab_size=600)),
    "different meanings": lambda: drafts_by(retokenized()),
    "Set max_model_len to 64": lambda: drafts_by(small(max_position_embeddings=64)),
    "Set max_model_len to 32": lambda: drafts_by(small("mistral", sliding_window=32)),
    "not one of our families": lambda: drafts_by(small("olmo2")),
    "set the method to 'eagle3'": lambda: drafts_by(head()["model"]),
    "There is no folder": lambda: drafts_by("/no/such/folder"),
    "needs a checkpoint": lambda: without(drafts_by(""), "model"),
    "Every rank holds the whole": lambda: drafts_by(small()) | {"draft_tensor_parallel_size": 2},
    "has num_hidden_layers = 2": lambda: drafts_by(small(), "eagle3"),
    "vocabulary of 600, and the target's is 512": bad_head(vocab_size=600),
    "width of 96, and the target's is 64": bad_head(target_hidden_size=96),
    "layers (2, 16, 29), and the target has 7": bad_head(eagle_aux_hidden_state_layer_ids=[2, 16, 29]),
    "must be a list": bad_head(eagle_aux_hidden_state_layer_ids="2"),
    "has norm_output = True": bad_head(norm_output=True),
    "Mend the config.json": bad_head(hidden_size="wide"),
    "d2t must map its 100 tokens": bad_head(draft_vocab_size=100),
    "d2t must map its 200 tokens": bad_head(head_tensors() | {"d2t": torch.full((200,), 400)}),
    "such as midlayer.hidden_norm.weight": bad_head(without(head_tensors(), "midlayer.hidden_norm.weight")),
    "fc.weight has the shape (64, 128)": bad_head(head_tensors() | {"fc.weight": torch.zeros(64, 128)}),
    "fc.bias, which the model has no place for": bad_head(head_tensors() | {"fc.bias": torch.zeros(64)}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_drafter_that_does_not_fit_is_refused(reason):
    with pytest.raises(ConfigError, match=re.escape(reason)):
        open_core(deep(), REFUSED[reason]())


def test_a_pickled_head_is_opened_only_if_it_is_trusted():
    chosen = drafts_by(write_head(deep(), head_tensors(), "authors"), "eagle3")
    with patch("torch.load") as load, pytest.raises(ConfigError, match="is a pickle.*trust_remote_code"):
        open_core(deep(), chosen)
    load.assert_not_called()
    path = Path(chosen["model"], "pytorch_model.bin")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ConfigError, match="is damaged"):
        open_core(deep(), chosen, trust_remote_code=True)


def test_targets_that_cannot_be_drafted_for_are_refused():
    with pytest.raises(ConfigError, match="max_model_len to at most 32"):
        open_core(small("mistral", sliding_window=32), drafts_by(small()))
    with pytest.raises(ConfigError, match="does not show its hidden states"):
        open_core(small("olmo2", num_hidden_layers=7), head())
