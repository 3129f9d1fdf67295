"""/v1/responses through the official client, in front of a core that recites a script."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from serving import eventually, named_events

from book.dialects import TEMPLATE, scripted_server
from engine.server import chat, responses

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Today's weather.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock", "parameters": None}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
THOUGHT = "<think>\nTwo towns.\n</think>"
EVERYTHING = f"{THOUGHT}\n\nI'll look 🙂\n{CALL % 'Tromsø'}\n{CALL % 'Rome'}"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def running():
    with scripted_server(chat.router, responses.router) as server:
        yield server


@pytest.fixture
def server(running):
    running.script, running.requests, running.core.stride = "Hello there.", [], 1
    return running


@pytest.fixture(scope="module")
def client(running):
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def post(running):
    with httpx.Client(base_url=running.url, timeout=60, trust_env=False) as http:
        yield lambda **body: http.post("/v1/responses", json={"input": "Hi"} | body)


def without_ids(value):
    if isinstance(value, dict):
        varying = ("id", "call_id", "created_at", "completed_at")
        return {key: without_ids(each) for key, each in value.items() if key not in varying}
    return [without_ids(each) for each in value] if isinstance(value, list) else value


def both_ways(post, **body):
    """The plain response, once it and its stream have been checked against the client's models and each other."""
    plain, events = post(**body), named_events(post(**body, stream=True))
    assert plain.status_code == 200, plain.text
    for event in events:
        EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    final = events[-1]["response"]
    assert events[-1]["type"] == f"response.{final['status']}" and without_ids(final) == without_ids(plain.json())
    assert len({item["id"] for item in final["output"]}) == len(final["output"])
    indices = [event["output_index"] for event in events[2:-1]]
    assert indices == sorted(indices)
    for index, item in enumerate(final["output"]):
        added, *inside, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], added["item"]["status"]) == ("response.output_item.added", "in_progress")
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in inside} == {item["id"]}
        text = item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in inside) == text
    return Response.model_validate(plain.json(), strict=True)


def test_text(server, post):
    response = both_ways(post, instructions="Be brief.", temperature=0.5, metadata={"run": "7"})
    assert (response.output_text, response.status, response.model) == ("Hello there.", "completed", "toy")
    assert (response.instructions, response.temperature, response.metadata) == ("Be brief.", 0.5, {"run": "7"})
    assert server.prompts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(server.requests[0].prompt), 4)
    assert usage.total_tokens == usage.input_tokens + 4 and usage.output_tokens_details.reasoning_tokens == 0


def test_an_empty_reply(server, post):
    server.script = ""
    assert both_ways(post).output == []


@pytest.mark.parametrize("stride", [1, 3, 1000])
def test_reasoning_text_and_calls(server, post, stride):
    server.script, server.core.stride = EVERYTHING, stride
    response = both_ways(post, tools=[WEATHER])
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Two towns.", "I'll look 🙂")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Tromsø"}, {"city": "Rome"}]
    assert calls[0].call_id != calls[1].call_id and {item.status for item in response.output} == {"completed"}
    assert response.usage.output_tokens_details.reasoning_tokens == len(server.llm.tokenizer.encode([THOUGHT])[0])


def test_a_reply_cut_anywhere_is_well_formed_and_says_so(server, post):
    server.script, server.core.stride, statuses = EVERYTHING, 4, set()
    for limit in range(1, len(server.llm.tokenizer.encode([EVERYTHING])[0]), 2):
        response = both_ways(post, tools=[WEATHER], max_output_tokens=limit)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert response.usage.output_tokens_details.reasoning_tokens <= response.usage.output_tokens == limit
        for call in (item for item in response.output if item.type == "function_call"):
            assert (call.status == "completed") == call.arguments.endswith('"}')
            statuses.add(call.status)
    assert statuses == {"completed", "incomplete"}


def test_a_limit_beyond_the_context_fills_it(server, post):
    server.script, server.core.stride = "word " * 2000, 500
    response = both_ways(post, max_output_tokens=100_000)
    assert (response.status, response.usage.total_tokens) == ("incomplete", 1024)


