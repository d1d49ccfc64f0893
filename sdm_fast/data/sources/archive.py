"""Implement what zip and tar archives share: a directory tree of sanitized member names, and positional reads."""

import functools
import io
import os
import threading
import weakref
from collections.abc import Iterable, Sequence

from sdm_fast.data.sources.base import MISSING_FILE_REASON, Container, Entry
from sdm_fast.data.sources.limits import MAX_DIRECTORY_DEPTH, MAX_MEMBER_NAME_LENGTH
from sdm_fast.errors import InputError

_MAX_OPEN_ARCHIVES = 32  # A directory may hold more shards than a process may have file descriptors.


def sanitize_member_name(stored_name: str) -> str:
    r"""Return a relative POSIX path that stays inside the archive.

    Example:
        >>> sanitize_member_name("./cat\\1.jpg"), sanitize_member_name("/../../etc/passwd")
        ('cat/1.jpg', 'etc/passwd')
    """
    parts = stored_name.replace("\\", "/").replace("\0", "_").split("/")
    return "/".join([part for part in parts if part not in ("", ".", "..")])


class _SharedFile:
    """An open file that threads and forked processes can share. It is closed when the last reader has released it."""

    def __init__(self, path: str) -> None:
        self._file = io.FileIO(path)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def read_range(self, offset: int, byte_count: int) -> bytes:
        if hasattr(os, "pread"):  # It leaves the offset alone, which a forked process shares with its parent.
            return os.pread(self._file.fileno(), byte_count, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(byte_count)


@functools.lru_cache(maxsize=_MAX_OPEN_ARCHIVES)
def _open_shared_file(archive: Container) -> _SharedFile:
    return _SharedFile(archive.path)


class Archive[Member](Container):
    """A container of named files. ``Member`` holds what the subclass needs to read one."""

    def __init__(self, absolute_path: str, stat: os.stat_result) -> None:
        super().__init__(absolute_path, stat)
        self._members: dict[str, Member] = {}
        self._children: dict[str, list[str]] = {"": []}  # directory name -> the base names of its entries

    def _add_directory(self, name: str) -> None:
        if name not in self._children:
            if name.count("/") >= MAX_DIRECTORY_DEPTH:
                raise InputError(f"{self.path} has more than {MAX_DIRECTORY_DEPTH} levels of nested directories")
            parent, _, base_name = name.rpartition("/")
            self._add_directory(parent)
            self._children[parent].append(base_name)
            self._children[name] = []

    def _sanitize_name(self, stored_name: str) -> str:
        if len(stored_name) > MAX_MEMBER_NAME_LENGTH:
            raise InputError(f"{self.path} has a member name of more than {MAX_MEMBER_NAME_LENGTH} characters")
        return sanitize_member_name(stored_name)

    def _index_members(self, files: Sequence[tuple[str, Member]], directory_names: Iterable[str]) -> None:
        """Build the tree from the stored names, in storage order.

        Of several files with one name, the last keeps it, as after extraction. The others get ~2, ~3 and so on before
        the extension, and so does a file that has the name of a directory.
        """
        names = [self._sanitize_name(stored_name) or "_" for stored_name, _ in files]
        for directory in {*map(self._sanitize_name, directory_names), *(name.rpartition("/")[0] for name in names)}:
            self._add_directory(directory)
        stored_names = set(names)
        counters: dict[str, int] = {}
        for name, (_, member) in zip(reversed(names), reversed(files)):
            unique_name = name
            while (
                unique_name in self._members
                or unique_name in self._children
                or (unique_name != name and unique_name in stored_names)
            ):
                counters[name] = counters.get(name, 1) + 1
                stem, extension = os.path.splitext(name)  # noqa: PTH122
                unique_name = f"{stem}~{counters[name]}{extension}"
            self._members[unique_name] = member
            parent, _, base_name = unique_name.rpartition("/")
            self._children[parent].append(base_name)

    def _get_member(self, name: str) -> Member:
        try:
            return self._members[name]
        except KeyError:
            raise ValueError(MISSING_FILE_REASON) from None

    def _read_range(self, offset: int, byte_count: int) -> bytes:
        content = _open_shared_file(self).read_range(offset, byte_count)
        if len(content) != byte_count:
            raise ValueError("the archive is truncated")
        return content

    def count_members(self) -> int:
        return len(self._members)

    def is_file(self, name: str) -> bool:
        return name in self._members

    def is_directory(self, name: str) -> bool:
        return name in self._children

    def list_entries(self, name: str, path: str) -> list[Entry]:
        if name not in self._children:
            raise InputError(f"{path} is not a directory")
        prefix = f"{name}/" if name else ""
        return [
            Entry(child, f"{path}/{child}", prefix + child in self._children) for child in sorted(self._children[name])
        ]
