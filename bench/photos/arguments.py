"""The command line that the photo benchmarks share."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.photos.datasets import DATASET_DIRECTORIES
from bench.photos.tasks import REPORT_SEEDS
from sdm_fast import embed, process

FeatureExtractor = Callable[[list[Path]], np.ndarray]


def create_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("data_directory", type=Path, help="contains photos/ and cifar10/; derived files are added")
    parser.add_argument("--seeds", type=int, nargs="+", default=REPORT_SEEDS)
    parser.add_argument("--sets", nargs="+", choices=list(DATASET_DIRECTORIES), default=list(DATASET_DIRECTORIES))
    parser.add_argument("--arch", help="the backbone, if it is not the default one")
    parser.add_argument("--image-size", type=int, help="in pixels, if it is not the backbone's default")
    parser.add_argument("--precision", help="of the backbone, as for `sdm-fast score`")
    return parser


def create_feature_extractor(options: argparse.Namespace) -> FeatureExtractor:
    """Configure the process as the commands do, and return ``embed`` for the backbone in ``options``."""
    process.tune_for_speed()
    keywords = {name: getattr(options, name) for name in ("arch", "image_size", "precision") if getattr(options, name)}
    return functools.partial(embed, **keywords)
