"""Decode images that a Python program supplies directly, in any form that ``ImageStream`` accepts."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sdm_fast.data.cache.scratch import concatenate_to_scratch_file
from sdm_fast.data.datasets import UNKNOWN_LABEL_ID, ImageDataset
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.labels.encoding import encode_labels
from sdm_fast.data.labels.names import decode_class_name
from sdm_fast.data.splitting import LoadedImages
from sdm_fast.data.streaming import ImageSources, ImageStream, iter_entries
from sdm_fast.data.summary import format_labels
from sdm_fast.errors import InputError
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.labels import is_missing_label
from sdm_fast.utils.progress import track_progress

logger = logging.getLogger(__name__)

_PathLike = str | os.PathLike[str]
LabeledSources = _PathLike | Sequence[_PathLike] | Mapping[Any, ImageSources] | Iterable[Any]


def _decode_groups(
    streams: Iterable[ImageStream], image_count: int, size: int, role: str
) -> tuple[ImageDataset, dict[str, str]]:
    """Decode ``streams`` into one scratch file. Return the images in input order, and the skipped files."""
    indices: list[int] = []
    paths: list[str] = []
    skipped: dict[str, str] = {}

    def iter_batches() -> Iterator[np.ndarray]:
        for stream in streams:
            yield from stream
            indices.extend((len(paths) + stream.get_input_order()).tolist())
            paths.extend(stream.paths)
            skipped.update(stream.skipped)

    store = concatenate_to_scratch_file(track_progress(iter_batches(), image_count, "reading images"), size)
    if not len(store):
        raise InputError(f"{role} contains no image that can be read")
    images = ImageDataset.from_array(store, np.full(len(store), UNKNOWN_LABEL_ID))[np.array(indices)]
    # An image without a file is identified by its index.
    ordered_paths = [paths[store_index] or str(index) for index, store_index in enumerate(indices)]
    return dataclasses.replace(images, paths=np.array(ordered_paths, object)), skipped


def load_unlabeled_images(source: ImageSources, decoder: ImageDecoder) -> LoadedImages:
    """Decode the images of ``source``. All labels are ``UNKNOWN_LABEL_ID``."""
    stream = ImageStream.from_sources(source, decoder)
    images, skipped = _decode_groups([stream], stream.image_count, decoder.size, "unlabeled")
    logger.info("pool: %s", format_count(len(images), "image"))
    return LoadedImages(images, [], skipped)


def iter_labeled_groups(source: LabeledSources) -> Iterator[tuple[ImageSources, object]]:
    """Yield (images, label), where ``images`` is one image or a collection that shares the label."""
    if isinstance(source, Mapping):
        yield from ((images, label) for label, images in source.items())
        return
    # The labels of a torchvision dataset are indices into its `classes` attribute.
    class_names = getattr(source, "classes", None)
    for entry in iter_entries(source):  # type: ignore[arg-type]
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise InputError(
                "labeled images must be a directory, a table, {class: images}, or pairs of image and label"
            )
        image, label = entry
        if hasattr(label, "item") and not np.ma.is_masked(label):  # `item` would unmask the value.
            label = label.item()
        yield image, class_names[label] if class_names and isinstance(label, int) and label >= 0 else label


def load_labeled_images(source: LabeledSources, decoder: ImageDecoder, role: str = "labeled") -> LoadedImages:
    """Decode a mapping from class to images, or (image, label) pairs.

    Labels are converted to strings. Images with a missing label, as ``is_missing_label`` defines it, are left out.
    """
    label_names: list[str] = []
    unlabeled_counts: list[int] = []

    def iter_streams() -> Iterator[ImageStream]:
        for images, label in iter_labeled_groups(source):
            stream = ImageStream.from_sources(images, decoder)
            if is_missing_label(label):
                unlabeled_counts.append(stream.image_count or sum(1 for _ in iter_entries(images)))
                continue
            yield stream  # The consumer decodes it before it requests the next.
            if not stream.paths:
                raise InputError(f"no image of the class {label!r} can be read")
            label_names.extend([decode_class_name(str(label))] * len(stream.paths))
        if unlabeled_counts and not label_names:
            raise InputError(f"no image in {role} has a label; pass such images as unlabeled")

    images, skipped = _decode_groups(iter_streams(), 0, decoder.size, role)
    logger.info(format_labels(role, label_names))
    if unlabeled_counts:
        logger.warning("left out %s of %s, with no label", format_count(sum(unlabeled_counts), "image"), role)
    labels, classes = encode_labels(label_names)
    return LoadedImages(dataclasses.replace(images, labels=labels), classes, skipped)
