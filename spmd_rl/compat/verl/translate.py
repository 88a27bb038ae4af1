"""Turns settings under verl's names into ours, by the tables in keys.py."""

import re
from dataclasses import dataclass, field
from typing import Any

from spmd_rl.compat.verl import keys as verl
from spmd_rl.compat.verl.hydra import merge_as_hydra
from spmd_rl.compat.verl.keys import matches, native_name
from spmd_rl.compat.verl.rewrites import Rewrite, rewrite
from spmd_rl.config.combinations import idle_keys
from spmd_rl.config.derived import has_partner
from spmd_rl.config.keys import DEFAULTS, Setting, is_key, nearest_key
from spmd_rl.config.schema import LOGGERS, Config, leaves
from spmd_rl.config.yaml_text import parse_yaml
from spmd_rl.errors import UsageError

_HYDRAS_OWN_REFERENCE = re.compile(r"\$\{(\.|now:|hydra:)")
_MOST_LISTED = 40
_NEWER_ESTIMATORS = ("gdpo", "gpg", "grpo_passk", "optimal_token_baseline", "tir_optimal_token_baseline")
_UNSET: tuple[Any, ...] = (None, {}, [], "???")


@dataclass
class Translation:
    """The settings under our names, and what became of the others. Our own and unknown keys pass unchanged."""

    command: str
    is_verl_line: bool
    settings: list[Setting] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # verl's defaults, for the keys that the line does not set
    ignored: list[Setting] = field(default_factory=list)
    unused: list[Setting] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    tied: dict[str, Any] = field(default_factory=dict)  # settings that must agree with the merged config

    def drop_unused(self, config: Config) -> bool:
        """Drops settings that the run does not use, which verl allows. True if `config` must be merged again."""
        keys = [key for key in _unused_keys(config) if self.is_verl_line or matches(key, verl.MAY_BE_IDLE)]
        dropped = [setting for setting in self.settings if matches(setting.name, " ".join(keys))]
        self.settings = [setting for setting in self.settings if setting not in dropped]
        self.defaults = {name: value for name, value in self.defaults.items() if name not in keys}
        self.unused += dropped
        return bool(keys)

    def relax(self, config: Config) -> bool:
        """Changes, with a remark, the settings that ask for more than there is. True as for `drop_unused`."""
        rollout = config.rollout
        batch = config.data.train_batch_size
        mini_batch = config.actor.ppo_mini_batch_size or batch
        if mini_batch > batch > 0 and self.command in ("train", "check"):
            self.remarks.append(
                f"actor.ppo_mini_batch_size={mini_batch} exceeds the batch, so an update takes all {batch} prompts"
            )
            self.settings.append(Setting("actor.ppo_mini_batch_size", batch))
            return True
        if rollout.multi_turn.enable and not (has_partner(rollout) or rollout.custom_episode.path):
            self.remarks.append("rollout.multi_turn.enable has no tool or interaction, so each episode is one turn")
            self.settings = [setting for setting in self.settings if not matches(setting.name, "rollout.multi_turn")]
            return True
        return False

    def check_ties(self, config: Config) -> None:
        ours = {name: value for name, _, value in leaves(config)}
        reward = config.reward
        has_critic = config.algorithm.adv_estimator == "gae"
        has_model = bool(reward.reward_model.model_path)
        for name, value in self.tied.items():
            is_used = has_critic if "critic" in name else reward.overlong_buffer.len if "resp_len" in name else True
            if (key := verl.TIED.get(name)) and is_used and value != ours[key]:
                raise UsageError(f"{name}={value} is refused: here it is always {key} ({ours[key]})")
        if self.tied.get("critic.enable", has_critic) != has_critic:
            raise UsageError(f"critic.enable={not has_critic} is refused: there is a critic with gae, and only then")
        if self.tied.get("reward.reward_model.enable") and not has_model:
            raise UsageError("the reward model is enabled, but reward.reward_model.model_path names none")
        if self.is_verl_line and has_model and reward.custom_reward_function.path and not reward.weights:
            raise UsageError(
                "verl lets a reward function call the reward model; here their scores add up. "
                "If that is meant, give one of them a weight, as in reward.weights.model=1"
            )

    def describe_defaults(self) -> str:
        shown = (f"{name}={'null' if value is None else value}" for name, value in self.defaults.items())
        return f"this is read as a verl line, so verl's defaults hold: {', '.join(shown)}" if self.defaults else ""

    def notice(self) -> str:
        lists = {"they have no meaning here": self.ignored, "this run does not turn on what they set": self.unused}
        lines = [f"ignored, as {reason}: {_listed(settings)}" for reason, settings in lists.items() if settings]
        return "\n".join(f"note: {line}" for line in (self.describe_defaults(), *self.remarks, *lines) if line)


