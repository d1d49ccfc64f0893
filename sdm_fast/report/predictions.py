"""A model's predictions for a set of images."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from sdm_fast.data.datasets import ImageDataset
from sdm_fast.data.decoding import ImageDecoder

if TYPE_CHECKING:
    from torch import Tensor


class ImageFiles(NamedTuple):
    """Images whose pixels are not cached. A report decodes only those that it displays."""

    paths: np.ndarray  # (M) of str
    decoder: ImageDecoder


class Predictions(NamedTuple):
    """The predictions for M images."""

    images: ImageDataset | ImageFiles | None  # None if the input was an array of embeddings
    scores: np.ndarray  # (M) inlier scores
    labels: np.ndarray  # (M) predicted class indices
    confidence: np.ndarray  # (M) the probabilities of those classes

    @classmethod
    def from_logits(cls, images: ImageDataset | ImageFiles | None, scores: "Tensor", logits: "Tensor") -> Self:
        """Build the predictions from inlier ``scores`` (M) and class ``logits`` (M, C) on the CPU."""
        confidence, labels = logits.softmax(1).max(1)
        return cls(images, scores.numpy(), labels.numpy(), confidence.numpy())
