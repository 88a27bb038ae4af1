"""Describes the command line, the config and the public Python as plain data, in the release and today alike."""

import inspect
import pkgutil
import subprocess

import typer

from spmd_rl.cli import app
from spmd_rl.config.load import load_config
from spmd_rl.config.schema import ALIASES, Config, leaves
from tests.support.jobs import ROOT

# With `echo` as its container, launch.sh prints torchrun's command and starts nothing.
LAUNCH = "--nproc 3 --nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --master-port=29517 --max-restarts 4"
LAUNCH += " --container echo --python my-python --requeue train rollout.n=2"


def commands():
    return typer.main.get_command(app).commands


def describe_command(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    return {
        "arguments": [{"required": each.required, "many": each.nargs == -1} for each in arguments],
        "options": {flag: {"default": each.default, "switch": each.is_flag} for each in options for flag in each.opts},
    }


def launch_script(arguments):
    command = ["bash", ROOT / "scripts/launch.sh", *arguments.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def config_keys():
    rules = ("choices", "least", "above", "most")
    return {
        name: {"default": value} | {rule: definition.metadata[rule] for rule in rules if rule in definition.metadata}
        for name, definition, value in leaves(Config())
    }


def loaded(command, arguments):
    """Each key's value, also under its aliases."""
    values = {name: value for name, _, value in leaves(load_config(arguments, command))}
    return values | {alias: values[name] for alias, name in ALIASES.items() if name in values}


def resolve(name):
    return pkgutil.resolve_name(f"spmd_rl:{name}")


def parameters(function):
    """As they are written, without types: `size`, `dp_group=None`, `**kwargs`; `keyword x` if it has no place."""
    return [
        ("keyword " if each.kind == each.KEYWORD_ONLY else "") + str(each.replace(annotation=each.empty))
        for each in inspect.signature(function).parameters.values()
    ]
