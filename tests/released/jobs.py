"""The jobs that the release ran and that the tests run again, in a copy of files/, and the names that they write."""

import json
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.jobs import read_jsonl

FILES = Path(__file__).with_name("files")
PLUGINS = Path(__file__).with_name("plugins.py")
STEPS = 4
BATCH = 4
GROUP = 4
SAVED_STEP = {"grpo": 2, "lora": 2, "ppo": 2, "open_groups": 1}

_SAMPLING = "model.path=model data.max_prompt_length=32 data.max_response_length=8 rollout.stop_token_ids=[5,6]"
_REWARD = "reward.custom_reward_function.path=reward.py"
_STEPS = f"data.train_files=rows.jsonl data.train_batch_size={BATCH} actor.optim.lr=3e-3"
_TRAIN = f"{_SAMPLING} {_STEPS} {_REWARD} rollout.n={GROUP}"
_FIELDS = "data.output_fields=[token_counts,finish_reasons,token_ids,log_probs]"
_TURNS = [
    *("rollout.multi_turn.enable=true", "rollout.multi_turn.max_assistant_turns=3", "data.max_response_length=60"),
    *("rollout.multi_turn.tool_config_path=tools.yaml", "rollout.multi_turn.interaction_config_path=users.yaml"),
    *(f"rollout.multi_turn.function_tool_path={PLUGINS}", f"rollout.multi_turn.format={PLUGINS}:parse_calls"),
    *(f"data.transform.path={PLUGINS}", f"rollout.stop_token_ids={list(range(5, 25))}"),
]
_OWN_CODE = (
    *("reward.functions.own", "reward.custom_group_function"),
    *("algorithm.custom_filter", "algorithm.custom_advantage", "actor.custom_loss"),
)


def _run(name, steps, settings):
    folders = f"trainer.default_local_dir={name} trainer.rollout_data_dir={name}/all"
    return f"{settings} {folders} trainer.total_training_steps={steps}".split()


# name: (command, arguments). These go on from what files/ holds.
RESUMED = {
    "grpo": _run(
        "grpo",
        STEPS,
        f"{_TRAIN} actor.use_kl_loss=true actor.kl_loss_coef=0.1 actor.optim.lr_scheduler_type=cosine "
        "data.val_files=rows.jsonl trainer.val_before_train=false trainer.validation_data_dir=grpo/validation "
        "rollout.val_kwargs.n=2 rollout.val_kwargs.temperature=1 trainer.save_best=true trainer.snapshot_freq=4",
    ),
    "lora": _run("lora", STEPS, f"{_TRAIN} model.lora_rank=2 model.target_modules=[q_proj,v_proj,down_proj]"),
    "ppo": _run(
        "ppo",
        STEPS,
        f"{_TRAIN} algorithm.adv_estimator=gae critic.optim.lr=3e-3 actor.ppo_mini_batch_size=2 "
        "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.kl_coef=0.1 "
        "algorithm.kl_ctrl.horizon=20",
    ),
    "open_groups": _run("open_groups", STEPS, f"{_TRAIN} rollout.max_staleness=2 data.max_response_length=16"),
}
JOBS = {name: ("train", arguments) for name, arguments in RESUMED.items()} | {
    "generate": (
        "generate",
        f"{_SAMPLING} {_FIELDS} data.path=rows.jsonl data.output_path=generate/out.jsonl rollout.n=2".split(),
    ),
    "tools": (
        "train",
        [
            *_run("tools", 1, f"{_TRAIN} algorithm.filter_groups.enable=true"),
            *_TURNS,
            *(f"{section}.path={PLUGINS}" for section in _OWN_CODE),
            "reward.functions.own.reward_kwargs.bonus=1",
        ],
    ),
    "distillation": (
        "train",
        [
            *_run("distillation", 1, f"{_TRAIN} algorithm.adv_estimator=distillation distillation.teacher_path=model"),
            f"rollout.custom_episode.path={PLUGINS}",
        ],
    ),
    "sft": (
        "sft",
        f"model.path=model {_STEPS} data.val_files=rows.jsonl trainer.default_local_dir=sft".split(),
    ),
    "eval": (
        "eval",
        [*f"{_SAMPLING} {_REWARD} data.path=rows.jsonl data.output_path=eval/out.parquet rollout.n=4".split(), *_TURNS],
    ),
}


def run_job(here, name):
    """Runs it in the current folder, and returns the names that it wrote, by kind."""
    command, arguments = JOBS[name]
    printed = here(command, *arguments).out
    folder = Path(name)
    if command == "generate":
        names = {"columns": _keys(read_jsonl(folder / "out.jsonl"))}
    elif command == "eval":
        names = {"columns": pq.read_schema(folder / "out.parquet").names, "figures": json.loads(printed)}
    else:
        names = _names_in_run(folder, SAVED_STEP.get(name, -1))
    if Path("calls.txt").exists():
        names["calls"] = set(Path("calls.txt").read_text().splitlines())
    return {kind: sorted(found) for kind, found in names.items() if found}


def _names_in_run(folder, saved_step):
    """Of the steps after the saved one, since the release wrote the others."""
    names = {"metrics": _keys(row for row in read_jsonl(folder / "metrics.jsonl") if row["step"] > saved_step)}
    for kind in ("samples", "all", "validation"):
        files = [file for file in folder.glob(f"{kind}/*.jsonl") if int(file.stem) > saved_step]
        names[f"fields in {kind}/"] = _keys(row for file in files for row in read_jsonl(file))
    return names | {"files": [path.name for path in folder.glob("[!.]*")]}


def _keys(rows):
    return {name for row in rows for name in row}
