"""In a pool, a model that sees or embeds may lose all its memory between any two steps."""

from contextlib import closing

import pytest
import torch

from book.pictures import PLACEHOLDERS, ask_about, drawing, seen_by_transformers, tiny_seer
from book.residency import small_pool
from book.vectors import states_by_transformers, tiny_embedder
from engine.kvcache.slabs import HostRange
from engine.pool.residency import DeviceStage
from engine.requests import Request

pytestmark = pytest.mark.slow
OPTIONS = {"max_model_len": 120, "max_num_seqs": 4, "max_num_batched_tokens": 20}


@pytest.fixture
def run_parked(tmp_path, monkeypatch):
    def fill(self, index):  # on a card, a new slab holds anything
        self.tensor()[index * self.slab_bytes :][: self.slab_bytes] = 0x47
        return True

    monkeypatch.setattr(HostRange, "map", lambda self, index: type(self) is not HostRange or fill(self, index))

    def run_parked(model, request):
        config, updates = small_pool({"a": model}, OPTIONS), []
        with closing(DeviceStage(config, "cpu", tmp_path)) as stage:
            stage.deploy(config.models[0], wait=True)
            stage.core("a").add(request)
            while stage.core("a").busy:
                stage.park("a")
                assert stage.state("a") == "parked" and stage.fetch("a", [])
                updates += stage.run("a", []) + stage.settle("a")
        return updates

    return run_parked


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_a_model_that_sees(run_parked, family):
    model, images = tiny_seer(family), [drawing("circle", "green", (23, 57))]
    updates = run_parked(model, request := ask_about(model, "A", images))
    assert [token for update in updates for token in update.tokens] == seen_by_transformers(
        model, request.prompt, images, 8
    )


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_model_that_embeds(run_parked, family):
    model, prompt = tiny_embedder(family), list(range(5, 55))
    [update] = run_parked(model, Request("A", prompt, 1, pooling="lasttoken"))
    assert torch.allclose(torch.tensor(update.vector), states_by_transformers(model, prompt)[-1], atol=1e-4)
