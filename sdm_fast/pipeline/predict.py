"""The ``predict`` job: from a run and image files to a table."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from sdm_fast.errors import InputError
from sdm_fast.pipeline.dataset import ImageInputs, load_dataset
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.model import get_inference_backbone, predict_labels
from sdm_fast.pipeline.predictor import Prediction, Predictor
from sdm_fast.pipeline.results import ResultOutputs, Results, write_results
from sdm_fast.pipeline.scored_pool import ScoredPool
from sdm_fast.pipeline.threshold import format_no_threshold_warning
from sdm_fast.report.paths import get_pool_name
from sdm_fast.report.predictions import ImageFiles, Predictions
from sdm_fast.report.report import Report
from sdm_fast.utils.distributed import DistributedContext
from sdm_fast.utils.outputs import REPORT, TABLE, Output

logger = logging.getLogger(__name__)


def predict_files(
    load_predictor: Callable[[], Predictor],
    sources: Sequence[Path],
    output_path: Path,
    distributed: DistributedContext,
    report_path: Path | None = None,
) -> None:
    """Write one row for each readable image in ``sources``, in order. All ranks share the feature extraction.

    ``load_predictor`` is called after the images are listed, so that their summary and errors come first.
    A report is written only if ``report_path`` is given.
    """
    if distributed.is_main_process:
        table = Output(output_path, TABLE, "predict", sources)
        skipped_table = table.create_sidecar(".skipped.csv", TABLE, sources)
        report_output = Output(report_path, REPORT, "predict", sources) if report_path else None
        outputs = ResultOutputs(
            table, Prediction._fields, sources, sort_by_score=False, skipped=skipped_table, report=report_output
        )
    dataset = load_dataset(ImageInputs(sources), None, distributed, skip_unreadable=True)
    predictor = load_predictor()
    backbone = get_inference_backbone(predictor.model)
    (extracted,), _ = extract_features(backbone, [dataset.unlabeled], predictor.decoder, distributed)
    if not distributed.is_main_process:
        return
    if not extracted.paths:
        write_results(outputs, Results(None, extracted.skipped))
        raise InputError("none of the images can be read")

    files = ImageFiles(np.array(extracted.paths, object), predictor.decoder)
    predictions = Predictions(files, *predict_labels(predictor.model, extracted.features))
    notes = []
    if predictor.threshold is None:
        notes.append(format_no_threshold_warning(predictor.model_spec.settings.keep, predictor.has_open_set_head))
        logger.warning(notes[-1])
    pool = ScoredPool(predictions, predictor.classes, predictor.threshold)
    report = Report(
        title=get_pool_name(sources[0]) + (f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""),
        metrics={"threshold": pool.threshold},
        classes=pool.classes,
        threshold=pool.threshold,
        pool=predictions,
        notes=notes,
        skipped=extracted.skipped,
    )
    write_results(outputs, Results(pool, extracted.skipped, report=report, digests=extracted.digests))
