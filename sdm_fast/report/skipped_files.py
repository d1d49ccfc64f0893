"""Report the input files that were unreadable or only partially readable."""

import logging
from collections.abc import Mapping

from sdm_fast.data.cache.file_index import PARTIAL_READ_PREFIX
from sdm_fast.data.labels.table_format import escape_path
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.outputs import Output
from sdm_fast.utils.tables import write_table

logger = logging.getLogger(__name__)


def report_skipped_files(skipped: Mapping[str, str], output: Output | None) -> None:
    """Write ``skipped``, which maps paths to reasons, to ``output`` and log a summary.

    If ``output`` is None, log one warning per file instead. If ``skipped`` is empty, remove a stale ``output``.
    """
    if output is None:
        for path, reason in skipped.items():
            logger.warning("%s was %s" if reason.startswith(PARTIAL_READ_PREFIX) else "skipped %s (%s)", path, reason)
        return
    if not skipped:
        output.remove_stale_output()
        return
    write_table(output, ("path", "reason"), ((escape_path(path), reason) for path, reason in skipped.items()))
    partial = [path for path, reason in skipped.items() if reason.startswith(PARTIAL_READ_PREFIX)]
    unreadable = [path for path, reason in skipped.items() if not reason.startswith(PARTIAL_READ_PREFIX)]
    for paths, verb, noun in ((unreadable, "skipped", "unreadable file"), (partial, "read only part of", "file")):
        if paths:
            count = format_count(len(paths), noun)
            example = f"{paths[0]} ({skipped[paths[0]]})"
            logger.warning("%s %s, such as %s; the list is in %s", verb, count, example, output.path)
