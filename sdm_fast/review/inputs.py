"""List the pool and the labeled images of a session. For paths, this imports neither torch nor a backbone."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import platformdirs
import xxhash

from sdm_fast.data import sources, summary
from sdm_fast.data.collection import load_image_table
from sdm_fast.data.labels.names import decode_class_name
from sdm_fast.data.labels.options import LabelOptions
from sdm_fast.data.labels.sources import check_not_nested, get_source_paths, read_image_table_labels, read_labels
from sdm_fast.data.listing import list_nonempty_source
from sdm_fast.data.sources.collection import CollectionSource, RowPath
from sdm_fast.errors import InputError
from sdm_fast.report.paths import get_pool_name
from sdm_fast.review.catalog import normalize_path
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.labels import is_missing_label

if TYPE_CHECKING:
    from sdm_fast.data.in_memory import LabeledSources
    from sdm_fast.data.streaming import ImageSources

logger = logging.getLogger(__name__)

_PROJECT_SUFFIX = ".review"
_MAX_NAME_LENGTH = 48  # in characters; keeps the project directory's name within the limit of 255 bytes


class PoolListing(NamedTuple):
    """The images of a pool."""

    name: str
    paths: list[str]  # An in-memory image has a `RowPath`.
    source: Path | None  # the directory or container, if the pool was given as one path
    sources: list[Path]  # all directories and containers that were listed


def _expand_images(images: "ImageSources") -> list[Any]:
    """Return a path, a Pillow image or encoded bytes for each image."""
    from sdm_fast.data.streaming import ImageStream

    stream = ImageStream.from_sources(images, None)
    return list(stream.expand_entries()) if stream.file_paths is None else stream.file_paths


def _assign_paths(items: list[Any], role: str) -> list[str]:
    """Give each in-memory image the path ``<role>/index``, through which it is read like a file."""
    names = [f"{index:0{len(str(len(items) - 1))}}" for index in range(len(items))]
    source = CollectionSource(names, items.__getitem__)
    return [
        item if isinstance(item, str) else RowPath(f"<{role}>/{name}", source, name) for name, item in zip(names, items)
    ]


def list_pool(pool: "ImageSources") -> PoolListing:
    """List the images of any input that ``embed`` accepts, and log a summary."""
    if not isinstance(pool, str | os.PathLike):
        paths = list(dict.fromkeys(_assign_paths(_expand_images(pool), "pool")))
        if not paths:
            raise InputError("pool contains no image")
        return PoolListing("images", paths, None, list(filter(sources.is_directory, get_source_paths(pool))))
    (source,) = get_source_paths(pool)
    paths, ignored = list_nonempty_source(source)
    logger.info("pool: %s in %s", format_count(len(paths), "image"), summary.shorten_text(str(source)))
    for line in summary.format_ignored_files(ignored):
        logger.info(line)
    return PoolListing(get_pool_name(source), paths, source, [source])


def _read_in_memory_labels(labeled: "LabeledSources") -> dict[str, str]:
    from sdm_fast.data.in_memory import iter_labeled_groups

    pairs = [
        (item, decode_class_name(str(label)))
        for images, label in iter_labeled_groups(labeled)
        if not is_missing_label(label)
        for item in _expand_images(images)
    ]
    return dict(zip(_assign_paths([item for item, _ in pairs], "labeled"), (label for _, label in pairs)))


def read_initial_labels(labeled: "LabeledSources | None", pool: PoolListing, options: LabelOptions) -> dict[str, str]:
    """Return the label of each path in ``labeled``, which is any input that ``fit`` accepts, and log a summary."""
    if labeled is None or (isinstance(labeled, list | tuple) and not labeled):
        return {}
    if paths := get_source_paths(labeled):
        check_not_nested(paths, pool.source)
        labels = read_labels(paths, pool.source, options)
    elif sources.is_collection(labeled):
        labels = read_image_table_labels([load_image_table(labeled, "labeled", options.path_column)], options)
    else:
        return _read_in_memory_labels(labeled)
    logger.info(summary.format_labels("labeled", labels.labels_by_path.values()))
    for line in summary.limit_findings(labels.findings):
        logger.info(line)
    return labels.labels_by_path


def _hash_identities(identities: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(sorted(identities)).encode())


def get_default_project_directory(pool: PoolListing) -> Path:
    """Return a directory that no other pool gets: ``POOL.review`` beside the pool.

    If the pool is not one path or its parent is read-only, the directory is in the user's data directory, and its name
    has a hash of the pool's path, of its files' paths, or of its in-memory images.
    """
    if pool.source is None:
        key = _hash_identities(
            str(sources.compute_digest(path)) if isinstance(path, RowPath) else normalize_path(path)
            for path in pool.paths
        )
    else:
        real_path = pool.source.resolve()
        sibling = real_path.parent / f"{real_path.name}{_PROJECT_SUFFIX}"
        if sibling.is_dir() or (real_path.name and real_path.parent.is_dir() and os.access(real_path.parent, os.W_OK)):
            return sibling
        key = _hash_identities([str(real_path)])
    return platformdirs.user_data_path("sdm_fast") / "projects" / f"{pool.name[:_MAX_NAME_LENGTH]}-{key}"
