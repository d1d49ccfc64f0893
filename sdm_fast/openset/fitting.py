"""Fit an ``OpenSetHead``, and derive its threshold and estimates by cross-validation."""

import numpy as np
import torch
from torch import Tensor

from sdm_fast.errors import InputError
from sdm_fast.openset import calibration, label_groups, label_shift, queried_labels, sampling
from sdm_fast.openset.calibration import ScoreCalibrator
from sdm_fast.openset.config import DEFAULT_CONFIG, HeadConfig
from sdm_fast.openset.deduplication import create_duplicate_detector, hash_samples
from sdm_fast.openset.features import check_features, load_features
from sdm_fast.openset.fit_result import FitResult, OutOfFoldPredictions, check_recall
from sdm_fast.openset.head import LabeledSamples, OpenSetHead
from sdm_fast.openset.head_fitter import HeadFitter
from sdm_fast.openset.knn_embedding import EmbeddedSamples
from sdm_fast.openset.linear_head import HeadOutputs, LinearHead
from sdm_fast.openset.queried_labels import PoolCoverage
from sdm_fast.openset.threshold import estimate_frequent_outlier_weight, get_frequent_outlier_weight
from sdm_fast.openset.validation import ValidationData, build_validation_data
from sdm_fast.utils.labels import OUTLIER_LABEL_ID

MAX_CLASS_COUNT = 5000  # The graph has several nodes per class and a value per node and class.
MIN_LABELS_TO_CHECK_GROUP = 5
MAX_DOMAIN_SHIFT = 0.08  # of ``measure_domain_shift``, above which the result carries a warning
DOMAIN_SHIFT_WARNING = (
    "the labeled images differ from the pool in the same way in every class, as if they came from another camera or "
    "setting. The threshold may flag many images of known classes, and the estimates are unreliable. Label some images "
    "from the pool itself."
)


def fit_open_set_head(
    labeled: np.ndarray,
    labels: np.ndarray | None,
    pool: np.ndarray,
    target_recall: float,
    device: torch.device,
    config: HeadConfig = DEFAULT_CONFIG,
    *,
    group_ids: np.ndarray | None = None,
) -> FitResult:
    """Fit a head to the labeled samples and a subset of the pool. ``predict_batches`` applies it to any samples.

    Args:
        labeled: (N, d) features of the labeled samples. Of equal samples, the last one's label counts.
        labels: (N) consecutive class indices from 0, or None for a single class. A sample with -1 is ignored. A sample
            with ``OUTLIER_LABEL_ID`` is of no known class: its score is 0, and similar samples get low scores.
        pool: (M, d) features of the unlabeled samples. It may be memory-mapped or empty.
        target_recall: the fraction of inliers that the threshold should accept (``keep`` in the public API).
            At 1 it flags only the labeled outliers.
        device: the device of the computation and of the head's buffers.
        config: the hyperparameters.
        group_ids: for the labels of an interactive session, which may answer the queries of a ``QuerySelector``. The
            (N) values are equal for samples that got their label from one answer to a cluster, and -1 for the others.
            All members keep their label, but the head is fitted to that of the most central one only. With None, the
            labels are taken to be a sample of their classes.

    Returns:
        The head, its threshold, the estimates for the pool and the out-of-fold predictions.

    Raises:
        InputError: if a shape, a label or ``target_recall`` is invalid, a sample that is read is not finite, or
            there are more than ``MAX_CLASS_COUNT`` classes.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> pool = np.repeat(np.eye(3, 16), 40, axis=0) + generator.normal(scale=0.1, size=(120, 16))
        >>> result = fit_open_set_head(pool[:80:4], np.repeat([0, 1], 10), pool, 0.9, torch.device("cpu"))
        >>> result.head.class_count, result.out_of_fold.probabilities.shape
        (2, (20, 2))
    """
    labels = np.zeros(len(labeled), np.int64) if labels is None else labels
    _check_arguments(labeled, labels, pool, target_recall)
    is_interactive = group_ids is not None
    group_ids = label_groups.check_group_ids(group_ids, len(labels))
    indices = np.flatnonzero(labels != -1)
    with torch.autocast(device.type, enabled=False):
        features = load_features("the labeled array", labeled, indices, device)
        unique_indices, inverse_indices = _find_effective_labels(features, labels[indices])
        if len(unique_indices) < len(indices):
            features = features[torch.from_numpy(unique_indices)]
        selected = indices[unique_indices]
        result = _fit_head(
            features, labels[selected].astype(np.int64), group_ids[selected], pool, config, is_interactive
        )
    out_of_fold = _scatter_predictions(result.out_of_fold, inverse_indices, indices, len(labels))
    return result._replace(out_of_fold=out_of_fold).with_recall(target_recall)


