"""Synthetic reports on generated image files."""

import dataclasses
import json
import re

import numpy as np

from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.report.predictions import ImageFiles, Predictions
from sdm_fast.report.report import Report
from sdm_fast.report.review_data import ReviewData
from tests.support import make_image

CLASSES = ["ant", "bee", "cat"]
THRESHOLD = 0.5


def write_image_files(directory, names):
    generator = np.random.default_rng(0)
    for class_index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_image(class_index, generator).save(directory / name, "PNG")
    return ImageFiles(np.array([str(directory / name) for name in names], object), ImageDecoder(16))


def make_report(images, cluster_ids, classes=CLASSES, threshold=THRESHOLD, **overrides):
    """Build a report whose labels cycle, and whose confidence and centrality increase with the index.

    The first images are the suggestions. `overrides` replace fields of the `ReviewData`.
    """
    cluster_ids = np.array(cluster_ids)
    indices = np.arange(len(cluster_ids))
    ramp = (indices + 1) / (len(indices) + 1)
    scores = (THRESHOLD * (ramp + (cluster_ids == 0))).astype(np.float32)
    review = ReviewData(indices[:12], cluster_ids, ramp, np.zeros(len(indices), bool), label_errors=None)
    pool = Predictions(images, scores, indices % max(1, len(classes)), ramp)
    report = Report("A title", {}, classes, threshold, pool)
    return dataclasses.replace(report, review=review._replace(**overrides))


def read_report_data(path):
    """Return the JSON data in the report at ``path``."""
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])
