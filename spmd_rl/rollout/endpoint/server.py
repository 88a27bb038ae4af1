"""The HTTP server of a rank. On a thread of its own, it can tell when an episode blocks the engine's loop."""

import asyncio
import hashlib
import json
import os
import resource
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from aiohttp import web

from spmd_rl.errors import OutOfRoom, UsageError
from spmd_rl.rollout.agent.calls import Answer
from spmd_rl.rollout.agent.conversation import expect
from spmd_rl.rollout.endpoint import anthropic_api, openai_api
from spmd_rl.rollout.endpoint.session import EpisodeOver, Session

_HOST = "127.0.0.1"
_MODEL = "policy"
_MOST_BYTES = 2**24
_BACKLOG = 4096
_BLOCKED_SECONDS = 10
_ROUTES = {"/v1/chat/completions": openai_api, "/v1/messages": anthropic_api}
_WRONG_KEY = "wrong API key: use episode.api_key, which ends with its episode"
_BLOCKED = (
    "an episode waits for the endpoint without `await`, which blocks the loop that would answer. "
    "Use an async client, or run the agent with `await asyncio.to_thread(agent, ...)`"
)


class Endpoint:
    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        """`warn_once` takes a topic and a message."""
        self.error: UsageError | None = None  # it ends the job
        self._warn_once = warn_once
        self._sessions: dict[str, Session] = {}
        _prepare_process()
        listener = socket.create_server((_HOST, 0), backlog=_BACKLOG)
        self._url = f"http://{_HOST}:{listener.getsockname()[1]}"
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener)], name="endpoint", daemon=True)
        self._thread.start()

    def add(self, session: Session) -> str:
        """Makes the session's key valid, and returns the URL."""
        if not session.is_closed:
            self._sessions[session.key] = session
        return self._url

    def remove(self, session: Session) -> None:
        self._sessions.pop(session.key, None)

    def close(self) -> None:
        self._closing.set_result(None)
        self._thread.join()

    async def _serve(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=_MOST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await asyncio.wrap_future(self._closing)
        await runner.cleanup()

    async def _handle(self, http: web.Request) -> web.Response:
        api = _ROUTES.get(http.path, anthropic_api if "anthropic-version" in http.headers else openai_api)
        bearer = http.headers.get("authorization", "").partition(" ")[2]
        session = self._sessions.get(bearer) or self._sessions.get(http.headers.get("x-api-key", ""))
        if not session:
            return _error(api, 401, _WRONG_KEY)
        if (http.method, http.path) == ("GET", "/v1/models"):
            return web.json_response(api.models(_MODEL))
        if http.method != "POST" or http.path not in _ROUTES:
            return _error(api, 404, f"only GET /v1/models and POST {' and '.join(_ROUTES)} are served")
        try:
            return await self._complete(api, http, session)
        except web.HTTPRequestEntityTooLarge:
            return _error(api, 413, f"a request may have {_MOST_BYTES} bytes")
        except EpisodeOver:
            return _error(api, 401, _WRONG_KEY)
        except (ValueError, RecursionError, OutOfRoom, UsageError) as error:
            return _error(api, 400, str(error), is_too_long=isinstance(error, OutOfRoom))
        except Exception as error:  # the engine's, which ends the job
            return _error(api, 500, f"{type(error).__name__}: {error}")

    async def _complete(self, api: ModuleType, http: web.Request, session: Session) -> web.Response:
        sent = await http.read()
        try:
            body = json.loads(sent)
        except ValueError as error:
            raise ValueError(f"the request is not valid JSON: {error}") from error
        request = api.read_request(expect(body, dict, "the request"))
        self._note_ignored(api, body, session)
        identity = hashlib.blake2b(http.path.encode() + sent).digest()
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"  # both makers' clients send it
        if self.error:
            raise self.error
        answering = asyncio.run_coroutine_threadsafe(session.answer(request, identity, is_retry), session.loop)
        whole = api.response(await self._unless_blocked(answering, session), str(body.get("model") or _MODEL))
        if body.get("stream"):
            return web.Response(text="".join(api.stream(whole, body)), content_type="text/event-stream")
        return web.json_response(whole)

    async def _unless_blocked(self, answering: Future[Answer], session: Session) -> Answer:
        """The answer. Raises if the episode's own code has held the engine's loop ever since the request came."""
        has_turned = threading.Event()
        session.loop.call_soon_threadsafe(has_turned.set)
        result = asyncio.wrap_future(answering)
        try:
            await asyncio.wait([result], timeout=_BLOCKED_SECONDS)
            holder = None if has_turned.is_set() else asyncio.current_task(session.loop)
            if holder is session.episode_task:
                self.error = UsageError(_BLOCKED)
                raise self.error
            if holder and session.is_sampling():  # perhaps a task that the episode started
                self._warn_once("blocked", f"no call has moved for {_BLOCKED_SECONDS} s. It may be that {_BLOCKED}")
            return await result
        finally:
            result.cancel()

    def _note_ignored(self, api: ModuleType, body: dict[str, Any], session: Session) -> None:
        ours = {name: getattr(session.params, name) for name in ("temperature", "top_p", "top_k")}
        asked = [name for name, value in (ours | api.SAMPLING_FIELDS).items() if body.get(name) not in (None, value)]
        if asked := asked + (["tool_choice"] if api.forces_call(body) else []):
            reason = "the run's sampling settings hold for every call, since training needs the true log-probs"
            self._warn_once("sampling", f"a client asked for its own {', '.join(asked)}, which is ignored: {reason}")


def _error(api: ModuleType, status: int, message: str, is_too_long: bool = False) -> web.Response:
    return web.json_response(
        api.error(status, message, is_too_long), status=status, headers={"x-should-retry": "false"}
    )


def _prepare_process() -> None:
    # An open call takes two files, and the usual limit is 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Clusters often set a proxy, and clients would send it even the calls to loopback.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    if direct != "*" and _HOST not in direct.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{_HOST}"
