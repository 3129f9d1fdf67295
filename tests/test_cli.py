"""The `engine` command: its refusals, and how it stops."""

import os
import signal
import socket
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from serving import ENGINE, environment, eventually, launch, serve

from book.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint()


def refusal(*words):
    """The one line with which a command fails."""
    done = subprocess.run([*ENGINE, *map(str, words)], env=environment(), capture_output=True, text=True, timeout=300)
    lines = [line for line in done.stderr.splitlines() if " INFO " not in line]
    assert done.returncode == 1 and len(lines) == 1 and lines[0].startswith("Error: "), done.stderr
    return lines[0]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["serve"], "Name a model"),
        (["srve", "m"], "serve"),
        (["serve", "m", "--max-model-length", "9"], "--max-model-len"),
        (["serve", "m", "--max-num-seqs", "many"], "--max-num-seqs"),
        (["serve", "m", "--max-num-seqs", "0"], "above 0"),
        (["serve", "m", "--dtype", "bfloat61"], "bfloat16"),
        (["serve", "m", "--hf-overrides", "[1]"], "JSON object"),
        (["serve", "m", "--port", "70000"], "65535"),
    ],
)
def test_a_bad_command_line_gets_one_line(words, advice):
    assert advice in refusal(*words)


def test_a_port_in_use_is_found_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in refusal("serve", tmp_path / "absent", "--port", taken.getsockname()[1])


@pytest.mark.slow
def test_a_missing_model_gets_one_line(tmp_path):
    assert f"There is no folder '{tmp_path / 'absent'}'" in refusal("serve", tmp_path / "absent", "--port", 0)


@pytest.mark.slow
def test_an_unsupported_architecture_gets_one_line():
    assert "GPTJForCausalLM is not supported" in refusal("serve", tiny_checkpoint("gptj"), "--port", 0)


def gone(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_a_signal_ends_both_processes_and_leaves_nothing(model, how, status):
    with TemporaryDirectory() as folder, serve(model, "--device", "cpu", TMPDIR=folder) as server:
        [child] = psutil.Process(server.process.pid).children()
        assert list(Path(folder).glob("engine-*"))
        body = {"prompt": "a", "max_tokens": 50, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            os.killpg(server.process.pid, how)  # the group that we started, as a terminal would signal it
            assert how == signal.SIGKILL or stream.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(60) == status
        eventually(lambda: gone(child))
        assert not list(Path(folder).glob("engine-*"))
        assert "Traceback" not in server.log.read_text() and "ERROR" not in server.log.read_text()


@pytest.mark.slow
def test_replies_that_outlast_the_grace_are_told_why_they_end():
    with serve(tiny_checkpoint(max_position_embeddings=2**18), "--device", "cpu") as server:
        body = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            server.process.terminate()
            last = stream.read().split(b"\n\n")[-2]
        assert last.startswith(b'data: {"error":{"message":"The engine was shut down.')
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_ctrl_c_while_loading_ends_both_processes(model):
    with launch(model, "--device", "cpu") as (parent, log):
        [child] = eventually(psutil.Process(parent.pid).children)
        eventually(lambda: child.num_threads() > 1)
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.wait(60) != 0
        eventually(lambda: gone(child))
        assert "Traceback" not in log.read_text()