def _scatter_predictions(
    predictions: OutOfFoldPredictions, source_indices: np.ndarray, target_indices: np.ndarray, sample_count: int
) -> OutOfFoldPredictions:
    """Return arrays of length ``sample_count`` with ``predictions[source_indices]`` at ``target_indices``, else NaN."""
    probabilities = np.full((sample_count, predictions.probabilities.shape[1]), np.nan, np.float32)
    scores = np.full(sample_count, np.nan, np.float32)
    probabilities[target_indices] = predictions.probabilities[source_indices]
    scores[target_indices] = predictions.scores[source_indices]
    return OutOfFoldPredictions(probabilities, scores)


def _check_arguments(labeled: np.ndarray, labels: np.ndarray, pool: np.ndarray, target_recall: float) -> None:
    check_features("the labeled array", labeled)
    check_features("the pool", pool, labeled.shape[1])
    check_recall(target_recall)
    if labels.shape != (len(labeled),) or labels.dtype.kind not in "iu":
        raise InputError(f"labels must be {len(labeled)} integers, got {labels.dtype} of shape {labels.shape}")
    classes = np.unique(labels[(labels != -1) & (labels != OUTLIER_LABEL_ID)])
    if len(classes) == 0:
        raise InputError("no sample is labeled: at least one sample of a known class is required")
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(f"the labels have {len(classes):,} classes, but the limit is {MAX_CLASS_COUNT:,}")
    if not np.array_equal(classes, np.arange(len(classes))):
        raise InputError(
            f"labels must be consecutive from 0, got {len(classes)} classes from {classes[0]} to {classes[-1]}"
        )


