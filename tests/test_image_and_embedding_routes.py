"""Images and embeddings through a real server, whose core is in another process."""

import base64

import anthropic
import numpy as np
import openai
import pytest
import torch
from serving import events, serve
from transformers import AutoTokenizer

from book.pictures import (
    PLACEHOLDERS,
    data_url,
    drawing,
    file_server,
    parts_of,
    saved,
    seen_by_transformers,
    spelt_out,
    tiny_seer,
)
from book.vectors import oracle_of, states_by_transformers, tiny_embedder

pytestmark = pytest.mark.slow
FAMILY, CLASSIFIER = "qwen2_5_vl", "AutoModelForSequenceClassification"
SQUARE, CIRCLE = drawing("square", "red", (48, 32)), drawing("circle", "blue", (32, 48))
GREEDY = {"temperature": 0, "ignore_eos": True}
TEXTS = ["a", "Tea, or coffee?", "tea or milk"]


def chat(server, *parts, **fields):
    body = {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 8, **GREEDY, **fields}
    return server.http.post("/v1/chat/completions", json=body)


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["param"], response.json()["error"]["message"]


def three_apis_give_transformers_answer(server):
    model, mark = tiny_seer(FAMILY), PLACEHOLDERS[FAMILY]
    prompt = spelt_out(model, f"user: {mark}or{mark}\nassistant:", [SQUARE, CIRCLE])
    tokens = seen_by_transformers(model, prompt, [SQUARE, CIRCLE], 8)
    expected = parts_of(model)[1].decode(tokens, skip_special_tokens=True), len(prompt)
    one, two = data_url(saved(SQUARE)), data_url(saved(CIRCLE))

    parts = image_part(one), {"type": "text", "text": "or"}, image_part(two)
    reply = chat(server, *parts, n=2).json()
    assert [(choice["message"]["content"], reply["usage"]["prompt_tokens"]) for choice in reply["choices"]] == [
        expected
    ] * 2
    assert (
        "".join(e["choices"][0]["delta"]["content"] for e in events(chat(server, *parts, stream=True))) == expected[0]
    )

    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in (one, two))
    said = [{"role": "user", "content": [first, {"type": "input_text", "text": "or"}, second]}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        reply = client.responses.create(model=model, input=said, max_output_tokens=8, extra_body=GREEDY)
    assert (reply.output_text, reply.usage.input_tokens) == expected

    sources = ({"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]} for url in (one, two))
    first, second = ({"type": "image", "source": source} for source in sources)
    said = [{"role": "user", "content": [first, {"type": "text", "text": "or"}, second]}]
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        reply = client.messages.create(model=model, messages=said, max_tokens=8, extra_body=GREEDY)
        assert (
            reply.content[0].text,
            client.messages.count_tokens(model=model, messages=said).input_tokens,
        ) == expected


def a_tools_screenshot_is_seen(server):
    def reply(image):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(image)).decode()}
        messages = [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
                ],
            },
        ]
        tools = [{"name": "look", "input_schema": {"type": "object"}}]
        response = server.http.post(
            "/v1/messages", json={"messages": messages, "tools": tools, "max_tokens": 8, **GREEDY}
        )
        assert response.status_code == 200, response.text
        return response.json()["content"]

    assert reply(SQUARE) == reply(SQUARE) != reply(CIRCLE)


def only_listed_hosts_are_fetched(server):
    with file_server({"/a.png": saved(SQUARE), "/page": b"<html>"}) as site:
        listed, unlisted = f"http://127.0.0.1:{site.port}", f"http://localhost:{site.port}"
        fetched, sent = (chat(server, image_part(url)).json() for url in (f"{listed}/a.png", data_url(saved(SQUARE))))
        assert fetched["choices"] == sent["choices"]
        for url in (f"{unlisted}/b.png", f"{listed}/redirect?{unlisted}/b.png"):
            assert "not in allowed_media_domains" in refusal(chat(server, image_part(url)))[1]
        param, message = refusal(chat(server, image_part(f"{listed}/a.png"), image_part(f"{listed}/page"), stream=True))
    assert param == "messages" and message.startswith(f"Image 2 ('{listed}/page') cannot be used.")
    assert "/b.png" not in site.asked


