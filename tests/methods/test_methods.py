"""Each method's loss against a NumPy reference, and its convergence on the digits.

The papers' constants are repeated here, so that a change to one in a method fails a test.
"""

import math

import numpy as np
import pytest
import torch
from scipy.special import expit, logit, softmax

from sdm_fast.data.presets import PRESETS
from sdm_fast.methods import Batch
from sdm_fast.methods.memory_bank import BankOutput
from sdm_fast.methods.otsu import compute_otsu_mask
from tests.engine.support import PAPER_METHODS, make_model
from tests.ops.support import compute_dsa_oracle, compute_pot_oracle
from tests.ops.test_matrix import compute_mcr_oracle
from tests.support import run_training

# These are the settings of ``make_model``.
CLASS_COUNT = 3
POOL_SIZE = 60
N, M = 4, 8
THRESHOLD = 0.4

IMAGE_SHAPE = (2, 8, 8)  # as many pixels as the network has features
LABELS = [0, 2, 1, 2]
POOL_INDICES = [3, 1, 4, 1, 5, 9, 2, 6]
POOL_SELECTED = np.arange(POOL_SIZE) % 3 > 0
SELECTED = POOL_SELECTED[POOL_INDICES]


class FlattenBackbone(torch.nn.Module):
    """A backbone whose features are the pixels, so that the test chooses them."""

    def forward(self, images):
        return images.flatten(1)


def make_random_model(method):
    """Return a method with random heads on the ``FlattenBackbone`` backbone, for a run of 1000 steps."""
    model = make_model(method=method, steps=1000)
    model.backbone = FlattenBackbone()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.15)
    if hasattr(model, "selected"):
        model.selected.copy_(torch.from_numpy(POOL_SELECTED))
    return model


def make_random_batch(model, step=0):
    return Batch(
        images=torch.randn(N + M * len(model.views), *IMAGE_SHAPE),
        labels=torch.tensor(LABELS),
        pool_indices=torch.tensor(POOL_INDICES),
        step=torch.tensor(step),
        class_sizes=torch.full((CLASS_COUNT,), 4),
    )


def split_features(batch):
    """Return the labeled features and then each view's, in float64."""
    features = batch.images.detach().flatten(1).double().numpy()
    return np.split(features, range(N, len(features), M))


def run_forward(model, batch):
    loss, _ = model(batch)
    return loss.item()


def apply_linear(layer, features):
    outputs = features @ layer.weight.detach().double().numpy().T
    if layer.bias is None:
        return outputs
    return outputs + layer.bias.detach().numpy()


def apply_sigmoid_head(layer, features):
    return expit(apply_linear(layer, features))[:, 0]


def compute_class_probabilities(model, features):
    return softmax(apply_linear(model.classifier, features), axis=1)


def compute_cross_entropy(probabilities, labels):
    return np.array([-math.log(row[label]) for row, label in zip(probabilities, labels)])


def compute_soft_cross_entropy(probabilities, targets):
    return -(targets * np.log(probabilities)).sum(1)


def compute_binary_cross_entropy(probabilities, targets):
    return -(targets * np.log(probabilities) + (1 - targets) * np.log(1 - probabilities))


def compute_binary_entropy(probabilities):
    return compute_binary_cross_entropy(probabilities, probabilities)


def list_wrong_classes(label):
    return [k for k in range(CLASS_COUNT) if k != label]


def compute_supervised_loss(model, labeled):
    return compute_cross_entropy(compute_class_probabilities(model, labeled), LABELS).mean()


def compute_fixmatch_loss(model, labeled, weak, strong):
    guesses = compute_class_probabilities(model, weak)
    confident = guesses.max(1) >= THRESHOLD
    losses = compute_cross_entropy(compute_class_probabilities(model, strong), guesses.argmax(1))
    return compute_supervised_loss(model, labeled) + losses[confident].sum() / M


def compute_outlier_loss(unlabeled_scores, labeled_scores, targets):
    squared_errors = ((unlabeled_scores - targets) ** 2).sum() + ((labeled_scores - 1) ** 2).sum()
    return squared_errors / (M + N)


