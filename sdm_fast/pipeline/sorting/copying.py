"""Copy or link images to their destinations, without moving, modifying or overwriting any file."""

import collections
import contextlib
import enum
import errno
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import IO

from sdm_fast.data import sources
from sdm_fast.errors import InputError
from sdm_fast.utils.atomic_io import atomic_write
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.progress import Progress

logger = logging.getLogger(__name__)

Destinations = dict[str, str]  # path relative to the output directory -> path of the source image

# The file systems differ or have no hard links, another user owns the file, or its link count is at the limit.
_LINK_UNSUPPORTED_ERRNOS = (errno.EXDEV, errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EINVAL)
_FILE_MANAGER_FILES = ("Thumbs.db", "desktop.ini")  # Like hidden files, these appear when a directory is browsed.
_THREAD_COUNT = 8  # A copy mostly waits for its fsync, so this does not depend on the number of CPUs.
_FILES_PER_BATCH = 256


class FileMode(enum.Enum):
    """How a sorted file relates to its original."""

    COPY = enum.auto()  # an independent file: a reflink where the file system has them
    HARD_LINK = enum.auto()  # a copy where a link is not possible
    SYMBOLIC_LINK = enum.auto()


def _iter_files(directory: Path) -> Iterator[Path]:
    for entry in directory.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            yield from () if entry.name.startswith(".") else _iter_files(entry)
        elif entry.is_symlink() or not (entry.name.startswith(".") or entry.name in _FILE_MANAGER_FILES):
            yield entry


def _order_by_storage(destinations: Destinations) -> list[tuple[str, str]]:
    """Return the items of ``destinations`` in the order in which their sources can be read in one pass."""
    ranks = {path: rank for rank, path in enumerate(sources.sort_by_storage_order(list(destinations.values())))}
    return sorted(destinations.items(), key=lambda item: ranks[item[1]])


def _matches_source(destination_path: Path, source_path: str, mode: FileMode) -> bool:
    if destination_path.is_symlink() != (mode is FileMode.SYMBOLIC_LINK) or not destination_path.is_file():
        return False
    if not sources.is_member(source_path) and destination_path.samefile(source_path):
        return mode is not FileMode.COPY
    return sources.compute_digest(destination_path) == sources.compute_digest(source_path)


def _get_pending_destinations(destinations: Destinations, output_directory: Path, mode: FileMode) -> Destinations:
    """Return the destinations that do not exist yet.

    ``output_directory`` may contain a subset of ``destinations``, as after an interruption, and nothing else.
    """
    if not output_directory.exists():
        return destinations
    if not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file, not a directory")
    hint = "nothing was changed. Choose a new or empty directory"
    existing = {}
    for path in _iter_files(output_directory):
        relative_path = path.relative_to(output_directory).as_posix()
        if relative_path not in destinations:
            raise InputError(f"{output_directory} contains files that the table does not list, such as {path}; {hint}")
        existing[relative_path] = destinations[relative_path]
    for relative_path, source_path in _order_by_storage(existing):
        if not _matches_source(output_directory / relative_path, source_path, mode):
            raise InputError(
                f"{output_directory / relative_path} exists, but is not a {mode.name.lower().replace('_', ' ')} "
                f"of {source_path}; {hint}"
            )
    return {path: source_path for path, source_path in destinations.items() if path not in existing}


def _clone_file(source_path: str, destination: IO[bytes]) -> bool:
    """Make ``destination`` a reflink, which shares its blocks until one file is modified. Return whether it worked."""
    if sys.platform != "linux":
        return False
    import fcntl

    with Path(source_path).open("rb") as source:
        try:
            fcntl.ioctl(destination, fcntl.FICLONE, source.fileno())
        except OSError:
            return False
    return True


