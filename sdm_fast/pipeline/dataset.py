"""Stage 1: list the samples of a job, and read their labels. No image is decoded here."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdm_fast.data import embeddings, summary
from sdm_fast.data.datasets import ImageDataset
from sdm_fast.data.decoding import ImageDecoder, LegacyDecoder
from sdm_fast.data.in_memory import LabeledSources
from sdm_fast.data.labels.encoding import encode_file_labels
from sdm_fast.data.labels.options import DEFAULT_LABEL_OPTIONS, LabelOptions
from sdm_fast.data.loading import FileListing, SourceListings, check_any_readable, list_sources
from sdm_fast.data.streaming import ImageSources, ImageStream
from sdm_fast.errors import InputError
from sdm_fast.pipeline.feature_cache import Features
from sdm_fast.report.predictions import ImageFiles
from sdm_fast.utils.distributed import DistributedContext
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.labels import OUTLIER_LABEL, OUTLIER_LABEL_ID

logger = logging.getLogger(__name__)


class ImageInputs(NamedTuple):
    """The images of a job, as the user gave them."""

    unlabeled: ImageSources
    labeled: LabeledSources | None = None  # None for a job that only runs a model
    test: LabeledSources | None = None
    label_options: LabelOptions = DEFAULT_LABEL_OPTIONS


class EmbeddingInputs(NamedTuple):
    """The .npy files of a job on precomputed features."""

    unlabeled: Path
    labeled: Path
    labels: Path | None = None  # the class of each row of `labeled`


class UserLabels(NamedTuple):
    """The N samples that the user labeled."""

    images: ImageDataset | ImageFiles | None  # None for embeddings
    sample_ids: np.ndarray  # (N) paths, or row indices for embeddings
    labels: np.ndarray  # (N) indices into `classes`, or OUTLIER_LABEL_ID; all 0 if `classes` is empty
    classes: list[str]  # empty if the samples were given without classes


class Embeddings(NamedTuple):
    """Precomputed features."""

    features: np.ndarray  # (M, feature_dim), may be memory-mapped
    user_labels: UserLabels | None = None


Samples = FileListing | ImageStream | ImageDataset | Embeddings  # what `extract_features` accepts


def _load_embeddings(inputs: EmbeddingInputs) -> SourceListings:
    labeled = embeddings.read_features(inputs.labeled)
    unlabeled = embeddings.read_features(inputs.unlabeled)
    if labeled.shape[1] != unlabeled.shape[1]:
        raise InputError(
            f"{inputs.labeled} has {labeled.shape[1]} features per row, but {inputs.unlabeled} has {unlabeled.shape[1]}"
        )
    if inputs.labels is None:
        user_labels = UserLabels(None, np.arange(len(labeled)), np.zeros(len(labeled), np.int64), classes=[])
        logger.info("labeled: %s, without classes", format_count(len(labeled), "row"))
    else:
        has_label, labels, classes = embeddings.read_labels(inputs.labels, len(labeled))
        user_labels = UserLabels(None, np.flatnonzero(has_label), labels, classes)
        names = (OUTLIER_LABEL if label == OUTLIER_LABEL_ID else classes[label] for label in labels.tolist())
        logger.info(summary.format_labels("labeled", names, "row"))
        if not has_label.all():
            logger.info(
                "left out %s of %s, with no label", format_count(int((~has_label).sum()), "row"), inputs.labeled
            )
        labeled = labeled[has_label]
    logger.info("pool: %s", format_count(len(unlabeled), "row"))
    return SourceListings(Embeddings(labeled, user_labels), Embeddings(unlabeled), test=None)


def _format_summary(listings: SourceListings) -> list[str]:
    """Describe the sources that are listed. An in-memory source is described when it is decoded."""
    lines = []
    findings: list[str] = []
    ignored: dict[str, str] = {}
    for role, samples in (("labeled", listings.labeled), ("test", listings.test)):
        if isinstance(samples, FileListing):
            if samples.labels_by_path:
                lines.append(summary.format_labels(role, samples.labels_by_path.values()))
            else:
                lines.append(f"{role}: {format_count(len(samples.paths), 'image')}, without classes")
            findings += samples.findings
            ignored |= samples.ignored
    pool = listings.unlabeled
    if isinstance(pool, FileListing):
        source_name = summary.shorten_text(str(pool.source))
        lines.append(f"pool: {format_count(len(pool.paths), 'image')} in {source_name}")
    elif isinstance(pool, ImageStream) and pool.image_count:
        lines.append(f"input: {format_count(pool.image_count, 'image')}")
    if isinstance(pool, FileListing | ImageStream):
        ignored = pool.ignored | ignored
    return [*lines, *summary.format_ignored_files(ignored), *summary.limit_findings(findings)]


def load_dataset(
    inputs: ImageInputs | EmbeddingInputs,
    decoder: ImageDecoder | None = None,
    distributed: DistributedContext | None = None,
    *,
    require_classes: bool = True,
    skip_unreadable: bool = False,
    returns_paths: bool = True,
) -> SourceListings:
    """List the samples of ``inputs``, read their labels, and log a summary. Call this before loading the backbone.

    Args:
        inputs: the images or the embeddings.
        decoder: the decoder of the run that a job resumes. That of format 1 or 2 accepts nested sources.
        distributed: if given, rank 0 lists the files and broadcasts the lists, so that all ranks shard the same ones.
        require_classes: False also accepts one flat directory of labeled images, which then have no classes.
        skip_unreadable: in a job without labels, skip a named file that cannot be read instead of raising.
        returns_paths: in a job without labels, whether the user gets the path of each output row. If not, an unreadable
            file in a directory raises too, unless ``skip_unreadable`` is set.

    Returns:
        The ``Samples`` of each role, or None for a role that is absent. In a job with labels, an in-memory source other
        than a table is passed through unchanged, for ``decode_splits``.

    Raises:
        InputError: a source is missing or invalid, or lies inside a directory of classes.
    """
    if isinstance(inputs, EmbeddingInputs):
        return _load_embeddings(inputs)

    def list_images() -> SourceListings:
        if inputs.labeled is None:
            stream = ImageStream.from_sources(
                inputs.unlabeled, decoder, skip_unreadable=skip_unreadable, returns_paths=returns_paths
            )
            listings = SourceListings(labeled=None, unlabeled=stream, test=None)
        else:
            listings = list_sources(
                inputs.labeled,
                inputs.unlabeled,
                inputs.test,
                require_classes=require_classes,
                allow_nested=isinstance(decoder, LegacyDecoder),
                label_options=inputs.label_options,
            )
        for line in _format_summary(listings):
            logger.info(line)
        return listings

    return distributed.broadcast_object(list_images) if distributed else list_images()


def get_image_files(
    samples: FileListing | Embeddings, features: Features, decoder: ImageDecoder | None
) -> ImageFiles | None:
    """Return the readable files of ``samples``, or None for embeddings. Raise ``InputError`` if there are none."""
    if isinstance(samples, Embeddings):
        return None
    assert decoder is not None
    check_any_readable(samples.source, len(features.paths), features.skipped)
    return ImageFiles(np.array(features.paths, object), decoder)


def get_user_labels(samples: FileListing | Embeddings, features: Features, decoder: ImageDecoder | None) -> UserLabels:
    """Return the label of each row of ``features``, which were extracted from the labeled ``samples``.

    Raises:
        InputError: no image of some class can be read.
    """
    if isinstance(samples, Embeddings):
        assert samples.user_labels is not None
        return samples.user_labels
    labels = np.zeros(len(features.paths), np.int64)
    classes: list[str] = []
    if samples.labels_by_path:
        labels, classes = encode_file_labels(samples.labels_by_path, features.paths, features.skipped)
    files = get_image_files(samples, features, decoder)
    return UserLabels(files, np.array(features.paths, object), labels, classes)