def compute_dsa_loss(model, labeled, weak, strong):
    masses = compute_dsa_oracle(torch.tensor(strong), torch.tensor(labeled)).numpy()
    targets = np.minimum(1, M * masses)
    head = model.head.linear
    loss_ood = compute_outlier_loss(apply_sigmoid_head(head, strong), apply_sigmoid_head(head, labeled), targets)
    return compute_fixmatch_loss(model, labeled, weak, strong) + 0.01 * loss_ood


def compute_sdm_loss(model, labeled, weak, strong, second_strong):
    both_views = torch.tensor(np.concatenate([strong, second_strong])).float()
    first, second = model.mcr.projector(both_views).detach().chunk(2)
    return compute_dsa_loss(model, labeled, weak, strong) + 0.01 * compute_mcr_oracle(first, second)


def compute_pot_loss(model, labeled, weak, strong):
    targets = compute_pot_oracle(torch.tensor(weak), torch.tensor(labeled)).numpy()
    loss_ood = compute_outlier_loss(
        apply_linear(model.head, strong)[:, 0], apply_linear(model.head, labeled)[:, 0], targets
    )
    return compute_fixmatch_loss(model, labeled, weak, strong) + 0.01 * loss_ood


REFERENCE_LOSSES = {
    "fixmatch": compute_fixmatch_loss,
    "pot": compute_pot_loss,
    "dsa": compute_dsa_loss,
    "sdm": compute_sdm_loss,
}


@pytest.mark.parametrize("method", REFERENCE_LOSSES)
def test_fixmatch_family_loss_matches_reference(method):
    model = make_random_model(method)
    batch = make_random_batch(model)
    expected = REFERENCE_LOSSES[method](model, *split_features(batch))
    assert run_forward(model, batch) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("shift", "gate"), [(0.9, 0), (1.4, 0.25), (5, 1)])
def test_sdm_bank_adds_soft_label_loss_and_gated_head(shift, gate):
    model = make_random_model("sdm-bank")
    batch = make_random_batch(model)
    _, weak, strong, second_strong = split_features(batch)
    strong_rows = slice(N + M, N + 2 * M)
    sdm = make_random_model("sdm")
    sdm.load_state_dict(model.state_dict(), strict=False)

    bank_output = BankOutput(mass_ranks=torch.rand(M), head_ranks=torch.rand(M), shift=torch.tensor(shift))
    model.bank.register_forward_hook(lambda *_: bank_output)
    batch.images.requires_grad_()
    loss, metrics = model(batch)

    # The loss is that of sdm and two more terms.
    scores = apply_sigmoid_head(model.bank_head, strong)
    targets = np.interp((bank_output.mass_ranks + bank_output.head_ranks) / 2, [0.2, 0.6], [0, 1])
    loss_bank = compute_binary_cross_entropy(scores, targets).mean()
    loss_soft = compute_soft_cross_entropy(
        compute_class_probabilities(model, second_strong), compute_class_probabilities(model, weak)
    ).mean()
    assert loss.item() == pytest.approx(run_forward(sdm, batch) + loss_bank + loss_soft, abs=1e-5)

    # The head gets the full gradient, and the backbone's gradient is scaled by the gate.
    head_gradient, backbone_gradient = torch.autograd.grad(metrics["loss_bank"], [model.bank_head.bias, batch.images])
    assert head_gradient.item() == pytest.approx((scores - targets).mean(), abs=1e-6)
    ungated_gradient = np.outer(scores - targets, model.bank_head.weight.detach()) / M
    np.testing.assert_allclose(backbone_gradient[strong_rows].flatten(1), gate * ungated_gradient, atol=1e-6)

    # The score blends the two heads.
    _, _, predicted = model.predict(batch.images[strong_rows])
    blend = (1 - gate) * apply_sigmoid_head(model.head.linear, strong) + gate * scores
    np.testing.assert_allclose(predicted.detach(), blend, atol=1e-6)


