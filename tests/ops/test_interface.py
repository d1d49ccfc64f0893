"""Tests argument validation, op registration, compilation and the side effects of importing the ops."""

import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sdm_fast import dsa_scores, matrix_log, mcr_loss, pot_scores, transport_plan
from sdm_fast.ops import augment as augment_ops
from sdm_fast.ops import matrix, native, transport
from sdm_fast.ops.augment import augment

X = torch.ones(4, 3)
Y = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: dsa_scores(X[:0], Y), "unlabeled is empty"),
        (lambda: pot_scores(X, Y[:0]), "^labeled is empty"),
        (lambda: dsa_scores(X, Y[:, :2]), "labeled has 2"),
        (lambda: dsa_scores(X, Y.to("meta")), "labeled is on meta"),
        (lambda: dsa_scores(X.long(), Y), "unlabeled must have a floating"),
        (lambda: dsa_scores(X.numpy(), Y), "unlabeled must be a torch.Tensor"),
        (lambda: dsa_scores(X[0], Y), "unlabeled must have at least 2"),
        (lambda: dsa_scores(X.expand(2, 4, 3), Y.expand(3, 2, 3)), "do not broadcast"),
        (lambda: dsa_scores(X, Y, tau=0), "tau"),
        (lambda: dsa_scores(X, Y, tau=math.nan), "tau"),
        (lambda: dsa_scores(X, Y, eps=-1), "eps"),
        (lambda: dsa_scores(X, Y, tol=-1), "tol"),
        (lambda: dsa_scores(X, Y, max_iter=0), "max_iter"),
        (lambda: dsa_scores(X, Y, a=torch.ones(3)), "a must have 4"),
        (lambda: dsa_scores(X, Y, a=torch.tensor([1.0, 1, 1, -1])), "a must be non-negative"),
        (lambda: dsa_scores(X, Y, b=torch.zeros(2), backend="reference"), "b must be non-negative"),
        (lambda: pot_scores(X, Y, k=0.5), "k must"),
        (lambda: pot_scores(X, Y, eps=0), "eps"),
        (lambda: pot_scores(X, Y, b=torch.full((2,), 9.0)), "at least b.sum"),
        (lambda: dsa_scores(X, Y, backend="gpu"), "backend must be"),
        (lambda: dsa_scores(X, Y, backend="cuda"), "cannot run"),
        (lambda: dsa_scores(X.double(), Y, backend="triton"), "cannot run"),
        (lambda: dsa_scores(X, Y, eps=0, backend="triton"), "cannot run"),
        (lambda: transport_plan(X, Y, solver="simplex"), "solver"),
        (lambda: mcr_loss(X, Y), "z1 and z2"),
        (lambda: mcr_loss(X, X, mu=0.5), "mu"),
        (lambda: mcr_loss(X, X, order=0), "order"),
        (lambda: mcr_loss(X, X, backend="cuda"), "cannot run"),
        (lambda: mcr_loss(X, X, order=None, backend="triton"), "cannot run"),
        (lambda: matrix_log(X), "square"),
    ],
)
def test_op_error_names_invalid_argument(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()


def test_select_backend_resolves_auto_and_reference():
    cpu = torch.device("cpu")
    for request, expected in (("auto", "cpu"), ("reference", "reference")):
        assert transport.select_backend(request, cpu, torch.float32, 128, 64, 128) == expected
        assert matrix.select_backend(request, cpu, torch.float32) == expected
        assert augment_ops.select_backend(request, cpu) == expected


def make_leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def make_transport_arguments(x, y, *, b=None, partial, tau_or_k, log, backend):
    a = init = None
    eps = 0.1
    tol = 1e-5
    max_iter = 0
    return x, y, a, b, init, partial, tau_or_k, eps, tol, max_iter, log, backend


def make_batched_dsa_arguments():
    x = make_leaf(2, 6, 4)
    y = make_leaf(2, 5, 4)
    return make_transport_arguments(x, y, b=torch.rand(2, 5), partial=False, tau_or_k=0.1, log=False, backend="auto")


def make_partial_arguments():
    return make_transport_arguments(
        make_leaf(6, 4), make_leaf(5, 4), partial=True, tau_or_k=2.0, log=True, backend="reference"
    )


def make_forest_arguments():
    x, y, a, b = (torch.rand(shape).double() for shape in ((6, 4), (5, 4), 6, 5))
    tau = 0.1
    tol = 1e-9
    max_iter = 0
    return x, y, a, b, tau, tol, max_iter


def make_mcr_arguments(shape, mu, order):
    lam = gamma = 1.0
    return make_leaf(*shape), make_leaf(*shape), lam, gamma, mu, order, "cpu"


def make_augment_arguments():
    images = torch.ones(2, 8, 8, 3).byte()
    index = torch.tensor([1, 0, 1])
    params = torch.ones(3, 11).int()
    mean = [0.5] * 3
    std = [0.2] * 3
    return images, index, params, mean, std, "auto"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("transport", make_batched_dsa_arguments),
        ("transport", make_partial_arguments),
        ("transport_forest", make_forest_arguments),
        ("mcr", lambda: make_mcr_arguments((5, 8), mu=1.0, order=4)),
        ("mcr", lambda: make_mcr_arguments((2, 8, 5), mu=2.0, order=3)),
        ("log_series", lambda: (make_leaf(2, 4, 4), None, 3, "cpu")),
        ("positive_spectrum", lambda: (torch.eye(3).double(), 1e-7)),
        ("augment", make_augment_arguments),
    ],
)
def test_op_passes_opcheck(name, arguments):
    op = getattr(torch.ops.sdm_fast, name).default
    outcomes = torch.library.opcheck(op, arguments())
    assert set(outcomes.values()) == {"SUCCESS"}


