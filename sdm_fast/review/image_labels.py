"""Join a project's records, which are keyed by content, with the images of a catalog."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sdm_fast.data.labels.project_table import NO_GROUP_ID, LabelRecord
from sdm_fast.report.decisions import NO_LABEL_ID
from sdm_fast.review.catalog import ImageCatalog
from sdm_fast.utils.labels import OUTLIER_LABEL, OUTLIER_LABEL_ID


@dataclass(frozen=True)
class ImageLabels:
    """The user's labels of N images."""

    classes: list[str]  # in the order of their first record, after those of a saved model
    labels: np.ndarray  # (N) class indices, OUTLIER_LABEL_ID or NO_LABEL_ID
    example_indices: np.ndarray  # (E) one image for each labeled content, the latest answer last
    group_ids: np.ndarray  # (E) of those images
    confirmed_indices: frozenset[int]
    rejected_classes: dict[int, str]  # unlabeled image index -> the class that the user called wrong
    answer_count: int  # A group of images counts once.


def list_classes(records: Mapping[int, LabelRecord], model_classes: Sequence[str]) -> list[str]:
    """Return the distinct names in ``model_classes`` and ``records``, without the outlier label."""
    names = dict.fromkeys([*model_classes, *(record.label for record in records.values())])
    return [name for name in names if name not in ("", OUTLIER_LABEL)]


def build_image_labels(
    catalog: ImageCatalog, records: Mapping[int, LabelRecord], model_classes: Sequence[str]
) -> ImageLabels:
    """Label every image that has the content of a record, except the external duplicates of an earlier image."""
    classes = list_classes(records, model_classes)
    label_ids = {name: index for index, name in enumerate(classes)} | {OUTLIER_LABEL: OUTLIER_LABEL_ID, "": NO_LABEL_ID}
    rows = list(records.values())
    record_labels = np.array([label_ids[record.label] for record in rows], np.int32)
    record_groups = np.array([record.group_id for record in rows], np.int64)

    image_indices, record_indices = catalog.match_digests(np.fromiter(records, np.uint64, len(records)))
    matched_records, first_matches = np.unique(record_indices, return_index=True)
    is_used = image_indices < catalog.pool_count
    is_used[first_matches] = True
    labels = np.full(len(catalog), NO_LABEL_ID, np.int32)
    labels[image_indices[is_used]] = record_labels[record_indices[is_used]]

    matches = [(index, rows[row]) for index, row in zip(image_indices[is_used].tolist(), record_indices[is_used])]
    has_label = record_labels[matched_records] != NO_LABEL_ID
    answer_groups = record_groups[record_labels != NO_LABEL_ID]
    is_single = answer_groups == NO_GROUP_ID
    return ImageLabels(
        classes,
        labels,
        example_indices=image_indices[first_matches[has_label]],
        group_ids=record_groups[matched_records[has_label]],
        confirmed_indices=frozenset(index for index, record in matches if record.is_confirmed),
        rejected_classes={index: row.rejected_class for index, row in matches if row.rejected_class and not row.label},
        answer_count=int(is_single.sum()) + len(np.unique(answer_groups[~is_single])),
    )
