"""`spmd_rl generate`."""

from spmd_rl.config.schema import Config
from spmd_rl.jobs.offline import OfflineJob
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.episode import EpisodeFunction


def generate(config: Config, ranks: Ranks, episode: EpisodeFunction | None = None) -> None:
    OfflineJob(config, ranks, is_graded=False, episode=episode).run()
