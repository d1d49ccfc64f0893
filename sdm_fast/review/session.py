"""``ReviewSession``: label a pool interactively, from no labels to sorted directories."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from sdm_fast.data.labels.options import LabelOptions
from sdm_fast.data.labels.sources import get_source_paths
from sdm_fast.errors import InputError
from sdm_fast.report import views
from sdm_fast.review.background import BackgroundWorker
from sdm_fast.review.inputs import get_default_project_directory, list_pool, read_initial_labels
from sdm_fast.review.options import BackboneOptions
from sdm_fast.review.project import Project
from sdm_fast.review.workspace import Workspace

if TYPE_CHECKING:
    from sdm_fast.data.in_memory import LabeledSources
    from sdm_fast.data.streaming import ImageSources
    from sdm_fast.review.learning.exports import Exporter
    from sdm_fast.review.learning.learner import Learner

_PathLike = str | os.PathLike[str]


class LabelError(NamedTuple):
    """A label that the other labels contradict."""

    path: str
    label: str  # the user's label
    seems_like: str  # the class that a model without this label predicts


def _check_count(count: int) -> int:
    if count < 0:
        raise InputError(f"count must be at least 0, not {count}")
    return count


class ReviewSession:
    """An active learning session on a pool of images. ``sdm-fast review`` serves one in a browser.

    Each label is saved in the project directory before its call returns, and is keyed by the image's content. The model
    is refitted when a result is requested after the labels have changed. An instance is thread-safe, and several
    processes may share a project.

    Args:
        pool: the images, in any form that ``embed`` accepts. An in-memory image has a path such as ``<pool>/17``.
        labeled: initial labels, in any form that ``fit`` accepts; their images may be outside the pool. They are copied
            into the project, where later edits take precedence over an unchanged source.
        project_directory: where ``labels.csv`` is. The default is ``POOL.review`` beside the pool.
        model: a run directory to start from. It supplies the backbone and the initial classes.
        arch: a pretrained backbone: "clip-dinov2" (the default), "siglip2" or "timm/<name>".
        weights: local weights of the backbone, as for ``embed``.
        image_size: the side of the backbone's input. The default depends on ``arch``.
        bit_depth: the bit depth of images that store more than 8 bits per channel without declaring how many are used.
        path_column: the column of paths in the tables of ``labeled``. By default it is detected.
        label_column: the column of labels in those tables. By default it is detected.
        device: "auto", "cpu" or "cuda".
        precision: "fp32", "bf16", "fp16", or "auto" for the fastest that the device supports.
        background: return at once, and compute the features and each fit in threads, until ``close``. Labels can then
            be set immediately; the methods that need features wait for them.

    Attributes:
        project_directory: the absolute path of the project directory.

    Example:
        ``ReviewSession("unsorted/")`` downloads the default backbone. This example uses a tiny one from a local file.

        >>> import timm, torch
        >>> torch.save(timm.create_model("test_resnet").state_dict(), "tiny.pth")
        >>> noise = np.random.default_rng(0).integers(40, size=(20, 32, 32, 3), dtype=np.uint8)
        >>> images = [*noise[:10], *(255 - noise[10:])]
        >>> backbone = {"arch": "timm/test_resnet", "weights": "tiny.pth", "image_size": 32}
        >>> session = ReviewSession(images, project_directory="my-project", **backbone)
        >>> len(session.suggest_images(2))
        2
        >>> session.set_labels({"<pool>/00": "dark", "<pool>/01": "dark", "<pool>/10": "light", "<pool>/11": "light"})
        >>> session.rename_class("light", "bright")
        >>> session.get_predictions()["label"][[5, 15]].tolist()
        ['dark', 'bright']
    """

    def __init__(
        self,
        pool: "ImageSources",
        labeled: "LabeledSources | None" = None,
        project_directory: _PathLike | None = None,
        *,
        model: _PathLike | None = None,
        arch: str | None = None,
        weights: _PathLike | None = None,
        image_size: int | None = None,
        bit_depth: int | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        device: str = "auto",
        precision: str = "auto",
        background: bool = False,
    ) -> None:
        model_path, weights_path = (Path(path) if path else None for path in (model, weights))
        options = BackboneOptions(model_path, arch, weights_path, image_size, bit_depth, device, precision)
        listing = list_pool(pool)
        initial_labels = read_initial_labels(labeled, listing, LabelOptions(path_column, label_column))
        project = Project(Path(project_directory) if project_directory else get_default_project_directory(listing))
        self.project_directory = project.directory
        input_paths = [*listing.sources, *get_source_paths(labeled)]
        self.workspace = Workspace(listing, project, initial_labels, options, input_paths)
        self.worker = BackgroundWorker(self.workspace) if background else None
        if not background:
            for _ in self.workspace.create_learner(is_progressive=False).load_features():
                pass

    def close(self) -> None:
        """Stop the threads of ``background=True``. No label depends on this call."""
        if self.worker:
            self.worker.stop_threads()

    def _wait_for_learner(self) -> "Learner":
        if self.worker:
            self.worker.wait_for_features()
        learner = self.workspace.learner
        if learner is None or learner.feature_set is None or not learner.feature_set.is_complete:
            raise InputError("the session was closed before its features were complete")
        return learner

    def _create_exporter(self) -> "Exporter":
        from sdm_fast.review.learning.exports import Exporter

        learner = self._wait_for_learner()
        model = learner.update_model()
        if model is None:
            raise InputError("there are no predictions without a class; label at least one image")
        return Exporter(self.workspace, learner.extractor, model)

    def _get_paths(self, indices: np.ndarray | list[int]) -> list[str]:
        return list(map(str, self.workspace.catalog.paths[indices]))

    def suggest_images(self, count: int = 15) -> list[str]:
        """Return up to ``count`` unlabeled images to label next, the most useful first. No labels are required."""
        self._wait_for_learner()
        return self._get_paths([query.indices[0] for query in self.workspace.suggest_queries(_check_count(count))])

    def set_labels(self, labels: Mapping[_PathLike, str | None]) -> None:
        """Label images and their exact duplicates. If this raises, no label has changed.

        Args:
            labels: maps a path to a class, to ``"_outlier"`` for none of the classes, or to None to remove its label.
                A name that differs from a class only in case or spacing is that class. Giving an image its current
                label again confirms it, so ``get_label_errors`` omits it.
        """
        find_index = self.workspace.catalog.find_index
        self.workspace.editor.set_labels(
            {find_index(path): None if label is None else str(label) for path, label in labels.items()}
        )

    def get_labels(self) -> dict[str, str]:
        """Return the label of each image that has one, by path."""
        self._wait_for_learner()
        decisions = self.workspace.get_decisions()
        indices = np.flatnonzero(decisions.is_labeled)
        names = (str(decisions.get_class_name(label)) for label in decisions.labels[indices])
        return dict(zip(self._get_paths(indices), names))

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename a class. If ``new_name`` is another class or ``"_outlier"``, merge the class into it."""
        self.workspace.editor.rename_class(old_name, new_name)

    def set_keep(self, keep: float | None) -> None:
        """Set the fraction of the inliers that the outlier threshold should accept, and save it in the project.

        At 1, only the images that are labeled ``"_outlier"`` are outliers. None, the default, selects the value with
        the highest estimated fraction sorted right.
        """
        self.workspace.set_keep(keep)

    def get_predictions(self) -> dict[str, np.ndarray]:
        """Return the columns of scores.csv by name, with one element for each readable image, in the pool's order.

        ``pandas.DataFrame`` accepts the result. ``label`` is empty if the spot check has rejected the prediction.

        Raises:
            InputError: no image has a class. The other methods that need a model raise it too.
        """
        return self._create_exporter().build_columns()

    def get_outlier_clusters(self) -> list[list[str]]:
        """Return the clusters of unlabeled outliers, the likeliest new class first, each from its center outward."""
        self._create_exporter()
        return [self._get_paths(members) for members in views.split_clusters(self.workspace.get_decisions())]

    def get_label_errors(self) -> list[LabelError]:
        """Return ``(path, label, seems_like)`` for each unconfirmed label that is probably wrong, the worst first."""
        self._create_exporter()
        decisions = self.workspace.get_decisions()
        errors = decisions.label_errors
        return [
            LabelError(path, decisions.classes[decisions.labels[index]], decisions.classes[predicted_label])
            for path, (index, predicted_label) in zip(self._get_paths(list(errors)), errors.items())
        ]

    def get_estimates(self) -> dict[str, object]:
        """Return the cross-validated estimates under the keys of `score`'s summary, such as ``estimated_accuracy``."""
        return self._create_exporter().compute_metrics()

    def find_images_by_text(self, text: str, count: int = 50) -> list[str]:
        """Return the ``count`` pool images that best match ``text``, the best first.

        Raises:
            InputError: the backbone has no text tower. Those of "clip-dinov2" and "siglip2" have one.
        """
        self._wait_for_learner()
        return self._get_paths(self.workspace.rank_by_text(text)[: _check_count(count)])

    def find_similar_images(self, path: _PathLike, count: int = 50) -> list[str]:
        """Return the ``count`` other pool images that are most similar to the image ``path``, the closest first."""
        self._wait_for_learner()
        index = self.workspace.catalog.find_index(path)
        ranking = self.workspace.rank_by_image(index)
        return self._get_paths(ranking[ranking != index][: _check_count(count)])

    def save_model(self, directory: _PathLike) -> None:
        """Save a run directory for ``Predictor``, `predict`, `export`, and the ``model`` of another session."""
        self._create_exporter().save_model(Path(directory))

    def sort_files(
        self,
        output_directory: _PathLike,
        *,
        unsure: float | None = None,
        mode: Literal["copy", "hardlinks", "symlinks"] = "copy",
    ) -> None:
        """Create one directory per class, as ``sdm-fast sort`` does. The original files are not changed.

        Args:
            output_directory: a directory outside the pool that is new, empty, or holds a part of the same result.
            unsure: inliers with a lower confidence go to ``_unsure/<class>``.
            mode: the type of the new files.
        """
        from sdm_fast.pipeline.sorting.copying import FileMode

        modes = {"copy": FileMode.COPY, "hardlinks": FileMode.HARD_LINK, "symlinks": FileMode.SYMBOLIC_LINK}
        if mode not in modes:
            raise InputError(f"mode must be one of {', '.join(modes)}, not {mode!r}")
        self._create_exporter().sort_files(Path(output_directory), unsure, modes[mode])

    def write_table(self, path: _PathLike) -> None:
        """Write ``get_predictions()`` as CSV, or as Parquet for the extension ``.parquet``, by descending score."""
        self._create_exporter().write_table(Path(path))

    def write_report(self, path: _PathLike) -> None:
        """Write the read-only HTML report, which is one file for sharing."""
        self._create_exporter().write_report(Path(path))