def test_sdm_bank_gate_tracks_shift_then_freezes_at_mean():
    model = make_random_model("sdm-bank")
    model.gate_averaging_steps = (2, 5)
    shifts = iter([2, 1, 1.4, 2, 1.4, 9, 0])

    def override_shift(bank, arguments, bank_output):
        return bank_output._replace(shift=torch.tensor(next(shifts)))

    model.bank.register_forward_hook(override_shift)
    gates = []
    for step in range(7):
        _, metrics = model(make_random_batch(model, step))
        gates.append(metrics["trust"])
    assert torch.stack(gates).tolist() == pytest.approx([1, 0, 0.25, 0.625, 0.5, 0.5, 0.5], abs=1e-6)


@pytest.mark.parametrize("dataset", PRESETS)
def test_sdm_bank_first_head_matches_sdm_for_every_preset(dataset):
    sdm = make_model(method="sdm", dataset=dataset)
    sdm_bank = make_model(method="sdm-bank", dataset=dataset)
    assert sdm_bank.ood_weight == sdm.ood_weight
    assert sdm_bank.head.options == sdm.head.options


def test_openmatch_loss_matches_reference():
    model = make_random_model("openmatch")
    batch = make_random_batch(model, step=500)
    labeled, weak, second_weak, strong = split_features(batch)

    def compute_inlier_probabilities(features):
        pairs = apply_linear(model.one_vs_all, features).reshape(-1, 2, CLASS_COUNT)
        return softmax(pairs, axis=1)[:, 0]

    loss_ova = 0
    for o, label in zip(compute_inlier_probabilities(labeled), LABELS):
        hardest = min(math.log(1 - o[k]) for k in list_wrong_classes(label))
        loss_ova += (-math.log(o[label]) - hardest) / N

    first = compute_inlier_probabilities(weak)
    second = compute_inlier_probabilities(second_weak)
    loss_entropy = compute_binary_entropy(np.array([first, second])).mean()
    loss_consistency = 2 * ((first - second) ** 2).sum() / M

    pseudo_labels = compute_class_probabilities(model, weak).argmax(1)
    loss_fix = compute_cross_entropy(compute_class_probabilities(model, strong), pseudo_labels)[SELECTED].mean()

    expected = (
        compute_supervised_loss(model, labeled) + loss_ova + 0.1 * loss_entropy + 0.5 * loss_consistency + loss_fix
    )
    assert run_forward(model, batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("step", "ramp"), [(0, None), (625, 0.5)])
def test_mtcf_loss_matches_reference(step, ramp):
    model = make_random_model("mtcf")
    batch = make_random_batch(model, step)
    labeled, weak, second_weak = split_features(batch)
    assert model.second_stage_start == 250

    pool_targets = model.pool_targets.uniform_().numpy()
    expected = -np.log(apply_sigmoid_head(model.head, labeled)).mean()
    expected += compute_binary_cross_entropy(apply_sigmoid_head(model.head, weak), pool_targets[POOL_INDICES]).mean()

    eligible = np.concatenate([np.ones(N, bool), SELECTED, SELECTED])
    partners, mixup_weight = model.sample_mixup(batch, torch.tensor(eligible).float())
    partners = partners.numpy()
    mixup_weight = mixup_weight.numpy()
    assert eligible[partners].all()
    assert 0.5 <= mixup_weight <= 1

    def apply_mixup(rows):
        return mixup_weight * rows + (1 - mixup_weight) * rows[partners]

    if step >= model.second_stage_start:
        sharpened = (
            (compute_class_probabilities(model, weak) + compute_class_probabilities(model, second_weak)) / 2
        ) ** 2
        guesses = sharpened / sharpened.sum(1, keepdims=True)
        targets = apply_mixup(np.concatenate([np.eye(CLASS_COUNT)[LABELS], guesses, guesses]))
        predictions = compute_class_probabilities(model, apply_mixup(np.concatenate([labeled, weak, second_weak])))
        loss_x = compute_soft_cross_entropy(predictions[:N], targets[:N]).mean()
        errors = predictions[N:] - targets[N:]
        loss_u = (errors[eligible[N:]] ** 2).mean()
        expected += loss_x + 75 * ramp * loss_u
    assert run_forward(model, batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("step", "ramp"), [(0, None), (375, 0.5)])
