"""List, decode and label the user's images, from files or from memory."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sdm_fast.data import in_memory, sources
from sdm_fast.data.cache.eviction import evict_expired_daily
from sdm_fast.data.cache.file_index import scan_files
from sdm_fast.data.cache.pixels import load_cached_images
from sdm_fast.data.collection import load_image_table
from sdm_fast.data.datasets import DatasetSplits
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.in_memory import LabeledSources
from sdm_fast.data.labels.encoding import encode_file_labels
from sdm_fast.data.labels.names import is_outlier_label
from sdm_fast.data.labels.options import DEFAULT_LABEL_OPTIONS, LabelOptions
from sdm_fast.data.labels.sources import (
    LabelSources,
    check_not_nested,
    format_sources,
    get_source_paths,
    read_image_table_labels,
    read_labels,
)
from sdm_fast.data.listing import check_paths_exist, list_nonempty_source
from sdm_fast.data.splitting import LoadedImages, build_splits
from sdm_fast.data.streaming import ImageSources
from sdm_fast.errors import InputError
from sdm_fast.utils.labels import OUTLIER_LABEL


@dataclass(frozen=True)
class FileListing:
    """The image files of one source and their labels, before any image is decoded."""

    source: LabelSources
    paths: list[str]
    labels_by_path: dict[str, str]  # empty for an unlabeled source
    ignored: dict[str, str] = field(default_factory=dict)  # each file that is not an image -> the reason
    findings: list[str] = field(default_factory=list)  # lines for the user about the labels, such as rows left out


class SourceListings(NamedTuple):
    """A ``FileListing`` for each path or table. Any other in-memory source is passed through unchanged."""

    labeled: Any
    unlabeled: Any
    test: Any


def check_any_readable(source: LabelSources, readable_count: int, skipped: dict[str, str]) -> None:
    """Raise ``InputError`` with the first reason in ``skipped`` if ``readable_count`` is 0."""
    if readable_count == 0:
        path, reason = next(iter(skipped.items()))
        raise InputError(f"no image in {format_sources(source)} can be read; {path}: {reason}")


def list_labeled_files(
    source: LabelSources,
    pool: Path | None = None,
    options: LabelOptions = DEFAULT_LABEL_OPTIONS,
    *,
    require_classes: bool = True,
) -> FileListing:
    """List the images of class directories or label tables. The arguments are those of ``read_labels``."""
    labels = read_labels(source, pool, options, require_classes=require_classes)
    names = set(labels.labels_by_path.values())
    if not require_classes and names and all(map(is_outlier_label, names)):
        raise InputError(f"every label in {format_sources(source)} is {OUTLIER_LABEL}; a class is needed too")
    return FileListing(source, labels.paths, labels.labels_by_path, labels.ignored, labels.findings)


def list_unlabeled_files(source: Path) -> FileListing:
    """List the image file ``source``, or all images in the directory or container ``source``."""
    images, ignored = list_nonempty_source(source)
    return FileListing(source, images, {}, ignored)


def _list_labeled_rows(collection: object, role: str, options: LabelOptions) -> FileListing:
    table = load_image_table(collection, role, options.path_column)
    labels = read_image_table_labels([table], options)
    return FileListing(Path(table.name), labels.paths, labels.labels_by_path, findings=labels.findings)


def _list_unlabeled_rows(collection: object, options: LabelOptions) -> FileListing:
    table = load_image_table(collection, "unlabeled", options.path_column)
    if not table.paths:
        raise InputError(f"{table.name} has no rows")
    return FileListing(Path(table.name), table.paths, {})


def list_sources(
    labeled: LabeledSources,
    unlabeled: ImageSources,
    test: LabeledSources | None = None,
    *,
    require_classes: bool = True,
    allow_nested: bool = False,
    label_options: LabelOptions = DEFAULT_LABEL_OPTIONS,
) -> SourceListings:
    """Validate the sources that are paths or tables, and list their files and labels without decoding any image.

    Args:
        labeled: Class directories, a label table or a container, or a list of those in which later entries override
            earlier ones; a DataFrame or a Hugging Face Dataset; a mapping from class to images; or an iterable of
            (image, label) pairs.
        unlabeled: A directory, a container, an image file, a DataFrame or a Hugging Face Dataset. Anything else, a
            list of paths included, is passed through.
        test: Optional test images, in any form that ``labeled`` accepts.
        require_classes: If False, ``labeled`` may be one flat directory of examples without classes.
        allow_nested: If True, ``unlabeled`` and ``test`` may be inside a directory of ``labeled``, which runs
            of formats 1 and 2 accepted.
        label_options: How tables and class directories are interpreted.
    """
    labeled_paths = get_source_paths(labeled)
    test_paths = get_source_paths(test)
    pool_path = Path(unlabeled) if isinstance(unlabeled, str | os.PathLike) else None
    check_paths_exist(*labeled_paths, pool_path, *test_paths)
    if not allow_nested:
        check_not_nested(labeled_paths, pool_path, *test_paths)

    def list_labeled(source: object, paths: tuple[Path, ...], role: str, require_classes: bool) -> object:
        if paths:
            return list_labeled_files(paths, pool_path, label_options, require_classes=require_classes)
        return _list_labeled_rows(source, role, label_options) if sources.is_collection(source) else source

    def list_pool() -> object:
        if pool_path:
            return list_unlabeled_files(pool_path)
        return _list_unlabeled_rows(unlabeled, label_options) if sources.is_collection(unlabeled) else unlabeled

    return SourceListings(
        labeled=list_labeled(labeled, labeled_paths, "labeled", require_classes),
        test=list_labeled(test, test_paths, "test", require_classes=True),
        unlabeled=list_pool(),
    )


def load_file_listings(
    listings: Sequence[FileListing], decoder: ImageDecoder
) -> tuple[list[LoadedImages], ImageDecoder]:
    """Decode the files of ``listings`` through the pixel cache, at one bit depth for all of them.

    Returns:
        The images of each listing, and ``decoder`` with its bit depth resolved.
    """
    file_indexes = [scan_files(listing.paths, decoder) for listing in listings]
    decoder = decoder.resolve_bit_depth([group for index in file_indexes for group in index.get_bit_depth_groups()])
    results = []
    for listing, file_index in zip(listings, file_indexes):
        images, skipped = load_cached_images(file_index, decoder)
        classes: list[str] = []
        if listing.labels_by_path:
            labels, classes = encode_file_labels(
                listing.labels_by_path, images.paths, skipped, reserve_outlier_label=decoder.reserves_outlier_label
            )
            images = dataclasses.replace(images, labels=labels)
        else:
            check_any_readable(listing.source, len(images), skipped)
        results.append(LoadedImages(images, classes, skipped))
    evict_expired_daily()
    return results, decoder


def decode_splits(
    listings: SourceListings, decoder: ImageDecoder, target_recall: float | None, seed: int
) -> DatasetSplits:
    """Decode, label and split the user's images. Each source may be on disk or in memory.

    Args:
        listings: The result of ``list_sources``.
        decoder: The run's decoder. A ``bit_depth`` of None is resolved from the sources on disk.
        target_recall: The inlier recall that the outlier threshold must reach, or None to hold out no images.
        seed: Seeds the choice of calibration images.

    Example:
        >>> import numpy as np
        >>> images = np.random.default_rng(0).integers(256, size=(9, 8, 8, 3), dtype=np.uint8)
        >>> listings = list_sources({"cat": images[:2], "dog": images[2:4]}, unlabeled=images[4:])
        >>> splits = decode_splits(listings, ImageDecoder(size=8), target_recall=None, seed=0)
        >>> splits.classes, len(splits.labeled), len(splits.pool)
        (['cat', 'dog'], 4, 5)
    """
    file_listings = {name: source for name, source in listings._asdict().items() if isinstance(source, FileListing)}
    results, decoder = load_file_listings(list(file_listings.values()), decoder.get_training_decoder())
    loaded_files = dict(zip(file_listings, results))
    labeled = loaded_files.get("labeled") or in_memory.load_labeled_images(listings.labeled, decoder)
    test = None
    if listings.test is not None:
        test = loaded_files.get("test") or in_memory.load_labeled_images(listings.test, decoder, "test")
    pool = loaded_files.get("unlabeled") or in_memory.load_unlabeled_images(listings.unlabeled, decoder)
    return dataclasses.replace(build_splits(labeled, pool, test, target_recall, seed), bit_depth=decoder.bit_depth)
