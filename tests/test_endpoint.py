"""The endpoint, through the real `openai` and `anthropic` clients."""

import asyncio
import json
import socket
import threading
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from spmd_rl.errors import UsageError
from spmd_rl.rollout.backends.protocol import SamplingParams
from spmd_rl.rollout.endpoint import server
from tests.support.scripted import ASK, CALL, PARAMETERS, WEATHER, trained_ids

pytest_plugins = ["tests.support.scripted"]

anthropic, httpx, openai = map(pytest.importorskip, ("anthropic", "httpx", "openai"))
TURNS = f"<think>\nUse the tool.\n</think>\n\nLet me see.\n{CALL}\n{CALL}", "the end"
ARGUMENTS = {"days": 2, "city": "Köln"}
TOOL = {"name": "weather", "description": "Forecasts.", "input_schema": PARAMETERS}


def openai_client(episode, **options):
    return openai.AsyncOpenAI(**{"base_url": episode.base_url, "api_key": episode.api_key} | options)


def anthropic_client(episode, **options):
    return anthropic.AsyncAnthropic(**{"base_url": episode.anthropic_base_url, "api_key": episode.api_key} | options)


async def directly(episode):
    answer = await episode.chat(ASK, [WEATHER])
    replies = [{"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in answer["tool_calls"]]
    await episode.chat([*ASK, answer, *replies], [WEATHER])


def assert_same_as_chat(stage, agent):
    [sequence] = stage.check(agent, *TURNS).sequences
    assert trained_ids(sequence) == stage.letters(TURNS[0]) + stage.letters(TURNS[1])
    assert stage.check(directly, *TURNS).sequences == [sequence]


@pytest.mark.parametrize("streams", [False, True])
def test_an_openai_agent_with_tools_and_reasoning(scripted, streams):
    stage = scripted()

    async def ask(client, messages):
        request = {"model": "any", "messages": messages, "tools": [WEATHER]}
        if not streams:
            return await client.chat.completions.create(**request)
        async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return await events.get_final_completion()

    async def agent(episode):
        async with openai_client(episode) as client:
            assert [model.id async for model in client.models.list()] == ["policy"]
            first = await ask(client, ASK)
            openai.types.chat.ChatCompletion.model_validate(first.model_dump())
            message = first.choices[0].message
            assert (message.content, message.reasoning_content) == ("Let me see.", "Use the tool.")
            assert [json.loads(call.function.arguments) for call in message.tool_calls] == [ARGUMENTS] * 2
            assert len({call.id for call in message.tool_calls}) == 2
            counts = len(stage.requests[0].prompt_ids), len(stage.letters(TURNS[0]))
            assert (first.usage.prompt_tokens, first.usage.completion_tokens) == counts
            replies = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]
            last = await ask(client, [*ASK, message, *replies])
            assert [each.choices[0].finish_reason for each in (first, last)] == ["tool_calls", "stop"]
            assert last.choices[0].message.content == "the end"

    assert_same_as_chat(stage, agent)


@pytest.mark.parametrize(("streams", "thinks"), [(False, True), (True, True), (True, False)])
def test_an_anthropic_agent_with_tools_and_reasoning(scripted, streams, thinks):
    stage = scripted()

    async def ask(client, messages):
        request = {"model": "any", "max_tokens": 4096, "messages": messages, "tools": [TOOL]}
        request["system"] = [{"type": "text", "text": ASK[0]["content"], "cache_control": {"type": "ephemeral"}}]
        request |= {"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinks else {}
        if not streams:
            return await client.messages.create(**request)
        async with client.messages.stream(**request) as events:
            return await events.get_final_message()

    async def agent(episode):
        async with anthropic_client(episode) as client:
            assert [model.id async for model in client.models.list()] == ["policy"]
            first = await ask(client, ASK[1:])
            anthropic.types.Message.model_validate(first.model_dump())
            *thoughts, text, one, two = first.content
            assert [block.thinking for block in thoughts] == ["Use the tool."] * thinks
            assert (text.text, one.name, one.input, two.input) == ("Let me see.", "weather", ARGUMENTS, ARGUMENTS)
            counts = len(stage.requests[0].prompt_ids), len(stage.letters(TURNS[0]))
            assert (first.usage.input_tokens, first.usage.output_tokens) == counts
            results = [{"type": "tool_result", "tool_use_id": use.id, "content": "rain"} for use in (one, two)]
            said = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
            last = await ask(client, [ASK[1], *said])
            assert (first.stop_reason, last.stop_reason, last.content[0].text) == ("tool_use", "end_turn", "the end")

    assert_same_as_chat(stage, agent)


@pytest.mark.parametrize("most", [100, len("a STOP")])
def test_a_stop_string_that_the_engine_misses_ends_the_answer(scripted, monkeypatch, most):
    stage = scripted()
    generate = stage.generate
    monkeypatch.setattr(stage, "generate", lambda request: generate(replace(request, sampling=SamplingParams())))

    async def episode(episode):
        await episode.chat(ASK, max_tokens=most, stop="STOP")

    trajectory = stage.check(episode, "a STOP b STOP c")
    assert (trajectory.text, trajectory.trained_tokens, trajectory.finish_reason) == ("a STOP", len("a STOP"), "stop")


def test_limits_and_stops_are_the_clients_but_sampling_is_the_runs(scripted, capfd):
    stage = scripted()

    async def agent(episode):
        async with openai_client(episode) as client, anthropic_client(episode) as other:
            create = client.chat.completions.create
            [cut] = (await create(model="m", messages=ASK, max_completion_tokens=2, temperature=0, seed=1)).choices
            [stopped] = (await create(model="m", messages=ASK, stop=["3"], top_p=0.1)).choices
            assert [(c.message.content, c.finish_reason) for c in (cut, stopped)] == [("12", "length"), ("12", "stop")]
            cut = await other.messages.create(model="m", messages=ASK[1:], max_tokens=2)
            stopped = await other.messages.create(model="m", messages=ASK[1:], max_tokens=9, stop_sequences=["3"])
            assert (cut.stop_reason, stopped.stop_reason, stopped.stop_sequence) == ("max_tokens", "stop_sequence", "3")

    stage.check(agent, *["1234"] * 4)
    assert {(request.sampling.temperature, request.sampling.top_p) for request in stage.requests} == {(1, 1)}
    shown = capfd.readouterr().err
    assert shown.count("is ignored") == 1 and "its own temperature, seed," in shown


def test_a_key_is_one_episodes_and_ends_with_it(scripted):
    keys = []

    async def agent(episode):
        keys.append(episode.api_key)
        if episode.index == 0:
            return await episode.chat(ASK) and 0
        while not stage.group.trajectories[0].finish_reason:
            await asyncio.sleep(0.01)
        for key in (keys[0], "wrong"):
            async with openai_client(episode, api_key=key) as client, anthropic_client(episode, api_key=key) as other:
                with pytest.raises(openai.AuthenticationError) as refusal:
                    await client.chat.completions.create(model="m", messages=ASK)
                assert refusal.value.code == "invalid_api_key"
                with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                    await other.messages.create(model="m", messages=ASK[1:], max_tokens=9)
        keys.append(urlsplit(episode.base_url))

    stage, threads = scripted(), {thread.name for thread in threading.enumerate()}
    stage.check(agent, n=2)
    assert keys[0] != keys[1] and len(stage.requests) == 1 and keys[2].hostname == "127.0.0.1"
    assert "endpoint" not in {thread.name for thread in threading.enumerate()} - threads
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((keys[2].hostname, keys[2].port))


def test_bad_requests_get_each_apis_error_and_harm_nothing(scripted):
    good = {"model": "m", "max_tokens": 9, "messages": ASK[1:]}
    changes = [{"messages": value} for value in (None, [], "hi", [1], [{}], [{"role": "user", "content": 1}])]
    changes += [{"messages": [{"role": "user", "content": [{"type": kind}]}]} for kind in ("image", "text", [])]
    changes += [{"max_tokens": value} for value in (0, "9", True, 1.5)] + [{"tools": each} for each in (1, [1], [{}])]
    changes += [dict.fromkeys(("stop", "stop_sequences"), value) for value in (1, [1], ["x" * 999], ["\ud800"])]
    bodies = [b"", b"{", b"[]", b"\xff", b"[" * 10**5, *(json.dumps(good | change).encode() for change in changes)]
    long = [{"role": "user", "content": "x" * 5000}]

    async def agent(episode):
        async with httpx.AsyncClient(base_url=episode.base_url, headers={"x-api-key": episode.api_key}) as http:
            for path in ("chat/completions", "messages"):
                for body in bodies:
                    reply = await http.post(path, content=body)
                    assert reply.status_code == 400, (path, body[:200], reply.text)
                    assert reply.json()["error"]["type"] == "invalid_request_error"
                assert (await http.post(path, content=b" " * (2**24 + 1))).status_code == 413
            assert (
                await http.post("chat/completions", json=good | {"continue_final_message": True})
            ).status_code == 400
            assert (await http.post("responses", json=good)).status_code == 404
        async with openai_client(episode) as client, anthropic_client(episode) as other:
            with pytest.raises(openai.BadRequestError) as refusal:
                await client.chat.completions.create(model="m", messages=long)
            assert refusal.value.code == "context_length_exceeded"
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
                await other.messages.create(model="m", messages=long, max_tokens=9)
            await client.chat.completions.create(**good)
            await client.chat.completions.create(model="m", messages=long)  # uncaught

    stage = scripted()
    trajectory = stage.check(agent)
    assert (trajectory.finish_reason, trajectory.trained_tokens) == ("length", len(stage.letters("ok")))


def test_a_call_waits_through_an_update_and_its_retries_are_trained_once(scripted):
    stage, tries = scripted(), []

    async def note(request):
        tries.append(request)

    async def agent(episode):
        http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]})
        async with openai_client(episode, timeout=0.3, max_retries=20, http_client=http) as client:
            await stage.gate.close()
            call = asyncio.create_task(client.chat.completions.create(model="m", messages=ASK))
            while len(tries) < 3:
                await asyncio.sleep(0.01)
            await stage.gate.open(0)
            assert (await call).choices[0].message.content == "first"
            # A retry whose first answer was lost on its way; a new call; and one that the client gives up for good.
            create = client.with_options(timeout=60).chat.completions.create
            lost = await create(model="m", messages=ASK, extra_headers={"x-stainless-retry-count": "1"})
            again = await create(model="m", messages=ASK)
            assert [each.choices[0].message.content for each in (lost, again)] == ["first", "second"]
            stage.delay = 0.6
            with pytest.raises(openai.APITimeoutError):
                await client.with_options(max_retries=0).chat.completions.create(model="m", messages=ASK[1:])
            await asyncio.sleep(0.6)

    trajectory = stage.check(agent, "first", "second", "third")
    assert list(map(trained_ids, trajectory.sequences)) == [stage.letters("first"), stage.letters("second")]


