"""Adapters, windows, images and embeddings where they meet each other, the prefix cache and preemption."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from book.pictures import PLACEHOLDERS, drawing, seen_by_transformers, tiny_seer
from book.tiny import greedy, tiny_checkpoint, tiny_tokenizer
from book.tuned import peft_oracle, tiny_adapter
from book.vectors import states_by_transformers
from book.zoo import seeing_gemma
from engine import LLM, LoRARequest, RequestError, SamplingParams

pytestmark = pytest.mark.slow
PROMPT = list(range(1, 61))
IMAGES = [drawing("square", "red", (48, 32)), drawing("circle", "blue", (48, 32)), drawing("circle", "green", (23, 57))]


def plainly(count, **more):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **more)


def generate(llm, prompts, paths, params):
    chosen = [path and LoRARequest("name", 1, path) for path in paths]
    return llm.generate(prompts, params, lora_request=chosen, use_tqdm=False)


def tune(base, folder, **options):
    """Save an adapter of a model that sees, and give that model with the adapter merged into it."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload().eval()


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_images_with_adapters_several_answers_and_preemption(family, tmp_path):
    base, adapter, merged = tiny_seer(family), tmp_path / "adapter", tmp_path / "merged"
    shutil.copytree(base, merged)
    tune(base, adapter, target_modules=r".*(text|language)_model.*\.(q|v|down)_proj").save_pretrained(merged)
    shows = [{"prompt": f"See {PLACEHOLDERS[family]} Well?", "multi_modal_data": {"image": each}} for each in IMAGES]
    options = {"max_num_batched_tokens": 13, "num_gpu_blocks_override": 9, "enable_lora": True}
    with LLM(base, device="cpu", **options) as llm:
        results = generate(llm, shows * 2, [adapter] * 3 + [None] * 3, plainly(20, n=2))
        stats = llm.llm_engine.stats()
    for result, image, model in zip(results, IMAGES * 2, [str(merged)] * 3 + [base] * 3, strict=True):
        expected = seen_by_transformers(model, result.prompt_token_ids, [image], 20)
        assert [output.token_ids for output in result.outputs] == [expected] * 2
    assert results[0].outputs[0].token_ids != results[3].outputs[0].token_ids
    assert stats.preemptions and stats.cached_tokens and not stats.pages_used


def test_adapters_with_windows_and_experts_through_the_prefix_cache_and_preemption():
    base = tiny_checkpoint("mixtral", num_local_experts=4, sliding_window=20)
    paths = [None, *(tiny_adapter(base, seed, r=seed, target_modules=["k_proj", "o_proj"]) for seed in (2, 5))]
    options = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 7, "enable_lora": True, "max_loras": 2}
    prompts = [PROMPT[:17]] * 3 + [PROMPT] * 3
    with LLM(base, device="cpu", **options) as llm:
        results = generate(llm, [{"prompt_token_ids": ids} for ids in prompts], paths * 2, plainly(24))
        stats = llm.llm_engine.stats()
    oracles = [peft_oracle(base, path) for path in paths]
    expected = [greedy(model, ids, 24) for model, ids in zip(oracles * 2, prompts, strict=True)]
    assert [result.outputs[0].token_ids for result in results] == expected
    assert stats.preemptions and stats.cached_tokens


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    base = str(tmp_path_factory.mktemp("gemma"))
    seeing_gemma(base)
    tiny_tokenizer(512).save_pretrained(base)
    with LLM(base, device="cpu", enable_lora=True) as llm:
        yield base, llm


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["down_proj"], "exclude_modules": ["language_model.layers.0.mlp.down_proj"]},
    ],
    ids=["which also names the tower's matrices", "which leaves one out by its own name for it"],
)
def test_an_adapter_of_a_gemma_that_sees(gemma, tmp_path, options):
    (base, llm), prompt = gemma, [token + 8 for token in PROMPT]
    expected = tune(base, tmp_path, **options)(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
    results = generate(llm, [{"prompt_token_ids": prompt}] * 2, [tmp_path, None], plainly(1, logprobs=0))
    tuned, plain = (result.outputs[0].cumulative_logprob for result in results)
    assert tuned == pytest.approx(expected, abs=1e-4) and abs(plain - expected) > 1e-2


def test_a_missing_layer_is_noticed_under_the_adapters_own_names(gemma, tmp_path):
    (base, llm), path = gemma, tmp_path / "adapter_model.safetensors"
    tune(base, tmp_path, target_modules=r".*language_model.*\.q_proj")
    save_file({name: each.clone() for name, each in load_file(path).items() if ".1." not in name}, path)
    with pytest.raises(RequestError, match=r"language_model\.layers\.1\.self_attn\.q_proj\.lora_A\.weight is missing"):
        generate(llm, ["a"], [tmp_path], plainly(1))


@pytest.mark.parametrize("window", [None, 20])
def test_a_decoders_vectors_through_the_prefix_cache(window):
    folder, prompts = (
        tiny_checkpoint("mistral", sliding_window=window),
        [PROMPT, PROMPT[:48], [*PROMPT[:48], 7], PROMPT],
    )
    with LLM(folder, device="cpu", runner="pooling", max_num_batched_tokens=24) as llm:
        results = llm.embed([{"prompt_token_ids": ids} for ids in prompts], use_tqdm=False)
    for ids, result in zip(prompts, results, strict=True):
        expected = torch.nn.functional.normalize(states_by_transformers(folder, ids)[-1], dim=0)
        np.testing.assert_allclose(result.outputs.embedding, expected, atol=1e-5)
    assert [result.num_cached_tokens for result in results] == [0, 32, 48, 48]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("family", ["modernbert", "roberta", "electra", "deberta-v2", "albert"])
def test_other_encoders(family, tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    shape |= {"vocab_size": 512, "max_position_embeddings": 128, "pad_token_id": 1, "initializer_range": 0.2}
    if family == "modernbert":
        shape |= {"local_attention": 16, "bos_token_id": 2, "eos_token_id": 2, "cls_token_id": 2, "sep_token_id": 2}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **shape)).save_pretrained(tmp_path)
    tiny_tokenizer(512).save_pretrained(tmp_path)
    prompts = [PROMPT[2:], PROMPT[2:40]]
    with LLM(tmp_path, device="cpu", max_num_batched_tokens=200) as llm:
        results = llm.embed([{"prompt_token_ids": ids} for ids in prompts], use_tqdm=False)
    for ids, result in zip(prompts, results, strict=True):
        expected = torch.nn.functional.normalize(states_by_transformers(str(tmp_path), ids).mean(0), dim=0)
        np.testing.assert_allclose(result.outputs.embedding, expected, atol=1e-5)
