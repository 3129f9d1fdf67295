"""Models that see, through the offline API, against transformers."""

import asyncio
import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from book.pictures import (
    PLACEHOLDERS,
    SMOL_VLM,
    answers,
    ask_about,
    data_url,
    drawing,
    logits_by_transformers,
    parts_of,
    saved,
    seen_by_transformers,
    spelt_out,
    tiny_seer,
)
from book.tiny import tiny_checkpoint
from engine import LLM, AsyncLLM, ConfigError, EngineArgs, RequestError, SamplingParams
from engine.core import Core
from engine.requests import Request
from engine.server import native

SQUARE, CIRCLE, TALL = (
    drawing("square", "red", (48, 32)),
    drawing("circle", "blue", (48, 32)),
    drawing("circle", "green", (23, 57)),
)
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module", params=list(PLACEHOLDERS))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def llm(family):
    with LLM(tiny_seer(family), device="cpu", max_num_batched_tokens=13, limit_mm_per_prompt={"image": 3}) as llm:
        yield llm


def showing(family, *images, text="What is it?"):
    return {"prompt": f"See {PLACEHOLDERS[family] * len(images)} {text}", "multi_modal_data": {"image": list(images)}}


def tokens_of(llm, prompt):
    return llm.generate(prompt, GREEDY, use_tqdm=False)[0].outputs[0].token_ids


def test_a_batch_equals_transformers_cold_and_from_the_cache(llm, family):
    shows, model = [[SQUARE], [CIRCLE], [], [TALL, SQUARE, TALL], [SQUARE, CIRCLE]], tiny_seer(family)
    prompts = [showing(family, *images) for images in shows]
    llm.reset_prefix_cache()
    cold, warm = (llm.generate(prompts, GREEDY, use_tqdm=False) for _ in range(2))
    for prompt, images, first, again in zip(prompts, shows, cold, warm, strict=True):
        assert first.prompt_token_ids == spelt_out(model, prompt["prompt"], images)
        expected = seen_by_transformers(model, first.prompt_token_ids, images, 12)
        assert first.outputs[0].token_ids == again.outputs[0].token_ids == expected
        assert again.num_cached_tokens == (len(again.prompt_token_ids) - 1) // 16 * 16
    assert cold[0].outputs[0].token_ids != cold[1].outputs[0].token_ids


def test_the_logprob_of_every_prompt_token_equals_transformers(llm, family):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = llm.generate(showing(family, TALL, SQUARE), params, use_tqdm=False)
    tokens = result.prompt_token_ids
    theirs = logits_by_transformers(tiny_seer(family), tokens, [TALL, SQUARE]).log_softmax(-1)
    ours = [position[token].logprob for position, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)]
    assert ours == pytest.approx(theirs[range(len(ours)), tokens[1:]].tolist(), abs=2e-4)


def test_one_pixel_or_another_shape_is_another_picture(llm, family):
    speck = SQUARE.copy()
    speck.putpixel((47, 31), (0, 0, 0))
    blank = [drawing("square", "white", size) for size in [(48, 32), (32, 48)]]  # the same bytes, in another grid
    llm.reset_prefix_cache()
    for image in [SQUARE, speck, *(blank if family == "qwen2_5_vl" else [])]:  # Idefics3 makes both square
        assert llm.generate(showing(family, image), GREEDY, use_tqdm=False)[0].num_cached_tokens == 0


def test_another_salt_shares_not_even_the_towers_work(llm, family):
    cache, runs = llm.llm_engine.core.loop.runner.model.eyes.cache, []
    for salt in ("one", "one", "other"):
        llm.reset_prefix_cache()
        tokens_of(llm, showing(family, SQUARE) | {"cache_salt": salt})
        runs.append(cache.encoded)
    assert [count - runs[0] for count in runs] == [0, 0, 1]


def test_every_way_to_give_an_image_gives_the_same(llm, family):
    url, text = data_url(saved(SQUARE)), {"type": "text", "text": "Hm?"}
    parts = [{"image_url": {"url": url}}, {"image_url": url}, {"image_pil": SQUARE}, {"image": SQUARE}]
    chats = [[{"role": "user", "content": [{"type": next(iter(part)), **part}, text]}] for part in parts]
    results = llm.chat(chats, GREEDY, use_tqdm=False)
    plain = f"user: {PLACEHOLDERS[family]}Hm?\nassistant:"
    prompts = [{"prompt": plain}, {"prompt_token_ids": llm.get_tokenizer().encode(plain)}]
    for image in (SQUARE, np.asarray(SQUARE), saved(SQUARE, "BMP")):
        results += llm.generate([p | {"multi_modal_data": {"image": image}} for p in prompts], GREEDY, use_tqdm=False)
    assert len({(*result.prompt_token_ids, *result.outputs[0].token_ids) for result in results}) == 1


