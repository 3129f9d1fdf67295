import asyncio
import random
import subprocess
import sys
import threading
from contextlib import closing

import msgspec
import pytest

from book.tiny import tiny_checkpoint
from book.toy_core import ToyCore, toy_score
from engine import LLM, AsyncEngineArgs, AsyncLLM, ConfigError, RequestError, RequestOutputKind, SamplingParams
from engine.async_llm import Command, EngineDeadError, Report, ThreadLink
from engine.config import Limits
from engine.frontend import EngineError
from engine.requests import Request, Update

DELTA = RequestOutputKind.DELTA
ENDLESS = SamplingParams(max_tokens=None, output_kind=DELTA)


@pytest.fixture(scope="module")
def args():
    return AsyncEngineArgs(tiny_checkpoint(), device="cpu", max_num_seqs=4)


@pytest.fixture
def core():
    return ToyCore(seconds=0.001, context=10**9)


@pytest.fixture
def llm(args, core):
    others = set(threading.enumerate())
    with closing(AsyncLLM(args, ThreadLink(lambda: core))) as llm:
        yield llm
        assert not llm.receiver.waiters and not llm.receiver.tracker.routes and not llm.receiver.tracker.generations
    assert core.closed and not [each for each in set(threading.enumerate()) - others if each.name.startswith("engine-")]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def collect(results):
    return [result async for result in results]


async def text(llm, name="A", prompt="abc", **options):
    params = SamplingParams(**{"max_tokens": 6, "output_kind": DELTA} | options)
    return "".join([result.outputs[0].text async for result in llm.generate(prompt, params, name)])


def test_streams_from_the_real_core_equal_llm(args):
    params = [SamplingParams(seed=i, n=1 + i % 2, stop=["a", " c"][: i % 3], logprobs=1) for i in range(10)]
    prompts = [f"Story {i}" for i in range(10)]
    with LLM(args.model, device="cpu") as offline:
        expected = offline.generate(prompts, params, use_tqdm=False)

    def facts(result):
        return [(o.text, o.token_ids, o.finish_reason, o.stop_reason, len(o.logprobs)) for o in result.outputs]

    async def main():
        streams = await asyncio.gather(*map(collect, map(llm.generate, prompts, params, prompts)))
        assert [facts(stream[-1]) for stream in streams] == list(map(facts, expected))
        await until(lambda: not llm.stats().pages_used)

    with closing(AsyncLLM.from_engine_args(args)) as llm:
        run(main())


def test_it_serves_one_event_loop_after_another(llm):
    assert [run(text(llm)), run(text(llm))] == ["abcabc"] * 2


def test_prepare_raises_at_once_queues_nothing_and_spares_its_batch(llm, core):
    async def main():
        prompts = ["abc", "\ud83e", "", [10**6], "xyz"]
        jobs = [llm.prepare(prompt, SamplingParams(max_tokens=3), str(i)) for i, prompt in enumerate(prompts)]
        first, *bad, last = await asyncio.gather(*jobs, return_exceptions=True)
        assert [type(error) for error in bad] == [RequestError] * 3 and core.counts.steps == 0
        assert [(await collect(llm.stream(good)))[-1].outputs[0].text for good in (first, last)] == ["abc", "xyz"]

    run(main())


def test_tokenizing_is_batched_and_like_detokenizing_is_off_the_loop(llm):
    encode, spell, gate, sizes, threads = llm.tokenizer.encode, llm.tokenizer.plain_bytes, threading.Event(), [], set()

    def slow_encode(texts, special):
        sizes.append(len(texts))
        assert gate.wait(30)
        return encode(texts, special)

    llm.tokenizer.encode = slow_encode
    llm.tokenizer.plain_bytes = lambda token: threads.add(threading.current_thread()) or spell(token)

    async def main():
        tasks = [asyncio.create_task(text(llm, "first"))]
        await until(lambda: sizes)
        tasks += [asyncio.create_task(text(llm, str(i))) for i in range(20)]
        await until(lambda: llm.preparer.queue.qsize() == 20)
        gate.set()
        assert await asyncio.gather(*tasks) == ["abcabc"] * 21

    run(main())
    assert [size for size in sizes if size] == [1, 20] and threads and threading.current_thread() not in threads


def test_a_reader_that_falls_behind_gets_one_merged_delta(llm):
    async def main():
        stream = llm.generate("abc", SamplingParams(max_tokens=300, output_kind=DELTA, logprobs=0), "A")
        first = await anext(stream)
        await until(lambda: not llm.receiver.tracker.generations)
        outputs = [result.outputs[0] for result in [first, *await collect(stream)]]
        assert len(outputs) <= 2 and "".join(output.text for output in outputs) == "abc" * 100
        assert sum(len(output.logprobs) for output in outputs) == 300

    run(main())


@pytest.mark.parametrize("way", ["break", "aclose", "cancel", "abort", "stop"])
def test_every_way_of_leaving_frees_the_core(llm, core, way):
    async def main():
        if way == "break":
            async for _ in llm.generate("abc", ENDLESS, "A"):
                break
        elif way == "aclose":
            await anext(stream := llm.generate("abc", ENDLESS, "A"))
            await stream.aclose()
        elif way == "stop":
            assert await text(llm, max_tokens=None, stop="ca") == "ab"
        else:
            task = asyncio.create_task(collect(llm.generate("abc", ENDLESS, "A")))
            await until(lambda: llm.stats().running)
            if way == "cancel":
                task.cancel()
            else:
                await llm.abort(["A", "unknown"])
                last = (await task)[-1]
                assert last.finished and last.outputs[0].finish_reason == "abort"
        await until(lambda: not core.busy and not llm.stats().running)
        assert await text(llm, prompt="xy") == "xyxyxy"

    run(main())


