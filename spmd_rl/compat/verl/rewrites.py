"""verl's keys that have no one key of ours: their meaning depends on others, or they set several."""

from dataclasses import dataclass, field
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.storage import local_path

_CORRECTION = "algorithm.rollout_correction."
_LOSS_MODE = "actor.policy_loss.loss_mode"
_TEACHERS = "distillation.teacher_models."
_DISTILLATION = "distillation.distillation_loss."


@dataclass
class Rewrite:
    values: dict[str, Any]  # the line's, by `native_name`
    read: set[str] = field(default_factory=set)  # names that are dealt with here
    forced: dict[str, Any] = field(default_factory=dict)  # keys of ours, which hold whatever else the line says
    remarks: list[str] = field(default_factory=list)

    def take(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.values.get(name, default)


def rewrite(values: dict[str, Any], is_verl_line: bool) -> Rewrite:
    line = Rewrite(values)
    _two_bounds(line)
    _bypass(line)
    _max_length(line)
    if values.get("distillation.enabled"):
        _distillation(line)
    if values.get("reward.reward_manager.name") == "gdpo":  # all that sets this manager apart
        line.take("reward.reward_manager.name")
        line.forced["data.extra_info.experiment_name"] = "${trainer.experiment_name}"
    if is_verl_line:
        _idle_resume_path(line)
    return line


def _two_bounds(line: Rewrite) -> None:
    name = f"{_CORRECTION}rollout_is_threshold"
    if isinstance(line.values.get(name), str) and "_" in line.values[name]:
        lower, _, upper = line.take(name).partition("_")
        line.forced |= {f"{_CORRECTION}rollout_is_lower": lower, name: upper}


def _bypass(line: Rewrite) -> None:
    if not line.values.get(f"{_CORRECTION}bypass_mode"):
        if line.values.get(_LOSS_MODE) == "bypass_mode":
            raise UsageError(f"{_LOSS_MODE}=bypass_mode needs {_CORRECTION}bypass_mode=true")
        return
    if (kind := line.take(f"{_CORRECTION}loss_type", "ppo_clip")) not in ("ppo_clip", "reinforce"):
        raise UsageError(f"{_CORRECTION}loss_type={kind} is refused: it takes ppo_clip or reinforce")
    loss = "gpg" if kind == "reinforce" else "vanilla"
    if line.values.get(_LOSS_MODE) == "bypass_mode":
        line.take(_LOSS_MODE)
    if loss == "gpg" or _LOSS_MODE in line.read:
        line.forced[_LOSS_MODE] = loss


def _max_length(line: Rewrite) -> None:
    """`sft` limits a conversation to the sum of our two lengths."""
    if (length := line.take("data.max_length")) is None:
        return
    if not isinstance(length, int) or length < 2:
        raise UsageError(f"data.max_length must be a whole number of at least 2, not {length!r}")
    line.forced |= {"data.max_prompt_length": length // 2, "data.max_response_length": length - length // 2}


def _idle_resume_path(line: Rewrite) -> None:
    """verl reads the path only in that mode, so its scripts hold stand-ins. A checkpoint of ours is meant, though."""
    path = line.values.get("trainer.resume_from_path")
    if not isinstance(path, str) or path == "False" or line.values.get("trainer.resume_mode") == "resume_path":
        return
    if not any(any(local_path(path).glob(sign)) for sign in (".metadata", "*/.metadata", "metrics.jsonl")):
        line.take("trainer.resume_from_path")
        line.remarks.append(
            f"trainer.resume_from_path={path} holds no checkpoint, and is not read without resume_mode=resume_path"
        )


def _distillation(line: Rewrite) -> None:
    line.take("distillation.enabled")
    mode = line.take(f"{_DISTILLATION}loss_mode", "k3")
    if "topk" in str(mode):
        raise UsageError(f"{_DISTILLATION}loss_mode={mode} is refused: the teacher scores only the sampled tokens")
    is_advantage = line.take(f"{_DISTILLATION}use_policy_gradient", False)
    has_rewards = line.take(f"{_DISTILLATION}use_task_rewards", True)
    line.forced |= {
        "distillation.teacher_path": _teacher(line),
        "distillation.loss_mode": mode,
        "distillation.loss_max_clamp": line.take(f"{_DISTILLATION}loss_max_clamp"),
        "distillation.use_policy_gradient": is_advantage,
    }
    if has_rewards:
        line.forced["distillation.distillation_loss_coef"] = line.take(f"{_DISTILLATION}distillation_loss_coef", 1.0)
    else:  # verl then drops the policy's whole loss
        line.forced["algorithm.adv_estimator"] = "distillation"
        line.forced |= {"actor.entropy_coeff": 0, "actor.use_kl_loss": False}
    if is_advantage:
        _distillation_clip(line, has_rewards)


def _teacher(line: Rewrite) -> Any:
    """As in verl, teachers with names of their own replace the one called `teacher_model`."""
    names = {name.removeprefix(_TEACHERS).partition(".")[0] for name in line.values if name.startswith(_TEACHERS)}
    names = names - {"teacher_model"} or {"teacher_model"}
    paths = [line.take(f"{_TEACHERS}{name}.model_path") for name in sorted(names)]
    if None in paths:
        raise UsageError(f"distillation.enabled needs {_TEACHERS}{sorted(names)[paths.index(None)]}.model_path")
    if any(path != paths[0] for path in paths):
        raise UsageError(f"{_TEACHERS[:-1]} is refused: it names {len(paths)} teachers, and here one teaches all rows")
    if line.values.get("rollout.temperature", 1) != 1:
        raise UsageError(
            "distillation.enabled needs rollout.temperature=1: verl's teacher always scores at 1, and ours at that "
            "temperature. If that is meant, use distillation.teacher_path"
        )
    return paths[0]


def _distillation_clip(line: Rewrite, has_rewards: bool) -> None:
    """verl gives the teacher's advantage a loss and a clip of its own. Here it shares the actor's."""
    clip = line.take(f"{_DISTILLATION}clip_ratio", 0.2)
    own = {f"actor.clip_ratio_{end}": line.take(f"{_DISTILLATION}clip_ratio_{end}", clip) for end in ("low", "high")}
    own |= {_LOSS_MODE: line.take(f"{_DISTILLATION}policy_loss_mode", "vanilla"), "actor.clip_ratio_c": 3.0}
    if not has_rewards:
        line.forced |= own
        return
    unset = {_LOSS_MODE: "vanilla", "actor.clip_ratio_c": 3.0}
    for key, value in own.items():
        if (line.values | line.forced).get(key, unset.get(key, line.values.get("actor.clip_ratio", 0.2))) != value:
            raise UsageError(f"{key} must be {value}, as for {_DISTILLATION[:-1]}: here the two share one loss")