def test_a_template_that_reads_only_parts_still_gets_plain_text(llm):
    [result] = llm.chat([{"role": "user", "content": "Hello"}], GREEDY, use_tqdm=False)
    assert result.prompt == "user: Hello\nassistant:"


def test_bad_prompts_are_refused_and_leave_nothing(llm, family):
    broken, mark = saved(SQUARE)[:80], PLACEHOLDERS[family]
    for prompt, message in [
        (showing(family, SQUARE, broken), r"Image 2 \(bytes\) cannot be used.*truncated"),
        (showing(family, *[SQUARE] * 4), "4 images, and the limit is 3"),
        (showing(family, SQUARE, text=mark), "1 image.*2 of"),
        (showing(family, SQUARE) | {"prompt": "Well?"}, "1 image.*0 of"),
        (mark, "0 image.*1 of"),
        (showing(family, None), r"Image 1 \(NoneType\)"),
        ({"prompt": mark, "multi_modal_data": {"video": SQUARE}}, "multi_modal_data must be"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate([showing(family, CIRCLE), prompt], GREEDY, use_tqdm=False)
    stats = llm.llm_engine.stats()
    assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)


def test_a_request_is_resumed_on_another_core_after_a_trip_through_msgspec(family):
    model = tiny_seer(family)
    request = ask_about(model, "A", [TALL, CIRCLE], max_tokens=12)
    expected = seen_by_transformers(model, request.prompt, [TALL, CIRCLE], 12)
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(replace(request, output=expected[:5])), type=Request)
    with closing(Core(EngineArgs(model, device="cpu"))) as core:
        assert answers(core, [sent]) == {"A": expected[5:]}
        arena = core.weights.range.tensor()
        tensors = [*core.loop.runner.model.parameters(), *core.loop.runner.model.buffers()]
        assert all(0 <= tensor.data_ptr() - arena.data_ptr() < len(arena) for tensor in tensors)


def test_the_asynchronous_engine_renders_and_sees(llm, family):
    messages = [{"role": "user", "content": [{"type": "image_pil", "image_pil": TALL}]}]

    async def ask(engine):
        return [result async for result in engine.generate(await engine.render(messages), GREEDY, "A")][-1]

    with closing(AsyncLLM(EngineArgs(tiny_seer(family), device="cpu"))) as engine:
        result = asyncio.run(ask(engine))
    assert result.outputs[0].token_ids == llm.chat(messages, GREEDY, use_tqdm=False)[0].outputs[0].token_ids


def edited(family, folder, edit):
    shutil.copytree(tiny_seer(family), folder, dirs_exist_ok=True)
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("layout", ["nested", "flat"])
def test_both_of_qwens_layouts_load(layout, tmp_path):
    model = tiny_seer("qwen2_5_vl")
    tensors = {name: tensor.clone() for name, tensor in parts_of(model)[0].state_dict().items()}
    if layout == "flat":  # as the first checkpoints were published, with the text's settings at the top too
        tensors = {n.replace("model.visual", "visual").replace(".language_model", ""): t for n, t in tensors.items()}
    folder = edited("qwen2_5_vl", tmp_path, lambda _: tensors)
    if layout == "flat":
        config = json.loads(Path(folder, "config.json").read_text())
        text = config.pop("text_config")
        rope = {"rope_theta": text.pop("rope_parameters")["rope_theta"]}
        rope["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 3, 3]}
        Path(folder, "config.json").write_text(json.dumps(text | rope | config))
    request = ask_about(model, "A", [TALL])
    with closing(Core(EngineArgs(folder, device="cpu"))) as core:
        assert answers(core, [request])["A"] == seen_by_transformers(model, request.prompt, [TALL], 8)


def test_a_tower_with_a_tensor_missing_is_refused(tmp_path):
    folder = edited(
        "idefics3", tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "post_layernorm" not in n}
    )
    with pytest.raises(ConfigError, match="vision_model.post_layernorm.bias"):
        LLM(folder, device="cpu")


