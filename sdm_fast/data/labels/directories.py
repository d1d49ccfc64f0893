"""Read labels from a directory that has one subdirectory for each class."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from sdm_fast.data.labels.file_formats import is_table_name
from sdm_fast.data.labels.masks import find_mask_files
from sdm_fast.data.labels.messages import format_value, format_values
from sdm_fast.data.labels.names import decode_class_name, is_outlier_label, is_unlabeled_name, normalize_class_name
from sdm_fast.data.labels.options import DEFAULT_LABEL_OPTIONS, LabelOptions
from sdm_fast.data.labels.result import Labels
from sdm_fast.data.listing import NOT_AN_IMAGE_REASON, is_image_candidate, list_visible_entries, walk_images
from sdm_fast.errors import InputError
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.paths import to_forward_slashes

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}

_Branch = tuple[str, ...]  # the names of the directories from the root down to an image


def _is_reserved_name(name: str) -> bool:
    return is_outlier_label(name) or is_unlabeled_name(name)


def are_numbered_names(names: Collection[str]) -> bool:
    """Return whether ``names`` differ only in a number, like those of camera stations or batches."""
    patterns = {re.sub(r"\d+", "0", name) for name in names}
    return len(names) > 1 and len(patterns) == 1 and any(map(str.isalpha, patterns.pop()))


def _check_no_splits(directory: Path, names: Collection[str]) -> None:
    """Raise ``InputError`` if the subdirectories ``names`` are dataset splits."""

    def has_own_labels(name: str) -> bool:
        entries = list_visible_entries(directory / name)
        has_table = any(is_table_name(entry.name) and not entry.name.endswith(".txt") for entry in entries)
        return has_table or not any(not entry.is_directory and is_image_candidate(entry) for entry in entries)

    # "train" is a valid class name. It is a split only if it has class directories or a table, and is either the only
    # subdirectory or next to another split name.
    splits = [name for name in names if name.lower() in _SPLIT_NAMES]
    labeled_splits = sorted(filter(has_own_labels, splits), key=lambda name: not name.lower().startswith("train"))
    if labeled_splits and len(splits) >= min(2, len(names)):
        raise InputError(
            f"{directory} contains dataset splits ({', '.join(splits)}), not classes; "
            f"pass one of them, such as {directory / labeled_splits[0]}"
        )


def check_no_split_shards(directory: Path, shard_paths: Iterable[str]) -> None:
    """Raise ``InputError`` if the shards are named after several dataset splits, as in "test-00000.parquet"."""
    paths_by_split: dict[str, str] = {}
    for path in shard_paths:
        for word in _SPLIT_NAMES.intersection(re.findall("[a-z]+", os.path.relpath(path, directory).lower())):
            paths_by_split.setdefault(word, path)
    if len(set(paths_by_split.values())) > 1:
        raise InputError(
            f"{directory} contains dataset splits ({', '.join(sorted(paths_by_split))}); pass the files of one of "
            f"them, such as {paths_by_split.get('train', min(paths_by_split.values()))}"
        )


def _name_classes(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Map each directory name to its class. Raise ``InputError`` if one class has two spellings."""
    classes = {name: decode_class_name(name) for name in names}
    # Names that are not UTF-8 must stay distinct, although each invalid byte decodes to the same character.
    counts = Counter(map(decode_class_name, {unicodedata.normalize("NFC", name) for name in classes}))
    classes |= {
        name: os.fsencode(name).decode(errors="backslashreplace") for name in classes if counts[classes[name]] > 1
    }
    spellings: dict[str, str] = {}
    for name, class_name in classes.items():
        first_spelling = spellings.setdefault(normalize_class_name(class_name), name)
        if classes[first_spelling] != class_name:
            raise InputError(
                f"the class directories {first_spelling!r} and {name!r} in {directory} are nearly the same; merge them"
            )
    return classes


def _get_level_names(branches: Iterable[_Branch], level: int) -> list[str]:
    return list(dict.fromkeys(branch[level - 1] for branch in branches if len(branch) >= level))


def _is_mostly_nested(image_counts: Counter[_Branch], level: int) -> bool:
    return 2 * sum(count for branch, count in image_counts.items() if len(branch) > level) > image_counts.total()


def _skip_wrapper_levels(directory: Path, image_counts: Counter[_Branch]) -> int:
    """Return the first level that has several directories, as below the one directory that an archive unpacks to."""
    level = 1
    while True:
        names = _get_level_names(image_counts, level)
        if all(len(branch) >= level for branch in image_counts):
            _check_no_splits(directory.joinpath(*next(iter(image_counts))[: level - 1]), names)
        if len(names) != 1:
            return level if names else 1
        if _is_reserved_name(names[0]) or not _is_mostly_nested(image_counts, level):
            return 1
        level += 1


