"""`spmd_rl check`: what `train` does before it loads weights, and then its plan."""

from spmd_rl.config.schema import Config
from spmd_rl.console import show
from spmd_rl.engine.memory.estimate import Memory
from spmd_rl.engine.memory.sizing import Sizing
from spmd_rl.errors import UsageError
from spmd_rl.jobs.parts import open_models
from spmd_rl.jobs.train import Trainer
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.reward.rewards import Rewards
from spmd_rl.run.preview import ALL_FAILED, describe_prompts, describe_scores
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.types import Score, Task, Trajectory

_PREVIEWED_DRAWS = 1000


def check(config: Config, ranks: Ranks, loop: BackgroundLoop, gpus: int = 0, gpu_gib: float = 0) -> None:
    """With `gpus` it first estimates memory, for which it needs neither data nor weights."""
    if gpus:
        show(Sizing(config, Memory(config, open_models(config), gpu_gib)).describe(gpus))
    if config.data.train_files or config.data.source.path:
        trainer = Trainer(config, ranks, loop, dry_run=True)
        show(trainer.describe(trainer.find_start()))
        show("\n".join(preview := _preview(trainer, loop)))
        rewards = "but a reward FAILED" if ALL_FAILED in preview else "the rewards load"
        show(f"The config and data are in order, {rewards}, and the model is on this machine.")
    elif not gpus:
        raise UsageError("data.train_files is required, unless --gpus asks only for an estimate of memory")


def _preview(trainer: Trainer, loop: BackgroundLoop) -> list[str]:
    config = trainer.config
    tasks = [
        trainer.tasks.get(draw)
        for draw in range(min(trainer.tasks.size or config.data.train_batch_size, _PREVIEWED_DRAWS))
    ]
    prompts = [trainer.tokeniser.token_ids(task) for task in tasks]
    lines = ["", *describe_prompts(prompts, trainer.policy.tokenizer.decode, trainer.tokeniser.limit), ""]
    if config.rollout.custom_episode.path or config.reward.reward_model.model_path or config.reward.grader == "code":
        return [*lines, "No reward was tried: it needs an episode, a reward model or a program.", ""]
    rewards = trainer.worker.judge
    assert isinstance(rewards, Rewards)

    def score(task: Task, trajectory: Trajectory) -> Score:
        if config.rollout.multi_turn.enable:  # as an episode that ends after its first turn
            trajectory.extra_info = {"num_turns": 2, "tool_rewards": [], "turn_scores": []}
        return loop.run(rewards.try_out(task, trajectory, trainer.episodes.chat.encode))

    by_rewards: dict[str | None, list[Task]] = {}
    for task in tasks:
        by_rewards.setdefault(task.data_source if task.data_source in config.reward.sources else None, []).append(task)
    for source, own in by_rewards.items():
        lines += [*describe_scores(own, score, source), ""]
    return lines
