"""/v1/messages through the official client, in front of a core that recites a script."""

import anthropic
import httpx
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from serving import named_events

from book.dialects import scripted_server
from engine.server import anthropic as messages_api
from engine.server import chat

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s", "days": [1, 20]}}\n</tool_call>'
EVERYTHING = f"<think>\nTwo towns.\n</think>\n\nI'll look 🙂\n{CALL % 'Tromsø'}\n{CALL % 'Rome'}"
HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "toy", "max_tokens": 200, "messages": HI}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def running():
    with scripted_server(chat.router, messages_api.router, error_shapes=messages_api.ERROR_SHAPES) as server:
        yield server


@pytest.fixture
def server(running):
    running.script, running.requests, running.core.stride = "Hello there.", [], 1
    return running


@pytest.fixture(scope="module")
def client(running):
    with anthropic.Anthropic(base_url=running.url, api_key="unused", max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def http(running):
    with httpx.Client(base_url=running.url, timeout=60, trust_env=False) as http:
        yield http


def essence(message):
    content = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return content, message.stop_reason, message.stop_sequence, message.usage.model_dump()


def both_ways(client, **body):
    """The plain message, once it is valid and equals what the client's helper makes of the stream."""
    plain = client.messages.create(**ASK | body)
    Message.model_validate(plain.to_dict(), strict=True)
    with client.messages.stream(**ASK | body) as stream:
        assert essence(stream.get_final_message()) == essence(plain)
    return plain


def test_text(server, client):
    message = both_ways(client, system=[{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}])
    assert (message.content[0].text, message.stop_reason, message.model) == ("Hello there.", "end_turn", "toy")
    assert server.prompts[0].startswith("<|im_start|>system\nOne.\nTwo.<|im_end|>\n<|im_start|>user\nHi<|im_end|>")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (len(server.requests[0].prompt), 4)


def test_an_empty_reply(server, client):
    server.script = ""
    assert both_ways(client).content == []


def test_the_events_are_valid_and_in_order(server, http):
    server.script = EVERYTHING
    events = named_events(http.post("/v1/messages", json=ASK | {"tools": [WEATHER], "stream": True}))
    for event in events:
        EVENT.validate_python(event, strict=True)
    blocks = [(f"content_block_{kind}", index) for index in range(4) for kind in ("start", "delta", "stop")]
    order = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys((event["type"], event.get("index")) for event in events)) == order
    assert events[0]["message"]["stop_reason"] is None and events[0]["message"]["usage"]["input_tokens"] > 0


@pytest.mark.parametrize("stride", [1, 3, 1000])
def test_thinking_text_and_calls(server, client, stride):
    server.script, server.core.stride = EVERYTHING, stride
    message = both_ways(client, tools=[WEATHER])
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Two towns.", "I'll look 🙂", "tool_use")
    assert [call.input["city"] for call in calls] == ["Tromsø", "Rome"] and calls[0].id != calls[1].id


def test_a_reply_cut_anywhere_is_the_same_streamed(server, client):
    server.script, server.core.stride = EVERYTHING, 4
    for limit in range(1, 70):
        message = both_ways(client, tools=[WEATHER], max_tokens=limit)
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", limit)


def test_arguments_that_are_not_json_are_not_a_reason_to_run_a_tool(server, client):
    server.script = '<tool_call>\n{"name": "weather", "arguments": {city: Oslo}}\n</tool_call>'
    message = client.messages.create(**ASK, tools=[WEATHER])
    assert (message.content[0].input, message.stop_reason) == ({}, "max_tokens")


def test_a_full_context_is_not_the_clients_limit(server, client):
    server.script, server.core.stride = "word " * 2000, 500
    message = both_ways(client, max_tokens=32_000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 1024
    assert both_ways(client, max_tokens=message.usage.output_tokens).stop_reason == "max_tokens"


def test_stop_sequences(server, client):
    message = both_ways(client, stop_sequences=["never", "her"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Hello t", "stop_sequence", "her")


@pytest.mark.parametrize(
    ("begun", "ending"), [("It is", "assistant\nIt is"), ("", "Hi<|im_end|>\n<|im_start|>assistant\n")]
)
def test_a_final_assistant_message_is_continued(server, client, begun, ending):
    both_ways(client, messages=[*HI, {"role": "assistant", "content": begun}])
    assert server.prompts[0].endswith(ending)


def test_a_round_trip_gives_the_prompt_that_chat_gives_and_count_tokens_counts(server, client, http):
    server.script = EVERYTHING
    with client.messages.stream(**ASK, tools=[WEATHER]) as stream:
        content = stream.get_final_message().content
    server.script, calls = "Rome.", content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "closed", "is_error": True},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [{"type": "text", "text": "20 C"}]},
        {"type": "text", "text": "So?"},
    ]
    talk = [*HI, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    reply = both_ways(client, messages=talk, tools=[WEATHER])
    assert reply.content[0].text == "Rome." and EVERYTHING in server.prompts[-1]
    count = client.messages.count_tokens(model="toy", messages=talk, tools=[WEATHER])
    assert count.input_tokens == len(server.requests[-1].prompt)

    past = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.input}} for call in calls
    ]
    messages = [
        *HI,
        {"role": "assistant", "content": "I'll look 🙂", "reasoning": "Two towns.", "tool_calls": past},
        {"role": "tool", "tool_call_id": calls[0].id, "content": "Error: closed"},
        {"role": "tool", "tool_call_id": calls[1].id, "content": "20 C"},
        {"role": "user", "content": "So?"},
    ]
    tool = {"type": "function", "function": {"name": "weather", "description": "Today's weather.", "parameters": CITY}}
    http.post("/v1/chat/completions", json={"messages": messages, "tools": [tool]}).raise_for_status()
    assert server.prompts[-1] == server.prompts[-2]