def test_t2t_loss_matches_reference(step, ramp):
    model = make_random_model("t2t")
    batch = make_random_batch(model, step)
    labeled, weak, strong, last_view = split_features(batch)
    assert model.second_stage_start == 250

    def compute_match(features, labels):
        embeddings = model.embedding.weight.detach().numpy()[labels]
        hidden = apply_linear(model.matcher[0], np.hstack([features, embeddings]))
        return apply_sigmoid_head(model.matcher[2], np.maximum(hidden, 0))

    turns = model.sample_rotations(batch).tolist()
    images = last_view.reshape(M, *IMAGE_SHAPE)
    rotated = np.array([np.rot90(image, count, axes=(1, 2)).ravel() for image, count in zip(images, turns)])
    loss_rotation = compute_cross_entropy(softmax(apply_linear(model.rotation, rotated), axis=1), turns).mean()

    random_negatives = model.sample_negatives(batch).numpy()
    assert (random_negatives != LABELS).all()
    hard_negatives = []
    for probabilities, label in zip(compute_class_probabilities(model, labeled), LABELS):
        wrong = list_wrong_classes(label)
        hard_negatives.append(wrong[probabilities[wrong].argmax()])
    loss_match = -np.log(compute_match(labeled, LABELS)).mean()
    loss_match -= np.log(1 - compute_match(labeled, hard_negatives)).mean()
    loss_match -= np.log(1 - compute_match(labeled, random_negatives)).mean()

    expected = compute_supervised_loss(model, labeled) + loss_rotation + loss_match
    if step >= model.second_stage_start:
        guesses = compute_class_probabilities(model, weak)
        sharpened = softmax(apply_linear(model.classifier, weak) / 0.4, axis=1)
        confident = guesses.max(1) >= 0.8
        uda_losses = confident * compute_soft_cross_entropy(compute_class_probabilities(model, strong), sharpened)
        expected += ramp * uda_losses[SELECTED].mean()
        match_logits = logit(compute_match(weak, guesses.argmax(1)))
        expected += compute_binary_entropy(expit(match_logits - match_logits.mean())).mean()
    assert run_forward(model, batch) == pytest.approx(expected, rel=1e-5)


def test_otsu_mask_minimizes_within_group_variance():
    scores = torch.cat([torch.randn(40), 3 + torch.randn(15)])

    def compute_within_group_variance(threshold):
        groups = (scores[scores <= threshold], scores[scores > threshold])
        return sum(len(group) * group.var(correction=0) for group in groups)

    thresholds = scores.sort().values[:-1]
    best = min(thresholds, key=compute_within_group_variance)
    assert torch.equal(compute_otsu_mask(scores), scores > best)


def test_otsu_mask_selects_all_equal_scores():
    assert compute_otsu_mask(torch.ones(3)).all()


@pytest.mark.parametrize(
    "method",
    [name if name == "sdm" else pytest.param(name, marks=pytest.mark.slow) for name in PAPER_METHODS],
)
def test_method_learns_digits(tmp_path, method):
    short_run = ["--steps", 160, "--batch-size", 16, "--eval-every", 999]
    metrics = run_training("--method", method, *short_run, "--device", "cpu", tmp_path)
    assert metrics["accuracy"] > 0.85
    assert metrics["auroc"] > 0.7


@pytest.mark.slow
def test_t2t_keeps_auroc_through_default_length_run(tmp_path):
    """A second stage that raises the outliers' scores does so slowly, so a shorter run would not detect it."""
    metrics = run_training("--method", "t2t", "--device", "cpu", tmp_path)
    assert metrics["steps"] == 400
    assert metrics["accuracy"] > 0.9
    assert metrics["auroc"] > 0.9
