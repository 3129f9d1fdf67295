"""The parsers of tool calls and reasoning: real formats, any chunking, and no text lost."""

import json
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.registry import REASONING_PARSERS, TOOL_PARSERS
from engine.server.reasoning import Reasoning
from engine.server.tools import Arguments, CallStart, Text

TYPED = {
    "s": {"type": "string"},
    "i": {"type": "integer"},
    "x": {"type": "number"},
    "b": {"type": "boolean"},
    "list": {"type": "array"},
    "ref": {"$ref": "#/$defs/point"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "code": {"enum": ["1", "2"]},
    "any": {},
    "loop": {"$ref": "#/properties/loop"},
}
TOOLS = {"f": {"properties": TYPED, "$defs": {"point": {"type": "object"}}}, "get-time": {}}
NAMES = list(TOOL_PARSERS.parts)


def feed(parser, chunks):
    return [event for chunk in chunks for event in parser.push(chunk)] + parser.push("", last=True)


def joined(events, kind):
    return "".join(event.text for event in events if type(event) is kind)


def parsed(name, chunks, parallel=True):
    """The text, each call's name and arguments, and whether every call is complete."""
    parser, calls = TOOL_PARSERS.get(name)(TOOLS, parallel), []
    for event in (events := feed(parser, chunks)):
        if type(event) is CallStart:
            calls.append([event.name, ""])
        if type(event) is Arguments:
            calls[-1][1] += event.text
        assert event.text if type(event) is Text else event.index == len(calls) - 1
    return joined(events, Text), calls, parser.begun == parser.completed


def xml(**arguments):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


F, TIME = ("f", {"i": 1}), ("get-time", {})
J, P = '{"name": "f", "arguments": {"i": 1}}', '{"name": "f", "parameters": {"i": 1}}'
GOOD = [
    ("hermes", f"Sure.\n<tool_call>\n{J}\n</tool_call>\n<tool_call>\n{J}\n</tool_call>\n", "Sure.", [F, F]),
    ("hermes", f"a <tool_call>{J}</tool_call> b ", "a b ", [F]),
    ("hermes", '<tool_call>{"arguments": {"i": 1}, "name": "f"}</tool_call>', "", [F]),
    ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"i\": 1}"}</tool_call>', "", [F]),
    ("hermes", f'<tool_call>{{"name": "get-time"}}<tool_call>{J}', "", [TIME, F]),
    ("hermes", f"<tool_call>{J[:-1]}\n</tool_call>", "", [F]),
    ("hermes", f"<tool_call><tool_call>{J}</tool_call>", "<tool_call>", [F]),
    ("llama3_json", P, "", [F]),
    ("llama3_json", f"<|python_tag|>{P}; {J}", "", [F, F]),
    ("llama3_json", f'Look. <|python_tag|>{{"type": "function", {P[1:]}', "Look.", [F]),
    ("llama3_json", f"[{P}, {P}]", "", [F, F]),
    ("mistral", f'[TOOL_CALLS] [{J}, {J[:-1]}, "id": "abcdefghi"}}]', "", [F, F]),
    ("mistral", 'Hm.[TOOL_CALLS]f[ARGS]{"i": 1}[TOOL_CALLS]get-time[ARGS]{}', "Hm.", [F, TIME]),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"i": 1}', "", [F]),
    ("mistral", '[TOOL_CALLS]f{"i": 1}', "", [F]),
    ("pythonic", "[f(i=1), get-time()]", "", [F, TIME]),
    ("pythonic", "<|python_start|>[\n  f(i = 1,),\n]<|python_end|>", "", [F]),
    ("pythonic", "[f(s='''it's), \"x''', b=true)]", "", [("f", {"s": "it's), \"x", "b": True})]),
    ("pythonic", "[f(list=(-1, None), ref={'a': [null]})]", "", [("f", {"list": [-1, None], "ref": {"a": [None]}})]),
    ("qwen3_coder", f"Sure.\n\n{xml(i=1)}\n{xml(i=1)}", "Sure.", [F, F]),
    ("qwen3_coder", "<function=get-time>\n</function>", "", [TIME]),
    ("qwen3_coder", "<function=f><parameter=i>1\n<parameter=s>\na\n</function>", "", [("f", {"i": 1, "s": "a"})]),
    ("qwen3_coder", xml(s="\n  007\n", x=2, b=True), "", [("f", {"s": "\n  007\n", "x": 2, "b": True})]),
    ("qwen3_coder", xml(s="", maybe=12, code=1, new=3), "", [("f", {"s": "", "maybe": "12", "code": "1", "new": "3"})]),
    ("qwen3_coder", xml(maybe=None, either=5, i="ten"), "", [("f", {"maybe": None, "either": 5, "i": "ten"})]),
    ("qwen3_coder", xml(ref={"a": 1}, any=[1], loop=2), "", [("f", {"ref": {"a": 1}, "any": [1], "loop": 2})]),
]


