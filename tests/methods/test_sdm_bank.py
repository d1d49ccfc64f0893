"""The memory bank's ranks against the POT library and SciPy, and its shift on pools of known composition."""

from typing import NamedTuple

import numpy as np
import pytest
import scipy.linalg
import torch

from sdm_fast import dsa_scores
from sdm_fast.methods import Batch, MethodConfig
from sdm_fast.methods.memory_bank import MemoryBank
from sdm_fast.methods.sdm_bank import SDMBank
from tests.ops.support import compute_dsa_oracle

FEATURE_DIM = 64
CLASS_COUNT = 4
OUTLIER_CLASS = CLASS_COUNT  # the index of the class that has no labels
POOL_SIZE = 5000
UNIFORM_FRACTIONS = torch.full((CLASS_COUNT,), 1 / CLASS_COUNT)
HEAD_WEIGHT = torch.linspace(-1, 1, FEATURE_DIM)
GATE_CLOSED_SHIFT, GATE_OPEN_SHIFT = SDMBank.gate_shift_range


def make_bank(batch_size, sizes):
    config = MethodConfig(
        class_count=CLASS_COUNT,
        pool_size=POOL_SIZE,
        batch_size=batch_size,
        unlabeled_ratio=2,
        tau=SDMBank.default_options["tau"],
        eps=SDMBank.default_options["eps"],
        # The bank reads none of the other fields.
        seed=0,
        steps=1,
        threshold=0,
        ood_weight=0,
        mcr_weight=0,
        k=1,
        consistency_weight=0,
        head_weight=0,
    )
    return MemoryBank(FEATURE_DIM, config, sizes)


def make_batch(labels, step, class_sizes):
    return Batch(
        images=None,
        labels=torch.as_tensor(labels),
        pool_indices=None,
        step=torch.tensor(step),
        class_sizes=torch.as_tensor(class_sizes),
    )


def make_tiny_bank():
    """Return a bank for three batches of 8 unlabeled features, and two batches of 4 labeled ones."""
    return make_bank(batch_size=4, sizes=(24, 8))


def make_tiny_batch(step):
    return make_batch(labels=range(CLASS_COUNT), step=step, class_sizes=[5] * CLASS_COUNT)


def compute_converged_dsa_scores(rows, columns, **options):
    return dsa_scores(rows, columns, **options | {"tol": None})


def compute_ranks(values):
    """Return, for each value, the fraction of the values that are lower."""
    return values.argsort().argsort() / len(values)


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_memory_bank_ranks_whitened_features_of_latest_batches(monkeypatch, steps):
    monkeypatch.setattr("sdm_fast.methods.memory_bank.dsa_scores", compute_converged_dsa_scores)
    # Uneven scales and an offset make the whitening and the centering matter.
    scales = torch.logspace(-1, 1, FEATURE_DIM)
    unlabeled = torch.randn(steps, 8, FEATURE_DIM) * scales + 3
    labeled = torch.randn(steps, 4, FEATURE_DIM) * scales + 3
    bank = make_tiny_bank()
    for step in range(steps):
        output = bank(make_tiny_batch(step), unlabeled[step], labeled[step], UNIFORM_FRACTIONS, HEAD_WEIGHT)

    rows = unlabeled[-3:].flatten(0, 1).double().numpy()
    columns = labeled[-2:].flatten(0, 1).double().numpy()
    covariance = np.cov(rows.T, bias=True)
    mean_eigenvalue = np.trace(covariance) / FEATURE_DIM
    whitening = scipy.linalg.inv(scipy.linalg.sqrtm(covariance + mean_eigenvalue * np.eye(FEATURE_DIM)))
    whitened_rows = torch.tensor((rows - rows.mean(0)) @ whitening)
    whitened_columns = torch.tensor((columns - rows.mean(0)) @ whitening)
    masses = compute_dsa_oracle(whitened_rows, whitened_columns, tau=0.3)

    np.testing.assert_allclose(output.mass_ranks, compute_ranks(masses)[-8:], atol=1e-6)
    np.testing.assert_allclose(output.head_ranks, compute_ranks(rows @ HEAD_WEIGHT.numpy())[-8:], atol=1e-6)


class SimulationResult(NamedTuple):
    shifts: np.ndarray  # of each step after the moving average has warmed up
    ranks: np.ndarray  # of the last unlabeled batch
    classes: np.ndarray  # of that batch