def _find_effective_labels(features: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the last sample of each set of equal ones, and each sample's index into those."""
    _, reversed_indices, inverse = np.unique(hash_samples(features)[::-1], return_index=True, return_inverse=True)
    last_indices = (len(labels) - 1 - reversed_indices)[inverse[::-1]]
    # If later duplicates override all samples of a class, those samples remain, to preserve the class.
    is_class_removed = ~np.isin(labels, labels[last_indices]) & (labels != OUTLIER_LABEL_ID)
    return np.unique(np.where(is_class_removed, np.arange(len(labels)), last_indices), return_inverse=True)


def _fit_head(
    features: Tensor,
    labels: np.ndarray,
    group_ids: np.ndarray,
    pool: np.ndarray,
    config: HeadConfig,
    is_interactive: bool,
) -> FitResult:
    """Fit a head to distinct labeled samples. ``FitResult.with_recall`` adds the threshold and the estimates."""
    detector = create_duplicate_detector(features)
    labeled = LabeledSamples(
        fingerprints=detector.compute_fingerprints(features), labels=torch.from_numpy(labels).to(features.device)
    )
    is_medoid = label_groups.find_group_medoids(features, labels, group_ids)
    medoids = features if is_medoid.all() else features[torch.from_numpy(is_medoid)]
    is_grouped = group_ids != label_groups.NO_GROUP
    is_pool_covered = queried_labels.is_pool_covered(labels[is_medoid], int(np.sum(is_medoid & is_grouped)))
    fitter = HeadFitter(medoids, labels[is_medoid], pool, detector, config, is_pool_covered)
    linear_head = fitter.fit(torch.ones_like(fitter.labels, dtype=torch.bool))
    fold_outputs = fitter.cross_validate() if len(fitter.labels) > 1 else linear_head(fitter.labeled)
    # Unlike the nodes, this sample keeps the pool's duplicates, so that the estimates are fractions of its files.
    order = sampling.get_fixed_permutation(len(pool))
    subset = sampling.sample_pool(pool, order, config.pool_node_count, detector, labeled.fingerprints, distinct=False)
    pool_samples = fitter.embed_samples(subset.features)
    is_inlier = labels != OUTLIER_LABEL_ID
    group_count = int(np.sum(is_medoid & is_inlier & is_grouped)) if is_interactive else None
    calibrator, validation, coverage = _calibrate(fitter, linear_head, fold_outputs, pool_samples, group_count)
    domain_shift = label_shift.measure_domain_shift(fitter.labeled, fitter.labels, fitter.prior, pool_samples)

    out_of_fold = OutOfFoldPredictions(*(values.cpu().numpy() for values in calibrator(fold_outputs)))
    source_indices = np.searchsorted(fitter.sample_indices, fitter.representatives[is_inlier[is_medoid]])
    out_of_fold = _scatter_predictions(out_of_fold, source_indices, np.flatnonzero(is_inlier & is_medoid), len(labels))
    # The head has not seen the labels of a group's other members, so its own predictions for them are out of fold.
    # They are also used for a medoid whose class has too few other labels to check it against.
    is_checkable = np.isin(labels, np.flatnonzero(fitter.labels.bincount().cpu().numpy() >= MIN_LABELS_TO_CHECK_GROUP))
    members = np.flatnonzero(is_inlier & is_grouped & ~(is_medoid & is_checkable))
    member_outputs = calibrator(linear_head(fitter.embed_samples(features[torch.from_numpy(members)])))
    out_of_fold.probabilities[members], out_of_fold.scores[members] = (
        values.cpu().numpy() for values in member_outputs
    )
    return FitResult(
        head=OpenSetHead(detector, fitter.embedding, linear_head, calibrator, labeled),
        threshold=None,
        accuracy=None,
        outlier_fraction=None,
        out_of_fold=out_of_fold,
        validation=validation,
        coverage=coverage,
        warnings=(DOMAIN_SHIFT_WARNING,) if domain_shift > MAX_DOMAIN_SHIFT else (),
    )


def _calibrate(
    fitter: HeadFitter,
    linear_head: LinearHead,
    fold_outputs: HeadOutputs,
    pool_samples: EmbeddedSamples,
    group_count: int | None,
) -> tuple[ScoreCalibrator, ValidationData, PoolCoverage | None]:
    """Fit the calibrator. ``group_count`` is the number of named clusters, or None outside an interactive session."""
    labels = fitter.labels.cpu().numpy()
    node_outputs = linear_head(fitter.nodes)
    pool_outputs = linear_head(pool_samples)
    typicality = label_shift.measure_typicality(fitter.nodes, fitter.labeled, pool_samples)
    logit_scale = calibration.fit_logit_scale(node_outputs.logits, fold_outputs.logits, fitter.labels)
    shrinkage = calibration.compute_logit_shrinkage(fitter.labels, typicality)

    def validate(calibrator: ScoreCalibrator) -> ValidationData:
        def predict(outputs: HeadOutputs) -> tuple[np.ndarray, np.ndarray]:
            probabilities, z_scores = calibrator.compute_z_scores(outputs)
            return probabilities.cpu().numpy(), z_scores.cpu().numpy()

        return build_validation_data(labels, predict(fold_outputs), predict(pool_outputs), typicality)

    # The weights of the OOD features depend on how frequent outliers are, which a first pass with mean weights shows.
    validation = validate(calibration.fit_calibrator(node_outputs, shrinkage * logit_scale, fitter.prior, 0.5))
    frequent_outlier_weight = estimate_frequent_outlier_weight(validation)
    coverage = None
    if group_count is not None:
        masks = queried_labels.find_evident_outliers(pool_outputs, fitter.measure_label_similarity(pool_samples))
        coverage = queried_labels.measure_coverage(validation, labels, group_count, *masks)
    if coverage:
        shrinkage = 1.0  # Queries have searched for the modes without a label, for which the shrinkage allows.
        frequent_outlier_weight = get_frequent_outlier_weight(coverage.outlier_fraction)
    calibrator = calibration.fit_calibrator(
        node_outputs, shrinkage * logit_scale, fitter.prior, frequent_outlier_weight
    )
    class_offsets = calibration.compute_class_offsets(*calibrator.compute_z_scores(pool_outputs), fitter.prior)
    calibrator.class_offsets = (1 - frequent_outlier_weight) * class_offsets
    return calibrator, validate(calibrator)._replace(frequent_outlier_weight=frequent_outlier_weight), coverage
