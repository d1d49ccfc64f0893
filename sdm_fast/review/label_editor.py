"""The edits of a project's labels. Each one is saved before it returns, and can be undone."""

import contextlib
import itertools
import threading
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sdm_fast.data.labels.messages import format_value, format_values
from sdm_fast.data.labels.project_table import NO_GROUP_ID, LabelRecord, make_relative
from sdm_fast.errors import InputError
from sdm_fast.review.catalog import UNKNOWN_DIGEST, ImageCatalog
from sdm_fast.review.class_names import ClassNameResolver, assign_keys
from sdm_fast.review.image_labels import ImageLabels, build_image_labels, list_classes
from sdm_fast.review.project import Project, ProjectState

RIGHT, WRONG = "right", "wrong"  # the values of `LabelRecord.spot_check`


@dataclass
class Change:
    """The values before and after one edit. None means that a record did not exist."""

    records: dict[int, tuple[LabelRecord | None, LabelRecord | None]] = field(default_factory=dict)
    model_classes: tuple[dict[str, str], dict[str, str]] = ({}, {})


def _put_record(draft: ProjectState, digest: int, record: LabelRecord | None) -> None:
    """Store ``record`` as the latest one, or remove the digest if the record holds nothing but a path."""
    draft.records.pop(digest, None)
    if record and record != LabelRecord(record.path):
        draft.records[digest] = record


