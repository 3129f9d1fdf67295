"""The OpenAI routes of a real `engine serve`, from outside."""

import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from serving import events, serve
from transformers import AutoTokenizer

from book.tiny import SMOL, greedy, oracle, tiny_checkpoint
from engine import LLM, SamplingParams

pytestmark = pytest.mark.slow
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ note }}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
STORY = "Once upon a time, in a village by the sea, there was"
HELLO = [{"role": "user", "content": "Tell me a story."}]
CPU = ["--device", "cpu", "--dtype", "float32"]
either = pytest.mark.parametrize("source", [{"prompt": STORY}, {"messages": HELLO}], ids=["text", "chat"])


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint()


@pytest.fixture(scope="module")
def server(model):
    flags = ["--served-model-name", "tiny", "--max-model-len", 512, "--scheduling-policy", "priority"]
    with serve(model, *CPU, *flags, "--chat-template", TEMPLATE) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def offline(model):
    with LLM(model, device="cpu", dtype="float32") as llm:
        yield llm


def post(server, **fields):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    return server.http.post(path, json={"model": "tiny", "temperature": 0, "max_tokens": 12} | fields)


def ask(server, **fields):
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


def glued(choices):
    """For each index: its text, its log-probability lists, and its one finish reason."""
    replies = {}
    for choice in choices:
        reply = replies.setdefault(choice["index"], {"text": "", "finish_reason": None})
        assert reply["finish_reason"] is None
        reply["text"] += text_of(choice)
        reply["finish_reason"] = choice["finish_reason"]
        for name, column in (choice["logprobs"] or {}).items():
            reply.setdefault(name, []).extend(column)
    return replies


def near(value):
    """The same structure, with a tolerance on each float."""
    if isinstance(value, dict):
        return {key: near(item) for key, item in value.items()}
    if isinstance(value, list):
        return [near(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def test_the_official_client_gets_transformers_greedy_tokens():
    tokenizer, reference = AutoTokenizer.from_pretrained(SMOL), oracle(SMOL)
    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    said, continued = greedy(reference, chat, 24), greedy(reference, tokenizer(STORY)["input_ids"], 24)
    options = {"model": SMOL, "temperature": 0, "max_tokens": 24}
    with serve(SMOL, *CPU) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert [card.id for card in client.models.list()] == [SMOL]
        answer = client.chat.completions.create(messages=messages, logprobs=True, **options)
        openai.types.chat.ChatCompletion.model_validate(answer.model_dump())
        assert [entry.token for entry in answer.choices[0].logprobs.content] == [tokenizer.decode(t) for t in said]
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (tokenizer.decode(said), len(chat))

        with client.chat.completions.stream(messages=messages, n=2, **options) as stream:
            for _ in stream:
                pass
            rebuilt = stream.current_completion_snapshot.choices
        assert [(c.message.role, c.message.content) for c in rebuilt] == [("assistant", tokenizer.decode(said))] * 2

        [choice] = client.completions.create(prompt=STORY, logprobs=0, **options).choices
        assert choice.logprobs.tokens == [tokenizer.decode(token) for token in continued]
        stream = client.completions.create(prompt=STORY, stream=True, **options)
        assert "".join(chunk.choices[0].text for chunk in stream) == choice.text == tokenizer.decode(continued)

        with pytest.raises(openai.NotFoundError, match="is not served"):
            client.completions.create(model="other", prompt=STORY)


def test_models_gives_name_root_and_context(server, model):
    [card] = server.http.get("/v1/models").json()["data"]
    assert (card["id"], card["root"], card["max_model_len"], card["object"]) == ("tiny", model, 512, "model")


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": STORY},
        {"prompt": STORY, "stop": [" e", "zz"], "max_tokens": 100},
        {"prompt": [STORY, "Grüße 🦀"], "n": 3, "temperature": 1, "seed": 5, "echo": True, "logprobs": 2},
        {"prompt": [[5, 6, 7], [300]], "echo": True, "logprobs": 1, "max_tokens": 0},
        {"messages": HELLO, "n": 3, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2},
    ],
)
def test_streamed_is_not_streamed(server, fields):
    plain = ask(server, **fields)
    *chunks, last = events(post(server, **fields, stream=True, stream_options={"include_usage": True}))
    assert glued(choice for chunk in chunks for choice in chunk["choices"]) == near(glued(plain["choices"]))
    assert [choice["index"] for choice in plain["choices"]] == list(range(len(plain["choices"])))
    assert last["choices"] == [] and not any("usage" in chunk for chunk in chunks)
    assert last["usage"] | {"prompt_tokens_details": 0} == plain["usage"] | {"prompt_tokens_details": 0}
    assert {chunk["id"] for chunk in chunks} == {last["id"]}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"seed": 2},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 3},
        {"logit_bias": {300: 100}},
        {"logit_bias": {0: 100}, "min_tokens": 5},
        {"logit_bias": {0: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"stop": " ", "include_stop_str_in_output": True},
        {"stop_token_ids": list(range(400, 512))},
    ],
    ids=lambda options: "+".join(options),
)
def test_each_sampling_option_does_what_it_does_offline(server, offline, options):
    base = {"temperature": 1, "seed": 1, "max_tokens": 40}
    plain, changed = (
        offline.generate(STORY, SamplingParams(**base | extra), use_tqdm=False)[0].outputs[0] for extra in ({}, options)
    )
    assert plain.text != changed.text
    reply = ask(server, prompt=STORY, **base | options)
    assert reply["usage"]["completion_tokens"] == len(changed.token_ids)
    assert [reply["choices"][0][key] for key in ("text", "finish_reason", "stop_reason")] == [
        changed.text,
        changed.finish_reason,
        changed.stop_reason,
    ]


