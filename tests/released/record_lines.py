"""Command lines that the release accepted, and what it made of each. Runs only in the release: see make.py."""

from collections import Counter, defaultdict
from pathlib import Path

import yaml

from spmd_rl.config import verl
from spmd_rl.config.arguments import read_settings
from spmd_rl.config.keys import DEFAULTS, is_key
from spmd_rl.errors import UsageError
from tests.released.surface import loaded

OWN = "model.path=m data.train_files=t"
OFFLINE = "data.path=p data.output_path=o.jsonl"
VERL = "actor_rollout_ref.model.path=m data.train_files=t"
TOOLS = "actor_rollout_ref.rollout.multi_turn.tool_config_path=t.yaml"
TURNS = f"{TOOLS} actor_rollout_ref.rollout.multi_turn.enable=true"
HYDRA_FILES = {
    "main.yaml": "defaults: [base, {rollout: wide}, _self_]\ntrainer: {seed: 3}\n",
    "base.yaml": "trainer: {seed: 2, total_epochs: 5}\n",
    "rollout/wide.yaml": "n: 16\n",
    "on_verl.yaml": "defaults: [ppo_trainer, _self_]\nhydra: {searchpath: ['file://configs/rollout']}\n",
}
# By the renamed key: a value, and what else the line needs for it to have an effect.
_VALUES = {
    "reward.overlong_buffer": ".len=7",
    "reward.custom_reward_function": ".path=r.py",
    "reward.reward_model.enable": "=true reward_model.model.path=r",
    "reward.reward_model.model_path": "=r reward_model.enable=true",
    "reward.reward_manager.name": "=dapo",
    "rollout.engine_kwargs": ".page_size=2",
    "rollout.multi_turn.max_assistant_turns": f"=7 {TURNS}",
    "actor.optim.lr_scheduler_type": "=cosine",
    "critic.optim.lr_scheduler_type": "=cosine",
}
_NEEDED = {"rollout.multi_turn": TURNS, "algorithm.filter_groups": "algorithm.filter_groups.enable=true rollout.n=2"}


def record_lines(verl_config):
    """Also writes the files that the lines name, into the current folder."""
    _write_configs(verl_config)
    lines = [
        *((command, OWN) for command in ("train", "sft", "check")),
        *((command, VERL) for command in ("train", "sft", "check")),
        *((command, f"model.path=m {OFFLINE}") for command in ("generate", "eval")),
        *((command, f"actor_rollout_ref.model.path=m {OFFLINE}") for command in ("generate", "eval")),
        ("eval", "data.path=p data.response_key=responses"),
        ("train", " ".join([OWN, *(f"{alias}={number}" for number, alias in enumerate(verl.ALIASES, 5))])),
        *(("train", f"{OWN} {line}") for line in _hydra_lines()),
        ("train", f"configs/verl.yaml {VERL} critic.model.path=m data.val_files=v {TURNS}"),
        *(("train", f"{VERL} {line}") for line in (*_joined(_mapped_lines()), *_ignored_lines())),
    ]
    return [{"command": command, "line": line, "changes": _changes(command, line)} for command, line in lines]


def _write_configs(verl_config):
    Path("configs/rollout").mkdir(parents=True)
    for name, text in HYDRA_FILES.items():
        Path("configs", name).write_text(text)
    keys = yaml.safe_dump(yaml.safe_load(Path(verl_config).read_text()), default_flow_style=True, width=116)
    Path("configs/verl.yaml").write_text(f"# The keys and defaults of verl 0.9.1's PPO config (Apache-2.0).\n{keys}")


def _changes(command, line):
    values = loaded(command, line.split())
    return {name: values[name] for name, default in DEFAULTS.items() if values[name] != default}


def _hydra_lines():
    yield from (f"{flag} configs --config-name main" for flag in ("--config-path", "-cp", "--config-dir", "-cd"))
    yield from ("--config-path=configs -cn=main.yaml", "-cp configs -cn on_verl", "--config-name=ppo_trainer")
    yield "configs/main.yaml +rollout.top_k=5 ++trainer.seed=9 ~trainer.total_epochs"


def _mapped_lines():
    """One for each older spelling of a key or of a value."""
    for old, new in verl.RENAMED.items():
        yield _spelled(old) + _VALUES.get(new, "=true" if DEFAULTS.get(new) is False else "=7")
    yield from ("actor_rollout_ref.actor.clip_ratio=0.3", "actor_rollout_ref.rollout.seed=7")
    yield f"actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent {TOOLS}"
    for name, values in verl.VALUES.items():
        needed = _NEEDED.get(name.rpartition(".")[0], "")
        yield from (f"{_spelled(name)}={value} {needed}".strip() for value in values)
    yield f"trainer.logger=[console,{','.join(verl._OTHER_LOGGERS)}]"


def _joined(lines):
    """Loading a line takes a while, so those that set different keys become one."""
    plain = _changes("train", VERL)
    joined = []  # (keys, parts)
    for line in lines:
        changes = _changes("train", f"{VERL} {line}")
        keys = {name for name in changes | plain if changes.get(name) != plain.get(name)}
        keys |= {verl.native_name(setting.partition("=")[0]) for setting in line.split()}
        if all(keys & taken for taken, _ in joined):
            joined.append((set(), []))
        taken, parts = next(entry for entry in joined if not keys & entry[0])
        taken |= keys
        parts.append(line)
    return [" ".join(parts) for _, parts in joined]


def _ignored_lines():
    """The names in the release's tables that change nothing, in as few lines as hold each of their values."""
    tables = [*((names, (1,)) for names in verl.IGNORED), *((names, values) for names, values, _ in verl.ONLY)]
    lines = defaultdict(list)
    seen = Counter()
    for names, values in tables:
        for name in (name for name in names.split() if "*" not in name[1:] and not is_key(name)):
            for setting in filter(_is_ignored, (f"{_spelled(name)}={value}" for value in values)):
                lines[seen[name]].append(setting)
                seen[name] += 1
    return map(" ".join, lines.values())


def _is_ignored(setting):
    try:
        return bool(verl.translate(read_settings([setting]), "train").ignored)
    except UsageError:
        return False


def _spelled(pattern):
    """As verl has it. The actor stands for any role."""
    name = f"actor.{pattern.lstrip('*.')}" if pattern.startswith("*") else pattern
    return verl.PREFIX + name if name.split(".")[0] in ("actor", "rollout", "ref", "model") else name