def translate(given: list[Setting], command: str) -> Translation:
    is_sft_line = _is_sft_line(given, command)
    result = Translation(command, is_sft_line or any(matches(setting.name, verl.MARKS) for setting in given))
    given = merge_as_hydra(given) if result.is_verl_line else given
    if refusals := [f"{s.name}={s.value} is refused: {why}" for s in given if (why := _refusal(s))]:
        raise UsageError("\n".join(refusals))
    values = {native_name(setting.name): setting.value for setting in given if setting.value not in _UNSET}
    if result.is_verl_line and command in ("train", "check"):
        _check_old_kl(values)
    result.tied = {name: value for name, value in values.items() if name in verl.CHECKED_LAST}
    is_on = {name: values.get(name, default or not result.is_verl_line) for name, default in verl.SWITCHES.items()}
    turned_off = " ".join(name.removesuffix(".enable") for name in verl.SWITCHES if not is_on[name])
    implied = {name: Setting(*verl.IMPLIED[name, value]) for name, value in verl.IMPLIED if values.get(name) == value}
    rewritten = rewrite(values, result.is_verl_line)
    for setting in given:
        if native_name(setting.name) not in (*verl.CHECKED_LAST, *verl.STAND_INS, *implied, *rewritten.read):
            _place(setting, turned_off, result)
    stand_ins = [Setting(key, values[name]) for name, keys in verl.STAND_INS.items() if name in values for key in keys]
    if values.get("reward.sandbox_fusion.url"):
        stand_ins += _own_sandbox(values, result)
    result.settings = [*stand_ins, *result.settings, *implied.values()]
    _force(rewritten, result)
    if result.is_verl_line:
        named = {setting.name for setting in result.settings}
        sections = verl.DEFAULTS_BY_COMMAND.get(command, "*")
        defaults = {name: value for name, value in verl.VERL_DEFAULTS.items() if matches(name, sections)}
        result.defaults = {n: v for n, v in (verl.SFT_DEFAULTS if is_sft_line else defaults).items() if n not in named}
    return result


def _is_sft_line(given: list[Setting], command: str) -> bool:
    marks = [setting.name for setting in given if matches(setting.name, verl.SFT_MARKS)]
    if marks and command != "sft":
        raise UsageError(
            f"unknown key {marks[0]}. Did you mean {nearest_key(marks[0])}? "
            "A line of verl's SFT trainer is for `spmd_rl sft`"
        )
    return bool(marks)


def _force(rewritten: Rewrite, result: Translation) -> None:
    forced = rewritten.forced
    result.unused += [each for each in result.settings if each.name in forced and each.value != forced[each.name]]
    result.settings = [each for each in result.settings if each.name not in forced]
    result.settings += [Setting(name, value) for name, value in forced.items()]
    result.remarks += rewritten.remarks


def _own_sandbox(values: dict[str, Any], result: Translation) -> list[Setting]:
    """A line that names verl's sandbox server asks for code to be run, which the code grader does here."""
    result.remarks.append("sandbox_fusion.url is not called: it stands for reward.grader=code, in our own sandbox")
    memory = "reward.sandbox_fusion.memory_limit_mb"
    result.ignored = [each for each in result.ignored if not native_name(each.name).endswith((memory, "fusion.url"))]
    limits = [Setting("reward.code.memory_mb", values[memory])] if memory in values else []
    return [Setting("reward.grader", "code"), *limits]


def _check_old_kl(values: dict[str, Any]) -> None:
    """Before verl had the switch, it put the KL in the reward whenever it was not in the loss."""
    weight = values.get("algorithm.kl_ctrl.kl_coef")
    is_newer = "algorithm.use_kl_in_reward" in values or values.get("algorithm.adv_estimator") in _NEWER_ESTIMATORS
    if weight and not is_newer and not values.get("actor.use_kl_loss"):
        raise UsageError(
            f"algorithm.kl_ctrl.kl_coef={weight} is a KL penalty in older verl, and does nothing in newer. "
            "Add algorithm.use_kl_in_reward=true for the penalty, or =false for none"
        )