@pytest.mark.parametrize("name, reply, text, calls", GOOD)
def test_calls_are_recovered(name, reply, text, calls):
    said, found, complete = parsed(name, [reply])
    assert (said, [(tool, json.loads(arguments)) for tool, arguments in found], complete) == (text, calls, True)
    assert parsed(name, reply) == (said, found, True)


@pytest.mark.parametrize("name, reply", [case[:2] for case in GOOD])
def test_a_reply_cut_anywhere_is_text_or_a_call_that_says_whether_it_is_complete(name, reply):
    for end in range(len(reply)):
        text, calls, complete = parsed(name, [reply[:end]])
        assert calls or text == reply[:end]
        assert all(type(json.loads(arguments)) is dict for _, arguments in (calls if complete else calls[:-1]))
        assert parsed(name, reply[:end]) == (text, calls, complete)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "reply",
    [
        "",
        " \n",
        " a < b \n",
        "Use <tool_call> or [TOOL_CALLS] or <|python_tag|> or <function=. ",
        '<tool_call>{"name": "absent", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": 1, "arguments": {}}</tool_call>',
        '<tool_call>{"arguments": {"i": }, "name": "f"}</tool_call>',
        '{"name": "f"}',
        '{"name": "f", "age": 3}',
        "[1, 2]",
        "[f(1)]",
        "[f(i=open('x'))]",
        "[f(i={1})]",
        "[f(s='\\ud83d')]",
        "[f(i=" + "[" * 5000 + "]" * 5000 + ")]",
        "[f](a link)",
        "<|python_tag|>print(1)",
    ],
    ids=lambda reply: reply[:40],
)
def test_what_is_not_a_call_stays_text(name, reply):
    assert parsed(name, [reply]) == parsed(name, reply) == (reply, [], True)


def test_a_call_that_goes_wrong_once_announced_is_incomplete_and_keeps_its_text():
    reply = '<tool_call>{"name": "f", "arguments": {"i": one}}</tool_call>'
    assert parsed("hermes", [reply]) == ("}</tool_call>", [["f", '{"i": one}']], False)
    assert parsed("pythonic", ["[f(i=1, s=two)]"]) == (", s=two)]", [["f", '{"i": 1']], False)


@pytest.mark.parametrize("name", NAMES)
def test_a_second_call_stays_text_if_only_one_is_allowed(name):
    call = TOOL_PARSERS.get(name).write(*F)
    assert parsed(name, [call + call], parallel=False) == (call, [["f", '{"i": 1}']], True)


@pytest.mark.parametrize("name", NAMES)
def test_arguments_are_streamed(name):
    parser = TOOL_PARSERS.get(name)(TOOLS)
    reply = parser.write("f", {"i": 1, "s": "early LATE"})
    sent = joined(parser.push(reply[: reply.index(" LATE")]), Arguments)
    assert sent == ('{"i": 1' if name == "pythonic" else '{"i": 1, "s": "early')


