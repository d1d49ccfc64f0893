"""Format paths for display. Reports are shared, so they expose as little of the file system as possible."""

import os
from pathlib import Path, PurePath


def shorten_path(path: str) -> str:
    """Return the last two components of ``path``."""
    file = PurePath(path)
    return PurePath(file.parent.name, file.name).as_posix()


def get_pool_name(pool: Path) -> str:
    """Return the last component of ``pool``, which may be relative, such as ``.``."""
    return PurePath(os.path.abspath(pool)).name or "images"  # noqa: PTH100 (a symbolic link keeps its own name)
