"""Plays a verifiers environment against an episode's endpoint, and answers with the reward.

It runs in verifiers' virtual environment, on each node, since an episode's endpoint is on loopback.
"""

import argparse
import os
import tomllib
import uuid
from pathlib import Path

import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


async def play(config: vf.EnvConfig, task: vf.Task, base_url: str, api_key: str) -> vf.Episode:
    variable = f"API_KEY_{uuid.uuid4().hex}"  # verifiers takes a key only from the environment
    os.environ[variable] = api_key
    context = ModelContext("policy", EvalClientConfig(base_url=base_url, api_key_var=variable))
    environment = load_environment(config)  # a shared one would keep an HTTP client for every key that it has seen
    try:
        async with environment.serving():
            return await environment.run_episode(task, context)
    finally:
        del os.environ[variable]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a TOML file with verifiers' [env] block")
    parser.add_argument("--tasks", type=int, default=64, help="how many of the taskset's tasks to load")
    parser.add_argument("--port", type=int, default=8101)
    arguments = parser.parse_args()
    config = resolve_env_config(tomllib.loads(arguments.config.read_text())["env"])
    tasks = list(load_environment(config).taskset.take(arguments.tasks))

    async def run(request: web.Request) -> web.Response:
        order = await request.json()
        if order["task"] not in range(len(tasks)):
            return web.json_response({"error": f"there is no task {order['task']}: {len(tasks)} are loaded"})
        episode = await play(config, tasks[order["task"]], order["base_url"], order["api_key"])
        if not episode.ok:
            errors = [error for part in (episode, *episode.traces) for error in part.errors]
            return web.json_response({"error": "; ".join(f"{error.type}: {error.message}" for error in errors)})
        rewards = [trace.reward for trace in episode.traces]
        return web.json_response({"reward": sum(rewards) / len(rewards)})

    app = web.Application()
    app.router.add_post("/run", run)
    web.run_app(app, host="127.0.0.1", port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