def test_a_round_trip_gives_the_prompt_that_chat_gives(server, client):
    server.script, question = EVERYTHING, [{"role": "user", "content": [{"type": "input_text", "text": "Which?"}]}]
    with client.responses.stream(model="toy", input=question, tools=[WEATHER]) as stream:
        output = stream.get_final_response().output
    server.script, ids = "Rome.", [call.call_id for call in output[2:]]
    results = [{"type": "function_call_output", "call_id": each, "output": f"{n} C"} for n, each in enumerate(ids)]
    reply = client.responses.create(model="toy", input=[*question, *output, *results], tools=[WEATHER])
    assert reply.output_text == "Rome." and EVERYTHING in server.prompts[-1]

    calls = [
        {"id": c.call_id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in output[2:]
    ]
    messages = [
        {"role": "user", "content": "Which?"},
        {"role": "assistant", "content": "I'll look 🙂", "reasoning": "Two towns.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each, "content": f"{n} C"} for n, each in enumerate(ids)),
    ]
    tool = {"type": "function", "function": {key: WEATHER[key] for key in ("name", "description", "parameters")}}
    client.chat.completions.create(model="toy", messages=messages, tools=[tool])
    assert server.prompts[-1] == server.prompts[-2]


def test_instructions_and_developer_messages_are_one_system_turn(server, post):
    post(instructions="One.", input=[{"role": "developer", "content": "Two."}, {"role": "user", "content": "Hi"}])
    assert server.prompts[0].startswith("<|im_start|>system\nOne.\nTwo.<|im_end|>")


def test_tool_choice_narrows_the_calls(server, post):
    server.script = f"{CALL % 'Oslo'}\n{CALL % 'Rome'}"

    def calls(**body):
        return sum(item.type == "function_call" for item in both_ways(post, tools=[WEATHER, CLOCK], **body).output)

    def only(name):
        return {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": name}]}

    assert (calls(), calls(parallel_tool_calls=False), calls(tool_choice="none")) == (2, 1, 0)
    assert (calls(tool_choice=only("weather")), calls(tool_choice=only("clock"))) == (2, 0)


def test_sampling_options_reach_the_core(server, post):
    post(temperature=0.5, top_p=0.25, top_k=7, seed=3, cache_salt="mine", max_output_tokens=9)
    [got] = server.requests
    assert (got.temperature, got.top_p, got.top_k, got.seed, got.cache_salt, got.max_tokens) == (
        0.5,
        0.25,
        7,
        3,
        "mine",
        9,
    )


def test_what_agents_send_unasked_is_answered_truthfully(server, post):
    response = both_ways(
        post,
        store=True,
        include=["reasoning.encrypted_content"],
        reasoning={"effort": "high", "summary": "auto"},
        tools=[WEATHER | {"strict": True}],
        text={"format": {"type": "text"}, "verbosity": "medium"},
        stream_options={"include_obfuscation": False},
        prompt_cache_key="k",
        service_tier="priority",
        truncation="disabled",
        previous_response_id=None,
        not_invented_yet=1,
    )
    assert (response.store, response.tools[0].strict, response.service_tier) == (False, False, "default")
    assert (response.reasoning.effort, response.reasoning.summary) == (None, None)


def test_effort_none_turns_reasoning_off(server, post):
    assert both_ways(post, reasoning={"effort": "none"}).reasoning.effort == "none"
    assert server.prompts[0].endswith("</think>\n\n")


def test_a_template_that_always_reasons_and_has_levels():
    template = "Effort: {{ reasoning_effort }}" + TEMPLATE.replace("enable_thinking is false", "true").replace(
        "<think>\\n\\n</think>\\n\\n", "<think>\\n"
    )
    with (
        scripted_server(responses.router, template=template) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        server.script = "Hm.</think>Yes."
        response = client.responses.create(model="toy", input="Hi", reasoning={"effort": "low"})
        assert (response.reasoning.effort, response.output[0].content[0].text) == ("low", "Hm.")
        assert server.prompts[0].startswith("Effort: low")
        with pytest.raises(openai.BadRequestError, match="cannot be turned off"):
            client.responses.create(model="toy", input="Hi", reasoning={"effort": "none"})


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "does not support"),
        ({"conversation": "conv_1"}, "conversation", "does not support"),
        ({"prompt": {"id": "p"}}, "prompt", "does not support"),
        ({"background": True}, "background", "does not support"),
        ({"truncation": "auto"}, "truncation", "does not support"),
        ({"top_logprobs": 2}, "top_logprobs", "does not support"),
        ({"n": 2}, "n", "does not support"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools", "not support 'web_search', at tools[1]"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools", "not support 'custom'"),
        ({"tools": [{"type": "function", "function": {"name": "chat_style"}}]}, "tools", "`name`"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "'x'"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]}}, "tool_choice", "'clock'"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "Only text"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "'input_file', at input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "needs `image_url`"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": [IMAGE]}]}, "input", "Only text"),
        ({"input": [{"id": "msg_1"}]}, "input", "item_reference"),
        ({"input": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}]}, "input", "encrypted_content"),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{"}]}, "input", "JSON"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input", "robot"),
        ({"input": [7]}, "input", "input[0]"),
        ({"input": []}, "input", "at least one"),
        ({"input": None}, "input", "required"),
        ({"input": "long " * 2000}, "input", "Shorten"),
        ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
        ({"temperature": -1}, "temperature", "temperature"),
        ({"temperature": "hot"}, "temperature", "temperature"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "low"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type", "yaml"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format", "schema"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals_name_the_field(server, post, body, param, words, stream):
    reply = post(**body, stream=stream)
    assert reply.status_code == 400 and not server.requests
    error = reply.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param) and words in error["message"]


def test_an_unknown_model(client):
    with pytest.raises(openai.NotFoundError, match="toy"):
        client.responses.create(model="tyo", input="Hi")


def test_a_failure_in_mid_stream(server, client, post, monkeypatch):
    server.script = "word " * 2000
    monkeypatch.setattr(server.core, "seconds", 0.05)
    ask = {"model": "toy", "input": "Hi", "stream": True}
    with client.responses.with_streaming_response.create(**ask) as begun, server.failing():
        *_, error, failed = [json.loads(line[6:]) for line in begun.iter_lines() if line.startswith("data: ")]
    assert EVENT.validate_python(error).code == EVENT.validate_python(failed).response.error.code == "server_error"
    assert failed["sequence_number"] == error["sequence_number"] + 1
    with client.responses.create(**ask) as begun, server.failing():
        with pytest.raises(openai.APIError, match="engine failed"):
            list(begun)
        assert post().status_code == post(stream=True).status_code == 500


def test_a_client_that_leaves_frees_its_request(server, client, monkeypatch):
    server.script, before = "word " * 2000, server.core.counts.generated_tokens
    monkeypatch.setattr(server.core, "seconds", 0.05)
    with client.responses.create(model="toy", input="Hi", stream=True) as stream:
        next(stream)
    eventually(lambda: not server.core.running)
    assert server.core.counts.generated_tokens - before < server.requests[0].max_tokens
