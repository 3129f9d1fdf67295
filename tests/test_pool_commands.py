"""The commands that read a pool: what `serve` would start, `doctor`, `profile`, `plan` and `replay`."""

import json
import shlex
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from fastapi import Request
from serving import environment
from typer.testing import CliRunner

from book.tiny import tiny_checkpoint
from engine import cli
from engine.config import ConfigError
from engine.pool import control
from engine.pool.config import ModelEntry
from engine.requests import RequestError
from engine.server.app import ApiError, parse
from engine.server.serve import ServerArgs

FILE = """
server: {memory_utilization: 0.5, startup_models: [a], SERVER}
models:
- {name: a, path: PATH, max_model_len: 256}
- {name: b, path: PATH, pinned: PINNED}
devices:
- {name: cpu, memory: MEMORY}
"""


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint()


@pytest.fixture
def write(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**changes):
        text = FILE
        for mark, value in ({"server": "", "pinned": "no", "memory": 1, "path": model} | changes).items():
            text = text.replace(mark.upper(), str(value))
        (tmp_path / "pool.yaml").write_text(text)

    write()
    return write


def run(line):
    """What a command prints."""
    result = CliRunner().invoke(cli.app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


class Started(Exception):
    pass


@pytest.fixture
def started(write, monkeypatch):
    """Run a command up to where it would start its engines, and return their configuration."""

    def start_pool(config):
        raise Started(config)

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr("engine.server.app.listen", lambda host, port: nullcontext())
    monkeypatch.setattr("engine.server.process.show_log", lambda level: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(control, "warn_if_open", lambda *_: None)
    monkeypatch.setattr(control, "start_pool", start_pool)

    def started(line):
        with pytest.raises(Started) as caught:
            run(line)
        return caught.value.args[0]

    return started


def test_several_models_are_a_pool(started):
    config = started("serve A B C --max-model-len 1K --enforce-eager")
    own = {"max_model_len": 1024, "options": {"enforce_eager": True}}
    assert config.models == tuple(ModelEntry(name, id=number, **own) for number, name in enumerate("ABC"))
    assert config.server.roles(2) == ["simple"] * 2 and config.server.memory_utilization == 0.775


def test_flags_replace_the_servers_keys_and_are_defaults_for_models(started):
    assert started("start --config pool.yaml").server.memory_utilization == 0.5
    flags = "--gpu-memory-utilization 0.9 -dp 3 --kv-offloading-size 2 --device cpu --max-model-len 99"
    config = started(f"serve --config pool.yaml {flags} --profiles times --ray-address auto")
    server = config.server
    assert (server.memory_utilization, server.num_engines, server.cpu_num_slabs, server.device) == (0.9, 3, 2, "cpu")
    assert [entry.max_model_len for entry in config.models] == [256, 99]
    assert (config.profiles, config.ray_address) == ("times", "auto")


def test_the_watchdogs_flag_reaches_a_pool(started):
    assert [started(f"serve A B {flag}").watchdog_timeout for flag in ("", "--watchdog-timeout 7")] == [300, 7]


@pytest.mark.parametrize(
    ("host", "allowed"), [("127.0.0.1", True), ("::1", True), ("192.0.2.1", False), ("unknown", False)]
)
def test_without_a_key_only_this_machine_may_change_a_pool(host, allowed):
    open_to_all = SimpleNamespace(options=ServerArgs())
    app = SimpleNamespace(state=SimpleNamespace(control=open_to_all))
    request = Request({"type": "http", "app": app, "client": (host, 0), "headers": []})
    with nullcontext() if allowed else pytest.raises(ApiError, match="--api-key"):
        assert control.control_of(request) is open_to_all


@pytest.mark.parametrize("context", [0, 2**31, 10**30])
def test_a_deploy_needs_a_context_that_could_be_one(context):
    with pytest.raises(RequestError, match="max_model_len"):
        parse({"model": "a", "max_model_len": context}, control.DeployBody)


def test_the_flags_of_a_split_model_reach_a_pool(started):
    config = started("serve A B -tp 2 --distributed-executor-backend ray --ray-address auto")
    assert config.server.tensor_parallel_size == config.engine_args(config.models[0]).tensor_parallel_size == 2


@pytest.mark.parametrize(
    ("flag", "names"), [("", "a"), ("--models b a", "ba"), ("--models b,a,b", "ba"), ("--models ''", "")]
)
def test_the_models_flag_replaces_the_startup_models(started, flag, names):
    assert [entry.name for entry in started(f"serve --config pool.yaml {flag}").startup] == list(names)


def test_a_file_of_flags_can_list_models(started, tmp_path):
    (tmp_path / "flags.yaml").write_text("model: [A, B]\nseed: 3")
    assert [entry.options for entry in started("serve --config flags.yaml").models] == [{"seed": 3}] * 2


@pytest.mark.parametrize(
    ("line", "server", "advice"),
    [
        ("serve C --config pool.yaml", "", "pool.yaml lists the models"),
        ("serve A A", "", "the name 'A' twice"),
        ("serve A B --lora-modules x=y", "", "about one model"),
        ("serve A -dp 2 --lora-modules x=y", "", "needs enable_lora"),
        ("serve A B --dtype bf16", "", "bfloat16"),
        ("serve A B --distributed-executor-backend ray", "", "if `engine serve` is given --ray-address"),
        ("serve A B --distributed-executor-backend mp --ray-address auto", "", "cannot be mp"),
        ("plan --config pool.yaml", "tensor_parallel_size: 2", "one device each"),
        ("serve A B --kv-offloading-size 0.5", "", "whole number of slabs"),
        ("serve --config pool.yaml --models c", "", "--models sets server.startup_models"),
        ("serve --config pool.yaml -dp 2", "num_decode_engines: 2", "--data-parallel-size sets server.num_engines"),
        ("serve --config pool.yaml", "turn_policy: fair", "pool.yaml: turn_policy must be deadline or rounds"),
        ("serve --config pool.yaml", "kv_connector: nixl", "pool.yaml: kv_connector must be auto or"),
        ("serve --config pool.yaml", "allow_any_model: yes", "Give --api-key"),
        ("doctor --config pool.yaml", "turn_policy: fair", "pool.yaml: turn_policy must be"),
        ("plan --config pool.yaml --trace t.jsonl --rate 1", "", "--rate would do nothing"),
        ("""plan --config pool.yaml --rates '{"a": "fast"}'""", "", "must be a number"),
        ("replay t.jsonl --gpus 2", "", "--gpus would do nothing"),
        ("replay t.jsonl --simulate", "", "--config"),
    ],
)
def test_a_mistake_is_refused_before_any_engine_starts(started, write, line, server, advice):
    write(server=server)
    with pytest.raises(ConfigError) as caught:
        run(line)
    assert advice in str(caught.value)


def test_a_bad_adapter_is_refused_before_any_engine_starts(started, write):
    write(server="cpu_num_slabs: 1", pinned="no, enable_lora: yes, lora_modules: [sql=/no/such/folder]")
    with pytest.raises(ConfigError, match="pool.yaml: lora_modules of 'b': The adapter 'sql' .* no such folder"):
        run("serve --config pool.yaml --models b")


def test_the_doctor_says_what_a_pool_will_do(write):
    line = "doctor --config pool.yaml --device cpu"
    assert all(
        words in run(line) for words in ("simple on cpu. Each may take 0.50 GiB", "b: ", "no profile", "all stay")
    )
    write(server="model_cache_size_gb: 0.0001")
    assert "wait for the disk" in run(line)
    write(memory=0.001)
    with pytest.raises(ConfigError, match="pool.yaml: There is no room for 'a'"):
        run(line)
    write(path="/no/such/folder")
    with pytest.raises(ConfigError, match="pool.yaml: The model 'a': There is no folder"):
        run(line)


def test_a_profile_is_written_and_then_used(write, tmp_path):
    assert (
        run("profile --config pool.yaml --models a --device cpu --profiles times") == "Wrote times/a/cpu/profile.json\n"
    )
    said = run("doctor --config pool.yaml --device cpu --profiles times")
    assert "timings from times/a/cpu/profile.json" in said and said.count("no profile") == 1


def test_a_plan_and_a_simulated_replay(write, tmp_path):
    said = run(
        "plan --config pool.yaml --device H100 --rate 1 --seconds 5 --input-len 8 16 --output-len 4 8 --output-json out"
    )
    assert "Simulation" in said and json.loads((tmp_path / "out").read_text())["gpus"] == 1
    calls = [
        {"timestamp": at, "model": name, "input_tokens": 8, "output_tokens": 4} for at, name in enumerate(["a", 1])
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, calls)))
    assert "Requests: 2. Models: 2. Failed: 0." in run("replay trace.jsonl --simulate --config pool.yaml --device H100")
    run("plan --config pool.yaml --device H100 --trace trace.jsonl --plot plan.svg")
    assert "Simulation: 2 models" in (tmp_path / "plan.svg").read_text()


def test_help_imports_neither_torch_nor_the_server():
    code = "import sys, engine.cli; print({'torch', 'transformers', 'fastapi', 'ray'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "set()\n"