def test_processor_settings_and_the_context_limit_an_image():
    prompt = showing("qwen2_5_vl", drawing("circle", "red", (64, 64)))
    too_long = pytest.raises(RequestError, match="Image 1 .* 64 tokens, but the context holds 60")
    with LLM(tiny_seer("qwen2_5_vl"), device="cpu", max_model_len=60) as llm, too_long:
        tokens_of(llm, prompt)
    with LLM(tiny_seer("qwen2_5_vl"), device="cpu", max_model_len=60, mm_processor_kwargs={"max_pixels": 1024}) as llm:
        [result] = llm.generate(prompt, GREEDY, use_tqdm=False)
        assert result.prompt_token_ids.count(llm.get_tokenizer().convert_tokens_to_ids("<|image_pad|>")) == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mm_processor_kwargs": {"do_image_spliting": False}}, "Did you mean 'do_image_splitting'"),
        ({"mm_processor_kwargs": {"do_image_splitting": "false"}}, "True or False"),
        ({"mm_processor_kwargs": {"size": {"edge": 3}}}, "image processor .* cannot be used"),
        ({"limit_mm_per_prompt": {"images": 2}}, "count of images"),
        ({"limit_mm_per_prompt": {"image": "2"}}, "whole number"),
        *(({"allowed_media_domains": [d]}, "whole host names") for d in ["https://a.invalid", "*.invalid", "a:80", ""]),
        ({"allowed_media_domains": "a.invalid"}, "a list"),
    ],
)
def test_bad_options_are_refused_at_the_start(options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_seer("idefics3"), device="cpu", **options)


def test_a_model_that_does_not_see_says_so():
    with LLM(tiny_checkpoint(), device="cpu") as llm:
        with pytest.raises(RequestError, match="Only text"):
            tokens_of(llm, {"prompt": "a", "multi_modal_data": {"image": SQUARE}})
        with pytest.raises(RequestError, match="Only text"):
            llm.chat([{"role": "user", "content": [{"type": "image_pil", "image_pil": SQUARE}]}])
    with pytest.raises(ConfigError, match="takes no images"):
        LLM(tiny_checkpoint(), device="cpu", mm_processor_kwargs={"max_pixels": 1})


@pytest.mark.slow
def test_smolvlm_equals_transformers():
    import transformers

    image, whole = drawing("circle", "blue", (300, 200)), {"do_image_splitting": False}
    messages = [
        {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]}
    ]
    with LLM(SMOL_VLM, device="cpu", mm_processor_kwargs=whole) as llm:
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8, logprobs=0), use_tqdm=False)
    template = json.loads(Path(transformers.utils.cached_file(SMOL_VLM, "chat_template.json")).read_text())
    text = parts_of(SMOL_VLM)[1].apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **template)
    prompt, [output] = spelt_out(SMOL_VLM, text, [image], **whole), result.outputs
    assert result.prompt_token_ids == prompt
    logits = logits_by_transformers(SMOL_VLM, prompt + output.token_ids[:-1], [image], **whole)[len(prompt) - 1 :]
    best, tokens = torch.log_softmax(logits, -1).max(-1)
    assert output.token_ids == tokens.tolist()
    assert output.cumulative_logprob == pytest.approx(float(best.sum()), abs=1e-3)


def test_generate_reads_an_image_once_and_counts_it_for_each_sample(monkeypatch):
    family, urls = "qwen2_5_vl", [data_url(saved(drawing("square", (shade, 0, 0), (48, 32)))) for shade in range(12)]

    async def samples(image_data, n):
        fields = {"text": [PLACEHOLDERS[family]] * len(image_data), "image_data": image_data}
        bodies, _ = native.read_bodies(json.dumps(fields | {"sampling_params": {"n": n, "max_new_tokens": 1}}).encode())
        prepared = await native.prepare(llm, bodies, await native.tokens_of(llm, bodies))
        return [sample.generation.requests[0].pictures[0] for sample in prepared]

    with closing(AsyncLLM(EngineArgs(tiny_seer(family), device="cpu"))) as llm:
        viewer = llm.preparer.intake.viewer
        with patch.object(viewer, "cut", wraps=viewer.cut) as cut:
            a, also_a, b, also_b = asyncio.run(samples(urls[:2], 2))
            assert a.digest == also_a.digest != b.digest == also_b.digest and cut.call_count == 2
            monkeypatch.setattr("engine.images.MAX_COPIED_BYTES", 3 * len(a.pixels))
            assert len(asyncio.run(samples(urls[:1], 3))) == 3
            for image_data, n in [(urls[:1], 4), (urls[:2], 2), (urls, 1)]:
                cut.reset_mock()
                with pytest.raises(RequestError, match="too large") as refusal:
                    asyncio.run(samples(image_data, n))
                assert refusal.value.param == "image_data" and cut.call_count <= 4
