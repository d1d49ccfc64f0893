"""Times loading, prediction and scoring on generated files against baselines: `python -m bench.own_data`."""

import io
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from bench.baseline_loader import create_baseline_loader
from bench.environment import DEVICE
from bench.result_table import ResultTable
from bench.timing import compute_gemm_seconds, time_call, time_interleaved
from sdm_fast import Predictor, process
from sdm_fast.config.options import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, OTHER_IMAGE_SIZE
from sdm_fast.data.cache.eviction import clear_cache
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.listing import find_images
from sdm_fast.data.loading import list_unlabeled_files, load_file_listings
from sdm_fast.models.inference import get_fastest_dtype
from sdm_fast.pipeline.embedding import load_pretrained_backbone

CLI_COMMAND = [sys.executable, "-m", "sdm_fast"]
POOL_SIZE = 1_000_000
LABELED_COUNT = 1000
FEATURE_DIM = 512
CHUNK_SIZE = 10_000


def generate_jpeg(generator: np.random.Generator, width: int, height: int) -> bytes:
    """Return a JPEG with smooth shapes and some noise, so that it compresses like a photograph."""
    coarse = generator.integers(256, size=(height // 16 + 4, width // 16 + 4, 3), dtype=np.uint8)
    shapes = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    noise = generator.integers(-5, 6, size=(height, width, 1), dtype=np.int16)
    pixels = (np.asarray(shapes) + noise).clip(0, 255).astype(np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def write_photos(directory: Path, count: int, width: int, height: int) -> Path:
    """Write two class directories. A few photos are repeated, with unique trailing bytes to prevent cache hits."""
    generator = np.random.default_rng(0)
    distinct_count = min(count, max(4, 2**20 // (width * height)))
    photos = [generate_jpeg(generator, width, height) for _ in range(distinct_count)]
    for index in range(count):
        file = directory / f"class{index % 2}/{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(photos[index % distinct_count] + b"%d" % index)
    return directory


def measure_loading(table: ResultTable, name: str, directory: Path, image_size: int) -> None:
    """Time listing and decoding to uint8 pixels. sdm_fast also hashes the files and writes the cache."""

    def run_baseline() -> None:
        for _ in create_baseline_loader(find_images(directory), image_size, transforms.PILToTensor()):
            pass

    clear_cache()
    baseline_seconds = time_call(run_baseline)
    seconds = time_call(lambda: load_file_listings([list_unlabeled_files(directory)], ImageDecoder(image_size)))
    workload = f"first load of {name} at {image_size} px"
    table.add_row(
        {
            "workload": workload,
            "seconds": seconds,
            "baseline": "DataLoader with Pillow's `draft`",
            "baseline_seconds": baseline_seconds,
        }
    )


def measure_prediction(table: ResultTable, labeled: Path, directory: Path, root: Path) -> None:
    flags = ["--labeled", labeled, "--unlabeled", labeled, "--save", "run"]
    subprocess.run([*CLI_COMMAND, "score", *flags], cwd=root, check=True)
    predictor = Predictor(root / "run")
    backbone, _ = load_pretrained_backbone(DEFAULT_BACKBONE, None, None, DEVICE)
    paths = find_images(directory)
    normalize = transforms.Normalize(backbone.mean, backbone.std)
    loader = create_baseline_loader(paths, DEFAULT_IMAGE_SIZE, transforms.ToTensor(), normalize)
    dtype = get_fastest_dtype(DEVICE)
    with torch.inference_mode(), torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        baseline_seconds = time_call(lambda: [backbone(images.to(DEVICE)).cpu() for images in loader])
    seconds = time_call(lambda: predictor.predict(directory))
    workload = f"predict {len(paths):,} files of 640 × 480"
    table.add_row(
        {
            "workload": workload,
            "seconds": seconds,
            "baseline": "timm loop with `draft` and autocast",
            "baseline_seconds": baseline_seconds,
        }
    )
    # With the feature cache, the repeated calls would not run the backbone.
    uncached_predictor = Predictor(root / "run", use_cache=False)
    latency = time_interleaved({"seconds": lambda: uncached_predictor.predict(paths[0])})
    table.add_row({"workload": "predict one file, uncached"} | latency)


def write_embeddings(root: Path) -> int:
    """Write embeddings in ten clusters, six of which have labels. Return the pool's size in bytes."""
    generator = np.random.default_rng(0)
    centers = generator.standard_normal((10, FEATURE_DIM), np.float32)

    def sample_embeddings(classes: np.ndarray) -> np.ndarray:
        noise = generator.standard_normal((len(classes), FEATURE_DIM), np.float32)
        return (centers[classes] + 2 * noise).clip(min=0)

    pool = np.lib.format.open_memmap(root / "pool.npy", "w+", np.float32, (POOL_SIZE, FEATURE_DIM))
    for start in range(0, POOL_SIZE, CHUNK_SIZE):
        pool[start : start + CHUNK_SIZE] = sample_embeddings(generator.integers(10, size=CHUNK_SIZE))
    labels = np.arange(LABELED_COUNT) % 6
    np.save(root / "labeled.npy", sample_embeddings(labels))
    np.save(root / "labels.npy", labels)
    return pool.nbytes


def measure_embedding_scoring(table: ResultTable, root: Path) -> None:
    pool_bytes = write_embeddings(root)
    flags = ["--labeled", "labeled.npy", "--labels", "labels.npy", "--unlabeled", "pool.npy"]
    seconds = time_call(lambda: subprocess.run([*CLI_COMMAND, "score", *flags], cwd=root, check=True))
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    memory = f"{(peak_bytes - pool_bytes) / 1e9:.2f} GB beyond the input"
    gemm_ratio = seconds / compute_gemm_seconds(POOL_SIZE, LABELED_COUNT, FEATURE_DIM)
    workload = f"score {POOL_SIZE:,} × {FEATURE_DIM} against {LABELED_COUNT:,} ({memory})"
    table.add_row({"workload": workload, "seconds": seconds, "gemm_ratio": gemm_ratio})


def main() -> None:
    process.tune_for_speed()  # for the baselines too
    table = ResultTable("own_data")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["SDM_FAST_CACHE"] = str(root / "cache")
        measure_embedding_scoring(table, root)
        large = write_photos(root / "large", 300, 4000, 3000)
        measure_loading(table, "300 twelve-megapixel JPEGs", large, OTHER_IMAGE_SIZE)
        small = write_photos(root / "small", 60_000, 32, 32)
        for image_size in (32, OTHER_IMAGE_SIZE):
            measure_loading(table, "60,000 JPEGs of 32 × 32", small, image_size)
        labeled = write_photos(root / "labeled", 64, 48, 48)
        measure_prediction(table, labeled, write_photos(root / "medium", 500, 640, 480), root)


if __name__ == "__main__":
    main()
