"""Command lines and files of flags, as people who come from vLLM have them."""

import json
import shlex
from types import SimpleNamespace

import pytest
import typer
from serving import ROOT

from engine import EngineArgs, cli
from engine.commands.flags import ALIASES, FIXED
from engine.config import ConfigError
from engine.server.serve import ServerArgs

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def serve(monkeypatch):
    """Run `engine serve` up to where it would open its port and load the model, and return what it would use."""
    got = SimpleNamespace()

    class Listener:
        def __init__(self, host, port):
            got.address = host, port

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_TORCH_PROFILER_DIR", raising=False)
    monkeypatch.setattr("engine.server.app.listen", Listener)
    monkeypatch.setattr("engine.server.process.show_log", lambda level: None)
    monkeypatch.setattr("engine.server.serve.serve_all", lambda a, _, o: vars(got).update(args=a, options=o))

    def run(line):
        cli.app(["serve", *shlex.split(line)], standalone_mode=False)
        return SimpleNamespace(**vars(got))

    return run


def refusal(serve, line):
    with pytest.raises((ConfigError, typer.TyperException)) as caught:
        serve(line)
    return getattr(caught.value, "format_message", caught.value.__str__)()


def test_every_flag_is_documented():
    manual, commands = (ROOT / "docs/cli.md").read_text(), typer.main.get_command(cli.app).commands
    names = {param.name.replace("_", "-") for name in ("serve", "chat", "doctor") for param in commands[name].params}
    assert [name for name in {*names, *FIXED, *ALIASES} if f"`--{name}" not in manual] == []


