"""The views of the grid. An open view's order is frozen, so the grid does not move when the model changes."""

import itertools
import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sdm_fast.errors import InputError
from sdm_fast.report import views
from sdm_fast.report.decisions import Decisions
from sdm_fast.review.server import requests
from sdm_fast.review.server.directories import DirectoryTree
from sdm_fast.review.workspace import Workspace

_MAX_OPEN_VIEWS = 12
_STACKED_KINDS = ("all", "class", "outliers", "uncertain", "group", "directory", "similar", "text")


class ViewExpiredError(Exception):
    """The view has been evicted, and the client must open it again."""


class View(NamedTuple):
    """The frozen contents of a grid. The images of one burst share a tile."""

    tile_images: np.ndarray  # (T) the catalog index that each tile displays
    stack_sizes: np.ndarray  # (T) the number of the view's images that it stands for
    images: np.ndarray  # (V) all of the view's catalog indices
    representatives: np.ndarray  # (V) the element of `tile_images` for each of them

    def expand_stacks(self, indices: list[int]) -> dict[int, list[int]]:
        """Map each of ``indices`` to the images that its tile stands for."""
        is_member = np.isin(self.representatives, indices) & (self.representatives != self.images)
        stacks = {index: [index] for index in indices}
        for representative, index in zip(self.representatives[is_member].tolist(), self.images[is_member].tolist()):
            stacks[representative].append(index)
        return stacks


def _stack_bursts(images: np.ndarray, burst_ids: np.ndarray | None, labels: np.ndarray) -> View:
    """Merge the images that share a burst and a label, so that a tile's caption holds for all of its images."""
    if burst_ids is None:
        return View(images, np.ones(len(images), np.int32), images, images)
    keys = burst_ids[images] * (int(labels.max()) + 3) + labels[images]
    _, first_positions, inverse, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    order = np.argsort(first_positions)
    return View(images[first_positions[order]], sizes[order].astype(np.int32), images, images[first_positions[inverse]])


class ViewRegistry:
    """Opens views of ``workspace``, and keeps the most recently used ones."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._views: dict[int, View] = {}
        self._view_ids = itertools.count()
        self._lock = threading.Lock()

    @cached_property
    def directories(self) -> DirectoryTree:
        return DirectoryTree(self._workspace.catalog)

    def check_index(self, index: int) -> int:
        if not 0 <= index < len(self._workspace.catalog):
            raise InputError(f"there is no image {index}")
        return index

    def _get_burst_ids(self) -> np.ndarray | None:
        return self._workspace.learner.burst_ids if self._workspace.learner else None

    def _select_unordered(self, decisions: Decisions, kind: str, value: str) -> np.ndarray:
        match kind:
            case "class" if value in decisions.classes:
                return views.select_by_label(decisions, decisions.classes.index(value))
            case "outliers":
                return views.select_outliers(decisions)
            case "uncertain":
                return views.select_predicted_inliers(decisions)
            case "directory":
                return self.directories.select_images(_parse_index(value))
            case "all":
                return np.arange(decisions.pool_count)
        return np.empty(0, np.int64)

    def _select_images(self, decisions: Decisions, request: requests.OpenView) -> np.ndarray:
        match request.kind:
            case "groups":
                return np.array([members[0] for members in views.split_clusters(decisions)], np.int64)
            case "group":
                cluster_id = decisions.cluster_ids[self.check_index(_parse_index(request.value))]
                members = np.flatnonzero((decisions.cluster_ids == cluster_id) & (cluster_id > 0))
                return members[np.argsort(-decisions.centrality[members], kind="stable")]
            case "labeled":
                latest_first = self._workspace.editor.get_labels().example_indices[::-1]
                return np.concatenate([latest_first, np.setdiff1d(np.flatnonzero(decisions.is_labeled), latest_first)])
            case "errors":
                return np.array(list(decisions.label_errors), np.int64)
            case "rejected":
                return np.array(list(decisions.rejected_classes), np.int64)
            case "burst":
                index, burst_ids = self.check_index(_parse_index(request.value)), self._get_burst_ids()
                return np.array([index]) if burst_ids is None else np.flatnonzero(burst_ids == burst_ids[index])
            case "similar":
                return self._workspace.rank_by_image(self.check_index(_parse_index(request.value)))
            case "text":
                return self._workspace.rank_by_text(request.value)
        images = self._select_unordered(decisions, request.kind, request.value)
        return views.sort_images(decisions, images, request.order)

    def open_view(self, request: requests.OpenView) -> dict[str, object]:
        decisions = self._workspace.get_decisions()
        images = self._select_images(decisions, request).astype(np.int32)
        burst_ids = self._get_burst_ids() if request.kind in _STACKED_KINDS else None
        view = _stack_bursts(images, burst_ids, decisions.labels)
        with self._lock:
            view_id = next(self._view_ids)
            self._views[view_id] = view
            if len(self._views) > _MAX_OPEN_VIEWS:
                del self._views[next(iter(self._views))]
        description: dict[str, object] = {"id": view_id, "count": len(view.tile_images), "total": len(images)}
        if request.kind == "directory":
            directory_id = _parse_index(request.value)
            description["name"] = self.directories.get_path(directory_id)
            description["directories"] = self.directories.describe_children(directory_id)
        return description

    def get_view(self, view_id: int) -> View:
        with self._lock:
            if view_id not in self._views:
                raise ViewExpiredError
            view = self._views[view_id] = self._views.pop(view_id)
            return view

    def describe_images(self, indices: list[int]) -> list[dict[str, object]]:
        """Return the current tile of each image."""
        decisions, catalog = self._workspace.get_decisions(), self._workspace.catalog
        return [
            decisions.describe_image(index, catalog.get_display_name(index))
            | {"directory": self.directories.get_image_directory(index)}
            for index in indices
        ]

    def get_tiles(self, request: requests.GetTiles) -> list[dict[str, object]]:
        view = self.get_view(request.view)
        page = slice(request.start, request.start + request.count)
        tiles = self.describe_images(view.tile_images[page].tolist())
        return [tile | {"stackSize": size} for tile, size in zip(tiles, view.stack_sizes[page].tolist())]


def _parse_index(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise InputError(f"value must be an index, not {text[:40]!r}")
    return int(text)
