"""The chat path on a scripted model: templates, histories, events and OpenAI's client."""

import asyncio
import json
import shutil
from contextlib import aclosing, closing

import openai
import pytest
from transformers import AutoTokenizer

from book.scripted import CALLS, THINKING, Actor, template
from book.tiny import SMOL, tiny_checkpoint
from book.web import eventually, serving
from engine.config import ConfigError
from engine.registry import REASONING_PARSERS, TOOL_PARSERS
from engine.server import routes
from engine.server.app import create_app
from engine.server.chat import (
    ROUTERS,
    ChatModel,
    ChatOptions,
    ChatRequest,
    Dialect,
    Finish,
    Logprobs,
    set_chat_options,
)
from engine.server.reasoning import Reasoning
from engine.server.tools import Arguments, CallStart, Hermes, Text

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The sky.", "parameters": CITY}}]
ASK = [{"role": "user", "content": "Rain?"}]
OSLO = Hermes.write("weather", {"city": "Oslo"})
QWEN3 = template(CALLS["hermes"], THINKING["qwen3"])
UNKNOWN = template("<tool_call>{{ f.name }}<value>{{ f.arguments.x }}", "Write <tool_call>{function-name}...")


@pytest.fixture(scope="module")
def cast(tmp_path_factory):
    """One engine, in whose tokenizer the markers are special tokens."""
    folder = tmp_path_factory.mktemp("model")
    shutil.copy(f"{tiny_checkpoint()}/config.json", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 49216}))
    hf = AutoTokenizer.from_pretrained(SMOL)
    parsers = [registry.get(name) for registry in (TOOL_PARSERS, REASONING_PARSERS) for name in registry.parts]
    hf.add_tokens(sorted({marker for parser in parsers for marker in parser.markers}), special_tokens=True)
    hf.save_pretrained(folder)
    with closing(Actor(str(folder))) as actor:
        yield actor, hf.chat_template


@pytest.fixture
def play(cast):
    """Gives the engine a template (by default SmolLM2's) and a line."""

    def play(source=None, line=""):
        actor, own = cast
        actor.llm.tokenizer.hf.chat_template, actor.line = source or own, line
        return actor

    return play


def talk(actor, stream=False, routers=ROUTERS, options=None, **fields):
    """A reply as OpenAI's client puts it together."""

    async def run():
        app = create_app(routes.OneModel(actor.llm, "m"), routers)
        if options:
            set_chat_options(app, "m", options)
        async with serving(app) as http, openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="-") as client:
            ask = {"model": "m", "messages": fields.pop("messages", ASK), "extra_body": fields}
            if not stream:
                return await client.chat.completions.create(**ask)
            async with client.chat.completions.stream(**ask) as events:
                async for _ in events:
                    pass
                return events.current_completion_snapshot

    return asyncio.run(run())


def gist(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return choice.message.content or "", calls, choice.finish_reason


def past(*arguments):
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "weather", "arguments": given}}
        for i, given in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "wet"} for call in calls]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.mark.slow
@either_way
@pytest.mark.parametrize("family", [*CALLS, None])
def test_round_trip_with_the_parser_that_the_template_implies(play, family, stream):
    write = TOOL_PARSERS.get(family or "hermes").write
    line = write("weather", {"city": "Tromsø"}) + write("weather", {"city": "🦀"})
    actor = play(family and template(CALLS[family]), line)
    [choice] = talk(actor, stream, tools=TOOLS).choices
    assert gist(choice) == ("", [("weather", '{"city": "Tromsø"}'), ("weather", '{"city": "🦀"}')], "tool_calls")
    assert "The sky." in actor.prompt and len({call.id for call in choice.message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "sleet"} for call in choice.message.tool_calls]
    actor.line = "Bring a hat."
    [choice] = talk(actor, stream, tools=TOOLS, messages=[*ASK, choice.message.model_dump(), *results]).choices
    assert gist(choice) == ("Bring a hat.", [], "stop")
    assert actor.prompt.count("sleet") == 2 and "Tromsø" in actor.prompt and '\\"' not in actor.prompt


