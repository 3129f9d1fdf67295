"""The language on a tiny model, in process and through a real server."""

import asyncio
import subprocess
import sys
import threading
from functools import partial

import pytest
from serving import environment, eventually

import engine.lang as sgl
from book.pictures import drawing, saved, tiny_seer
from book.programs import held, served
from book.tiny import greedy, oracle, tiny_checkpoint
from engine import ConfigError, RequestError

TEMPLATE = (
    "{{ eos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
GREEDY = {"temperature": 0, "max_new_tokens": 8}
METHODS = [sgl.token_length_normalized, sgl.greedy_token_selection, sgl.unconditional_likelihood_normalized]


@pytest.fixture(scope="module")
def runtime():
    with sgl.Runtime(tiny_checkpoint(max_position_embeddings=8192), device="cpu", chat_template=TEMPLATE) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def backends(runtime):
    with served(runtime.llm, "tiny", api_key=["key"]) as url:
        yield {
            "runtime": runtime,
            "endpoint": sgl.RuntimeEndpoint(url + "/", "key", model="tiny"),
            "chat": sgl.OpenAI("tiny", base_url=f"{url}/v1", api_key="key"),
            "completions": sgl.OpenAI("tiny", False, base_url=f"{url}/v1", api_key="key"),
        }


@pytest.fixture(params=["runtime", "endpoint"])
def ours(request, backends):
    return backends[request.param]


@pytest.fixture(autouse=True)
def nothing_is_left(runtime):
    yield
    eventually(lambda: not any(held(runtime.llm).values()), seconds=30)


def run(backend, program, **options):
    return sgl.function(program).run(backend=backend, **GREEDY | options)


@sgl.function
def plain(s, text, tokens=8):
    s += text + sgl.gen("x", tokens)
    return len(text)


@sgl.function
def chat(s):
    s += sgl.system("Be brief.")
    with s.user():
        s += "Where is "
        s += "north? "
    s.assistant(sgl.gen("first"))
    s += sgl.user_begin() + "And south?" + sgl.user_end()
    forks = s.fork(2)
    forks += sgl.assistant(sgl.gen("second"))
    forks.join()


@pytest.mark.slow
def test_importing_is_light_and_a_runtime_needs_no_web_library(runtime):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "aiohttp", "zmq"]))
import engine.lang as sgl
assert not {{"torch", "transformers", "numpy"}} & sys.modules.keys()
@sgl.function
def f(s):
    s += sgl.user("Hi") + sgl.assistant(sgl.gen("x", 3, ignore_eos=True))
runtime = sgl.Runtime(model_path={runtime.llm.args.model!r}, device="cpu")
print(f.run(backend=runtime).get_meta_info("x")["completion_tokens"])
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr


@pytest.mark.parametrize("stream", [False, True])
def test_all_back_ends_give_the_same_greedy_text(backends, runtime, stream):
    states = [chat.run(backend=backends[name], stream=stream, **GREEDY) for name in ("runtime", "endpoint", "chat")]
    assert all("".join(state.text_iter()) == state.text() for state in states)
    assert len({(state["first"], *state["second"]) for state in states}) == 1
    assert states[0].text() == states[1].text() and states[0].text().startswith("<eos><system>Be brief.</><user>")
    assert [message["role"] for message in states[2].messages()] == ["system", "user", "assistant", "user"]
    hf = runtime.get_tokenizer()
    wanted = hf.decode(greedy(oracle(runtime.llm.args.model), hf.encode("Once"), 8))
    for name in ("runtime", "endpoint", "completions"):
        state = plain.run("Once", backend=backends[name], stream=stream, temperature=0)
        assert ("".join(state.text_iter("x")), state.text(), state.ret_value) == (wanted, "Once" + wanted, 4)


@pytest.mark.parametrize("method", METHODS)
def test_select_is_the_same_over_http(backends, method):
    def pick(s):
        s += "Pick one: " + sgl.gen("x", choices=["a", "red", "really"], choices_method=method)

    here, there = (run(backends[name], pick) for name in ("runtime", "endpoint"))
    assert here.text() == there.text() == "Pick one: " + here["x"]
    ours, theirs = here.get_meta_info("x"), there.get_meta_info("x")
    assert ours.keys() == theirs.keys() and [len(row) for row in theirs["input_token_logprobs"]] == [1, 3, 6]
    for name in ("normalized_prompt_logprobs", "normalized_unconditional_prompt_logprobs"):
        assert ours.get(name) == pytest.approx(theirs.get(name), abs=1e-4)


