import os

import pytest

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank compiles its imports again
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    from tests.support.jobs import digit_rows, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "digits.jsonl", digit_rows(12))


@pytest.fixture(scope="session")
def ranks():
    """This process as a job's only rank."""
    from spmd_rl.parallel.rendezvous import join

    return join()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch, request):
    """GPU tests keep the real cache, for its compiled kernels."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("SPMD_RL_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
