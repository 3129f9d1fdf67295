"""An outside package adds an architecture, a tool parser, a platform and a back end, and a server uses them."""

import subprocess
import sys

import pytest
import torch
from serving import environment, serve
from transformers import AutoTokenizer

from book.tiny import greedy, oracle, tiny_checkpoint
from engine.config import ConfigError
from engine.device import Device

PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "outsider"
version = "1.0"

[project.entry-points."engine.architectures"]
SeedOssForCausalLM = "outsider:seed_oss"

[project.entry-points."engine.tool_parsers"]
bang = "outsider:Bang"

[project.entry-points."engine.platforms"]
abacus = "outsider:Abacus"

[project.entry-points."engine.ops"]
beads = "outsider:Beads"
"""
MODULE = '''
import json

from engine.device import CPU, WholePool
from engine.model.families import dense_decoder
from engine.ops.reference import TorchOps
from engine.server.tools import ToolParser


def seed_oss(kit):
    hf = kit.config.hf
    return dense_decoder(kit, hf.mlp_bias, qkv_bias=hf.attention_bias, out_bias=hf.attention_out_bias)


class Bang(ToolParser):
    """An exclamation mark calls the first tool."""

    def calls(self):
        yield from self.tape.expect("!")
        self.begin(next(iter(self.tools)))
        self.add(json.dumps({"loud": True}), last=True)

    @staticmethod
    def write(name, arguments):
        return "!"


class Abacus(CPU):
    slab_pool, ops = WholePool, "beads"

    def devices(self):
        return {"abacus:0": "cpu"}

    def memory_limit(self, device, utilization):
        return 1 << 30


class Beads(TorchOps):
    pass
'''


@pytest.mark.slow
def test_a_server_uses_an_installed_package(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    (source / "pyproject.toml").write_text(PROJECT)
    (source / "outsider.py").write_text(MODULE)
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True)

    folder, prompt = tiny_checkpoint("seed_oss"), [5, 6, 7]
    flags = ["--device", "abacus:0", "--tool-call-parser", "bang", "--num-gpu-blocks-override", 64]
    with serve(folder, *flags, PYTHONPATH=f"{environment()['PYTHONPATH']}:{site}") as server:
        ask = {"model": folder, "temperature": 0}
        reply = server.http.post("/v1/completions", json=ask | {"prompt": prompt, "max_tokens": 8}).json()
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert reply["choices"][0]["text"] == tokenizer.decode(greedy(oracle(folder), prompt, 8))

        ask |= {"messages": [{"role": "user", "content": "Now"}], "max_tokens": 1}
        ask |= {"tools": [{"type": "function", "function": {"name": "ring"}}]}
        bias = {tokenizer.convert_tokens_to_ids("!"): 100}
        reply = server.http.post("/v1/chat/completions", json=ask | {"logit_bias": bias}).json()
        [call] = reply["choices"][0]["message"]["tool_calls"]
        assert call["function"] == {"name": "ring", "arguments": '{"loud": true}'}
        log = server.log.read_text()
    assert "with Beads" in log and "has no family" not in log


@pytest.mark.parametrize("name", ["abacus:0", "cpu:1", "tpu", *["mps"] * (not torch.backends.mps.is_available())])
def test_a_device_that_is_not_here_is_refused(name):
    with pytest.raises(ConfigError, match=f"no device '{name}' here. Choose from: auto, cpu"):
        Device(name)
