"""The pool file: its defaults, its rules, and the ways in which people save it."""

import pickle
from dataclasses import asdict, fields

import msgspec
import pytest
import yaml

from engine.config import ConfigError, EngineArgs
from engine.pool.config import SHARED, DeviceEntry, GraphConfig, ModelEntry, PoolConfig, ServerConfig
from engine.pool.reading import read_pool
from engine.server.serve import ServerArgs

GIB = 2**30
FULL = """\
server:
  cpu_num_slabs: 6
  cpu_slab_size_bytes: 536870912
  memory_utilization: 0.5
  worker_num_cpus: 2
  nnodes: 3
  num_engines: 0
  num_prefill_engines: 2
  num_decode_engines: 3
  tensor_parallel_size: 1
  model_cache_size_gb: 40
  dummy_weights: true
  decode_work_stealing: true
  decode_work_stealing_min_batch_gap: 4
  model_placement_policy: round-robin
  request_routing_policy: round-robin
  startup_models: [org/modèle]
  cuda_graph:
    mode: 'off'
    archive_dir: /srv/graphs
    batch_sizes: [4, 2, 4]
    seq_len_buckets: [512]
    strict: false
    base_address: '0x500000000000'
    region_size_bytes: 68719476736
    scratch_size_bytes: 1073741824
models:
  - name: org/modèle
    path: /srv/one
    params: 1.5
    profile: org/one
    max_model_len: 4096
    id: 7
    tool_parser: hermes
  - name: '3.10'
    id: 0
devices:
  - name: H100
    memory: 79
    bandwidth: 50
    profile: H100-SXM
    rack: 12
"""
MEANT = PoolConfig(
    ServerConfig(
        *(6, GIB // 2, 0.5, 2, 3, 2, 3, 0, 1, 40, True, True, 4, "round-robin", "round-robin", ("org/modèle",)),
        GraphConfig("off", "/srv/graphs", (2, 4), (512,), False, 5 << 44, 64 * GIB, GIB),
    ),
    (ModelEntry("org/modèle", "/srv/one", 1.5, "org/one", 4096, 7, "hermes"), ModelEntry("3.10", id=0)),
    (DeviceEntry("H100", 79, 50, "H100-SXM", {"rack": 12}),),
)


@pytest.fixture
def read(tmp_path):
    def read(saved):
        (path := tmp_path / "pool.yaml").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
        return read_pool(path)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        FULL,
        FULL.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL.encode("utf-16"),
        "---\n# our pool\n" + FULL.replace("\n", "  # why\n\n").rstrip(),
        FULL.replace("'", ""),  # a bare off, a bare 3.10 and bare hex
        FULL.replace(": 4096", ': "4096"').replace(": 0.5", ": '5e-1'").replace(": true", ': "True"'),
        FULL.replace(": true", ": yes").replace(": false", ": Off").replace("4096", "4K").replace("687194", "68_719_4"),
        FULL.replace("max_model_len", "max-model-len").replace("[org/modèle]", "org/modèle"),
        FULL.replace("  nnodes: 3\n", "  nnodes: 3\n  nnodes: '3'\n").replace("id: 0\n", "id: 0\n    path:\n"),
        yaml.safe_dump(yaml.safe_load(FULL.replace("'off'", "off"))),  # mode: false
        msgspec.json.encode(yaml.safe_load(FULL)),
    ],
    ids=range(11),
)
def test_every_key_is_read_however_the_file_was_saved(read, saved):
    assert read(saved) == MEANT


def test_the_defaults(read):
    config = read("server:\nmodels:\n- name: org/a\n- name: b\n")
    graphs = {
        "mode": "off",
        "archive_dir": "",
        "batch_sizes": (1, 2, 4, 8),
        "seq_len_buckets": (128, 256, 512, 1024, 2048),
    }
    graphs |= {"strict": True, "base_address": 0x400000000000, "region_size_bytes": 274877906944}
    expected = {
        "cpu_num_slabs": 128,
        "cpu_slab_size_bytes": 1073741824,
        "memory_utilization": 0.775,
        "worker_num_cpus": 16,
    }
    expected |= {"nnodes": 1, "model_cache_size_gb": 0, "dummy_weights": False, "decode_work_stealing": False}
    expected |= {
        "decode_work_stealing_min_batch_gap": 2,
        "model_placement_policy": "least-loaded",
        "startup_models": None,
    }
    expected |= {
        "request_routing_policy": "least-outstanding",
        "cuda_graph": graphs | {"scratch_size_bytes": 4294967296},
    }
    assert {key: asdict(config.server)[key] for key in expected} == expected
    first, second = config.startup
    assert (first.id, second.id, first.checkpoint, first.profile_name) == (0, 1, "org/a", "a")
    assert (first.ttft, first.tbt, first.pinned, first.idle_timeout, config.devices) == (10, 0.1, False, None, ())