def test_count_tokens_runs_nothing_and_takes_more_than_the_context(server, client):
    count = client.messages.count_tokens(model="toy", messages=[{"role": "user", "content": "long " * 2000}])
    assert count.input_tokens > 2000 and not server.requests


def test_tool_choice_narrows_the_calls(server, client):
    server.script = f"{CALL % 'Oslo'}\n{CALL % 'Rome'}"

    def calls(**choice):
        return sum(block.type == "tool_use" for block in both_ways(client, tools=[WEATHER], tool_choice=choice).content)

    assert (calls(type="auto"), calls(type="auto", disable_parallel_tool_use=True), calls(type="none")) == (2, 1, 0)


def test_thinking_can_be_hidden_or_turned_off(server, client):
    server.script = "<think>Hm.</think>Yes."
    assert [block.type for block in both_ways(client, thinking={"type": "adaptive"}).content] == ["thinking", "text"]
    assert [block.text for block in both_ways(client, thinking={"type": "adaptive", "display": "omitted"}).content] == [
        "Yes."
    ]
    both_ways(client, thinking={"type": "disabled"})
    assert server.prompts[-1].endswith("</think>\n\n")


def test_sampling_options_reach_the_core(server, client):
    client.messages.create(**ASK, extra_body={"temperature": 0.5, "top_p": 0.25, "top_k": 7, "cache_salt": "mine"})
    [got] = server.requests
    assert (got.temperature, got.top_p, got.top_k, got.cache_salt, got.max_tokens) == (0.5, 0.25, 7, "mine", 200)


def test_what_agents_send_unasked_works(server, client):
    cached = {"cache_control": {"type": "ephemeral"}}
    prompt = {
        "model": "toy",
        "betas": ["context-management-2025-06-27"],
        "system": [{"type": "text", "text": "Be brief.", **cached}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **cached}]}],
        "tools": [WEATHER | cached | {"type": "custom", "input_examples": [{"city": "Lima"}]}],
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "extra_query": {"beta": "true"},
        "extra_body": {"not_invented_yet": 1},
    }
    raw = client.beta.messages.with_raw_response.create(**prompt, max_tokens=32_000, metadata={"user_id": "u"})
    message = raw.parse()
    assert raw.url.query == b"beta=true" and message.content[0].text == "Hello there." and "Lima" in server.prompts[0]
    assert client.beta.messages.count_tokens(**prompt).input_tokens == message.usage.input_tokens


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (user({"type": "document"}), "messages", "not support 'document', at messages[0].content[0]"),
        (user(IMAGE), "messages", "Only text"),
        (user({"type": "document", "source": {}}), "messages", "'document'"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "messages", "Only text"),
        (user({"type": "redacted_thinking", "data": "x"}), "messages", "'redacted_thinking'"),
        (user({"type": "tool_use", "id": "a", "name": "f", "input": {}}), "messages", "its role"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages", "'tool'"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": [{"role": "user", "content": "long " * 2000}]}, "messages", "Shorten"),
        ({"system": [IMAGE]}, "system", "'image'"),
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"max_tokens": 0}, "max_tokens", ">= 1"),
        ({"tools": [{"name": "web_search", "type": "web_search_20250305"}]}, "tools", "not support 'web_search_2"),
        ({"tools": [WEATHER | {"strict": True}]}, "tools", "strict"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice", "'x'"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice", "name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "no tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": 100}}, "thinking.budget_tokens", "adaptive"),
        ({"output_config": {"effort": "low"}}, "output_config.effort", "effort"),
        ({"stop_sequences": [""]}, "stop_sequences", "characters"),
        ({"container": "c"}, "container", "does not support"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers", "does not support"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management", "support"),
        ({"top_p": 7}, "top_p", "top_p"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals_name_the_field(server, http, body, param, words, stream):
    reply = http.post("/v1/messages", json=ASK | body | {"stream": stream})
    assert reply.status_code == 400 and not server.requests
    error = ErrorResponse.model_validate(reply.json()).error
    assert error.type == "invalid_request_error" and error.message.startswith(param) and words in error.message


def test_other_errors_have_the_same_shape(client, http):
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.count_tokens(model="tyo", messages=HI)
    assert caught.value.body["error"]["type"] == "not_found_error"
    for reply, status in [(http.post("/v1/messages", content=b"{"), 400), (http.get("/v1/messages/batches"), 404)]:
        assert reply.status_code == status and ErrorResponse.model_validate(reply.json()).type == "error"


def test_a_failure_in_mid_stream(server, client, monkeypatch):
    server.script = "word " * 2000
    monkeypatch.setattr(server.core, "seconds", 0.05)
    with client.messages.create(**ASK | {"max_tokens": 1000}, stream=True) as begun, server.failing():
        with pytest.raises(anthropic.APIStatusError, match="engine failed") as caught:
            list(begun)
        assert caught.value.body["error"]["type"] == "api_error"
        with pytest.raises(anthropic.InternalServerError):
            client.messages.create(**ASK)
