"""Our own parsers, on made-up input: each gives an answer or a clear refusal.

FUZZ_EXAMPLES=3000 runs longer, from a new seed. test_tool_parsers.py has the replies that are nearly right.
"""

import json
import os
from contextlib import chdir, nullcontext, suppress
from dataclasses import fields
from unittest.mock import patch

import msgspec
import pytest
import typer
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from test_tool_parsers import chunked, feed, parsed, thought

from engine import cli
from engine.commands.flags import ALIASES, FIXED
from engine.config import ConfigError, EngineArgs
from engine.pool.config import DeviceEntry, GraphConfig, ModelEntry, ServerConfig
from engine.pool.reading import read_pool
from engine.registry import REASONING_PARSERS, TOOL_PARSERS
from engine.requests import RequestError
from engine.server.app import read_json
from engine.server.serve import ServerArgs
from engine.text import StopStrings

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=EXAMPLES or 50,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # the inputs are short, and shrinking them can take minutes
    suppress_health_check=list(HealthCheck),
)
NUMBERS = ["0", "-1", "1", "0.5", "32k", "0x", "0x10", "1e999", "NaN", "-Infinity", "9" * 400, "9" * 5000, "1_", "١"]
DEEP = ["[" * 3000 + "]" * 3000, '{"a":' * 3000 + "1" + "}" * 3000]


def soup(*words):
    return st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=10).map("".join)


OPENINGS = ['<tool_call>{"name": "f", "arguments": {"i": ', '{"name": "f", "parameters": {"i": ', "[f(i=", "", "["]
OPENINGS += ['[TOOL_CALLS]f[ARGS]{"i": ', "<function=f><parameter=any>", '<tool_call>{"arguments": {"i": ']
ENDINGS = ["}}", "}", ")]", "</parameter></function>", '}, "name": "f"}', ""]
INSIDES = [
    *NUMBERS,
    *DEEP,
    *"\"'\\{}[](),:-\0",
    '"\\ud83d"',
    "'\\N{x}'",
    "1j",
    "{1}",
    "b''",
    "...",
    "{[]: 1}",
    "f'{1}'",
]


@pytest.mark.parametrize("name", TOOL_PARSERS.parts)
@fuzz
@given(st.sampled_from(OPENINGS), st.sampled_from(INSIDES) | soup(*INSIDES[:10], *INSIDES[16:], *OPENINGS), st.data())
def test_any_reply_is_text_or_calls_and_can_be_sent(name, opening, inside, data):
    reply = opening + inside + data.draw(st.sampled_from(ENDINGS))
    text, calls, complete = whole = parsed(name, [reply])
    assert parsed(name, chunked(data, reply)) == whole and msgspec.json.encode(whole)
    assert calls or text == reply
    assert not complete or all(type(msgspec.json.decode(arguments)) is dict for _, arguments in calls)


@pytest.mark.parametrize("name", REASONING_PARSERS.parts)
@fuzz
@given(soup("<think>", "</think>", "</thi", "<", "\n", " "), st.sampled_from([None, True, False]), st.data())
def test_any_reply_is_reasoning_and_text_and_loses_only_markers_and_space(name, reply, thinking, data):
    def bare(text):
        return "".join(text.split())

    reasoning, text = thought(name, thinking, chunked(data, reply))
    assert all(event.text for event in feed(REASONING_PARSERS.get(name)(thinking), reply))
    whole = [start + bare(reasoning) + end + bare(text) for start in ("", "<think>") for end in ("", "</think>")]
    assert bare(reply) in whole


@fuzz
@given(st.text("ab🦀.*", max_size=20), st.lists(st.text("ab🦀.*", min_size=1, max_size=4), max_size=4), st.data())
def test_stop_strings_cut_where_a_plain_search_does(text, stops, data):
    watch, seen, shown = StopStrings(stops), "", ""
    for piece in chunked(data, text):
        seen, shown = seen + piece, shown + watch.push(piece)
        if places := [seen.find(stop) for stop in stops if stop in seen]:
            assert shown == seen[: min(places)] and seen.startswith(watch.found, len(shown))
            return
        assert not watch.found and shown + watch.held == seen
        assert not watch.held or any(stop.startswith(watch.held) for stop in stops)


@fuzz
@given(st.binary(max_size=20) | soup('{"a":', "}", "[", "]", ",", '"', "\\", "\\ud83d", *NUMBERS).map(str.encode))
def test_any_body_is_fields_that_can_be_sent_on_or_is_refused(raw):
    with suppress(RequestError):
        json.dumps(read_json(raw), allow_nan=False, ensure_ascii=False).encode()