@pytest.mark.parametrize(
    ("counts", "roles"),
    [
        ("", "sss"),
        ("num_engines: 2", "ss"),
        ("num_engines: 1, num_prefill_engines: 0, num_decode_engines: 0", "s"),
        ("num_engines: 0", "pd"),
        ("num_prefill_engines: 2", "ppd"),
    ],
)
def test_the_counts_choose_the_mode(read, counts, roles):
    assert "".join(role[0] for role in read(f"server: {{{counts}}}\nmodels: [name: a]").server.roles(3)) == roles


def test_no_startup_models_is_not_all_of_them(read):
    assert read("server: {startup_models: []}\nmodels: [name: a]").startup == []
    assert len(read("server: {startup_models: null}\nmodels: [name: a]").startup) == 1


def test_only_the_default_host_cache_is_held_within_the_machine():
    assert [ServerConfig(cpu_num_slabs=slabs).host_slabs(64 * GIB) for slabs in (128, 100, 0)] == [16, 100, 0]


def test_the_most_exact_device_is_chosen():
    config = PoolConfig(models=(ModelEntry("a"),), devices=(DeviceEntry("A100", 80), DeviceEntry("A100_40GB", 39)))
    assert [config.device(name).memory for name in ("NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe")] == [39, 80]
    assert config.device("NVIDIA A10") is None


def test_models_can_be_merged_from_an_anchor(read):
    first, second = read("models:\n- &a {name: a, path: p, tbt: 1, seed: 1}\n- {<<: *a, name: b, seed: 2}").models
    assert second == ModelEntry("b", "p", id=1, tbt=1, options={"seed": 2}) and first.options == {"seed": 1}


@pytest.mark.parametrize("made", [EngineArgs("a"), ServerArgs()], ids=["engine", "server"])
def test_each_option_of_a_single_server_is_a_models_own_or_refused(read, made):
    for option in fields(made):
        value = getattr(made, option.name)
        value = 16 if value is None and option.type == int | None else value
        needs = {"enable_lora": True} if option.name == "max_cpu_loras" else {}
        text = yaml.safe_dump(
            {"models": [{"name": "a", option.name: "x" if option.name in SHARED else value, **needs}]}
        )
        if option.name in SHARED:
            with pytest.raises(ConfigError, match=f"{option.name} cannot be set for one model"):
                read(text)
        else:
            [entry] = read(text).models
            assert ({"max_model_len": entry.max_model_len} | entry.options | entry.serving).get(option.name) == value


def test_a_models_options_reach_its_engine(read):
    config = read(
        "server: {memory_utilization: 0.25, dummy_weights: on, device: cpu}\n"
        "models: [{name: a, path: p, max_model_len: 1k, enforce-eager: yes, hf_overrides: {rms_norm_eps: 1e-5}}]"
    )
    shared = {"device": "cpu", "gpu_memory_utilization": 0.25, "load_format": "dummy"}
    own = {"max_model_len": 1000, "enforce_eager": True, "hf_overrides": {"rms_norm_eps": 1e-5}}
    assert config.engine_args(config.models[0]) == EngineArgs("p", **shared, **own)