def test_a_server_that_sees():
    flags = ["--allowed-media-domains", "example.invalid", "127.0.0.1", "--limit-mm-per-prompt.image", 2]
    with serve(tiny_seer(FAMILY), "--device", "cpu", "--max-num-batched-tokens", 20, *flags) as server:
        three_apis_give_transformers_answer(server)
        a_tools_screenshot_is_seen(server)
        only_listed_hosts_are_fetched(server)
        assert "the limit is 2" in refusal(chat(server, *[image_part(data_url(saved(SQUARE)))] * 3))[1]
        assert "generates text" in refusal(server.http.post("/v1/embeddings", json={"input": "a"}))[1]


def test_a_server_that_embeds():
    model = tiny_embedder("bert")
    with (
        serve(model, "--device", "cpu") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        prompts = AutoTokenizer.from_pretrained(model)(TEXTS)["input_ids"]
        means = torch.stack([states_by_transformers(model, prompt).mean(0) for prompt in prompts])
        for given, options in [(TEXTS, {}), (prompts, {"encoding_format": "float"}), (TEXTS, {"dimensions": 8})]:
            reply = client.embeddings.create(model=model, input=given, **options)  # it asks for base64 by default
            expected = torch.nn.functional.normalize(means[:, : options.get("dimensions")])
            np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
            assert [item.index for item in reply.data] == [0, 1, 2]
            assert reply.usage.prompt_tokens == sum(map(len, prompts))
        [counted] = [line for line in server.http.get("/metrics").text.splitlines() if ":prompt_tokens_total{" in line]
        assert float(counted.split()[-1]) == 3 * sum(map(len, prompts))
        for one in (TEXTS[1], prompts[1]):
            [item] = client.embeddings.create(model=model, input=one).data
            np.testing.assert_allclose(item.embedding, torch.nn.functional.normalize(means)[1], atol=1e-5)

        for body, param in [
            ({}, "input"),
            *(({"input": bad}, "input") for bad in [[], [[]], ["a", 5], [5, "a"], [512], "a " * 200, ["a"] * 16385]),
            ({"input": "a", "dimensions": 0}, "dimensions"),
            ({"input": "a", "encoding_format": "bytes"}, "encoding_format"),
            ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
            ({"input": "a", "priority": 1}, "priority"),
        ]:
            assert refusal(server.http.post("/v1/embeddings", json=body))[0] == param, body
        said = [{"role": "user", "content": "a"}]
        for path, body in [
            ("/v1/chat/completions", {"messages": said}),
            ("/v1/completions", {"prompt": "a"}),
            ("/v1/responses", {"input": "a"}),
            ("/v1/messages", {"messages": said, "max_tokens": 1}),
            ("/generate", {"text": "a"}),
            ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ]:
            response = server.http.post(path, json=body)
            assert response.status_code == 400 and "use /v1/embeddings" in response.text, (path, response.text)


def test_a_server_that_ranks():
    model = tiny_embedder("bert", CLASSIFIER)
    inputs = AutoTokenizer.from_pretrained(model)(["tea?"] * 3, TEXTS, padding=True, return_tensors="pt")
    scores, order = oracle_of(model, CLASSIFIER)(**inputs).logits.sigmoid()[:, 0].sort(descending=True)
    with serve(model, "--device", "cpu") as server:
        reply = server.http.post("/v1/rerank", json={"query": "tea?", "documents": TEXTS}).json()
        assert [(r["index"], r["document"]["text"]) for r in reply["results"]] == [
            (i, TEXTS[i]) for i in order.tolist()
        ]
        assert [r["relevance_score"] for r in reply["results"]] == pytest.approx(scores.tolist(), abs=1e-5)
        assert reply["usage"]["total_tokens"] == inputs["attention_mask"].sum()
        body = {"query": "tea?", "documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
        [best] = server.http.post("/v1/rerank", json=body).json()["results"]
        assert best == {"index": order[0], "relevance_score": pytest.approx(scores[0].item(), abs=1e-5)}
        assert refusal(server.http.post("/v1/rerank", json=body | {"documents": []}))[0] == "documents"
        assert "use /v1/rerank" in refusal(server.http.post("/v1/embeddings", json={"input": "a"}))[1]
