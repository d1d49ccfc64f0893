"""Configure pytest and Hypothesis, and define the fixtures that all test packages share."""

import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

# Without a GPU, Triton kernels run in the interpreter. This must be set before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# A shell starts a background job with SIGINT ignored. Tests that send it, and their subprocesses, need the default.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Only `make test-stub-gpu` collects the stub GPU tests.
collect_ignore = [] if "STUB_GPU" in os.environ else ["stub_gpu"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["SDM_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """The tests write thousands of files, none of which has to survive a power failure."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def skip_training_charts(request, monkeypatch):
    """Matplotlib takes 40% of a tiny training run. The report's tests, and fixtures of a wider scope, still draw."""
    if request.path.parent.name != "report":
        monkeypatch.setattr("sdm_fast.report.overview.plot_training_charts", lambda _: {})


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture(scope="session")
def tiny_timm(tmp_path_factory):
    """Return the options for a tiny timm backbone with random weights in a local file."""
    import safetensors.torch
    import timm

    file = tmp_path_factory.mktemp("weights") / "test_resnet.safetensors"
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), file)
    return {"arch": "timm/test_resnet", "weights": file, "image_size": 32}


@pytest.fixture(scope="session")
def training_flags(tmp_path_factory, isolated_cache):
    """Return the flags for a training run of about one second. Tests must not modify its directories."""
    from tests.support import make_training_flags

    return make_training_flags(tmp_path_factory.mktemp("data"))