def test_many_blocking_agents_run_at_once_and_pass_by_a_proxy(scripted, monkeypatch):
    together = threading.Barrier(40)

    async def agent(episode):
        def blocking(url, key):
            together.wait(60)
            with httpx.Client(verify=False) as http:
                http.post(url, json={"messages": ASK}, headers={"Authorization": f"Bearer {key}"}).raise_for_status()

        await asyncio.to_thread(blocking, f"{episode.base_url}/chat/completions", episode.api_key)

    with socket.socket() as proxy:  # it refuses connections
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")
        assert all(each.trained_tokens for each in scripted().check(agent, n=together.parties))


def test_a_blocking_client_on_the_loop_ends_the_job_with_the_cure(scripted, monkeypatch):
    async def agent(episode):
        openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key).chat.completions.create(
            model="m", messages=ASK
        )

    monkeypatch.setattr(server, "_BLOCKED_SECONDS", 0.2)
    with pytest.raises(UsageError, match=r"asyncio\.to_thread"):
        scripted().play(agent)


def test_smolagents_runs_unmodified(scripted):
    smolagents = pytest.importorskip("smolagents")  # it sends no telemetry unless it is instrumented

    @smolagents.tool
    def weather(city: str, days: float) -> str:
        """Forecasts.

        Args:
            city: Where.
            days: How far ahead.
        """
        return f"rain in {city}"

    async def agent(episode):
        model = smolagents.OpenAIServerModel("policy", api_base=episode.base_url, api_key=episode.api_key)
        forecaster = smolagents.ToolCallingAgent([weather], model, verbosity_level=0)
        assert await asyncio.to_thread(forecaster.run, "What is the weather?") == "rain"

    stage = scripted("qwen2_5")
    turns = CALL, '<tool_call>{"name": "final_answer", "arguments": {"answer": "rain"}}</tool_call>'
    first, second = stage.check(agent, *turns, context=9000).sequences  # it rewrites the call in its own words
    assert [trained_ids(first), trained_ids(second)] == list(map(stage.letters, turns))
    assert "rain in Köln" in stage.source.decode(second.token_ids)
