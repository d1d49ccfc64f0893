"""Locate the cache directory, and check its free disk space."""

import os
import shutil
from pathlib import Path

import platformdirs

from sdm_fast.errors import InputError

_FREE_SPACE_MARGIN = 1.05  # prevents the cache from filling the disk completely


def get_cache_directory() -> Path:
    """Return ``$SDM_FAST_CACHE``, or else the platform's per-user cache directory."""
    return Path(os.environ.get("SDM_FAST_CACHE") or platformdirs.user_cache_dir("sdm_fast"))


def get_store_directory() -> Path:
    """Return the directory of the row stores, creating it with owner-only permissions."""
    path = get_cache_directory() / "decoded-images"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def is_cache_writable() -> bool:
    """Return whether this process can create the cache directory and write to it."""
    try:
        return os.access(get_store_directory(), os.W_OK)
    except OSError:
        return False


def has_free_space(required_bytes: int) -> bool:
    """Return whether the cache's file system has ``required_bytes`` free, plus a margin."""
    return required_bytes * _FREE_SPACE_MARGIN <= shutil.disk_usage(get_store_directory()).free


def check_free_space(required_bytes: int) -> None:
    """Raise ``InputError`` unless ``has_free_space(required_bytes)``."""
    if not has_free_space(required_bytes):
        directory = get_store_directory()
        free_bytes = shutil.disk_usage(directory).free
        raise InputError(
            f"the cache needs {required_bytes / 1e9:.2f} GB of free space in {directory}, "
            f"but only {free_bytes / 1e9:.2f} GB are available: "
            "run `sdm-fast cache --clear`, lower --image-size, or set SDM_FAST_CACHE to a larger disk"
        )