def test_ops_compile_with_fullgraph():
    """Traces without code generation. The tests of the training step cover Inductor."""

    def run_all_ops(x, y, images, step):
        masses, info = dsa_scores(x, y, return_info=True)
        covariance = x.T @ x / 100 + torch.eye(6)
        parts = [
            masses,
            pot_scores(x, y),
            dsa_scores(x, y, eps=0),
            mcr_loss(x[:5], y),
            mcr_loss(x[:5], y, order=None),
            matrix_log(covariance),
            matrix_log(covariance, order=3),
        ]
        loss = sum(part.square().sum() for part in parts)
        return loss, info.iterations, augment(images, strong=True, step=step)

    x = make_leaf(9, 6)
    y = make_leaf(5, 6)
    images = torch.randint(256, (4, 8, 8, 3)).byte()

    def compute_results(function):
        loss, iterations, views = function(x, y, images, torch.tensor(3))
        return loss, iterations, views, torch.autograd.grad(loss, (x, y))

    compiled = torch.compile(run_all_ops, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compute_results(run_all_ops), compute_results(compiled), rtol=1e-4, atol=1e-4)


LIST_IMPORTED_MODULES_SCRIPT = """
import os, sys, warnings

import sdm_fast.__main__, sdm_fast.predict, sdm_fast.score, sdm_fast.train

assert "torch" not in sys.modules, "a command loads torch before it has parsed its flags"
for name in list(sys.modules):
    if name.startswith(("sdm_fast", "tyro")):
        del sys.modules[name]

import torch


def get_state():
    return dict(os.environ), list(warnings.filters), torch.get_rng_state().tolist(), torch.get_num_threads()


before = get_state()
import sdm_fast.ops.augment
from sdm_fast import dsa_scores, matrix_log, nn, transport_plan

assert get_state() == before
print(*sys.modules)
"""


def test_ops_import_does_not_load_trainer_or_change_process_state():
    # An earlier test that compiled has set this variable, which would hide a change.
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    command = [sys.executable, "-c", LIST_IMPORTED_MODULES_SCRIPT]
    loaded = set(subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.split())
    assert not loaded & {"sdm_fast.engine", "sdm_fast.data", "sdm_fast.config", "ot", "tyro", "sklearn", "torchvision"}


def test_native_rejects_stale_extension_module(monkeypatch):
    monkeypatch.setattr(native.module, "INTERFACE_VERSION", -1)
    with pytest.raises(ImportError, match="pip install"):
        runpy.run_path(native.__file__)


def test_plain_loop_example_detects_outliers():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/plain_loop.py"))
    auroc = example["main"]()
    assert auroc > 0.85
