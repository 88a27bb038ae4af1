"""`spmd_rl dpo`: training on pairs of a chosen and a rejected response, with all the rest of `sft`."""

from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.data.branches import BranchTokeniser, PairReader
from spmd_rl.data.conversations import ConversationTokeniser
from spmd_rl.data.rows import TaskReader
from spmd_rl.jobs.sft import SftTrainer
from spmd_rl.metrics import Metrics, Summary
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.folder import RunFolder
from spmd_rl.runtime.event_loop import BackgroundLoop


def dpo(config: Config, ranks: Ranks, loop: BackgroundLoop) -> RunFolder:
    return DpoTrainer(config, ranks).run()


class DpoTrainer(SftTrainer):
    command = "dpo"
    unit = "pairs"

    def formats(self) -> tuple[type[TaskReader], type[ConversationTokeniser]]:
        return PairReader, BranchTokeniser

    def update(self, mini_batch: MiniBatch, step: int | None) -> dict[str, float]:
        assert self.config.dpo.beta
        return self.updater.dpo_step(mini_batch, self.config.dpo.beta, step)

    def validate(self, step: int) -> tuple[dict[str, float], float]:
        sums = Metrics()
        for mini_batch in self.validation_batches():
            for name, mean in self.update(mini_batch, step=None).items():
                sums[f"val/{name}"].merge(Summary(mini_batch.trajectories, mean * mini_batch.trajectories))
        metrics = sums.to_dict()
        say(f"validation at step {step}: loss {metrics['val/loss']:.4f}, accuracy {metrics['val/accuracy']:.3f}")
        return metrics, -metrics["val/loss"]