def simulate_training(class_sizes, pool_fractions, seed, scale=1.0):
    """Run a bank on batches from Gaussian classes. A fifth entry of ``pool_fractions`` is for the outlier class."""
    n, m = 32, 64
    steps = 70
    warm_up_steps = 50
    generator = np.random.default_rng(seed)
    centers = generator.normal(size=(CLASS_COUNT + 1, FEATURE_DIM))

    def sample_features(classes):
        noise = generator.normal(size=(len(classes), FEATURE_DIM))
        return torch.tensor(scale * (centers[classes] + noise)).float()

    labels = np.repeat(range(CLASS_COUNT), class_sizes)
    pool_classes = generator.choice(len(pool_fractions), POOL_SIZE, p=pool_fractions)
    labeled = sample_features(labels)
    pool = sample_features(pool_classes)

    bank = make_bank(batch_size=n, sizes=(256, 96))
    shifts = []
    for step in range(steps):
        labeled_indices = generator.integers(len(labels), size=n)
        pool_indices = generator.integers(POOL_SIZE, size=m)
        # The classifier is correct on the known classes, and predicts class 0 for outliers.
        predicted = pool_classes[pool_indices] % CLASS_COUNT
        class_fractions = torch.tensor(np.bincount(predicted, minlength=CLASS_COUNT) / m).float()
        batch = make_batch(labels[labeled_indices], step, class_sizes)
        output = bank(batch, pool[pool_indices], labeled[labeled_indices], class_fractions, HEAD_WEIGHT)
        shifts.append(output.shift.item())
    return SimulationResult(np.array(shifts[warm_up_steps:]), output.mass_ranks.numpy(), pool_classes[pool_indices])


def compute_mean_gate(result):
    """Return the value at which the gate would be frozen after these steps."""
    return np.interp(result.shifts, [GATE_CLOSED_SHIFT, GATE_OPEN_SHIFT], [0, 1]).mean()


@pytest.mark.slow
def test_memory_bank_mean_gate_is_below_two_percent_on_imbalanced_inlier_pools(monkeypatch):
    """The shift is a test statistic, so no bound holds for every pool.

    By chance alone, about one labeled set in 70 differs enough from its pool for the mean shift to open the gate.
    """
    # The shift does not depend on the masses, and solving for them would take most of the time.
    monkeypatch.setattr(MemoryBank, "_compute_log_mass", lambda self, rows, columns, a, b: torch.zeros(len(rows)))
    generator = np.random.default_rng(0)
    results = []
    for seed in range(100):
        class_sizes = generator.integers(10, 200, size=CLASS_COUNT, endpoint=True)
        weights = generator.uniform(0.1, 1, size=CLASS_COUNT)
        results.append(simulate_training(class_sizes, weights / weights.sum(), seed))
    shifts = np.array([result.shifts.mean() for result in results])
    gates = np.array([compute_mean_gate(result) for result in results])

    assert shifts.min() > 0.2
    assert 0.7 < shifts.mean() < 1
    assert np.mean(shifts < GATE_CLOSED_SHIFT) >= 0.97
    assert gates.mean() < 0.02


def test_memory_bank_reports_no_shift_for_imbalanced_labeled_set():
    result = simulate_training(class_sizes=[10, 15, 20, 136], pool_fractions=[0.25] * CLASS_COUNT, seed=17)
    assert 0.2 < result.shifts.mean() < GATE_CLOSED_SHIFT
    assert compute_mean_gate(result) < 0.05


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_memory_bank_reports_shift_and_ranks_outliers_lowest(scale):
    result = simulate_training(
        class_sizes=[50] * CLASS_COUNT, pool_fractions=[0.15, 0.15, 0.15, 0.15, 0.4], seed=0, scale=scale
    )
    is_outlier = result.classes == OUTLIER_CLASS
    assert result.shifts.mean() > GATE_OPEN_SHIFT
    assert result.ranks[is_outlier].mean() < 0.3
    assert result.ranks[~is_outlier].mean() > 0.6


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_memory_bank_gives_finite_ranks_and_zero_shift_for_constant_features(value):
    unlabeled = torch.full((8, FEATURE_DIM), value)
    labeled = torch.full((4, FEATURE_DIM), value)
    output = make_tiny_bank()(make_tiny_batch(0), unlabeled, labeled, UNIFORM_FRACTIONS, HEAD_WEIGHT)
    assert output.mass_ranks.isfinite().all()
    assert output.shift == 0