@pytest.mark.parametrize(
    ("flags", "engine", "server"),
    [
        ("", {}, {}),
        (
            "--enable-reasoning --reasoning-parser deepseek_r1",
            {},
            {"reasoning_parser": "deepseek_r1"},
        ),
        (
            f"--rope-scaling '{json.dumps(YARN)}' --max-model-len 131072",
            {"hf_overrides": {"rope_scaling": YARN}, "max_model_len": 131072},
            {},
        ),
        (
            "--tensor-parallel-size 1 --max-model-len 32768 --enforce-eager",
            {"max_model_len": 32768, "enforce_eager": True},
            {},
        ),
        (
            "--enable-auto-tool-choice --tool-call-parser llama3_json --chat-template t.jinja",
            {"chat_template": "t.jinja"},
            {"enable_auto_tool_choice": True, "tool_call_parser": "llama3_json"},
        ),
        (
            "--dtype auto --api-key token-abc123 --trust-remote-code --served-model-name a 007 -tp 1",
            {"trust_remote_code": True},
            {"api_key": ["token-abc123"], "served_model_name": ["a", "007"]},
        ),
        (
            "--max_model_len=32k --max-num-batched-tokens 2K --gpu_memory_utilization .5 --no-enable-prefix-caching "
            "--enable-chunked-prefill --disable-log-requests --kv-cache-dtype auto --swap-space 0 --seed -3",
            {"max_model_len": 32000, "max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.5}
            | {"enable_prefix_caching": False, "seed": -3},
            {},
        ),
        ("--max-model-len -1 --kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 << 29}, {}),
        (
            """--hf-overrides '{"a": 1}' --rope-theta 1e6 --hf-overrides.rope_scaling.rope_type linear """
            "--hf-overrides.rope_scaling.factor=2",
            {"hf_overrides": {"a": 1, "rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 2}}},
            {},
        ),
        (
            """--allowed-origins '["https://a.example", "http://b.example:3000"]' --allow-credentials""",
            {},
            {"allowed_origins": ["https://a.example", "http://b.example:3000"], "allow_credentials": True},
        ),
        (
            "--api-key a=b c_d --api-key -e --disable-log-stats",
            {},
            {"api_key": ["a=b", "c_d", "-e"], "disable_log_stats": True},
        ),
    ],
)
def test_command_lines_as_model_cards_give_them(serve, flags, engine, server):
    for line in (f"org/my_model {flags}", f"{flags} --model org/my_model"):
        got = serve(line)
        assert (got.args, got.options) == (EngineArgs("org/my_model", **engine), ServerArgs(**server))
        assert got.address == ("127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-pp 4", "--pipeline-parallel-size 4 cannot be honoured. A model is split over devices in one way only."),
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", "--config-format mistral"),
        ("--block-size 32", "always 16 tokens"),
        ("--no-enable-chunked-prefill", "always on"),
        ("--enable-sleep-mode", "--enable-sleep-mode true cannot"),
        ("--allowed-local-media-path pictures", "data URL"),
        ("--max-model-len 32x", "32K"),
        ("--max-model-len 1.5", "whole number"),
        ("--max-model-len", "needs one value"),
        ("--pipeline-parallel-size", "cannot be honoured"),
        ("--config", "needs one value"),
        ("--max-model-length 9", "--max-model-len"),
        ("--dtype.x 9", "dtype"),
        ("--rope-scaling {rope_type:yarn}", "double quotes"),
        ("--enforce-eager=perhaps", "true or false"),
        ("another --served-model-name chat", "about one model"),
        ("--api-key ''", "not empty"),
        ("--allow-credentials", "--allowed-origins"),
        ("--allowed-origins https://a.example/", "no path"),
        ("--allowed-origins [*]", "JSON list"),
        ("--tool-call-parser hermez", "hermes"),
        ("--reasoning-parser qwen", "qwen3"),
        ("--max-num-queued-reqs 0", "above 0"),
        ("""--profiler-config '{"profiler": "cuda"}'""", "torch_profiler_dir"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_advice(serve, flags, advice):
    assert advice in refusal(serve, f"m {flags}")


def test_a_refusal_does_not_repeat_a_secret(serve):
    for flags in ("--hf-token hunter2", "--api-kye hunter2", "--api-key 'hunter2 '", "--apikey=hunter2"):
        assert "hunter2" not in refusal(serve, f"m {flags}")


def test_the_environment_gives_what_the_flags_do_not(serve, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "two words")
    monkeypatch.setenv("VLLM_TORCH_PROFILER_DIR", str(tmp_path / "new"))
    options = serve("m").options
    assert options.api_key == ["two words"] and options.profiler.torch_profiler_dir == str(tmp_path / "new")
    assert serve("m --api-key other").options.api_key == ["other"]
    (tmp_path / "file").touch()
    assert "cannot be written" in refusal(serve, f"m --profiler-config.torch_profiler_dir {tmp_path / 'file'}")


FILE = """\
# a comment
model: org/modèle
port: 6379
max-model-len: 4096
gpu-memory-utilization: 0.5
enable-prefix-caching: false
enforce-eager: true
tensor-parallel-size: 1
served-model-name: [3.10, no]
api-key: 0123
revision:
hf-overrides:
  rope_theta: 5.0
"""


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        ("---\n" + FILE).strip().encode(),
        FILE.replace("4096", '"4096"').replace("0.5", "'0.5'").replace("6379", '"6379"').encode(),
        FILE.replace("false", "off").replace("true", "Yes").encode(),
        FILE.replace("false", '"False"').replace("4096", "4K").encode(),
        FILE.replace("enable-prefix-caching: false", "no-enable-prefix-caching: true").encode(),
        FILE.replace("-", "_").encode(),
        FILE.replace("5.0", "50e-1").encode(),
        FILE.replace("\n  rope_theta: 5.0", """ '{"rope_theta": 5.0}'""").encode(),
        FILE.replace(" [3.10, no]", "\n- 3.10\n- no").encode(),
    ],
)
def test_a_file_of_flags_as_people_save_it(serve, tmp_path, saved):
    (path := tmp_path / "flags.yaml").write_bytes(saved)
    got = serve(f"--config {path}")
    chosen = {"gpu_memory_utilization": 0.5, "enable_prefix_caching": False, "enforce_eager": True}
    assert got.args == EngineArgs("org/modèle", max_model_len=4096, hf_overrides={"rope_theta": 5.0}, **chosen)
    assert (got.options, got.address[1]) == (ServerArgs(["3.10", "no"], ["0123"]), 6379)


def test_the_command_line_wins_over_the_file(serve, tmp_path):
    (path := tmp_path / "flags.yaml").write_bytes(FILE.encode())
    got = serve(f"other --port 1 --no-enforce-eager --config {path} --served-model-name x --max-model-len auto")
    assert (got.args.model, got.address[1], got.options.served_model_name) == ("other", 1, ["x"])
    assert (got.args.enforce_eager, got.args.max_model_len, got.args.enable_prefix_caching) == (False, None, False)


@pytest.mark.parametrize(
    ("saved", "advice"),
    [
        (b"port: 1\nprot: 2\n", "line 2: there is no flag 'prot'"),
        (b"max-num-seqs: 1\nmax_num_seqs: 2\n", "line 2: max_num_seqs was given another value"),
        (b"--port 8000\n", "a flag on each line"),
        (b"port: 1\n\thost: a\n", "line 2"),
        (b"port: [1, 2]\n", "needs one value"),
        (b"api-key:\n", "api-key"),
        (b"pipeline-parallel-size: 2\n", "one way only"),
        ("revision: é\n".encode("cp1252"), "invalid"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(serve, tmp_path, saved, advice):
    if saved:
        (tmp_path / "flags.yaml").write_bytes(saved)
    assert advice in refusal(serve, f"m --config {tmp_path / 'flags.yaml'}")