def test_scoring_a_batch_of_token_prompts_gives_transformers_logprobs(server, model):
    prompts, reference = [[300, 301, 40, 41, 302], [60, 400]], oracle(model)
    reply = ask(server, prompt=prompts, echo=True, logprobs=1, max_tokens=0, prompt_logprobs=3)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (7, 0)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        logprobs = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        own = [row[token].item() for row, token in zip(logprobs, prompt[1:], strict=True)]
        listed = choice["logprobs"]
        assert listed["token_logprobs"] == near([None, *own])
        assert [max(top.values()) for top in listed["top_logprobs"][1:]] == near(logprobs.amax(-1).tolist())
        assert all(len(top) <= 2 for top in listed["top_logprobs"][1:])
        assert [
            choice["text"][at:].startswith(t) for at, t in zip(listed["text_offset"], listed["tokens"], strict=True)
        ] == [True] * len(prompt)
        scored = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
        assert [position[str(token)]["logprob"] for position, token in scored] == near(own)


def test_chat_logprobs_spell_the_reply_and_rank_alternatives(server):
    reply = ask(server, messages=HELLO, logprobs=True, top_logprobs=3, prompt_logprobs=0, temperature=2, seed=3)
    [choice] = reply["choices"]
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == text_of(choice)
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] >= entry["logprob"]
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "user: Tell me a story.\nassistant:"),
        ({"add_generation_prompt": False}, "user: Tell me a story.\n"),
        ({"chat_template_kwargs": {"note": "Be brief. "}}, "user: Tell me a story.\nBe brief. assistant:"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, "user: Hi\nassistant:"),
        (
            {"messages": [{"role": "assistant", "content": "It was"}], "continue_final_message": True},
            "assistant: It was",
        ),
    ],
)
def test_a_chat_is_its_rendered_prompt(server, fields, prompt):
    chat, text = ask(server, **{"messages": HELLO} | fields), ask(server, prompt=prompt)
    assert chat["usage"]["prompt_tokens"] == text["usage"]["prompt_tokens"]
    assert text_of(chat["choices"][0]) == text_of(text["choices"][0])


def test_a_chat_fills_the_context_unless_limited(server):
    assert ask(server, messages=HELLO, max_tokens=None, ignore_eos=True)["usage"]["total_tokens"] == 512
    assert ask(server, messages=HELLO, max_completion_tokens=3)["usage"]["completion_tokens"] == 3


@either
def test_a_salt_keeps_its_own_cache(server, source):
    def cached(salt):
        return ask(server, **source, cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in ("ours", "ours", "theirs")] == [False, True, False]


def test_a_chat_stream_opens_choices_in_order_and_counts_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(post(server, messages=HELLO, n=3, stream=True, stream_options=options))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [choice["index"] for choice in choices if "role" in choice["delta"]] == [0, 1, 2]
    assert [choice["index"] for choice in choices[:3]] == [0, 1, 2]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 36