def _check_class_level(directory: Path, image_counts: Counter[_Branch], level: int) -> None:
    """Raise ``InputError`` if the directories below ``level`` are as likely to be the classes."""
    class_counts = Counter(
        {branch: count for branch, count in image_counts.items() if not any(map(_is_reserved_name, branch))}
    )
    parents_by_name = defaultdict(set)
    for branch in class_counts:
        if len(branch) > level:
            parents_by_name[branch[level]].add(branch[level - 1])
    names = _get_level_names(class_counts, level)
    has_shared_name = any(len(parents) > 1 for parents in parents_by_name.values())
    may_be_groups = has_shared_name or len(names) == 1 or are_numbered_names(names)
    if len(parents_by_name) > 1 and _is_mostly_nested(class_counts, level) and may_be_groups:
        raise InputError(
            f"the classes in {directory} may be {format_values(names)} or {format_values(parents_by_name)}; pass "
            f"--label-column level{level} for the former, or --label-column level{level + 1} for the latter"
        )


def _check_no_empty_class(class_root: Path, names: Collection[str]) -> None:
    for entry in list_visible_entries(class_root):
        if entry.is_directory and entry.name not in names and not is_unlabeled_name(entry.name):
            raise InputError(f"the class directory {entry.path} holds no images")


def list_image_branches(directory: Path, ignored: dict[str, str]) -> dict[str, _Branch]:
    """Map each image under ``directory`` to the directories that lead to it, and add other files to ``ignored``."""
    branches: dict[str, _Branch] = {}
    for entry in list_visible_entries(directory):
        if entry.is_directory:
            # Each class has its own set of visited directories, since two classes may link to the same one.
            for path in walk_images(entry.path, {os.path.realpath(directory)}, ignored):
                branches[path] = (entry.name, *to_forward_slashes(path[len(entry.path) :]).split("/")[1:-1])
        elif is_image_candidate(entry):
            branches[entry.path] = ()
        else:
            ignored[entry.path] = NOT_AN_IMAGE_REASON
    return branches


def exclude_mask_files(paths: list[str]) -> tuple[list[str], list[str]]:
    """Return ``paths`` without the segmentation masks, and a finding if there are any."""
    masks = find_mask_files(paths)
    if not masks:
        return paths, []
    excluded_paths = set(masks)
    finding = f"left out {format_count(len(masks), 'mask')} next to the labeled images, such as {masks[0]}"
    return [path for path in paths if path not in excluded_paths], [finding]


def _select_class_level(directory: Path, branches: dict[str, _Branch], options: LabelOptions) -> int:
    """Return the level of the class directories, where 1 is that of the subdirectories of ``directory``."""
    image_counts = Counter(branches.values())
    level = 1 if options.legacy else options.directory_level or _skip_wrapper_levels(directory, image_counts)
    for path, branch in branches.items():
        if len(branch) < level and not any(map(_is_reserved_name, branch)):
            parent = directory.joinpath(*branch)
            raise InputError(f"{path} is in no class directory: {parent} must contain one subdirectory for each class")
    parents = {branch[: level - 1] for branch in image_counts}
    if len(parents) == 1:
        _check_no_empty_class(directory.joinpath(*parents.pop()), _get_level_names(image_counts, level))
    if not options.legacy and not options.directory_level:
        _check_class_level(directory, image_counts, level)
    return level


def read_directory_labels(directory: Path, options: LabelOptions = DEFAULT_LABEL_OPTIONS) -> Labels:
    """Label each image under ``directory`` with the name of its class directory."""
    ignored: dict[str, str] = {}
    branches = list_image_branches(directory, ignored)
    if not branches:
        _check_no_empty_class(directory, ())
        raise InputError(f"{directory} contains no class directories")
    level = _select_class_level(directory, branches, options)

    findings = []
    paths = list(branches)
    if level > 1 and not options.directory_level:
        class_root = directory.joinpath(*next(iter(branches.values()))[: level - 1])
        findings.append(f"the classes are the subdirectories of {class_root}; --label-column level1 makes it one class")
    if not options.legacy:
        unlabeled_names = {path: next(filter(is_unlabeled_name, branch), None) for path, branch in branches.items()}
        for name, count in Counter(filter(None, unlabeled_names.values())).items():
            findings.append(
                f"left out {format_count(count, 'image')} of {directory} in {format_value(name)}, which means unlabeled"
            )
        paths, mask_findings = exclude_mask_files([path for path in paths if not unlabeled_names[path]])
        findings += mask_findings
    # An outlier directory may be above the level of the classes.
    names = {path: next(filter(is_outlier_label, branches[path][: level - 1]), None) for path in paths}
    names_by_path = {path: name or branches[path][level - 1] for path, name in names.items()}
    classes = _name_classes(directory, dict.fromkeys(names_by_path.values()))
    return Labels(paths, {path: classes[name] for path, name in names_by_path.items()}, findings, ignored)
