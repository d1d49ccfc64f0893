"""The contents of a rendered report, without a browser."""

import base64
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_curve

from sdm_fast.data.datasets import ImageDataset
from sdm_fast.report.report import build_report_data, render_report
from sdm_fast.report.score_charts import compute_roc_curve, plot_histogram
from tests.report.support import make_report, write_image_files


def test_report_excludes_outliers_from_classes_and_lists_labeled_images_last():
    is_labeled = np.isin(np.arange(12), [6, 8, 11])
    report = make_report(None, [0] * 7 + [2, 2, 1, 1, 0], is_labeled=is_labeled, suggested_indices=np.array([5, 1]))
    report.pool.scores[11] = 0.1  # A labeled image keeps its class, whatever its score.
    data = build_report_data(report)
    assert {key: view["images"] for key, view in data["views"].items()} == {
        "all": list(range(12)),
        "next": [5, 1],
        "uncertain": [0, 1, 2, 3, 4, 5],
        "class:ant": [3, 0, 6],
        "class:bee": [4, 1],
        "class:cat": [5, 2, 11],
        "outliers": [7, 9, 10, 8],
        "groups": [10, 8],
        "group:10": [10, 9],
        "group:8": [8, 7],
        "errors": [],
    }
    assert [row["count"] for row in data["state"]["classes"]] == [3, 2, 3]
    assert data["state"]["counts"]["outliers"] == 4


@pytest.mark.parametrize("classes", [[], ["ant"]])
@pytest.mark.parametrize("cluster_ids", [[0], [1], [0, 1]])
@pytest.mark.parametrize("threshold", [None, 0.5])
def test_report_includes_every_image_of_minimal_pools(tmp_path, classes, cluster_ids, threshold):
    files = write_image_files(tmp_path, [f"{index}.png" for index in range(len(cluster_ids))])
    data = build_report_data(make_report(files, cluster_ids, classes, threshold))
    assert sorted(data["thumbnails"]) == list(range(len(cluster_ids)))


def test_report_omits_thumbnail_of_unreadable_file(tmp_path):
    files = write_image_files(tmp_path, ["0.png", "1.png", "2.png"])
    (tmp_path / "1.png").write_text("not an image")
    data = build_report_data(make_report(files, [0] * 3))
    assert (sorted(data["tiles"]), sorted(data["thumbnails"])) == ([0, 1, 2], [0, 2])


def test_report_size_is_bounded_for_large_pool():
    count = 100_000
    generator = np.random.default_rng(0)
    noise = ImageDataset.from_array(generator.integers(256, size=(1, 112, 112, 3), dtype=np.uint8), [0])
    cluster_ids = np.where(np.arange(count) < count // 2, 0, generator.integers(1, 2000, count))
    classes = [f"class {number}" for number in range(1000)]
    html = render_report(
        make_report(noise[np.zeros(count, int)], cluster_ids, classes, suggested_indices=np.arange(5000))
    )
    assert len(html.encode()) < 15e6
    assert len(re.findall(r'"class:class \d+":{"images":\[\d', html)) == 1000
    assert len(re.findall(r'"group:\d+"', html)) == 60
    thumbnail = Image.open(io.BytesIO(base64.b64decode(re.search(r"jpeg;base64,([^\"]+)", html)[1])))
    assert 48 < thumbnail.width < 112  # Noise does not compress, so the thumbnail was downscaled.


def test_report_includes_fewer_large_files(tmp_path):
    files = write_image_files(tmp_path, ["0.png"])
    report = make_report(files._replace(paths=files.paths.repeat(900)), [0] * 600 + [1] * 300)
    default_count = len(build_report_data(report)["tiles"])
    with (tmp_path / "0.png").open("ab") as file:
        file.truncate(4_000_000)
    assert default_count / 4 < len(build_report_data(report)["tiles"]) < 0.7 * default_count


@pytest.mark.parametrize("scores", [[0.5], [0, 0, 0, 1], [1e-9, 2e-9], [-300, 20, 20, 7000]])
def test_histogram_bar_heights_are_proportional_to_counts(scores):
    svg = ElementTree.fromstring(plot_histogram(np.array(scores), None, threshold=None))
    bars, axes = (path.get("d") for path in svg.iterfind("{*}path"))
    top, bottom = map(float, re.match(r"M\d+ (\d+)V(\d+)", axes).groups())
    heights = bottom - np.array(re.findall(r"V([\d.]+)H", bars), float)
    counts, _ = np.histogram(scores, len(heights))
    np.testing.assert_allclose(heights / (bottom - top), counts / counts.max(), atol=1e-3)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans())))
def test_roc_curve_matches_scikit_learn(samples):
    scores, is_inlier = map(np.array, zip(*samples, (2, True), (3, False)))
    expected = roc_curve(is_inlier, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(compute_roc_curve(scores, is_inlier), expected)
