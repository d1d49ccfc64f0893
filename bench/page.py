"""Measures the report's size, rendering time and load time: `python -m bench.page [PHOTOS]`.

The predictions are random. The images are those in the directory PHOTOS, or else generated ones. It needs Chromium.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from bench.environment import describe_machine
from bench.own_data import write_photos
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.listing import find_images
from sdm_fast.report.predictions import ImageFiles, Predictions
from sdm_fast.report.report import Report, render_report
from sdm_fast.report.review_data import LabelErrors, ReviewData

# The counts of images, classes, outlier clusters, label suggestions and label errors.
REPORT_SIZES = ((1500, 6, 12, 50, 5), (1_000_000, 1000, 500, 1000, 1000))
GENERATED_PHOTO_COUNT = 1500
THRESHOLD = 0.4
LOAD_COUNT = 3
# Returns the milliseconds from the start of the navigation until the script has run and a frame is drawn.
FIRST_FRAME_SCRIPT = "() => new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def link_files(photos: Path, root: Path, count: int) -> ImageFiles:
    """Return ``count`` distinct paths, through symbolic links to the directory ``photos``."""
    names = [Path(path).relative_to(photos) for path in find_images(photos)]
    paths: list[str] = []
    while len(paths) < count:
        link = root / f"{count}-{len(paths)}"
        link.symlink_to(photos.resolve())
        paths += [f"{link}/{name}" for name in names]
    return ImageFiles(np.array(paths[:count], object), ImageDecoder(154))


def generate_report(
    files: ImageFiles, class_count: int, cluster_count: int, suggestion_count: int, label_error_count: int
) -> Report:
    generator = np.random.default_rng(0)
    count = len(files.paths)
    scores, confidence, centrality = generator.random((3, count), np.float32)
    given_labels, predicted_labels = generator.integers(class_count, size=(2, label_error_count))
    review = ReviewData(
        suggested_indices=generator.choice(count, suggestion_count, replace=False),
        cluster_ids=np.where(scores < THRESHOLD, generator.integers(1, cluster_count + 1, count), 0),
        centrality=centrality,
        is_labeled=np.zeros(count, bool),
        label_errors=LabelErrors(files, np.arange(label_error_count), given_labels, predicted_labels),
    )
    pool = Predictions(files, scores, generator.integers(class_count, size=count), confidence)
    classes = [f"class {index}" for index in range(class_count)]
    return Report("pool", {}, classes, THRESHOLD, pool, review=review)


def measure_load_seconds(browser: Browser, report_path: Path) -> float:
    with browser.new_context() as context:
        tab = context.new_page()
        tab.goto(report_path.as_uri())
        return tab.evaluate(FIRST_FRAME_SCRIPT) / 1000


def main() -> None:
    print(f"On {describe_machine()}.")
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        root = Path(temporary_directory)
        photos = Path(sys.argv[1]) if sys.argv[1:] else write_photos(root / "photos", GENERATED_PHOTO_COUNT, 320, 240)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        report_path = root / "report.html"
        for count, class_count, *other_counts in REPORT_SIZES:
            report = generate_report(link_files(photos, root, count), class_count, *other_counts)
            start_time = time.perf_counter()
            report_path.write_text(render_report(report), "utf-8")
            render_seconds = time.perf_counter() - start_time
            load_seconds = statistics.median(measure_load_seconds(browser, report_path) for _ in range(LOAD_COUNT))
            megabytes = report_path.stat().st_size / 1e6
            metrics = f"{megabytes:.1f} MB, rendered in {render_seconds:.2f} s, loaded in {load_seconds:.2f} s"
            print(f"{count:,} images in {class_count:,} classes: {metrics}")


if __name__ == "__main__":
    main()
