"""Validate class names, and assign their digit keys."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from sdm_fast.data.labels.messages import format_value
from sdm_fast.data.labels.names import decode_class_name, is_unlabeled_name, normalize_class_name
from sdm_fast.data.labels.table_format import unescape_label
from sdm_fast.errors import InputError
from sdm_fast.utils.labels import OUTLIER_LABEL, is_missing_label

_MAX_NAME_LENGTH = 200
_DIGITS = tuple("1234567890")
_INVALID_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")  # control characters, surrogates and line separators


def validate_class_name(name: str) -> str:
    """Return ``name`` in NFC without surrounding whitespace, or raise ``InputError`` if a table cannot store it."""
    if any(unicodedata.category(character) in _INVALID_CATEGORIES for character in name.strip()):
        raise InputError(f"the class name {format_value(name)} contains a line break or a control character")
    name = decode_class_name(name.strip())
    if len(name) > _MAX_NAME_LENGTH:
        raise InputError(f"a class name has at most {_MAX_NAME_LENGTH} characters, not {len(name):,}")
    if not normalize_class_name(name) or is_unlabeled_name(name) or is_missing_label(name):
        raise InputError(f"{format_value(name)} means that an image has no label, so it cannot be a class name")
    if unescape_label(name) != name:
        raise InputError(f"a table cannot store the leading apostrophe of the class name {format_value(name)}")
    return name


class ClassNameResolver:
    """Maps each spelling of a class, such as "Cedar rust" and "cedar rust", to the first one that it has seen."""

    def __init__(self, classes: Iterable[str]) -> None:
        self._resolved_names = {name: name for name in (*classes, OUTLIER_LABEL)}
        self._spellings = {normalize_class_name(name): name for name in self._resolved_names}

    def resolve_name(self, name: str) -> str:
        """Return the existing class that ``name`` spells, or else the validated ``name``."""
        if name not in self._resolved_names:
            valid_name = validate_class_name(name)
            self._resolved_names[name] = self._spellings.setdefault(normalize_class_name(valid_name), valid_name)
        return self._resolved_names[name]


def assign_keys(classes: Sequence[str], stored_keys: Mapping[str, str]) -> dict[str, str]:
    """Map up to ten of ``classes`` to distinct digits. A class keeps its stored key, and "7" prefers the key 7."""
    live_classes = set(classes)
    classes_by_key: dict[str, str] = {}
    for name, key in stored_keys.items():
        if name in live_classes:
            classes_by_key.setdefault(key, name)
    for name in sorted(classes, key=lambda name: name not in _DIGITS):
        free_keys = [key for key in _DIGITS if key not in classes_by_key]
        if free_keys and name not in classes_by_key.values():
            classes_by_key[name if name in free_keys else free_keys[0]] = name
    return {name: key for key, name in classes_by_key.items()}