def _listed(settings: list[Setting]) -> str:
    """Names the settings. Of a long list, such as a whole config of verl's, those from files are only counted."""
    shown = settings if len(settings) <= _MOST_LISTED else [setting for setting in settings if setting.is_typed]
    more = [f"{len(settings) - len(shown)} keys from files"] if len(shown) < len(settings) else []
    return ", ".join([*(setting.name for setting in shown), *more])


def _refusal(given: Setting) -> str | None:
    name = native_name(given.name)
    value = given.value
    if value in _UNSET or is_key(name) or matches(name, "*_target_ reward.reward_model.rollout reward_model.rollout"):
        return None
    if given.is_typed and matches(name, verl.MEDIA):
        return "only text and images are supported, not video or audio"
    if name in verl.SWITCHES and not isinstance(value, bool):
        return "it takes true or false"
    allowed, reason = next(((values, why) for names, values, why in verl.ONLY if matches(name, names)), ((value,), ""))
    return None if value in allowed else reason


def _place(given: Setting, turned_off: str, result: Translation) -> None:
    """Adds a setting to `result` as ignored, as unused, or under our name."""
    name = native_name(given.name)
    is_ignored = verl.is_foreign(name)
    if is_ignored or (verl.is_ours(name) and matches(name, turned_off)):
        if given.value not in _UNSET:
            (result.ignored if is_ignored else result.unused).append(given)
        return
    is_verls = result.is_verl_line or name != given.name
    has_default = name in DEFAULTS or given.name == "data.enable_thinking_default"
    if given.value not in _UNSET or not is_verls or not has_default or matches(name, verl.EMPTY_COUNTS):
        if name == "data.train_files" and result.is_verl_line and result.command == "generate":
            name = "data.path"
        result.settings.append(given._replace(name=name, value=_our_value(given, result)))


def _our_value(given: Setting, result: Translation) -> Any:
    name = native_name(given.name)
    value = given.value
    others = next((table for names, table in verl.VALUES.items() if matches(name, names)), {})
    if isinstance(value, str) and result.is_verl_line and _HYDRAS_OWN_REFERENCE.search(value):
        raise UsageError(f"{given.name}: {value} needs Hydra. Refer to a key by its whole name, or use the shell")
    if isinstance(value, str) and matches(name, verl.LISTS) and re.fullmatch(r"\[.*\]", value, re.DOTALL):
        value = parse_yaml(value, name, as_text=True)
    if name == "trainer.logger" and given.value not in _UNSET:
        names = [others.get(each, each) for each in map(str, value if isinstance(value, list) else [value])]
        if missing := [each for each in names if each in verl.OTHER_LOGGERS]:
            result.remarks.append(f"{name}: there is no {' or '.join(missing)}, only {', '.join(LOGGERS)}")
        return [each for each in names if each not in missing]
    if name == "rollout.name" and value in ("vllm", "trtllm"):
        result.remarks.append(f"{given.name}={value}: our own engine samples instead, SGLang on a GPU")
    if name == "rollout.load_format" and result.is_verl_line and value == "dummy":
        return None  # verl loads real weights later, whatever the command
    return value if isinstance(value, list | dict) else others.get(value, value)


def _unused_keys(config: Config) -> list[str]:
    keys = list(idle_keys(config))
    actor = config.actor
    budget = (actor.ppo_max_token_len_per_gpu or 0) * actor.ulysses_sequence_parallel_size
    if 0 < budget < config.data.max_prompt_length + config.data.max_response_length:
        keys.append("actor.ppo_max_token_len_per_gpu")  # verl reads it only with use_dynamic_bsz
    if config.rollout.name == "hf" and config.rollout.tensor_model_parallel_size > 1:
        keys.append("rollout.tensor_model_parallel_size")
    for role, optim in (("actor", config.actor.optim), ("critic", config.critic.optim)):
        if optim.lr_warmup_steps and optim.lr_warmup_steps_ratio:
            keys.append(f"{role}.optim.lr_warmup_steps_ratio")
    return keys
