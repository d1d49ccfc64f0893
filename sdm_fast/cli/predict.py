"""``sdm-fast predict``: classify images with a run, and flag the outliers."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from sdm_fast.cli.common import parse_options, run_as_command, run_distributed_job
from sdm_fast.config import reuse_option
from sdm_fast.config.options import DeviceName, Precision
from sdm_fast.errors import InputError


@dataclass(frozen=True)
class Options:
    """Classify images with a run from `train` or `score --save`, and flag the outliers.

    Example: sdm-fast predict runs/mine new/ photo.jpg --output new.csv
    """

    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """The run directory."""
    images: Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="IMAGE [IMAGE ...]")]
    """Image files, directories that are searched recursively, archives, or Parquet files with images."""
    output: Path = Path("predictions.csv")
    """A CSV or .parquet table with the columns path, label, confidence, inlier_score, is_outlier and predicted_label,
    in input order."""
    report: Path | None = None
    """Also write a read-only HTML report to this file."""
    bit_depth: int | None = reuse_option(
        "bit_depth", None, help="Override the run's bit depth for images that store more than 8 bits per channel."
    )
    device: DeviceName = reuse_option("device", "auto")
    precision: Precision = reuse_option(
        "precision",
        "auto",
        help="auto is the device's fastest for a run from score or tune, and fp32 for the papers' methods.",
    )


@run_as_command()
def main(arguments: list[str] | None = None) -> None:
    """Run the command with ``arguments``, by default ``sys.argv[1:]``."""
    options = parse_options(Options, "predict", arguments)
    if not options.images:
        raise InputError("name at least one image or directory after the run")
    from sdm_fast.pipeline.predict import predict_files
    from sdm_fast.pipeline.predictor import Predictor

    with run_distributed_job(options.device) as distributed:
        load_predictor = functools.partial(Predictor, options.run, options.device, options.precision, options.bit_depth)
        predict_files(load_predictor, options.images, options.output, distributed, options.report)
