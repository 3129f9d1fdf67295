"""Every kind of model, with whatever it adds to a core, can be parked between any two steps."""

from contextlib import closing
from dataclasses import replace

import pytest

from book.pictures import ask_about, drawing, tiny_seer
from book.residency import small_pool
from book.tiny import tiny_checkpoint
from book.tuned import tiny_adapter
from book.vectors import tiny_embedder
from book.zoo import specimen
from engine.adapters import Inspector, LoRARequest
from engine.config import EngineArgs, load_model_config
from engine.core import Core
from engine.kvcache.offload import evacuate
from engine.pool.residency import DeviceStage
from engine.requests import Request

pytestmark = pytest.mark.slow
TEXT = [Request(str(n), [n + 1, 9] * 20, 12, temperature=1.0, seed=n) for n in range(3)]
VECTORS = [Request(str(n), [n + 1, 9] * 20, 1, pooling="last") for n in range(3)]


def adapted():
    args = EngineArgs(tiny_checkpoint(), enable_lora=True)
    inspector = Inspector(args, load_model_config(args))
    names = [inspector.identify(LoRARequest(str(n), n + 1, tiny_adapter(args.model, n))) for n in range(2)]
    requests = [replace(request, adapter=name) for request, name in zip(TEXT, [*names, None], strict=True)]
    return args.model, requests, {"enable_lora": True}


def seeing(family):
    return (model := tiny_seer(family)), [ask_about(model, "r", [drawing("circle", "red", (56, 56))])], {}


KINDS = {
    "windows": lambda: (specimen("gemma 3"), TEXT, {}),
    "learned positions": lambda: (specimen("gpt-2"), TEXT, {}),
    "long rope": lambda: (specimen("phi-4-mini"), TEXT, {}),
    "borrowed": lambda: (specimen("granite"), TEXT, {}),
    "experts": lambda: (tiny_checkpoint("mixtral", num_local_experts=4), TEXT, {}),
    "adapters": adapted,
    "images": lambda: seeing("qwen2_5_vl"),
    "encoder": lambda: (tiny_embedder("bert"), [replace(each, pooling="mean") for each in VECTORS], {}),
    "headless": lambda: (tiny_checkpoint(), VECTORS, {"runner": "pooling"}),
}


def results(core, requests, step):
    found = {request.id: [] for request in requests}
    for request in requests:
        core.add(request)
    while core.busy:
        for update in step():
            assert not update.error, update.error
            found[update.request_id] += update.vector or update.tokens
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_parking_after_every_step_changes_nothing(kind, tmp_path):
    path, requests, options = KINDS[kind]()
    config = small_pool({"a": path}, options | {"max_num_seqs": 4, "max_num_batched_tokens": 32})
    with closing(Core(config.engine_args(config.models[0]))) as core:
        expected = results(core, requests, core.step)
    with closing(DeviceStage(config, "cpu", tmp_path)) as stage:
        stage.deploy(config.models[0], wait=True)

        def step():
            assert stage.fetch("a", [])
            updates = stage.run("a", []) + stage.settle("a")
            stage.park("a")
            assert stage.device.slabs.used == stage.guests["a"].cache.arena.mapped
            if stage.core("a").stats().steps == 7:
                stage.guests["a"].move_pages(evacuate)
            return updates

        found = results(stage.core("a"), requests, step)
    assert all(expected.values()) and found == {name: pytest.approx(want, abs=1e-4) for name, want in expected.items()}
