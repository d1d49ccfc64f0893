import os

import pytest

if "STUB_GPU" not in os.environ:
    raise pytest.UsageError("these tests run on the stub GPU: use `make test-stub-gpu`")

from tests.stub_gpu import bindings, support


@pytest.fixture(autouse=True)
def fail_on_faults(monkeypatch):
    """Fails a test in which the stub rejected a call, even if the caller suppressed the error."""
    if not bindings.COMPUTES_VALUES:
        support.disable_convergence_checks(monkeypatch)
    yield
    support.pop_checked_events()
