"""``Predictor``: classify images and flag outliers with a trained run."""

import dataclasses
import os
import threading
from pathlib import Path
from typing import Literal, NamedTuple, overload

import numpy as np

from sdm_fast.config.options import check_range
from sdm_fast.data.cache.file_index import PARTIAL_READ_PREFIX
from sdm_fast.data.cache.paths import is_cache_writable
from sdm_fast.data.streaming import ImageSources, ImageStream
from sdm_fast.pipeline.feature_cache import Features
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.model import get_inference_backbone, load_model, predict_features, predict_labels
from sdm_fast.utils.devices import select_device


class Prediction(NamedTuple):
    """The prediction for one image."""

    path: str  # empty for an in-memory image
    label: str  # the most probable known class, even for an outlier
    confidence: float  # the probability of `label` among the known classes
    inlier_score: float  # in [0, 1]; higher means a known class
    is_outlier: bool | None  # whether `inlier_score` is below the run's threshold; None if the run has no threshold


class Predictor:
    """The classifier and outlier detector of a run. An instance is thread-safe.

    Args:
        run: the run directory. Only its ``model.safetensors`` is read.
        device: "auto", "cpu" or "cuda".
        precision: "fp32", "bf16" or "fp16". "auto" is the device's fastest for a pretrained backbone with an open-set
            head, and float32 for the papers' methods.
        bit_depth: the bit depth of images that store more than 8 bits per channel without declaring how many are
            used. The default is the run's.
        use_cache: store the features of image files in the feature cache, keyed by the file's content and by the
            model's weights, precision and preprocessing. Pillow images, bytes and arrays are cached only as the rows
            of a table. The cache is not used if its directory is not writable.

    Attributes:
        classes: the names of the known classes.
        threshold: the inlier score below which an image is an outlier; None if there were too few labels to set it.

    Example:
        >>> import tempfile
        >>> from sdm_fast import fit
        >>> images = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
        >>> with tempfile.TemporaryDirectory() as run:
        ...     labeled = {"cat": images[:4], "dog": images[4:8]}
        ...     _ = fit(labeled, images[8:], run, arch="small", image_size=16, batch_size=2, steps=1)
        ...     predictor = Predictor(run)
        >>> [row.label in predictor.classes for row in predictor.predict(images[:2])]
        [True, True]
        >>> predictor.predict_proba(images).shape
        (12, 2)
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        device: str = "auto",
        precision: str = "auto",
        bit_depth: int | None = None,
        *,
        use_cache: bool = True,
    ) -> None:
        self.model, header = load_model(Path(run), select_device(device), precision)
        self.model_spec = header.model_spec
        self.classes = header.model_spec.classes
        self.decoder = header.model_spec.settings.decoding
        if bit_depth is not None:
            check_range("bit_depth", bit_depth)
            self.decoder = dataclasses.replace(self.decoder, bit_depth=bit_depth)
        self.threshold = header.threshold
        self.has_open_set_head = header.has_open_set_head
        self.use_cache = use_cache
        self._skipped_by_thread: dict[int, dict[str, str]] = {}

    @property
    def skipped(self) -> dict[str, str]:
        """Each file that this thread's latest prediction could not read, mapped to the reason."""
        return self._skipped_by_thread.get(threading.get_ident(), {})

    def predict(self, images: ImageSources, *, skip_unreadable: bool = False) -> list[Prediction]:
        """Classify images, and flag the outliers among them.

        Args:
            images: a path, a directory, an archive, a Parquet file, a Pillow image, a file's bytes or a uint8 array; a
                list or a ``Dataset`` of those; or a DataFrame or a Hugging Face Dataset.
            skip_unreadable: skip a file that is named in ``images`` and cannot be read, instead of raising. The rows
                then no longer align with ``images``, so match them by ``path``. Unreadable files inside a directory
                are always skipped. ``skipped`` lists both.

        Returns:
            One ``Prediction`` per image, in order.
        """
        extracted = self._extract_features(images, skip_unreadable, returns_paths=True)
        scores, labels, confidences = predict_labels(self.model, extracted.features)
        threshold = self.threshold
        rows = zip(extracted.paths, labels.tolist(), confidences.tolist(), scores.tolist())
        return [
            Prediction(
                str(path), self.classes[label], confidence, score, None if threshold is None else score < threshold
            )
            for path, label, confidence, score in rows
        ]

    @overload
    def predict_proba(
        self, images: ImageSources, *, skip_unreadable: bool = False, return_paths: Literal[False] = False
    ) -> np.ndarray: ...

    @overload
    def predict_proba(
        self, images: ImageSources, *, skip_unreadable: bool = False, return_paths: Literal[True]
    ) -> tuple[np.ndarray, list[str]]: ...

    def predict_proba(
        self, images: ImageSources, *, skip_unreadable: bool = False, return_paths: bool = False
    ) -> np.ndarray | tuple[np.ndarray, list[str]]:
        """Return the class probabilities of images.

        Args:
            images: as in ``predict``.
            skip_unreadable: skip any file that cannot be read, instead of raising. ``skipped`` lists them.
            return_paths: also return the path of each row, which is empty for an in-memory image. Unreadable files
                inside a directory are then skipped, as in ``predict``.

        Returns:
            (image_count, len(classes)) probabilities in input order, and the paths if ``return_paths`` is set.

        Raises:
            InputError: a file cannot be read, and skipping it would shift the later rows without notice.
        """
        extracted = self._extract_features(images, skip_unreadable, return_paths)
        probabilities = predict_features(self.model, extracted.features).logits.softmax(1).numpy()
        return (probabilities, list(map(str, extracted.paths))) if return_paths else probabilities

    def _extract_features(self, images: ImageSources, skip_unreadable: bool, returns_paths: bool) -> Features:
        thread_id = threading.get_ident()
        self._skipped_by_thread[thread_id] = {}
        stream = ImageStream.from_sources(
            images, self.decoder, skip_unreadable=skip_unreadable, returns_paths=returns_paths
        )
        use_cache = self.use_cache and stream.file_paths is not None and is_cache_writable()
        backbone = get_inference_backbone(self.model)
        (extracted,), _ = extract_features(backbone, [stream], self.decoder, use_cache=use_cache)
        self._skipped_by_thread[thread_id] = {
            str(path): reason
            for path, reason in extracted.skipped.items()
            if not reason.startswith(PARTIAL_READ_PREFIX)
        }
        return extracted