@either
def test_nulls_unknown_fields_and_empty_requests_change_nothing(server, source):
    nulls = dict.fromkeys(["model", "n", "stop", "stream", "stream_options", "logprobs", "tools", "presence_penalty"])
    idle = {"tool_choice": "none", "response_format": {"type": "text"}, "best_of": 1, "user": "me", "priority": -3}
    assert ask(server, **source, **nulls, **idle, novelty=[1])["choices"] == ask(server, **source)["choices"]


def test_a_body_saved_with_a_byte_order_mark_reads_the_same(server):
    body = json.dumps({"prompt": "Grüße", "temperature": 0, "max_tokens": 12}, ensure_ascii=False, indent=1)
    saved = codecs.BOM_UTF8 + body.replace("\n", "\r\n").encode()
    assert (
        server.http.post("/v1/completions", content=saved).json()["choices"] == ask(server, prompt="Grüße")["choices"]
    )


BAD = [
    ({}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [1.5]}, "prompt"),
    ({"prompt": [1, 512]}, "prompt"),
    ({"prompt": [2**70]}, "prompt"),
    ({"prompt": ["fine", "x" * 600]}, "prompt"),
    ({"prompt": STORY, "max_tokens": 500}, "max_tokens"),
    ({"prompt": STORY, "max_tokens": -1}, "max_tokens"),
    ({"prompt": STORY, "min_tokens": 13}, "min_tokens"),
    ({"prompt": STORY, "temperature": -1}, "temperature"),
    ({"prompt": STORY, "temperature": "hot"}, "temperature"),
    ({"prompt": STORY, "seed": 2**64}, "seed"),
    ({"prompt": STORY, "priority": 2**64}, "priority"),
    ({"prompt": STORY, "n": 0}, "n"),
    ({"prompt": STORY, "logit_bias": {"512": 1}}, "logit_bias"),
    ({"prompt": STORY, "logprobs": 21, "echo": True}, "logprobs"),
    ({"prompt": STORY, "stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    ({"prompt": STORY, "suffix": "the end"}, "suffix"),
    ({"prompt": STORY, "best_of": 3}, "best_of"),
    ({"prompt": STORY, "structured_outputs": {"regex": "a+", "choice": ["a"]}}, "structured_outputs"),
    ({"messages": []}, "messages"),
    ({"messages": ["Hello"]}, "messages"),
    ({"messages": [{"content": "Hello"}]}, "messages"),
    ({"messages": [{"role": "user", "content": "x" * 600}]}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}, "messages"),
    ({"messages": HELLO, "max_tokens": 0}, "max_tokens"),
    ({"messages": HELLO, "max_completion_tokens": 500}, "max_completion_tokens"),
    ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    ({"messages": HELLO, "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"messages": HELLO, "continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ({"messages": HELLO, "tools": [{"type": "function", "function": {"name": "a clock"}}]}, "tools"),
    ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
    ({"messages": HELLO, "response_format": {"type": "json_schema"}}, "response_format"),
    ({"messages": HELLO, "echo": True}, "echo"),
]


@pytest.mark.parametrize(("fields", "param"), BAD, ids=[param for _, param in BAD])
def test_a_bad_request_gets_a_400_that_names_the_field(server, fields, param):
    for stream in (False, True):
        response = post(server, **fields, stream=stream)
        assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
        error = response.json()["error"]
        assert (error["param"], error["type"], error["code"]) == (param, "invalid_request_error", None), error


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"prompt": ',
        b"[]",
        b'{"prompt": "\xe9"}',
        b'{"prompt": "\\ud800"}',
        b'{"a":' * 50_000,
        "{}".encode("utf-16"),
    ],
    ids=["empty", "cut", "array", "latin-1", "surrogate", "deep", "utf-16"],
)
def test_a_body_that_is_not_json_gets_a_400(server, body):
    response = server.http.post("/v1/completions", content=body)
    cause = "nested more than 128 deep" if body.count(b"{") > 128 else "JSON object in UTF-8"
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_requests_among_bad_ones_answer_as_they_do_alone(server):
    good = [{"prompt": STORY[:n], "max_tokens": 100, "seed": n, "temperature": n % 2} for n in range(20, 26)]
    with ThreadPoolExecutor(12) as pool:
        running = [pool.submit(ask, server, **fields) for fields in good]
        assert set(pool.map(lambda bad: post(server, **bad[0]).status_code, BAD)) == {400}
    assert [done.result()["choices"] for done in running] == [ask(server, **fields)["choices"] for fields in good]
