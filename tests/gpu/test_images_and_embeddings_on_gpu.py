"""Models that see and models that embed, on kernels and graphs, against transformers in float32 on the CPU."""

import random

import pytest
import torch

from book.pictures import PLACEHOLDERS, drawing, logits_by_transformers, parts_of, seen_by_transformers, tiny_seer
from book.vectors import oracle_of, states_by_transformers, tiny_embedder
from engine import LLM, SamplingParams

SQUARE, TALL = drawing("square", "red", (48, 32)), drawing("circle", "green", (23, 57))
SHOWS = [[SQUARE], [TALL], [], [TALL, SQUARE], [SQUARE, TALL], [SQUARE]]
SMALL = {"max_num_batched_tokens": 40, "max_num_seqs": 4, "max_model_len": 224, "num_gpu_blocks_override": 14}


def generate(family, shows, dtype, **options):
    prompts = [
        {"prompt": f"See {PLACEHOLDERS[family] * len(images)} What is it?", "multi_modal_data": {"image": images}}
        for images in shows
    ]
    with LLM(tiny_seer(family), dtype=dtype, **SMALL, **options) as llm:
        bias = {parts_of(tiny_seer(family))[0].config.image_token_id: -100}  # the oracle would take it for an image
        params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=0)
        params.logit_bias = bias if dtype == "bfloat16" else None
        results = llm.generate(prompts, params, use_tqdm=False)
        runner = llm.llm_engine.core.loop.runner
        assert runner.graphs.recorded and runner.model.ops.capturable
        assert runner.model.eyes.cache.encoded == 2
    return results


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_images_in_float32_give_transformers_tokens(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the tower starts with a convolution
    for images, result in zip(SHOWS, generate(family, SHOWS, "float32"), strict=True):
        expected = seen_by_transformers(tiny_seer(family), result.prompt_token_ids, images, 30)
        assert result.outputs[0].token_ids == expected


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_images_in_bfloat16_give_transformers_logprobs(family):
    def error(result, images):
        [output], start = result.outputs, len(result.prompt_token_ids) - 1
        logits = logits_by_transformers(tiny_seer(family), result.prompt_token_ids + output.token_ids[:-1], images)
        theirs = logits[start:].log_softmax(-1)[range(30), output.token_ids]
        ours = [position[token].logprob for position, token in zip(output.logprobs, output.token_ids, strict=True)]
        return float((torch.tensor(ours) - theirs).abs().mean())

    results = generate(family, SHOWS, "bfloat16")
    errors = [error(result, images) for result, images in zip(results, SHOWS, strict=True)]
    wrong = error(results[0], [drawing("circle", "blue", (48, 32))])
    print(f"{family}: mean errors {[round(e, 3) for e in errors]}, and {wrong:.3f} against another picture")
    assert max(errors) < 0.25 < wrong


@pytest.mark.parametrize("family", ["qwen3", "bert", "xlm-roberta"])
def test_embeddings_in_bfloat16_point_the_same_way(family):
    dice, model = random.Random(0), tiny_embedder(family)
    prompts = [list(range(5, 25)) + [dice.randrange(5, 500) for _ in range(n)] for n in range(1, 100, 7)]
    with LLM(model, dtype="bfloat16", max_num_batched_tokens=128, max_num_seqs=4, max_model_len=126) as llm:
        ours = torch.tensor([result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)])
        assert bool(llm.llm_engine.core.loop.runner.graphs.recorded) == (family == "qwen3")
    states = [states_by_transformers(model, prompt) for prompt in prompts]
    theirs = torch.nn.functional.normalize(torch.stack([s[-1] if family == "qwen3" else s.mean(0) for s in states]))
    distances = torch.cdist(ours, theirs)
    print(f"{family}: furthest from its own vector {distances.diagonal().max():.4f}")
    assert distances.argmin(1).tolist() == list(range(len(prompts)))
    assert distances.diagonal().max() < 0.1


def test_scores_in_bfloat16_are_close():
    kind, texts = "AutoModelForSequenceClassification", ["a", "tea or milk", "x" * 40, "Tea, or coffee?"]
    with LLM(model := tiny_embedder("bert", kind), dtype="bfloat16") as llm:
        ours = [result.outputs.score for result in llm.score("tea?", texts, use_tqdm=False)]
        inputs = llm.get_tokenizer()(["tea?"] * len(texts), texts, padding=True, return_tensors="pt")
    assert ours == pytest.approx(oracle_of(model, kind)(**inputs).logits.sigmoid()[:, 0].tolist(), abs=0.03)