def test_an_abort_while_tokenizing_is_not_lost(llm, core):
    async def main():
        gate = threading.Event()
        llm.preparer.pool.submit(gate.wait, 30)
        task = asyncio.create_task(collect(llm.generate("abc", ENDLESS, "A")))
        await until(llm.preparer.queue.qsize)
        await llm.abort("A")
        gate.set()
        assert [result.outputs[0].finish_reason for result in await task] == ["abort"] and core.counts.steps == 0

    run(main())


def test_a_duplicate_id_is_refused_and_the_first_goes_on(llm):
    async def main():
        await anext(stream := llm.generate("abc", ENDLESS, "A"))
        with pytest.raises(RequestError, match="in use"):
            await text(llm)
        assert not (await anext(stream)).finished
        await stream.aclose()

    run(main())


def test_a_crowd_that_reuses_ids_and_cancels_at_random(llm, core):
    core.seconds, rng = 0, random.Random(0)

    async def caller(name):
        for turn in range(30):
            prompt = f"{name}{turn % 10}."
            task = asyncio.create_task(text(llm, name, prompt, max_tokens=30, stop=rng.choice([None, "!"])))
            if rng.random() < 0.5:
                await asyncio.sleep(rng.random() / 200)
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() == prompt * 10

    async def main():
        await asyncio.gather(*map(caller, "ABCDEFGHIJKLMNOP"))
        await until(lambda: not core.busy)

    run(main())


def test_a_request_that_the_core_fails_raises_and_others_go_on(llm, core):
    def script(request):
        if len(request.prompt) == 1:
            raise RequestError("no room")
        return request.prompt

    async def main():
        return await asyncio.gather(text(llm, "A", "x", n=2), text(llm, "B"), return_exceptions=True)

    core.script = script
    failed, fine = run(main())
    assert type(failed) is EngineError and "no room" in str(failed) and fine == "abcabc" and not llm.errored


@pytest.mark.parametrize("way", ["core", "receiver", "shutdown"])
def test_when_the_engine_ends_every_waiter_hears(llm, core, way):
    async def main():
        tasks = [asyncio.create_task(collect(llm.generate("abc", ENDLESS, name))) for name in "AB"]
        await until(lambda: llm.stats().running == 2)
        await llm.check_health()
        if way == "core":
            core.step = lambda: 1 / 0
        elif way == "receiver":
            llm.receiver.tracker.process = lambda updates: 1 / 0
        else:
            llm.shutdown()
        for waiter in [*tasks, text(llm, "late"), llm.check_health()]:
            with pytest.raises(EngineDeadError, match="shut down" if way == "shutdown" else "ZeroDivisionError"):
                await waiter
        assert llm.errored

    run(main())


def test_a_core_that_cannot_start_says_why(args):
    with pytest.raises(ConfigError, match="fcfs"):
        AsyncLLM(AsyncEngineArgs(args.model, device="cpu", scheduling_policy="fcfz"))
    with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
        AsyncLLM(args, ThreadLink(lambda: 1 / 0))


def test_a_bad_tokenizer_closes_the_core(args, core, tmp_path):
    with pytest.raises(ConfigError, match="tokenizer"):
        AsyncLLM(AsyncEngineArgs(args.model, tokenizer=str(tmp_path)), ThreadLink(lambda: core))
    assert core.closed


def test_a_reset_comes_before_later_requests_and_chats_render(llm, core):
    async def main():
        await llm.reset_prefix_cache()
        prompt = await llm.render([{"role": "user", "content": "hi"}])
        assert await text(llm, prompt=prompt, max_tokens=8) == "user: hi" and core.resets == 1

    run(main())


def test_messages_survive_msgspec():
    request = Request("A#0", [1], stop_token_ids=frozenset({2}), seed=2**64 - 1, logit_bias={3: -1.0})
    update = Update("A#0", [4], "stop", scores=[toy_score(4, 2)])
    for message in (Command([request], ["B#1"]), Report([update], limits=Limits(1, 2, 3))):
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message)) == message


@pytest.mark.slow
def test_a_script_that_never_shuts_down_still_exits(args):
    code = f"""
import asyncio
from engine import AsyncLLM, EngineArgs, SamplingParams
llm = AsyncLLM(EngineArgs({args.model!r}, device="cpu"))
stream = llm.generate("Hello", SamplingParams(max_tokens=None, ignore_eos=True), "A")
async def first():
    print((await anext(stream)).request_id)
asyncio.new_event_loop().run_until_complete(first())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stdout) == (0, "A\n"), done.stderr


def fall_over(core):
    core.stats = None  # which ends the core before it can answer


def test_a_call_that_outlives_its_core_is_told_so(llm):
    async def main():
        for _ in range(2):
            with pytest.raises(EngineDeadError):
                await llm.call(fall_over)

    run(main())
