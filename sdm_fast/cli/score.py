"""``sdm-fast score``: classify an unlabeled pool and flag its outliers, without training."""

from dataclasses import dataclass
from pathlib import Path

from sdm_fast.cli.common import parse_options, run_as_command, run_distributed_job
from sdm_fast.config import reuse_option
from sdm_fast.config.options import (
    DEFAULT_ASK,
    DEFAULT_BACKBONE,
    DEFAULT_IMAGE_SIZE,
    DEFAULT_KEEP,
    DeviceName,
    Precision,
)


@dataclass(frozen=True)
class Options:
    """Classify an unlabeled pool on frozen pretrained features, flag its outliers, and suggest what to label next.

    Example: sdm-fast score --labeled labeled/ --unlabeled unsorted/ --save runs/mine
    """

    labeled: tuple[Path, ...]
    """Directories or archives with one subdirectory per class, and tables of paths and labels. Later sources override
    earlier ones, and the label _outlier means none of the classes. Alternatively one flat directory of inliers, or a
    .npy file of shape (samples, features)."""
    unlabeled: Path
    """The pool: a directory, which is searched recursively, a zip or tar archive, a Parquet file with images, or a .npy
    file of shape (samples, features)."""
    test: Path | None = None
    """Labeled test images, as a directory, a table or an archive. Classes that are not in --labeled are outliers. The
    metrics go into the summary, and the confusion matrix into OUTPUT.confusion.csv."""
    labels: Path | None = None
    """For embeddings, a .npy file with the class of each row of --labeled. -1 means that a row has no label."""
    path_column: str | None = reuse_option("path_column", None)
    label_column: str | None = reuse_option("label_column", None)
    output: Path = Path("scores.csv")
    """A CSV or .parquet table with the columns path, inlier_score, label, confidence, is_outlier, group and
    predicted_label, sorted by descending score."""
    keep: float = reuse_option("keep", DEFAULT_KEEP)
    ask: int = reuse_option(
        "ask", DEFAULT_ASK, help="The number of images to suggest for labeling, in OUTPUT.next.csv and in the report."
    )
    save: Path | None = None
    """A directory to save the model in. predict, evaluate and export accept it as a run."""
    arch: str | None = reuse_option(
        "arch", None, help=f"The pretrained backbone: {DEFAULT_BACKBONE} (the default), siglip2 or timm/<name>."
    )
    weights: Path | None = reuse_option("weights", None)
    image_size: int | None = reuse_option(
        "image_size",
        None,
        help=f"The height and width of the backbone's input; {DEFAULT_IMAGE_SIZE} pixels for the default backbone.",
    )
    bit_depth: int | None = reuse_option("bit_depth", None)
    device: DeviceName = reuse_option("device", "auto")
    precision: Precision = reuse_option(
        "precision", "auto", help="The backbone's precision. auto is the fastest that the device supports."
    )


@run_as_command()
def main(arguments: list[str] | None = None) -> None:
    """Run the command with ``arguments``, by default ``sys.argv[1:]``."""
    options = parse_options(Options, "score", arguments)
    from sdm_fast.pipeline.score import ScoreJob, score_pool

    job = ScoreJob(**{name: value for name, value in vars(options).items() if name != "device"})
    with run_distributed_job(options.device) as distributed:
        score_pool(job, distributed)
