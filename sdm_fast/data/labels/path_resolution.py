"""Resolve the image references in a label table to file paths."""

import contextlib
import functools
import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sdm_fast.data import sources
from sdm_fast.data.labels.messages import truncate_text
from sdm_fast.data.listing import is_image_name, list_files, list_visible_entries
from sdm_fast.errors import InputError

# File names are searched in the table's directory and its subdirectories, and then in deeper levels up to these limits,
# because the table may be in the home directory.
_MIN_SEARCH_DEPTH = 2
_MAX_SEARCH_DEPTH = 6
_MAX_SEARCHED_ENTRIES = 100_000
_URL = re.compile(r"[a-z][a-z\d]+://[^/]*/([^?#]*)(?:\?(.*))?", re.IGNORECASE | re.DOTALL)
_ABSOLUTE_PATH = re.compile(r"([a-z]:)?/", re.IGNORECASE)
# Label Studio serves a local file by its path below the document root, and prefixes the name of an upload.
_LOCAL_FILE = re.compile(r"(?:.*/)?data/local-files/?\?d=(.*)", re.DOTALL)
_UPLOAD = re.compile(r"(?:.*/)?upload/\d+/(?P<stored_name>(?:[\da-f]{8}-)?(?P<original_name>[^/]+))")


class SearchLocations(NamedTuple):
    """The other inputs of a job, in which the images of a table may be."""

    pool: Path | None = None
    labeled_directories: Sequence[Path] = ()
    table_directories: Sequence[Path] = ()  # A later table may repeat the paths of an earlier one.


class _Match(NamedTuple):
    candidates: list[str]
    is_by_name: bool = False  # The reference does not spell out the directory that the candidates are in.


def _make_absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (symbolic links must not be resolved)


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _split_reference(reference: str) -> list[str]:
    """Split at slashes and backslashes, and drop the components that name no directory."""
    return [part for part in re.split(r"[/\\]", _normalize_unicode(reference)) if part not in ("", ".", "..")]


def _sanitize_upload_name(name: str) -> str:
    """Return the name under which Label Studio stores an uploaded file, without its prefix."""
    return re.sub(r"[^-\w.]", "", _normalize_unicode(name).strip().replace(" ", "_"))


def _extract_url_path(reference: str) -> str | None:
    """Return the decoded path in ``reference`` if it is a URL."""
    match = _LOCAL_FILE.fullmatch(reference) or _URL.fullmatch(reference)
    return urllib.parse.unquote(match[1], errors="surrogateescape") if match else None


