import json
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank compiles its imports again
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and tests run side by side
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Workers take whole files. These go first, so that none is left to run alone at the end.
SLOW_FILES = (
    "gradients layouts experts checkpoints train algorithm_jobs api offline launch multi_turn_jobs partial_rollouts"
)


def pytest_configure(config):
    import torch

    from tests.support.jobs import Job

    Job.may_fork = config.option.markexpr.startswith(("not ", "faults", "sglang"))  # the first is the default suite
    if not torch.version.cuda:  # jobs refuse to leave GPUs idle, unless those are hidden
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config.option.loadscopereorder = False  # xdist would put the files with few tests last, however slow


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOW_FILES.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    from tests.support.jobs import digit_rows, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "digits.jsonl", digit_rows(12))


@pytest.fixture
def ranks():
    """This process as a job's only rank."""
    from spmd_rl.parallel.rendezvous import join
    from spmd_rl.runtime.status import Status

    with join(Status(), collective_timeout=600) as ranks:
        yield ranks


@pytest.fixture
def here(capfd):
    """Runs a command in this process, which saves the imports of a launch. Returns what it printed."""
    from spmd_rl.jobs.launch import launch

    def here(command, *arguments, **options):
        capfd.readouterr()
        result = launch(command, [*map(str, arguments), "reward.num_workers=1"], **options)
        if command == "eval":
            print(json.dumps(result))
        return capfd.readouterr()

    return here


@pytest.fixture(autouse=True)
def _end_jobs():
    """A test that fails may leave a job running, which would slow all later ones."""
    from tests.support.jobs import started_jobs

    started_jobs.clear()  # those of wider fixtures are theirs to end
    yield
    for job in started_jobs:
        if job.process.poll() is None:
            job.kill()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch, request):
    """GPU tests keep the real cache, for its compiled kernels."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("SPMD_RL_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