@either_way
def test_reasoning_text_and_calls_of_several_choices(play, stream):
    actor = play(QWEN3, f"<think>\nMaybe {OSLO}\n</think>\n\nOne<|im_start|> moment.\n{OSLO}")
    choices = talk(actor, stream, tools=TOOLS, n=2).choices
    assert [gist(choice) for choice in choices] == [
        ("One moment.", [("weather", '{"city": "Oslo"}')], "tool_calls")
    ] * 2
    assert choices[1].message.reasoning == choices[1].message.reasoning_content == f"Maybe {OSLO}"


@pytest.mark.parametrize(
    "source, line, fields, expected",
    [
        (QWEN3, "No.", {}, (None, "No.")),
        (QWEN3, "No.", {"chat_template_kwargs": {"enable_thinking": False}}, (None, "No.")),
        (QWEN3, "<think>Hm.</think>No.", {"include_reasoning": False}, (None, "No.")),
        (QWEN3, "<think>Hm.</think>No.", {"options": ChatOptions(reasoning_parser="none")}, (None, "Hm.No.")),
        (QWEN3, "No.", {"messages": [{"role": "user", "content": "<think>"}]}, (None, "No.")),
        (QWEN3, "<think>Hm", {}, ("Hm", None)),
        (template("", THINKING["deepseek_r1"]), "Hm.</think>No.", {}, ("Hm.", "No.")),
        (None, "Hm.</think>No.", {"options": ChatOptions(reasoning_parser="deepseek_r1")}, ("Hm.", "No.")),
        *[
            (
                QWEN3,
                line,
                {"messages": [*ASK, {"role": "assistant", "content": so_far}], "continue_final_message": True},
                expected,
            )
            for so_far, line, expected in [
                ("<think>I", " see</think>No.", (" see", "No.")),
                ("I", " see", (None, " see")),
            ]
        ],
    ],
)
def test_the_prompt_decides_where_reasoning_begins(play, source, line, fields, expected):
    message = talk(play(source, line), **fields).choices[0].message
    assert (getattr(message, "reasoning", None), message.content) == expected


@either_way
@pytest.mark.parametrize("cut, sent", [({"stop": "slo"}, '{"city": "O'), ({"max_tokens": 17}, '{"city": "Oslo')])
def test_a_call_cut_short_ends_with_length(play, stream, cut, sent):
    assert gist(talk(play(QWEN3, OSLO), stream, tools=TOOLS, **cut).choices[0]) == ("", [("weather", sent)], "length")


def test_tool_choice_none_neither_offers_nor_finds_calls(play):
    actor = play(template(CALLS["llama3_json"]), '{"name": "weather", "parameters": {}}')
    assert gist(talk(actor, tools=TOOLS, tool_choice="none").choices[0]) == (actor.line, [], "stop")
    assert "weather" not in actor.prompt


def test_a_named_parser_overrides_the_template_and_is_what_the_model_is_told(play):
    actor = play(None, "[weather(city='Oslo')]")
    assert talk(actor, tools=TOOLS, options=ChatOptions("pythonic")).choices[0].finish_reason == "tool_calls"
    assert "[tool_name(argument='value')]" in actor.prompt


def test_histories_suit_particular_templates(play):
    single = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One at a time.') }}{% endif %}"
    talk(actor := play(template(single + CALLS["llama3_json"])), messages=past('{"city": "A"}', ""))
    assert '{"city": "A"} }\nassistant: {"name": "weather", "parameters": {} }' in actor.prompt
    talk(play(template("{{ f.name + ' ' + f.arguments }}")), messages=past({"city": "A"}))
    assert 'weather {"city": "A"}' in actor.prompt
    turns = [{"role": "developer", "content": "a"}, {"role": "assistant", "reasoning": "b", "tool_calls": []}]
    talk(
        play("{% for m in messages %}{{ m.role, m.reasoning_content or '', 'tool_calls' in m }}{% endfor %}"),
        messages=turns,
    )
    assert actor.prompt == "('system', '', False)('assistant', 'b', False)"


def tool(**function):
    return {"type": "function", "function": function}