class LabelEditor:
    """Reads and edits the labels of the images in ``catalog``.

    Attributes:
        saved_classes: the classes of the saved model that the session started from, under their original names.
    """

    def __init__(self, project: Project, catalog: ImageCatalog) -> None:
        self.project = project
        self.catalog = catalog
        self.saved_classes: Sequence[str] = ()
        self._cache_lock = threading.Lock()
        self._cached: tuple[object, object, ImageLabels] | None = None

    def _get_model_classes(self, state: ProjectState) -> list[str]:
        return [state.settings.model_classes.get(name, name) for name in self.saved_classes]

    def _list_classes(self, state: ProjectState) -> list[str]:
        return list_classes(state.records, self._get_model_classes(state))

    def get_labels(self) -> ImageLabels:
        """Return the current labels. The result is the same object until a record or a digest changes."""
        with self._cache_lock:
            state = self.project.get_state()
            model_classes = self._get_model_classes(state)
            key = self.catalog.version, model_classes
            if self._cached is None or self._cached[0] is not state.records or self._cached[1] != key:
                self._cached = state.records, key, build_image_labels(self.catalog, state.records, model_classes)
            return self._cached[2]

    @contextlib.contextmanager
    def _edit(self, change: Change) -> Generator[ProjectState]:
        """Yield a draft of the project, and record its differences in ``change``."""
        with self.project.edit() as draft:
            records, model_classes = dict(draft.records), draft.settings.model_classes
            self._store_keys(draft)
            yield draft
            self._store_keys(draft)
            pairs = ((key, records.get(key), draft.records.get(key)) for key in records.keys() | draft.records.keys())
            change.records = {digest: (before, after) for digest, before, after in pairs if before != after}
            change.model_classes = model_classes, draft.settings.model_classes

    def _store_keys(self, draft: ProjectState) -> None:
        """A former class keeps its entry, after the current ones, so that an undo can restore its key."""
        keys = assign_keys(self._list_classes(draft), draft.settings.keys)
        former_keys = {name: key for name, key in draft.settings.keys.items() if name not in keys}
        draft.update_settings(keys=keys | former_keys)

    def _get_record(self, draft: ProjectState, index: int) -> tuple[int, LabelRecord]:
        digest = self.catalog.get_digest(index)
        path = make_relative(self.catalog.paths[index], self.project.directory)
        return digest, draft.records.get(digest) or LabelRecord(path)

    def set_labels(
        self, labels: Mapping[int, str | None], groups: Sequence[Sequence[int]] = (), *, confirm: bool = False
    ) -> Change:
        """Set the label of each image index, or remove it for None.

        Args:
            labels: class names or the outlier label. Repeating an image's label confirms it.
            groups: sets of those images that are one answer to a suggested cluster.
            confirm: also confirm the labels that change.
        """
        change = Change()
        with self._edit(change) as draft:
            resolver = ClassNameResolver(self._list_classes(draft))
            new_ids = itertools.count(1 + max((row.group_id for row in draft.records.values()), default=NO_GROUP_ID))
            group_ids = {index: new_id for new_id, group in zip(new_ids, groups) if len(group) > 1 for index in group}
            previous_records = dict(draft.records)
            for index, name in labels.items():
                digest, record = self._get_record(draft, index)
                label = "" if name is None else resolver.resolve_name(name)
                is_repeated = digest in previous_records and previous_records[digest].label == label
                record = record._replace(
                    label=label,
                    group_id=group_ids.get(index, NO_GROUP_ID) if label else NO_GROUP_ID,
                    is_confirmed=bool(label) and (confirm or is_repeated),
                    rejected_class="",
                )
                _put_record(draft, digest, record)
        return change

    def judge_prediction(self, index: int, predicted_class: str, label: str | None) -> Change:
        """Record a spot check of ``predicted_class``. ``label`` is the image's true label, or None if it is unknown."""
        change = Change()
        with self._edit(change) as draft:
            resolver = ClassNameResolver(self._list_classes(draft))
            digest, record = self._get_record(draft, index)
            predicted_class = resolver.resolve_name(predicted_class)
            if label is None:
                record = record._replace(rejected_class=predicted_class, spot_check=WRONG)
            else:
                label = resolver.resolve_name(label)
                verdict = RIGHT if label == predicted_class else WRONG
                record = record._replace(label=label, group_id=NO_GROUP_ID, is_confirmed=True, spot_check=verdict)
            _put_record(draft, digest, record)
        return change

    def reset_spot_check(self) -> Change:
        """Discard the verdicts. The labels and rejections that they produced remain."""
        change = Change()
        with self._edit(change) as draft:
            draft.records = {digest: record._replace(spot_check="") for digest, record in draft.records.items()}
        return change

    def rename_class(self, old_name: str, new_name: str) -> Change:
        """Rename a class, which keeps its key. If ``new_name`` is another class or the outlier label, merge into it."""
        change = Change()
        with self._edit(change) as draft:
            classes = self._list_classes(draft)
            if old_name not in classes:
                known = format_values(classes) or "none"
                raise InputError(f"there is no class {format_value(old_name)}; the classes are {known}")
            new_name = ClassNameResolver(name for name in classes if name != old_name).resolve_name(new_name)

            def rename(name: str) -> str:
                return new_name if name == old_name else name

            draft.records = {
                digest: record._replace(label=rename(record.label), rejected_class=rename(record.rejected_class))
                for digest, record in draft.records.items()
            }
            keys, aliases = draft.settings.keys, draft.settings.model_classes
            aliases = {name: name for name in self.saved_classes} | aliases
            draft.update_settings(model_classes={original: rename(name) for original, name in aliases.items()})
            if old_name in keys and new_name not in classes:
                draft.update_settings(keys=keys | {new_name: keys[old_name]})
        return change

    def undo_change(self, change: Change) -> None:
        """Revert ``change``, except for the records that have been edited since, as by another tab."""
        with self._edit(Change()) as draft:
            for digest, (before, after) in change.records.items():
                if draft.records.get(digest) == after:
                    _put_record(draft, digest, before)
            if draft.settings.model_classes == change.model_classes[1]:
                draft.update_settings(model_classes=change.model_classes[0])

    def import_labels(self, labels_by_path: Mapping[str, str]) -> None:
        """Copy the labels of a ``labeled`` source. One that it has given before does not override a later edit."""
        indices = {self.catalog.find_index(path): label for path, label in labels_by_path.items()}
        readable = {index: label for index, label in indices.items() if self.catalog.digests[index] != UNKNOWN_DIGEST}
        latest_by_digest = {int(self.catalog.digests[index]): (index, label) for index, label in readable.items()}
        with self._edit(Change()) as draft:
            resolver = ClassNameResolver(self._list_classes(draft))
            for index, name in latest_by_digest.values():
                digest, record = self._get_record(draft, index)
                if record.imported_label != name.strip():
                    label = resolver.resolve_name(name)
                    if label != record.label:
                        record = LabelRecord(record.path, label)
                    _put_record(draft, digest, record._replace(imported_label=name.strip()))

    def update_paths(self) -> None:
        """Store the current path of each record whose file has been moved or renamed."""
        with self.project.edit() as draft:
            digests = list(draft.records)
            current_paths: dict[int, list[str]] = {}
            for index, row in zip(*self.catalog.match_digests(np.array(digests, np.uint64))):
                path = make_relative(self.catalog.paths[index], self.project.directory)
                current_paths.setdefault(digests[row], []).append(path)
            for digest, paths in current_paths.items():
                if draft.records[digest].path.removeprefix("./") not in paths:
                    draft.records[digest] = draft.records[digest]._replace(path=paths[0])