class ImagePathResolver:
    """Resolves a reference relative to the table's directory, or by one of three other conventions.

    - Tables that this package writes contain paths relative to the working directory of that command. They lead
      into the pool or a labeled directory.
    - Public datasets give a file name or stem, and store the images in a directory next to the table.
    - Labeling tools give a URL or an absolute path on another machine, which ends with the path on this one.

    Cameras reuse file names, so a reference may match one file relative to the table and another in the pool. The
    table-relative match wins if ``is_export``, or if all references have one and only some of them match in the pool.
    """

    def __init__(
        self, table_directory: Path, locations: SearchLocations, *, is_export: bool = False, legacy: bool = False
    ) -> None:
        self._table_directory = table_directory
        self._locations = locations
        self._is_export = is_export and not legacy
        self._legacy = legacy
        self._pool = _make_absolute(locations.pool) if locations.pool else None
        self._roots = [*map(_make_absolute, locations.labeled_directories), *filter(None, [self._pool])]
        self._names_by_directory: dict[str, dict[str, str]] = {}
        self._compute_digest = functools.cache(sources.compute_digest)

    @functools.cached_property
    def _nearby_images(self) -> list[str]:
        """The images under the table's directory, in breadth-first order."""
        images: list[str] = []
        directories = [os.path.normpath(self._table_directory)]
        entry_count = 0
        for depth in range(_MIN_SEARCH_DEPTH if self._legacy else _MAX_SEARCH_DEPTH):
            parents, directories = directories, []
            for parent in parents:
                if depth >= _MIN_SEARCH_DEPTH and entry_count > _MAX_SEARCHED_ENTRIES:
                    return images
                with contextlib.suppress(OSError):  # An unrelated directory may be unreadable.
                    entries = list_visible_entries(parent)
                    entry_count += len(entries)
                    directories += [entry.path for entry in entries if entry.is_directory]
                    images += [
                        os.path.normpath(e.path) for e in entries if is_image_name(e.name) and not e.is_directory
                    ]
        return images

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """``_nearby_images`` by file name and by stem."""
        paths_by_name = defaultdict(list)
        for path in self._nearby_images:
            name = _normalize_unicode(os.path.basename(path))  # noqa: PTH119 (a Path object per file is slow)
            paths_by_name[name].append(path)
            paths_by_name[name.rpartition(".")[0]].append(path)
        return paths_by_name

    @functools.cached_property
    def _paths_by_upload_name(self) -> dict[str, list[str]]:
        """All images that the job knows of, by the name that they would have as an upload."""
        directories = [*self._locations.labeled_directories, *filter(None, [self._locations.pool])]
        paths_by_name = defaultdict(list)
        for path in [*(path for root in directories for path in list_files(root).images), *self._nearby_images]:
            paths_by_name[_sanitize_upload_name(os.path.basename(path))].append(path)  # noqa: PTH119
        return paths_by_name

    def _match_unicode_form(self, path: str) -> str:
        """Return ``path`` with each component in the Unicode normalization form that it has on disk."""
        parent, name = os.path.split(path)
        if path.isascii() or not name or sources.path_exists(path):
            return path
        parent = self._match_unicode_form(parent)
        if parent not in self._names_by_directory:
            entries = sources.list_entries(parent or ".") if sources.is_directory(parent or ".") else []
            self._names_by_directory[parent] = {_normalize_unicode(entry.name): entry.name for entry in entries}
        return os.path.join(parent, self._names_by_directory[parent].get(_normalize_unicode(name), name))  # noqa: PTH118

    def _find_below(self, directory: str | Path, reference: str) -> list[str]:
        """Return the file at ``reference`` relative to ``directory``, as a list of at most one path."""
        # A backslash is either part of a file name or a Windows separator.
        for variant in dict.fromkeys((reference, reference.replace("\\", "/"))):
            path = self._match_unicode_form(os.path.normpath(os.path.join(directory, variant)))  # noqa: PTH118
            if sources.is_file(path):
                return [path]
        return []

    def _find_through_roots(self, reference: str) -> list[str]:
        """Return the matches of a reference that contains the name of the pool or of a labeled directory."""
        matches = []
        for variant in dict.fromkeys((reference, reference.replace("\\", "/"))):
            relative_path = Path(*(part for part in Path(variant).parts if part != ".."))
            for root in self._roots:
                for base in root.parents:
                    normalized_path = Path(_normalize_unicode(str(base / relative_path)))
                    if normalized_path.is_relative_to(_normalize_unicode(str(root))):
                        matches += self._find_below(base, str(relative_path))
        return matches

    def _find_in_pool(self, reference: str) -> list[str]:
        if self._pool is None or _ABSOLUTE_PATH.match(reference):
            return []
        return self._find_below(self._pool, re.sub(r"^(\.\.?[/\\])+", "", reference))

    def _find_by_name(self, reference: str) -> list[str]:
        """Return the nearby images whose path, with or without its file extension, ends with ``reference``."""
        *directory_names, name = _split_reference(reference) or [""]
        paths = [] if reference.startswith(("./", "../")) else self._paths_by_name.get(name, [])
        if not directory_names:
            return paths
        suffix = "/" + "/".join(directory_names)
        return [path for path in paths if _normalize_unicode(_make_absolute(path).parent.as_posix()).endswith(suffix)]

    def _match_relocated(self, path: str) -> _Match:
        """Match the longest possible end of a path from another machine. A file name alone identifies no file."""
        if upload := _UPLOAD.fullmatch(path):
            stored_name, original_name = map(_sanitize_upload_name, upload.group("stored_name", "original_name"))
            paths_by_name = self._paths_by_upload_name
            return _Match(paths_by_name.get(stored_name) or paths_by_name.get(original_name, []))
        parts = _split_reference(path)
        for start in range(len(parts)):
            suffix = "/".join(parts[start:])
            spelled_out = [*self._find_below(self._table_directory, suffix), *self._find_through_roots(suffix)]
            is_specific = len(parts) - start > 1 or len(parts) == 1
            by_name = [*self._find_in_pool(suffix), *self._find_by_name(suffix)] if is_specific else []
            if spelled_out or by_name:
                return _Match([*spelled_out, *by_name], is_by_name=not spelled_out)
        return _Match([])

    def _match_reference(self, reference: str, prefers_table_directory: bool, requires_table_directory: bool) -> _Match:
        table_relative = self._find_below(self._table_directory, reference)
        if table_relative and (prefers_table_directory or reference.startswith(("./", "/"))):
            return _Match(table_relative)
        if table_relative:
            return _Match([*table_relative, *self._find_through_roots(reference), *self._find_in_pool(reference)])
        if (url_path := _extract_url_path(reference)) is not None:
            return self._match_relocated(url_path)
        posix_path = reference.replace("\\", "/")
        if _ABSOLUTE_PATH.match(posix_path):
            if upload := _UPLOAD.fullmatch(posix_path):
                return self._match_relocated(urllib.parse.unquote(upload[0]))
            # If its directory is on this machine, the file was deleted and any match is a different image.
            is_deleted = sources.is_directory(os.path.dirname(posix_path))  # noqa: PTH120
            return _Match([]) if is_deleted else self._match_relocated(posix_path)
        if requires_table_directory:
            return _Match([])
        if self._is_export and (by_name := self._find_by_name(reference)):
            return _Match(by_name, is_by_name=True)
        spelled_out = [*self._find_below("", reference), *self._find_through_roots(reference)]
        by_name = [] if spelled_out and "/" in posix_path else self._find_by_name(reference)
        other_directories = () if spelled_out or self._legacy else self._locations.table_directories
        by_other_table = [path for directory in other_directories for path in self._find_below(directory, reference)]
        return _Match(
            [*spelled_out, *self._find_in_pool(reference), *by_name, *by_other_table], is_by_name=not spelled_out
        )

    def _select_candidate(self, candidates: Sequence[str], reference: str, location: str) -> str:
        """Return the first of ``candidates``, provided that all have the same content."""
        if not candidates:
            if _extract_url_path(reference) is None and not _UPLOAD.fullmatch(reference):
                path = truncate_text(os.path.normpath(self._table_directory / reference))
                raise InputError(f"{location}: {path} does not exist")
            raise InputError(
                f"{location}: {truncate_text(reference)} does not exist on this machine; put the table's images in "
                f"the pool or in {self._table_directory}"
            )
        first_path = candidates[0]
        for path in candidates[1:]:
            is_same_file = _make_absolute(path) == _make_absolute(first_path)
            if not is_same_file and self._compute_digest(path) != self._compute_digest(first_path):
                raise InputError(
                    f"{location}: {truncate_text(reference)} may be {first_path} or {path}; "
                    f"use an absolute path, or start it with ./ to make it relative to {self._table_directory}"
                )
        return first_path

    def _check_no_namesake(self, paths: Sequence[str], by_name_rows: Iterable[tuple[str, str]]) -> None:
        """Raise if a name matched only in the pool, although the table's other images are elsewhere."""
        if self._pool is None or self._legacy:
            return
        pool_rows = [(path, location) for path, location in by_name_rows if self._pool in _make_absolute(path).parents]
        roots = [self._pool] if self._is_export else self._roots
        for other_path in paths if pool_rows else ():
            if not any(root in _make_absolute(other_path).parents for root in roots):
                path, location = pool_rows[0]
                raise InputError(
                    f"{location}: the name matches only {path} in the pool, which may be a different image, since "
                    f"other rows refer to files such as {other_path}; write the image's whole path, or delete the row"
                )

    def resolve_paths(self, references_and_locations: Sequence[tuple[str, str]]) -> list[str]:
        """Return the one file that matches each reference, or raise an ``InputError`` that starts with its location."""
        references = [reference for reference, _ in references_and_locations]
        prefers_table_directory = self._is_export or (
            all(self._find_below(self._table_directory, reference) for reference in references)
            and not all(
                self._find_through_roots(reference) or self._find_in_pool(reference) for reference in references
            )
        )
        # If an export's paths start at its directory, a missing file must not be replaced by one of the same name.
        requires_table_directory = self._is_export and any(
            self._find_below(self._table_directory, reference) for reference in references if reference[:1] != "/"
        )
        paths = []
        by_name_rows = []
        for reference, location in references_and_locations:
            match = self._match_reference(reference, prefers_table_directory, requires_table_directory)
            paths.append(self._select_candidate(match.candidates, reference, location))
            if match.is_by_name:
                by_name_rows.append((paths[-1], location))
        self._check_no_namesake(paths, by_name_rows)
        return paths