def test_it_travels_between_processes():
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(MEANT), type=PoolConfig) == MEANT
    assert pickle.loads(pickle.dumps(MEANT)) == MEANT


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("cpu_num_slabs: 6", "cpu_num_slab: 6", "server has no key 'cpu_num_slab'. Did you mean 'cpu_num_slabs'?"),
        ("cpu_num_slabs: 6", "cpu_num_slabs: -1", "cpu_num_slabs must be 0 or more"),
        ("cpu_num_slabs: 6", "cpu_num_slabs: 1.5", "cpu_num_slabs must be a whole number"),
        ("cpu_num_slabs: 6", "cpu_num_slabs: [6]", "cpu_num_slabs must be a whole number"),
        ("cpu_num_slabs: 6", "port: 8000", "port is not read from this file. Give it to `engine serve`"),
        ("cpu_num_slabs: 6", "dtype: half", "Put it under an entry of models"),
        ("cpu_num_slabs: 6", "device: gpu", "device must be auto, cpu"),
        ("utilization: 0.5", "utilization: 77.5", "memory_utilization must be a share"),
        ("utilization: 0.5", "utilization: 0,5", "memory_utilization must be a number"),
        ("utilization: 0.5", "utilization: nan", "memory_utilization must be a number"),
        ("nnodes: 3", "nnodes: 0", "nnodes must be above 0"),
        ("num_decode_engines: 3", "num_decode_engines: 0", "num_decode_engines must be 1 or more in P/D mode"),
        ("tensor_parallel_size: 1", "tensor_parallel_size: 0", "tensor_parallel_size must be above 0"),
        ("dummy_weights: true", "dummy_weights: maybe", "dummy_weights must be true or false"),
        ("dummy_weights: true", "nnodes: 2", "nnodes was given another value above"),
        ("gap: 4", "gap: 1", "min_batch_gap must be 2 or more"),
        ("placement_policy: round-robin", "placement_policy: random", "least-loaded or round-robin"),
        ("routing_policy: round-robin", "routing_policy: random", "prefix-aware"),
        ("[org/modèle]", "[org/model]", "Did you mean 'org/modèle'?"),
        ("mode: 'off'", "mode: on", "mode must be off, save or load"),
        ("[4, 2, 4]", "[]", "batch_sizes must be a list of one size or more"),
        ("[512]", "[0]", "seq_len_buckets must be a list of numbers above 0"),
        ("0x500000000000", "0x500000001000", "base_address must be a multiple of 2097152"),
        ("68719476736", "0", "region_size_bytes must be a multiple"),
        ("1073741824", "68719476736", "scratch_size_bytes must be less than region_size_bytes"),
        ("strict: false", "strikt: false", "Did you mean 'strict'?"),
        ("params: 1.5", "params: 7B", "params must be a number"),
        ("params: 1.5", "tbt: 0", "tbt must be above 0"),
        ("params: 1.5", "nnodes: 2", "Put it under server"),
        ("params: 1.5", "max_num_seq: 2", "Did you mean 'max_num_seqs'?"),
        ("params: 1.5", "max_num_seqs: 0", "max_num_seqs must be a whole number above 0"),
        ("params: 1.5", "scheduling_policy: fifo", "scheduling_policy must be"),
        ("params: 1.5", "reasoning_parser: qwen", "reasoning_parser is refused"),
        ("params: 1.5", "hf_overrides: {a: !nothing 1}", "hf_overrides cannot be read"),
        ("params: 1.5", "device: cuda:1", "device cannot be set for one model"),
        ("tool_parser: hermes", "tool_parser: hermez", "Did you mean 'hermes'?"),
        ("name: '3.10'", "path: p", "models has no name"),
        ("memory: 79", "memory: 0", "memory must be above 0"),
        ("name: H100", "model: H100", "devices has no name"),
        ("devices:", "gpus:", "no key 'gpus'"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(read, old, new, advice):
    line = FULL[: FULL.index(old)].count("\n") + 1 + old.endswith(":")  # a section is blamed where it begins
    with pytest.raises(ConfigError) as caught:
        read(FULL.replace(old, new))
    assert f"pool.yaml, line {line}: " in str(caught.value) and advice in str(caught.value)


@pytest.mark.parametrize(
    ("saved", "advice"),
    [
        (FULL.replace("num_engines: 0", "num_engines: 1"), "num_prefill_engines must be 0 or left out"),
        (FULL.replace("'off'", "save").replace("/srv/graphs", ""), "archive_dir must be a folder in save mode"),
        (FULL.replace("    id: 0\n", ""), "Give one to all, or to none"),
        (FULL.replace("id: 0", "id: 7"), "the id 7 twice"),
        (FULL.replace("id: 7", "id: 7\n    served_model_name: 3.10"), "the name '3.10' twice"),
        (FULL.replace("id: 7", "id: 7\n    tool_call_parser: mistral"), "the same option"),
        (FULL.replace("id: 7", "id: 7\n    pinned: yes\n    idle_timeout: 5"), "Keep one of the two"),
        (FULL.replace("    memory: 79\n", ""), "devices has no memory"),
        (FULL.replace("  ", "\t"), "replace the tabs"),
        (FULL.encode("cp1252"), "invalid"),
        (FULL + "models: []", "models was given another value"),
        ("models:\n- org/a", "`key: value` lines"),
        ("models: &all\n- &one {<<: *one}", "used inside itself"),
        ("server: {}", "models is empty"),
        ("# nothing yet", "is empty"),
    ],
    ids=range(15),
)
def test_a_file_that_cannot_be_meant_is_refused(read, saved, advice):
    with pytest.raises(ConfigError) as caught:
        read(saved)
    assert "pool.yaml" in str(caught.value) and advice in str(caught.value)


def test_a_no_break_space_is_named(tmp_path):
    (path := tmp_path / "pool.yaml").write_text("models:\n- name:\xa0a\n  path: b\n", encoding="utf-8")
    with pytest.raises(ConfigError, match="no-break spaces"):
        read_pool(path)
