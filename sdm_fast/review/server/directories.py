"""The tree of the pool's subdirectories. The API refers to a directory by its index, never by its path."""

import collections

import numpy as np

from sdm_fast.errors import InputError
from sdm_fast.review.catalog import ImageCatalog

ROOT_ID = 0
_MAX_LISTED_CHILDREN = 300


class DirectoryTree:
    """The directories that contain the pool images of ``catalog``. A parent's index is lower than its children's."""

    def __init__(self, catalog: ImageCatalog) -> None:
        self._paths = [""]
        self._ids = {"": ROOT_ID}
        self._parents = [ROOT_ID]
        self._children: dict[int, list[int]] = collections.defaultdict(list)
        directories = (catalog.get_display_name(index).rpartition("/")[0] for index in range(catalog.pool_count))
        self._image_directories = np.fromiter(map(self._add_directory, directories), np.int32, catalog.pool_count)
        self._sizes = np.bincount(self._image_directories, minlength=len(self._paths)).tolist()
        for directory_id in range(len(self._paths) - 1, ROOT_ID, -1):
            self._sizes[self._parents[directory_id]] += self._sizes[directory_id]

    def _add_directory(self, path: str) -> int:
        if path not in self._ids:
            parent_id = self._add_directory(path.rpartition("/")[0])
            self._ids[path] = len(self._paths)
            self._paths.append(path)
            self._parents.append(parent_id)
            self._children[parent_id].append(self._ids[path])
        return self._ids[path]

    def select_images(self, directory_id: int) -> np.ndarray:
        """Return the ascending indices of the images in a directory and below it."""
        if not 0 <= directory_id < len(self._paths):
            raise InputError(f"there is no directory {directory_id}")
        prefix = f"{self._paths[directory_id]}/"
        is_inside = np.array([directory_id == ROOT_ID or f"{path}/".startswith(prefix) for path in self._paths])
        return np.flatnonzero(is_inside[self._image_directories])

    def get_path(self, directory_id: int) -> str:
        return self._paths[directory_id]

    def get_image_directory(self, index: int) -> int | None:
        """Return the directory of a pool image, or None if it is the root or the image is outside the pool."""
        return (int(self._image_directories[index]) or None) if index < len(self._image_directories) else None

    def describe_children(self, directory_id: int) -> list[dict[str, object]]:
        """Return the first subdirectories of a directory. The viewer links to the directory of any image."""
        return [
            {"id": child, "name": self._paths[child].rpartition("/")[2], "count": self._sizes[child]}
            for child in self._children.get(directory_id, [])[:_MAX_LISTED_CHILDREN]
        ]