@pytest.mark.parametrize("start", [None, 0, 2, 4])
def test_scores_have_the_shape_of_the_native_route(backends, start):
    options = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 2, "temperature": 0}
    here, there = (plain.run("Hello", 3, backend=backends[name], **options) for name in ("runtime", "endpoint"))

    def flat(value):
        value = sorted(map(list, value.items())) if isinstance(value, dict) else value
        return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]

    for name, value in there.get_meta_info("x").items():
        if name not in ("id", "e2e_latency"):
            assert flat(here.get_meta_info("x")[name]) == pytest.approx(flat(value), abs=1e-4), name


def test_a_fork_computes_its_prefix_once_and_keeps_it(ours, runtime):
    def eight(s):
        s += "0123456789" * 100
        forks = s.fork(8)
        for i in range(8):
            forks[i] += f" {i}:" + sgl.gen("x", ignore_eos=True)
        forks.join()
        return held(runtime.llm)

    sgl.flush_cache(ours)
    before = runtime.llm.stats().computed_tokens
    state = run(ours, eight)
    assert runtime.llm.stats().computed_tokens - before == 1000 + 8 * (8 + 3 + 7)
    assert state.ret_value == {"requests": 0, "pages": 0, "claims": 9}
    rows = [(tally.computed, tally.reused, tally.generated) for _, tally in state.tree().rows()]
    assert rows == [(1000, 0, 0)] + [(11, 992, 8)] * 8


@pytest.mark.parametrize("fault", ["call", "python", "interrupt"])
def test_an_error_cancels_the_siblings(ours, runtime, fault):
    def doomed(s):
        s += "Long enough to fill a page or two, and be kept. "
        forks = s.fork(3)
        for branch in forks[:2]:
            branch += sgl.gen("x", 8000, ignore_eos=True)
        eventually(lambda: runtime.llm.stats().running == 2)
        if fault != "call":
            raise {"python": ZeroDivisionError, "interrupt": KeyboardInterrupt}[fault]
        forks[2] += sgl.gen("x", 9000)  # never read

    before = runtime.llm.stats().generated_tokens
    with pytest.raises({"call": RequestError, "python": ZeroDivisionError, "interrupt": KeyboardInterrupt}[fault]):
        run(ours, doomed)
    assert not any(held(runtime.llm).values()) and runtime.llm.stats().generated_tokens - before < 8000


def test_a_stream_raises_and_can_be_cancelled(ours):
    with pytest.raises(RequestError, match="9000"):
        list(plain.run("a", 9000, backend=ours, stream=True).text_iter())
    state = plain.run("a", 8000, backend=ours, stream=True, ignore_eos=True)
    next(state.text_iter("x"))
    state.cancel()
    assert "cancelled" in str(state.error())


def test_async_pieces_come_with_their_facts(ours):
    async def read():
        state = plain.run("Once", 30, backend=ours, stream=True, temperature=0)
        return state, [piece async for piece in state.text_async_iter("x", return_meta_data=True)]

    state, pieces = asyncio.run(read())
    assert "".join(text for text, _ in pieces) == state["x"] and all(meta["prompt_tokens"] == 4 for _, meta in pieces)


def test_a_batch_runs_together_and_one_failure_costs_no_other(ours, caplog, capsys):
    meeting = threading.Barrier(3, timeout=60)

    @sgl.function
    def meet(s, text, tokens):
        meeting.wait()
        plain(s, text, tokens)

    batch = [("a", 8), {"text": "b", "tokens": 9000}, ["c", 8]]
    first, failed, last = meet.run_batch(batch, backend=ours, progress_bar=True, temperature=0)
    assert [first["x"], last["x"]] == [plain.run(text, backend=ours, temperature=0)["x"] for text in "ac"]
    assert first.error() is None and isinstance(failed.error(), RequestError)
    assert "Program 1" in caplog.text and "3/3" in capsys.readouterr().err
    with pytest.raises(RequestError):
        failed["x"]


def test_leaving_a_batch_stops_it(runtime):
    before = runtime.llm.stats().generated_tokens
    batch = [("a", 1)] + [("b", 8000)] * 5
    states = plain.run_batch(batch, backend=runtime, num_threads=3, generator_style=True, ignore_eos=True)
    assert next(states).get_meta_info("x")["completion_tokens"] == 1
    states.close()
    assert not any(held(runtime.llm).values()) and runtime.llm.stats().generated_tokens - before < 8000


def test_variables_scopes_and_joins(runtime):
    def program(s):
        s["given"] = 1
        s += "a" + sgl.gen("x", 2) + sgl.gen("x", 5)
        assert s.get_meta_info("x")["completion_tokens"] == 5 and "y" not in s
        with s.var_scope("scope"):
            s += "b" + sgl.gen("many", n=3, temperature=1)
        with s.copy() as aside:
            aside += sgl.gen("y")
        forks = s.fork(2)
        forks += ["<1>", "<2>"]
        forks.join("concate_and_append")
        return plain.bind(text="inner").run(backend=runtime, temperature=0)["x"]

    state = run(runtime, program, ignore_eos=True)
    assert len(set(state["many"])) == 3 and state["scope"] == "b" + state["many"][0]
    assert state.text().endswith(state["scope"] + "<1><2>") and len(state["y"]) == 1 and state["given"] == 1
    assert state.ret_value == plain("inner", backend=runtime, temperature=0)["x"]
    with pytest.raises(KeyError, match="many"):
        state["meny"]


