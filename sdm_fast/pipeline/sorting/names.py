"""Derive file and directory names from labels and source paths. No name can leave or hide its directory."""

import os
import re
import unicodedata
from collections.abc import Iterable

_UNSAFE_CHARACTERS = re.compile(r'[/\\:*?"<>|\x00-\x1f]|^\.|[. ]$')  # invalid on some file system, or hide the file
_DEVICE_NAME = re.compile(r"^(con|prn|aux|nul|com[1-9]|lpt[1-9])(?=\.|$)", re.IGNORECASE)  # reserved on Windows
_MAX_STEM_BYTES = 200  # leaves space for a counter and an extension within the usual limit of 255 bytes
_MAX_EXTENSION_LENGTH = 10


class NameAllocator:
    """Allocate the names in one directory: each is portable, and unique on a case-insensitive file system."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._allocated = set(map(_normalize_name, reserved))
        self._counters: dict[str, int] = {}

    def allocate_name(self, stem: str, extension: str = "") -> str:
        stem = _UNSAFE_CHARACTERS.sub("_", _truncate_stem(stem)) or "_"
        stem = _DEVICE_NAME.sub(r"\1_", stem)
        name = stem + extension
        requested = _normalize_name(name)
        while _normalize_name(name) in self._allocated:
            self._counters[requested] = self._counters.get(requested, 1) + 1
            name = f"{stem}-{self._counters[requested]}{extension}"
        self._allocated.add(_normalize_name(name))
        return name


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _truncate_stem(stem: str) -> str:
    encoded = os.fsencode(stem)
    return stem if len(encoded) <= _MAX_STEM_BYTES else encoded[:_MAX_STEM_BYTES].decode(errors="ignore")


def is_portable_name(name: str) -> bool:
    return not (_UNSAFE_CHARACTERS.search(name) or _DEVICE_NAME.match(name))


def split_extension(name: str) -> tuple[str, str]:
    """Return the stem and the extension of a file name. The extension is "" unless it is short and alphanumeric."""
    stem, _, extension = name.rpartition(".")
    has_extension = stem and extension.isalnum() and len(extension) <= _MAX_EXTENSION_LENGTH
    return (stem, f".{extension}") if has_extension else (name, "")
