"""The fitted open-set head, and batched inference with it."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdm_fast.openset.buffers import BufferModule
from sdm_fast.openset.calibration import ScoreCalibrator
from sdm_fast.openset.deduplication import DuplicateDetector
from sdm_fast.openset.features import BATCH_SIZE, check_features, load_features
from sdm_fast.openset.knn_embedding import KnnEmbedding
from sdm_fast.openset.linear_head import LinearHead
from sdm_fast.reference.transport import l2_normalize
from sdm_fast.utils.batch_parallel import map_batches
from sdm_fast.utils.labels import OUTLIER_LABEL_ID


class OpenSetPredictions(NamedTuple):
    """The result of ``predict_batches`` for M samples."""

    labels: np.ndarray  # (M) the most probable class
    confidence: np.ndarray  # (M) its probability, given that the sample is of a known class
    scores: np.ndarray  # (M) inlier scores in [0, 1]; higher for a sample of a known class
    is_labeled: np.ndarray  # (M) whether the sample is a duplicate of a labeled sample or of a labeled outlier


class LabeledSamples(BufferModule):
    """The fingerprints and labels of the labeled samples, for looking up their duplicates."""

    fingerprints: Tensor  # (N, fingerprint dim)
    labels: Tensor  # (N) class indices, or OUTLIER_LABEL_ID


class OpenSetHead(nn.Module):
    """Maps features to class probabilities and inlier scores. ``fit_open_set_head`` creates one.

    It processes each sample independently and with standard torch ops, so it exports to ONNX. It has buffers but no
    parameters. The buffers' names are stored in runs and pickles: see ``sdm_fast.openset.migrations``.
    """

    def __init__(
        self,
        duplicate_detector: DuplicateDetector,
        embedding: KnnEmbedding,
        linear_head: LinearHead,
        calibrator: ScoreCalibrator,
        labeled: LabeledSamples,
    ) -> None:
        super().__init__()
        self.duplicate_detector = duplicate_detector
        self.embedding = embedding
        self.linear_head = linear_head
        self.calibrator = calibrator
        self.labeled = labeled
        self.eval()

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """Rebuild a head from its ``state_dict()``."""
        return cls(
            DuplicateDetector.from_state_dict(state_dict, "duplicate_detector"),
            KnnEmbedding.from_state_dict(state_dict, "embedding"),
            LinearHead.from_state_dict(state_dict, "linear_head"),
            ScoreCalibrator.from_state_dict(state_dict, "calibrator"),
            LabeledSamples.from_state_dict(state_dict, "labeled"),
        )

    @property
    def feature_dim(self) -> int:
        return len(self.embedding.mean)

    @property
    def class_count(self) -> int:
        return len(self.linear_head.class_biases)

    @property
    def device(self) -> torch.device:
        return self.embedding.mean.device

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``features`` (B, d) to class probabilities (B, C) and inlier scores (B) in [0, 1].

        A duplicate of a labeled sample gets that sample's label and a score of 1. A duplicate of a labeled
        outlier gets a score of 0, as does a zero vector.
        """
        probabilities, scores, _ = self.predict_with_label_mask(features)
        return probabilities, scores

    def predict_with_label_mask(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs of ``forward``, and the mask ``OpenSetPredictions.is_labeled`` (B)."""
        detector = self.duplicate_detector
        normalized = l2_normalize(features.to(self.embedding.mean.dtype))
        fingerprints = detector.project_normalized(normalized)
        probabilities, scores = self.calibrator(self.linear_head(self.embedding(normalized, fingerprints)))

        nearest, is_labeled = detector.find_duplicates(fingerprints, self.labeled.fingerprints)
        labels = self.labeled.labels[nearest]
        is_labeled_inlier = is_labeled & (labels != OUTLIER_LABEL_ID)
        is_labeled_outlier = is_labeled & (labels == OUTLIER_LABEL_ID)
        one_hot = F.one_hot(labels.clamp(min=0), self.class_count).to(probabilities.dtype)
        probabilities = torch.where(is_labeled_inlier[:, None], one_hot, probabilities)
        is_zero = torch.linalg.vector_norm(normalized, dim=1) == 0
        scores = scores.masked_fill(is_labeled_inlier, 1).masked_fill(is_labeled_outlier | is_zero, 0)
        return probabilities, scores, is_labeled


class BatchOutputs(NamedTuple):
    """The outputs of ``OpenSetHead.predict_with_label_mask`` for B samples of an array."""

    indices: np.ndarray  # (B) into the array
    probabilities: np.ndarray  # (B, C)
    scores: np.ndarray  # (B)
    is_labeled: np.ndarray  # (B)


def iterate_batch_outputs(head: OpenSetHead, features: np.ndarray) -> Iterator[BatchOutputs]:
    """Yield the outputs of ``head`` for consecutive batches of ``features`` (M, d)."""
    check_features("the input array", features, head.feature_dim)

    def predict_batch(offset: int) -> BatchOutputs:
        indices = np.arange(offset, min(offset + BATCH_SIZE, len(features)))
        with torch.autocast(head.device.type, enabled=False):
            outputs = head.predict_with_label_mask(load_features("the input array", features, indices, head.device))
        return BatchOutputs(indices, *(output.cpu().numpy() for output in outputs))

    return map_batches(predict_batch, range(0, len(features), BATCH_SIZE), head.device)


def predict_batches(
    head: OpenSetHead, features: np.ndarray, on_progress: Callable[[int], None] = lambda _: None
) -> OpenSetPredictions:
    """Apply ``head`` to an array, one batch at a time.

    Args:
        head: a fitted head.
        features: (M, d) features of pool samples or of new samples. The array may be memory-mapped.
        on_progress: called after each batch with its sample count.

    Returns:
        The label, confidence, inlier score and label mask of each sample.

    Raises:
        InputError: if the shape of ``features`` is invalid, or a value is not finite.

    Example:
        >>> from sdm_fast.openset import fit_open_set_head
        >>> generator = np.random.default_rng(0)
        >>> pool = np.repeat(np.eye(3, 16), 40, axis=0) + generator.normal(scale=0.1, size=(120, 16))
        >>> result = fit_open_set_head(pool[:80:4], np.repeat([0, 1], 10), pool, 0.9, torch.device("cpu"))
        >>> predictions = predict_batches(result.head, np.eye(3, 16))
        >>> predictions.labels[:2].tolist(), (predictions.scores < result.threshold).tolist()
        ([0, 1], [False, False, True])
    """
    count = len(features)
    predictions = OpenSetPredictions(
        labels=np.empty(count, np.int64),
        confidence=np.empty(count, np.float32),
        scores=np.empty(count, np.float32),
        is_labeled=np.empty(count, bool),
    )
    for batch in iterate_batch_outputs(head, features):
        predictions.labels[batch.indices] = batch.probabilities.argmax(1)
        predictions.confidence[batch.indices] = batch.probabilities.max(1)
        predictions.scores[batch.indices] = batch.scores
        predictions.is_labeled[batch.indices] = batch.is_labeled
        on_progress(len(batch.indices))
    return predictions