def test_forms_and_stops(ours):
    def program(s):
        s += "a" + sgl.gen_int("int") + sgl.gen("bool", dtype=bool) + sgl.gen("regex", regex="[ab]{3}")
        s += sgl.gen("json", json_schema='{"enum": [17]}')
        s += sgl.gen("cut", regex="abc12de", stop_regex=["e", r"\d+"]) + sgl.gen("stopped", regex="abc,d", stop=",")

    state = run(ours, program)
    assert state["int"].lstrip("+-").isdigit() and state["bool"] in ("True", "False") and len(state["regex"]) == 3
    assert (state["json"], state["cut"], state["stopped"]) == ("17", "abc1", "abc")


@pytest.mark.parametrize(
    ("name", "expr", "words"),
    [
        ("chat", sgl.user("a") + sgl.assistant(sgl.gen(regex="a")), "regex"),
        ("chat", sgl.user("a") + sgl.assistant(sgl.gen(top_k=3)), "top_k"),
        ("chat", sgl.user("a") + sgl.assistant(sgl.select("x", ["a", "b"])), "cannot score"),
        ("chat", sgl.user("a") + sgl.assistant("Well" + sgl.gen()), "must come first"),
        ("chat", "a" + sgl.gen(), "is_chat_model=False"),
        ("completions", sgl.user("a"), "is_chat_model=True"),
        ("completions", "a" + sgl.gen(json_schema="{}"), "json_schema"),
        ("runtime", sgl.user(sgl.user("a")), "inside a user message"),
        ("runtime", sgl.user_end(), "no user message"),
        ("runtime", sgl.select("x", ["a", "b"]), "Put text before"),
        ("runtime", sgl.gen(), "empty"),
        ("runtime", "a" + sgl.gen(temperature=-1), "temperature"),
        ("runtime", sgl.user(sgl.image("data:image/png;base64,")), "Only text"),
        ("endpoint", sgl.user(sgl.image("data:image/png;base64,")), "Only text"),
    ],
)
def test_what_a_back_end_cannot_do_is_refused(backends, name, expr, words):
    with pytest.raises(RequestError, match=words):
        run(backends[name], lambda s: s.__iadd__(expr))


def test_mistakes_are_named(backends, runtime):
    for error, words, mistake in [
        (TypeError, "Join it with", lambda: f"{sgl.gen()}"),
        (TypeError, "max_tokens", lambda: sgl.gen("x", max_token=3)),
        (TypeError, "not int", lambda: sgl.gen() + 3),
        (TypeError, "text", partial(plain.run, backend=runtime)),
        (TypeError, "a list with", partial(plain.run_batch, ["a"], backend=runtime)),
        (RequestError, "must be a list", lambda: sgl.select("x", "ab")),
        (ConfigError, "set_default_backend", partial(plain.run, "a")),
        (ConfigError, "not a URL", lambda: sgl.RuntimeEndpoint("localhost:8000")),
        (RequestError, "401", lambda: sgl.RuntimeEndpoint(backends["endpoint"].base_url)),
        (AttributeError, "engine.LLM", lambda: sgl.Engine),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_images_reach_the_model_by_every_way(tmp_path):
    red, blue = drawing("square", "red", (48, 32)), drawing("circle", "blue", (48, 32))
    (tmp_path / "red.png").write_bytes(saved(red))

    @sgl.function
    def look(s, picture, choose=False):
        s += sgl.user(sgl.image(picture) + "What is it?")
        s += sgl.assistant(sgl.select("x", ["red", "green"]) if choose else sgl.gen("x"))

    with sgl.Runtime(tiny_seer("idefics3"), device="cpu") as runtime, served(runtime.llm, "seer") as url:
        endpoint, openai = sgl.RuntimeEndpoint(url), sgl.OpenAI("seer", base_url=f"{url}/v1", api_key="none")
        ways = [(runtime, red), (endpoint, str(tmp_path / "red.png")), (openai, saved(red)), (runtime, blue)]
        texts = [look.run(picture, backend=backend, **GREEDY)["x"] for backend, picture in ways]
        assert texts[0] == texts[1] == texts[2] != texts[3]
        scores = look.run(red, True, backend=runtime).get_meta_info("x")["input_token_logprobs"]
        assert ["".join(text for _, _, text in row) for row in scores] == ["red", "green"]
        with pytest.raises(RequestError, match="images"):
            look.run(red, True, backend=endpoint)
