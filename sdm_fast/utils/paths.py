"""Path operations whose standard forms behave differently on Windows."""

import os


def to_forward_slashes(path: str) -> str:
    """Replace the platform's separator with "/". Elsewhere than on Windows, a backslash is part of a name."""
    return path.replace(os.sep, "/")


def get_relative_path(path: str | os.PathLike[str], start: str | os.PathLike[str] = os.curdir) -> str:
    """Return ``path`` relative to ``start``, or as an absolute path if the two are on different drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)  # noqa: PTH100 (symbolic links must not be resolved)