@pytest.mark.slow
@either_way
@pytest.mark.parametrize(
    "fields, param",
    [
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [tool(name="two words")]}, "tools"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [tool(name="f", parameters={"type": "string"})]}, "tools"),
        ({"tools": [tool(name="f", parameters={"properties": []})]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool(name="absent")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
        ({"tools": TOOLS, "options": ChatOptions(enable_auto_tool_choice=False)}, "tool_choice"),
        ({"tools": TOOLS, "source": UNKNOWN}, "tool_choice"),
        ({"tools": TOOLS, "structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ({"tools": TOOLS, "messages": []}, "messages"),
        ({"tools": [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]}, "tools"),
        ({"tools": TOOLS, "routers": routes.ROUTERS}, "tools"),
        ({"messages": past('{"city": ')}, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": 3}}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "response_format"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "structured_outputs"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs"),
    ],
)
def test_refusals_name_the_field_and_reach_no_core(play, fields, param, stream):
    fields = dict(fields)
    actor = play(fields.pop("source", None))
    before = len(actor.heard)
    with pytest.raises(openai.BadRequestError) as refusal:
        talk(actor, stream, **fields)
    assert refusal.value.param == param and len(actor.heard) == before


@pytest.mark.parametrize("options", [ChatOptions("hermez"), ChatOptions(None, "qwen"), ChatOptions(None, None, True)])
def test_options_that_cannot_be_honoured_fail_at_the_start(play, options):
    with pytest.raises(ConfigError, match="parser"):
        Dialect(play(UNKNOWN).llm.tokenizer, options)


@either_way
def test_events_usage_and_token_count(play, stream):
    actor = play(QWEN3, f"<think>Hm.</think>So.{OSLO}")
    model = ChatModel(actor.llm, Dialect(actor.llm.tokenizer, ChatOptions()))
    body = ChatRequest(messages=ASK, tools=TOOLS, stream=stream, logprobs=True)

    async def run():
        chat = await model.prepare(body)
        return [event async for _, event in chat.events()], chat.usage, await model.tokenize(body)

    events, usage, prompt = asyncio.run(run())
    assert list(dict.fromkeys(map(type, events))) == [Logprobs, Reasoning, Text, CallStart, Arguments, Finish]
    assert events[-1] == Finish("tool_calls") and prompt == actor.heard[-1].prompt and usage.prompt == len(prompt)
    assert usage.completion == sum(len(event.content) for event in events if type(event) is Logprobs)
    assert body.messages == ASK == [{"role": "user", "content": "Rain?"}]


def test_closing_the_events_aborts_the_request(play):
    llm = play(None, "la " * 3000).llm

    async def run():
        chat = await ChatModel(llm, Dialect(llm.tokenizer, ChatOptions())).prepare(
            ChatRequest(messages=ASK, stream=True)
        )
        async with aclosing(chat.events()) as events:
            await anext(events)
        assert chat.generation.completions[0].finish_reason == "abort"
        await eventually(lambda: llm.stats().running == 0)

    asyncio.run(run())


@pytest.mark.parametrize(
    "source, thinking, line, ends, after",
    [
        (QWEN3, True, "Hm.</think>\n\n", "assistant:<think>\n", "</think>"),
        (QWEN3, False, "", "</think>\n\n", None),
        (template("", THINKING["deepseek_r1"]), True, "Hm.</think>", "assistant:<think>\n", "</think>"),
    ],
)
def test_a_grammar_begins_after_the_reasoning(play, source, thinking, line, ends, after):
    actor = play(source, line + '[{"name": "weather", "arguments": {}}]')
    [choice] = talk(
        actor, tools=TOOLS, tool_choice="required", chat_template_kwargs={"enable_thinking": thinking}
    ).choices
    assert gist(choice) == ("", [("weather", "{}")], "tool_calls")
    assert actor.prompt.endswith(ends) and actor.heard[-1].grammar and actor.heard[-1].grammar_after == after


def test_a_formed_answer_is_exact_or_said_to_be_missing(play):
    form = {"structured_outputs": {"choice": ["\nyes"]}}
    assert gist(talk(play(QWEN3, "Hm.</think>\nyes"), **form).choices[0]) == ("\nyes", [], "stop")
    assert gist(talk(play(QWEN3, "Hm."), **form).choices[0]) == ("", [], "length")