def _compute_required_bytes(source_paths: Iterable[str], directory: Path, mode: FileMode) -> int:
    """Return the space that the files for ``source_paths`` take in the existing ``directory``."""
    needs_copy_by_device = {directory.stat().st_dev: False} if mode is FileMode.HARD_LINK else {}
    unsized_containers = set()
    byte_count = 0
    for path in source_paths:
        if sources.is_member(path):
            size = sources.get_file_status(path).size
            byte_count += size or 0
            if size is None:
                unsized_containers.add(sources.get_container_path(path))
            continue
        status = Path(path).stat()
        if status.st_dev not in needs_copy_by_device:
            with tempfile.TemporaryFile(dir=directory) as probe:
                needs_copy_by_device[status.st_dev] = not _clone_file(path, probe)
        byte_count += status.st_size * needs_copy_by_device[status.st_dev]
    return byte_count + sum(Path(container).stat().st_size for container in unsized_containers if container)


def _check_free_space(source_paths: Iterable[str], output_directory: Path, mode: FileMode) -> None:
    real_path = output_directory.resolve()
    directory = next(path for path in (real_path, *real_path.parents) if path.is_dir())
    required_bytes = _compute_required_bytes(source_paths, directory, mode)
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"the copies need {required_bytes / 1e6:,.1f} MB, but {output_directory} has {free_bytes / 1e6:,.1f} MB "
            "free; nothing was changed. Choose another disk, or use --hardlinks or --symlinks"
        )


def _copy_file(source_path: str, destination_path: Path) -> str:
    """Create an independent file with the original's permissions and modification time, and return its type."""
    is_member = sources.is_member(source_path)
    mtime_ns = sources.get_file_status(source_path).mtime_ns
    with atomic_write(destination_path) as destination:
        is_clone = not is_member and _clone_file(source_path, destination)
        if not is_clone:
            with sources.open_file(source_path) as source:
                shutil.copyfileobj(source, destination)
            destination.flush()
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            shutil.copymode(sources.get_container_path(source_path) or source_path, destination.name)
        os.utime(destination.name, ns=(mtime_ns, mtime_ns))  # Users sort photos by date.
    return "reflink" if is_clone else "copied file"


def _create_file(source_path: str, destination_path: Path, mode: FileMode) -> str:
    """Create ``destination_path``, and return the type of file that was created."""
    if mode is FileMode.SYMBOLIC_LINK:
        destination_path.symlink_to(os.path.realpath(source_path))
        return "symbolic link"
    if mode is FileMode.HARD_LINK and not sources.is_member(source_path):
        try:
            os.link(os.path.realpath(source_path), destination_path)
        except OSError as error:
            if error.errno not in _LINK_UNSUPPORTED_ERRNOS:
                raise
        else:
            return "hard link"
    return _copy_file(source_path, destination_path)


def create_files(destinations: Destinations, output_directory: Path, mode: FileMode) -> None:
    """Create each destination under ``output_directory``.

    Raises:
        InputError: ``output_directory`` contains a file that is not in ``destinations``, it has too little space, or
            ``mode`` requires a symbolic link into an archive. Nothing is created.
    """
    member_path = next(filter(sources.is_member, destinations.values()), None)
    if member_path and mode is FileMode.SYMBOLIC_LINK:
        raise InputError(f"--symlinks cannot link to {member_path}, which is in an archive or a Parquet file")
    pending = _get_pending_destinations(destinations, output_directory, mode)
    total = format_count(len(destinations), "image")
    if not pending:
        logger.info("%s already contains these %s", output_directory, total)
        return
    if mode is not FileMode.SYMBOLIC_LINK:
        _check_free_space(pending.values(), output_directory, mode)
    for subdirectory in sorted({relative_path.rpartition("/")[0] for relative_path in pending}):
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)

    def create_file(item: tuple[str, str]) -> str:
        relative_path, source_path = item
        return _create_file(source_path, output_directory / relative_path, mode)

    counts_by_type: collections.Counter[str] = collections.Counter()
    with Progress("sorting", len(pending)) as progress, ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for batch in batched(_order_by_storage(pending), _FILES_PER_BATCH):
            # A compressed archive is read forward, from one thread.
            counts_by_type.update(map(create_file, batch) if member_path else executor.map(create_file, batch))
            progress.advance(len(batch))
    created = " and ".join(format_count(count, file_type) for file_type, count in counts_by_type.items())
    logger.info("sorted %s into %s: %s", total, output_directory, created)
