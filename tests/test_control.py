"""A pool behind `engine serve --config`: each API for each model, the control routes and commands, and the page."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml
from browser import CHROMIUM, Tab, chromium
from prometheus_client.parser import text_string_to_metric_families
from serving import events, eventually, serve
from typer.testing import CliRunner

from book.tiny import greedy, oracle, tiny_checkpoint
from book.tuned import peft_oracle, tiny_adapter
from book.vectors import tiny_embedder
from engine import LLM, cli
from engine.config import ConfigError

pytestmark = pytest.mark.slow
KEY, PROMPT = "sesame", [40, 41, 42, 43]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    llama, qwen = tiny_checkpoint("llama", 1, max_position_embeddings=32_768), tiny_checkpoint("qwen3", 2)
    empty = tmp_path_factory.mktemp("pool") / "empty"
    shutil.copytree(qwen, empty, ignore=shutil.ignore_patterns("*.safetensors"))
    return {"a": llama, "b": qwen, "empty": str(empty), "adapter": tiny_adapter(qwen), "bert": tiny_embedder("bert")}


@pytest.fixture(scope="module")
def server(paths, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    models = [
        {"name": "a", "path": paths["a"], "served_model_name": ["alias"], "ttft": 1e6, "max_num_queued_reqs": 3},
        {
            "name": "b",
            "path": paths["b"],
            "tool_parser": "llama3_json",
            "ttft": 1e-9,
            "tbt": 1e-9,
            "max_model_len": 600,
        },
        {"name": "later", "path": paths["b"], "enable_auto_tool_choice": False},
        {"name": "tuned", "path": paths["b"], "enable_lora": True, "lora_modules": [f"sql={paths['adapter']}"]},
        {"name": "mistuned", "path": paths["b"], "enable_lora": True, "lora_modules": [f"x={paths['empty']}"]},
        {"name": "bert", "path": paths["bert"]},
        {"name": "judge", "path": tiny_embedder("bert", "AutoModelForSequenceClassification")},
        {"name": "empty", "path": paths["empty"]},
        {"name": "huge", "path": paths["b"], "load_format": "dummy", "hf_overrides": {"intermediate_size": 2**20}},
    ]
    settings = {"allow_any_model": True, "startup_models": ["huge"], "cpu_slab_size_bytes": 2**20}
    pool = {"server": settings, "models": models, "devices": [{"name": "cpu", "memory": 0.25}]}
    (folder / "pool.yaml").write_text(yaml.safe_dump(pool))
    flags = ["--models", "a,b", "--device", "cpu", "--api-key", KEY, "--max-num-seqs", 4, "--max-logprobs", 2]
    with serve("--config=" + str(folder / "pool.yaml"), *flags, VLLM_TORCH_PROFILER_DIR=str(folder)) as server:
        server.http.headers["x-api-key"], server.folder = KEY, folder
        yield server


def complete(server, model, **more):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body | more)


def listed(server):
    return {card["id"]: card["max_model_len"] for card in server.http.get("/v1/models").json()["data"]}


def control(server, verb, model, **more):
    return server.http.post(f"/v1/models/{verb}", json={"model": model, **more})


def command(server, *words):
    return CliRunner().invoke(cli.app, [*words, "--url", f"{server.url}/v1", "--api-key", KEY])


def generate(server, **more):
    sampling = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    return server.http.post("/generate", json={"input_ids": PROMPT, "sampling_params": sampling, **more})


def test_only_deployed_models_are_listed(server):
    assert listed(server) == {"a": 32_768, "alias": 32_768, "b": 600}
    assert [complete(server, name).status_code for name in ("alias", "later", "c")] == [200, 503, 404]


@pytest.mark.parametrize("model", ["a", "b"])
def test_every_api_reaches_the_model_that_it_names(server, paths, model):
    tokens = greedy(oracle(paths[model]), PROMPT, 6)
    assert generate(server, model=model).json()["output_ids"] == tokens
    text = server.http.post("/detokenize", json={"model": model, "tokens": tokens}).json()["prompt"]
    assert "".join(event["choices"][0]["text"] for event in events(complete(server, model, stream=True))) == text
    common = {"model": model, "temperature": 0}
    chat = server.http.post("/v1/chat/completions", json=common | {"messages": HELLO, "max_tokens": 6}).json()
    said = server.http.post("/v1/messages", json=common | {"messages": HELLO, "max_tokens": 6}).json()
    response = server.http.post("/v1/responses", json=common | {"input": "Hello", "max_output_tokens": 6}).json()
    answers = chat["choices"][0]["message"]["content"], said["content"][0]["text"]
    assert set(answers) == {response["output"][0]["content"][0]["text"]}
    assert chat["model"] == said["model"] == response["model"] == model
    assert server.http.get("/model_info", params={"model": model}).json()["model_path"] == paths[model]
    choice = complete(server, model, structured_outputs={"choice": ["yes", "no"]}, ignore_eos=False)
    assert choice.json()["choices"][0]["text"] in ("yes", "no")


def test_each_model_has_its_own_tool_parser(server):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    prompts = {
        model: server.http.post("/tokenize", json={"model": model, "messages": HELLO, "tools": [tool]}).json()["tokens"]
        for model in "ab"
    }
    told = [server.http.post("/detokenize", json={"tokens": each}).json()["prompt"] for each in prompts.values()]
    assert ["<tool_call>" in text for text in told] == [True, False]
    assert control(server, "deploy", "later").status_code == 200
    body = {"messages": HELLO, "tools": [tool], "max_tokens": 2}
    replies = [server.http.post("/v1/chat/completions", json=body | {"model": name}) for name in ("b", "later")]
    control(server, "undeploy", "later")
    assert [reply.status_code for reply in replies] == [200, 400]


def test_an_adapter_comes_and_goes_with_its_model(server, paths):
    assert control(server, "deploy", "tuned").status_code == 200
    expected = [greedy(each, PROMPT, 6) for each in (oracle(paths["b"]), peft_oracle(paths["b"], paths["adapter"]))]
    assert [generate(server, model=name).json()["output_ids"] for name in ("tuned", "sql")] == expected
    assert "sql" in listed(server) and expected[0] != expected[1]
    control(server, "undeploy", "tuned")
    assert "sql" not in listed(server) and generate(server, model="sql").status_code == 503


def test_an_embedding_model_shares_the_pool(server, paths):
    assert [control(server, "deploy", name).status_code for name in ("bert", "judge")] == [200, 200]
    reply = server.http.post("/v1/embeddings", json={"model": "bert", "input": PROMPT})
    ranked = server.http.post("/v1/rerank", json={"model": "judge", "query": "cat", "documents": ["a b c", "cat"]})
    page = server.http.get("/snapshot", params={"model": "bert"})
    control(server, "undeploy", "bert"), control(server, "undeploy", "judge")
    with LLM(paths["bert"], device="cpu") as alone:
        [expected] = alone.embed({"prompt_token_ids": PROMPT})
    assert reply.json()["data"][0]["embedding"] == pytest.approx(expected.outputs.embedding, abs=1e-5)
    assert sorted(result["index"] for result in ranked.json()["results"]) == [0, 1] and page.status_code == 200


def test_a_session_stays_with_its_model(server, paths):
    session = server.http.post("/open_session", json={"model": "b"}).json()
    first = generate(server, session_params={"id": session}).json()
    turn = {"id": session, "rid": first["meta_info"]["id"]}
    assert generate(server, model="a", session_params=turn).status_code == 400
    expected = greedy(oracle(paths["b"]), PROMPT + first["output_ids"] + PROMPT, 6)
    assert generate(server, session_params=turn).json()["output_ids"] == expected


def test_flushing_reaches_one_model_or_all(server):
    def cached():
        replies = [complete(server, model, prompt=[77] * 40).json() for model in "ab"]
        return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    cached()
    server.http.post("/flush_cache", params={"model": "b"})
    assert cached() == [32, 0]
    server.http.post("/flush_cache")
    assert cached() == [0, 0]


def test_a_full_queue_refuses_only_its_own_model(server):
    def in_flight():
        return server.http.get("/v1/aegaeon/metrics").json()["models"]["a"]["in_flight"]

    endless = {"max_new_tokens": 30_000, "ignore_eos": True, "n": 3}
    with ThreadPoolExecutor() as threads:
        flood = threads.submit(generate, server, model="alias", rid="flood", sampling_params=endless)
        eventually(lambda: server.http.get("/v1/aegaeon/runtime").json()["models"][0]["requests"] == 3)
        statuses = [complete(server, model).status_code for model in "ab"]
        server.http.post("/abort_request", json={"rid": "flood"})
        assert {answer["meta_info"]["finish_reason"]["type"] for answer in flood.result().json()} == {"abort"}
    assert statuses == [429, 200]
    eventually(lambda: in_flight() == 0)


def test_metrics_are_kept_by_model_against_its_own_deadlines(server):
    def counters():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(each.name, each.labels.get("model_name")): each.value for f in families for each in f.samples}

    before = counters()
    complete(server, "alias", max_tokens=5), complete(server, "b", max_tokens=7)
    after, names = counters(), ("vllm:generation_tokens_total", "vllm:generation_tokens_on_time_total")
    assert [after[name, model] - before[name, model] for model in "ab" for name in names] == [5, 5, 7, 0]
    judged = server.http.get("/v1/aegaeon/metrics").json()
    assert [judged["models"][model]["attainment"] for model in "ab"] == [1, 0] and 0 < judged["attainment"] < 1
    turns = [event for event in server.http.get("/v1/aegaeon/events").json()["events"] if event["kind"] == "turn"]
    assert {"a", "b"} <= {event["model"] for event in turns}


def test_a_trace_of_requests_can_be_replayed(server, tmp_path):
    calls = [{"timestamp": 0, "model": name, "input_tokens": 8, "output_tokens": 4} for name in "ab"]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, calls)))
    assert (
        "Measured: 50.0%" in command(server, "replay", str(trace), "--config", str(server.folder / "pool.yaml")).output
    )


def test_a_trace_can_be_recorded(server):
    assert server.http.post("/start_profile", params={"model": "b"}).status_code == 200
    complete(server, "b")
    assert (server.folder / server.http.post("/stop_profile", params={"model": "b"}).json()["trace"]).stat().st_size


def test_the_commands_deploy_and_undeploy(server):
    for _ in range(2):
        assert command(server, "deploy", "later").output == "later is ready.\n"
        assert "later" in listed(server)
        assert complete(server, "later").json()["choices"] == complete(server, "b").json()["choices"]
        assert command(server, "undeploy", "later").exit_code == 0
        assert "later" not in listed(server) and complete(server, "later").status_code == 503
    error = command(server, "undeploy", "latr").exception
    assert isinstance(error, ConfigError) and "Did you mean 'later'?" in str(error)


@pytest.mark.parametrize(
    ("model", "more", "status", "advice"),
    [
        ("huge", {}, 507, "no room"),
        ("empty", {}, 400, "safetensors"),
        ("mistuned", {}, 400, "adapter_config.json"),
        ("a", {"max_model_len": 64}, 409, "another max_model_len"),
        ("later", {"node_ids": ["node_0"]}, 400, "node_ids"),
        ("later", {"replica_count": 2}, 400, "replica_count"),
        ("new", {"tool_parser": "hermez"}, 400, "hermes"),
        ("new", {"max_model_len": 0}, 400, ">= 1 - at `$.max_model_len`"),
    ],
)
def test_a_failed_deploy_leaves_the_rest_as_it_was(server, model, more, status, advice):
    before = listed(server), complete(server, "a").json()["choices"]
    reply = control(server, "deploy", model, **more)
    assert reply.status_code == status and advice in reply.json()["error"]["message"]
    assert (listed(server), complete(server, "a").json()["choices"]) == before
    assert server.http.get("/health").status_code == 200


def test_a_model_that_the_file_does_not_name_takes_the_flags(server, paths):
    assert control(server, "deploy", "own", model_path=paths["empty"]).status_code == 400
    assert complete(server, "own").status_code == 404
    assert command(server, "deploy", "own", "--path", paths["a"], "--max-model-len", "1K").exit_code == 0
    assert listed(server)["own"] == 1024
    assert [complete(server, "own", logprobs=count).status_code for count in (2, 3)] == [200, 400]
    assert control(server, "undeploy", "own").status_code == 200


def test_the_control_routes_take_the_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        posts = [stranger.post(f"/v1/models/{verb}", json={"model": "b"}) for verb in ("deploy", "undeploy")]
        gets = [stranger.get(f"/v1/aegaeon/{what}") for what in ("runtime", "events", "metrics")]
    assert {reply.status_code for reply in posts + gets} == {401} and "b" in listed(server)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_the_page_shows_the_lanes_and_asks_the_chosen_model(server):
    with chromium() as process:
        tab = Tab(process)
        tab.resize(1280, 800)
        tab.open(server.url)
        tab.until("!document.getElementById('unlock').hidden")
        tab.enter("key", KEY)
        tab.until("document.getElementById('models').options.length")
        assert tab.texts("#models option") == ["a", "b"] and "later (absent)" in tab.texts("#lanes-legend li")
        tab.run("document.getElementById('models').value = 'b'")
        complete(server, "a", max_tokens=50)
        tab.enter("text", "Hello")
        tab.until("document.querySelectorAll('#log .note').length")
        tab.until("new Set([...document.querySelectorAll('#lanes .turn')].map((e) => e.getAttribute('fill'))).size > 1")
        sent = [event["request"] for event in tab.heard("Network.requestWillBeSent")]
        assert [json.loads(each["postData"])["model"] for each in sent if each["method"] == "POST"] == ["b"]
        assert any(each["url"].endswith("snapshot?model=b") for each in sent)
        assert not tab.heard("Runtime.exceptionThrown")


def test_copies_of_one_model_share_its_requests(paths):
    with serve(paths["a"], "-dp", 2, "--device", "cpu", "--served-model-name", "chat") as server:
        with ThreadPoolExecutor() as threads:
            replies = list(threads.map(lambda _: complete(server, "chat", max_tokens=300).json()["choices"], range(4)))
        happened = server.http.get("/v1/aegaeon/events").json()["events"]
        assert {event["engine"] for event in happened if event["kind"] == "turn"} == {0, 1}
        assert len({json.dumps(reply) for reply in replies}) == 1

        page = server.http.post("/v1/models/undeploy", json={"model": "chat"}, headers={"origin": "http://a.example"})
        assert page.status_code == 403 and control(server, "deploy", paths["b"]).status_code == 403
        assert control(server, "undeploy", "chat").status_code == 200
        assert listed(server) == {} and complete(server, None).status_code == 503
        assert server.http.get("/snapshot").json()["pool"]["models"][0]["state"] == "absent"
        engines = Path(f"/proc/{server.process.pid}/task").glob("*/children")
        children = [pid for each in engines for pid in each.read_text().split()]
    assert server.process.returncode == 0 and not any(Path("/proc", pid).exists() for pid in children)
