"""The examples in the README and the manual work as they are written.

Python blocks and `curl` lines are run, against servers that this file starts. `engine` commands are parsed, and
files are read. Models give way to tiny random ones wherever the example does not depend on what they say.
"""

import json
import re
import shlex
import subprocess
import threading
import tomllib
from contextlib import ExitStack, closing
from functools import cache

import pytest
import typer
import uvicorn
from serving import ROOT, eventually

from book.pictures import drawing, tiny_seer
from book.tiny import SMOL, tiny_checkpoint
from book.tuned import tiny_adapter
from engine import AsyncLLM, EngineArgs, cli, registry
from engine.pool.reading import compose, is_pool, read_pool
from engine.server.app import listen
from engine.server.serve import ServerArgs, build_app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LARGER, SEER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
SERVED = {"images.md": SEER, "embeddings.md": "sentence-transformers/all-MiniLM-L6-v2"}
TRAINED = {"structured-output.md", "tools.md", "responses.md"}  # their examples need answers that come to an end
ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8000")


@cache
def stand_ins(trained):
    llama = tiny_checkpoint(max_position_embeddings=2048)
    return {
        SMOL: SMOL if trained else llama,
        LARGER: SMOL if trained else llama,
        SEER: tiny_seer("idefics3"),
        "meta-llama/Llama-3.1-8B-Instruct": llama,
        "meta-llama/Llama-3.1-70B-Instruct": llama,
        "Qwen/Qwen3-8B": tiny_checkpoint("qwen3"),
        "/adapters/sql": tiny_adapter(llama),
    }


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page, program):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    found = [shlex.split(line, comments=True) for line in lines if re.match(rf"(\S*/)?{program} ", line)]
    return [words[1:] for words in found]


def pages_with(find, what):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page, what)], ids=lambda page: page.name)


@pytest.fixture(scope="module")
def localize(tmp_path_factory):
    """A function that points a page's example at a server of ours, which it starts if need be."""

    @cache
    def address(name, model):
        llm = stack.enter_context(closing(AsyncLLM(EngineArgs(model, device="cpu", max_model_len=256))))
        traces = {"torch_profiler_dir": str(tmp_path_factory.mktemp("traces"))}
        app = build_app(llm, ServerArgs(served_model_name=[name, model], profiler_config=traces))
        listener = stack.enter_context(listen("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        eventually(lambda: server.started)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def rewrite(page, text):
        small, served = stand_ins(page.name in TRAINED), SERVED.get(page.name, LARGER)
        for name, folder in small.items():
            text = text.replace(f'"{name}"', json.dumps(folder))
        return ADDRESS.sub(lambda _: address(served, small.get(served, served)), text)

    with ExitStack() as stack:
        yield rewrite


@pytest.mark.slow
@pages_with(blocks, "python")
def test_python_runs(page, localize, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry.ARCHITECTURES, "parts", dict(registry.ARCHITECTURES.parts))
    monkeypatch.setattr("engine.lang.global_config.default_backend", None)
    drawing("circle", "red", (64, 48)).convert("RGB").save("photo.jpg")
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(localize(page, block), page.name, "exec"), names)


@pytest.mark.slow
@pages_with(commands, "curl")
def test_curl_is_answered(page, localize):
    for words in commands(page, "curl"):
        assert any(map(ADDRESS.search, words)), "an example may ask only the server that this test starts"
        command = ["curl", "--silent", "--fail-with-body", "--noproxy", "*", *(localize(page, word) for word in words)]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout


def parse(words):
    command, (name, *rest) = typer.main.get_command(cli.app), words
    while hasattr(command := command.commands[name], "commands"):
        name, *rest = rest
    return command.make_context(name, rest).params


@pages_with(commands, "engine")
def test_commands_are_understood(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    (tmp_path / "pool.yaml").write_text(blocks(ROOT / "docs/pooling.md", "yaml")[0])
    (tmp_path / "trace.jsonl").write_text(blocks(ROOT / "docs/planning.md", "json")[-1])
    for words in commands(page, "engine"):
        assert parse(words)


@pages_with(blocks, "yaml")
def test_yaml_is_a_pool_or_flags(page, tmp_path):
    for block in blocks(page, "yaml"):
        (path := tmp_path / "example.yaml").write_text(block)
        assert read_pool(path).models if is_pool(compose(path)) else parse(["serve", "--config", str(path)])["model"]


@pages_with(blocks, "toml")
def test_entry_points_name_a_registry(page):
    groups = {each.group for each in vars(registry).values() if isinstance(each, registry.Registry)}
    for block in blocks(page, "toml"):
        assert tomllib.loads(block)["project"]["entry-points"].keys() <= groups