# No value has a slash or a tilde, so that none names a file outside the test's folder.
WORDS = [*NUMBERS, *DEEP, "", " ", "true", "off", "null", "auto", "a", "a=b", "\0", "[", "[]", "[1]", '[["a"]]', "{}"]
WORDS += ['{"a": 1}', '{"torch_profiler_dir": "\\u0000"}', '{"torch_profiler_dir": 1}', '"\\ud83d"', "[null]", "*"]
YAML = [word for word in WORDS if word not in DEEP]  # which PyYAML takes a second to refuse
YAML += ["&x [*x]", "&y {a: *y}", "&z {<<: *z}", "{<<: 1}", "{[a]: 1}", "{a: {[b]: 1}}", "{a: 2020-13-01}"]
YAML += ["{a: !!python/name:os.getcwd ''}", "{a: !!bool x}", "{a: !!int ''}", "{a: !!timestamp x}", "{a: !!binary a}"]
YAML += ["{a: 2020-01-01}", "{2020-01-01: 1}", "{a: !!set {b}}", "!!null {}", "{a: .nan}", "|\n", "? a", "{a: =}"]


def entries(*kinds, more=()):
    keys = [*(each.name for kind in kinds for each in fields(kind)), *more, "", "<<", "[a]"]
    return st.lists(st.tuples(st.sampled_from(keys), st.sampled_from(YAML)), max_size=2).map(
        lambda pairs: "".join(f", {key}: {value}" for key, value in pairs)
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("fuzz")):
        yield folder


@pytest.fixture(scope="module")
def serve(folder):
    """`engine serve`, up to where it would open a port or look for a model."""
    command = typer.main.get_command(cli.app)

    def run(*words):
        with suppress(ConfigError, typer.TyperException):
            command.main(["serve", *words], standalone_mode=False)

    with (
        patch("engine.server.app.listen", lambda host, port: nullcontext()),
        patch("engine.server.process.show_log"),
        patch("engine.server.serve.serve_all") as served,
        patch("engine.pool.control.serve_pool"),
    ):
        run("m")
        assert served.called
        yield run


SECTIONS = {
    "server: {{nnodes: 1{}}}\nmodels: [{{name: a}}]": entries(ServerConfig),
    "server: {{cuda_graph: {{strict: no{}}}}}\nmodels: [{{name: a}}]": entries(GraphConfig),
    "models: [{{name: a{}}}]": entries(ModelEntry, EngineArgs, ServerArgs, more=["hf_overrides"] * 20),
    "models: [{{name: a}}]\ndevices: [{{name: a, memory: 1{}}}]": entries(DeviceEntry, more=["note"]),
    "{{models: [{{name: a}}]{}}}": entries(more=["server", "devices", "models"]),
}


@settings(fuzz, max_examples=3 * fuzz.max_examples)
@given(st.one_of(*(each.map(text.format).map(str.encode) for text, each in SECTIONS.items()), st.binary(max_size=20)))
def test_any_pool_file_is_a_pool_that_can_travel_or_is_refused(folder, content):
    (folder / "pool.yaml").write_bytes(content)
    with suppress(ConfigError):
        for entry in read_pool("pool.yaml").models:
            msgspec.msgpack.encode(entry)  # as it goes to an engine


NAMES = [param.name.replace("_", "-") for param in typer.main.get_command(cli.app).commands["serve"].params]
NAMES += [*FIXED, *ALIASES, "hf-overrides.a", "hf-overrides.a.b", "seed.a", "no-enforce-eager", "", "."] + [
    *ALIASES
] * 5
FLAG = st.tuples(st.sampled_from(NAMES).map("--{}".format), st.lists(st.sampled_from(WORDS), min_size=1, max_size=2))


@settings(fuzz, max_examples=2 * fuzz.max_examples)
@given(st.lists(FLAG, min_size=1, max_size=2))
@example([("--hf-overrides", DEEP[1:])])
def test_any_command_line_starts_or_is_refused(serve, flags):
    serve("m", *(word for name, values in flags for word in (name, *values) if "\0" not in word))


@settings(fuzz, max_examples=2 * fuzz.max_examples)
@given(st.lists(st.tuples(st.sampled_from(NAMES + ["hf-overrides"] * 20), st.sampled_from(YAML)), max_size=2))
def test_any_file_of_flags_starts_or_is_refused(serve, folder, lines):
    (folder / "flags.yaml").write_text("".join(f"{name}: {value}\n" for name, value in lines), encoding="utf-8")
    serve("m", "--config", "flags.yaml")