def chunked(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


STRINGS = st.text(st.sampled_from("\"'\\{}[](),<>\n é🦀a") | st.characters(codec="utf-8"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=5,
)
ARGUMENTS = st.fixed_dictionaries({}, optional={"s": STRINGS, "b": st.booleans(), "list": st.lists(VALUES, max_size=3)})
repeatable = settings(deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("name", NAMES)
@repeatable
@given(calls=st.lists(ARGUMENTS, min_size=1, max_size=2), data=st.data())
def test_what_a_parser_writes_it_reads(name, calls, data):
    reply = "\n".join(TOOL_PARSERS.get(name).write("f", arguments) for arguments in calls)
    text, found, complete = parsed(name, chunked(data, reply))
    assert (text, [json.loads(arguments) for _, arguments in found], complete) == ("", calls, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@settings(repeatable, max_examples=300)
@given(data=st.data())
def test_damaged_replies_parse_the_same_in_any_chunks(name, data):
    replies = st.sampled_from([case[1] for case in GOOD if case[0] == name])
    pieces = chunked(data, data.draw(replies) + data.draw(replies))
    for _ in range(data.draw(st.integers(0, 3))):
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(st.sampled_from(pieces) | STRINGS)
    reply = "".join(pieces)
    text, calls, complete = whole = parsed(name, [reply])
    assert parsed(name, chunked(data, reply)) == parsed(name, reply) == whole
    assert calls or text == reply
    assert not complete or all(type(json.loads(arguments)) is dict for _, arguments in calls)


def thought(name, thinking, chunks):
    events = feed(REASONING_PARSERS.get(name)(thinking), chunks)
    return joined(events, Reasoning), joined(events, Text)


@pytest.mark.parametrize(
    "name, thinking, reply, expected",
    [
        ("qwen3", None, "<think>\nHm.\n</think>\n\n  Yes.", ("Hm.", "  Yes.")),
        ("qwen3", None, "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        ("qwen3", None, " Say <think> or </think>", ("", " Say <think> or </think>")),
        ("qwen3", None, "<think>Hm </thi", ("Hm </thi", "")),
        ("qwen3", None, "<thi", ("", "<thi")),
        ("qwen3", True, "Hm.</think>a</think>b", ("Hm.", "a</think>b")),
        ("deepseek_r1", None, "Hm.\n</think>Yes.", ("Hm.", "Yes.")),
        ("deepseek_r1", True, "<think>\nHm.</think>Yes.", ("Hm.", "Yes.")),
        ("deepseek_r1", False, "Yes.", ("", "Yes.")),
    ],
)
def test_reasoning_is_parted_from_text(name, thinking, reply, expected):
    assert thought(name, thinking, [reply]) == thought(name, thinking, reply) == expected


@pytest.mark.parametrize("name", REASONING_PARSERS.parts)
@repeatable
@given(
    words=st.lists(st.sampled_from(["<think>", "</think>", "</", "<", "think", "\n", " ", "7"])),
    thinking=st.sampled_from([None, True, False]),
    data=st.data(),
)
def test_reasoning_is_the_same_in_any_chunks(name, words, thinking, data):
    reply = "".join(words)
    assert thought(name, thinking, chunked(data, reply)) == (whole := thought(name, thinking, [reply]))
    assert "".join(whole).count("7") == reply.count("7")


@pytest.mark.parametrize("opening", ["", "a"])
@pytest.mark.parametrize("name", [*NAMES, "deepseek_r1"])
def test_text_that_is_held_back_is_not_copied_at_each_token(name, opening):
    parser = TOOL_PARSERS.get(name)(TOOLS) if name in NAMES else REASONING_PARSERS.get(name)()
    parser.push(opening)
    tracemalloc.start()
    try:
        for _ in range(100):
            assert parser.push(" " * 1000) == []
        tracemalloc.reset_peak()
        parser.push(" ")
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - now < 50_000 < len(parser.tape.text)
