"""Evict expired cache entries, or clear the cache."""

import contextlib
import time

from sdm_fast.data.cache.paths import get_store_directory
from sdm_fast.data.cache.row_store import EXPIRY_DAYS, get_epoch_day, list_stores, suppress_read_only_errors


def clear_cache() -> None:
    """Delete all stores. A running process can still read the files that it has open."""
    for file in get_store_directory().iterdir():
        file.unlink(missing_ok=True)


def evict_expired() -> None:
    """Compact every store, and delete expired files that belong to no store, such as those of earlier versions."""
    for store in list_stores():
        store.compact()
    expiry_time = time.time() - EXPIRY_DAYS * 24 * 3600
    for file in get_store_directory().iterdir():
        with contextlib.suppress(OSError):
            if file.suffix not in (".rows", ".index", ".lock") and file.stat().st_mtime < expiry_time:
                file.unlink()


def evict_expired_daily() -> None:
    """Run ``evict_expired`` at most once a day. Call this after a job has accessed the rows that it needs."""
    timestamp_file = get_store_directory() / "tidied"
    today = b"%d" % get_epoch_day()
    with suppress_read_only_errors():
        if not timestamp_file.exists() or timestamp_file.read_bytes() != today:
            timestamp_file.write_bytes(today)
            evict_expired()
