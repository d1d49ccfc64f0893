"""Times files to features on a GPU against a tuned DataLoader: `python -m bench.features [FILE_COUNT]`.

It runs offline: the files are generated, and the default backbone has random weights, which are as fast as trained
ones. Both sides run the same optimized network. Our time also includes listing, hashing and writing the cache.
"""

import functools
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bench.baseline_loader import START_METHOD
from bench.environment import DEVICE, TINY
from bench.own_data import generate_jpeg
from bench.result_table import ResultTable
from bench.timing import time_call
from sdm_fast.config.options import DEFAULT_BACKBONE
from sdm_fast.data import reader_pool
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.listing import find_images
from sdm_fast.data.streaming import ImageStream
from sdm_fast.models import build_backbone
from sdm_fast.models.inference import InferenceBackbone, get_fastest_dtype
from sdm_fast.pipeline.features import extract_features
from sdm_fast.utils.parallel import get_cpu_count

ARCH = "small" if TINY else DEFAULT_BACKBONE
IMAGE_SIZE = 8 if TINY else 224
DEFAULT_FILE_COUNT = 12 if TINY else 16_384
WIDTH, HEIGHT = (32, 24) if TINY else (640, 480)
DISTINCT_PHOTO_COUNT = 4 if TINY else 64
BASELINE_BATCH_SIZE = 256
ROUND_COUNT = 1 if TINY else 3
MIN_COSINE = 0.99  # between a file's features on the two sides, whose resampling filters round differently


class _Uint8Dataset(Dataset):
    """Decodes at a reduced scale, and leaves the conversion to floats to the GPU."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        size = IMAGE_SIZE, IMAGE_SIZE
        with Image.open(self.paths[index]) as image:
            image.draft("RGB", size)
            return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BICUBIC)))


def create_tuned_loader(directory: Path, persistent_workers: bool) -> DataLoader:
    return DataLoader(
        _Uint8Dataset(find_images(directory)),
        BASELINE_BATCH_SIZE,
        num_workers=get_cpu_count(),
        pin_memory=DEVICE.type == "cuda",
        multiprocessing_context=START_METHOD,
        persistent_workers=persistent_workers,
    )


@torch.inference_mode()
def run_loader(backbone: InferenceBackbone, loader: DataLoader) -> np.ndarray:
    mean, std = 255 * torch.tensor([backbone.mean, backbone.std], device=DEVICE)
    batches = (pixels.to(DEVICE, non_blocking=True) for pixels in loader)
    return torch.cat([backbone(((pixels - mean) / std).permute(0, 3, 1, 2)) for pixels in batches]).cpu().numpy()


def run_sdm_fast(backbone: InferenceBackbone, directory: Path) -> np.ndarray:
    """Do what ``embed`` does once its backbone is loaded, with an empty cache."""
    os.environ["SDM_FAST_CACHE"] = tempfile.mkdtemp(dir=directory.parent)
    decoder = ImageDecoder(IMAGE_SIZE)
    (result,), _ = extract_features(backbone, [ImageStream.from_sources(directory, decoder)], decoder)
    return result.features


def add_exif(content: bytes) -> bytes:
    """Insert the segment that every camera writes. Our decoder has a faster path for a JPEG without it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    payload = exif.tobytes()
    source = io.BytesIO(content)
    return source.read(2) + b"\xff\xe1" + (len(payload) + 2).to_bytes(2, "big") + payload + source.read()


def write_files(directory: Path, photos: list[bytes], file_count: int) -> None:
    """Repeat ``photos``, with unique trailing bytes to prevent cache hits."""
    directory.mkdir()
    for index in range(file_count):
        (directory / f"{index:07}.jpg").write_bytes(photos[index % len(photos)] + b"%d" % index)


def measure_directory(table: ResultTable, backbone: InferenceBackbone, directory: Path, workload: str) -> None:
    """Add the median times with workers that must start, and with workers that are running."""
    persistent_loader = create_tuned_loader(directory, persistent_workers=True)
    features = run_sdm_fast(backbone, directory)
    cosines = torch.cosine_similarity(*map(torch.tensor, (features, run_loader(backbone, persistent_loader))))
    assert cosines.min() >= MIN_COSINE, cosines.min()

    samples = []
    for _ in range(ROUND_COUNT):
        reader_pool.stop_idle_pools()
        calls = [
            functools.partial(run_sdm_fast, backbone, directory),
            lambda: run_loader(backbone, create_tuned_loader(directory, persistent_workers=False)),
            functools.partial(run_sdm_fast, backbone, directory),
            functools.partial(run_loader, backbone, persistent_loader),
        ]
        samples.append([time_call(call) for call in calls])
    baseline = f"DataLoader, {get_cpu_count()} workers, batch {BASELINE_BATCH_SIZE}, `draft`, pinned uint8"
    medians = np.median(samples, 0).reshape(2, 2).tolist()
    for state, (seconds, baseline_seconds) in zip(("starting the workers", "workers running"), medians):
        times = {"seconds": seconds, "baseline_seconds": baseline_seconds}
        table.add_row({"workload": f"{workload}, {state}", "baseline": baseline} | times)


def main() -> None:
    file_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_FILE_COUNT
    torch.manual_seed(0)
    float_backbone = build_backbone(ARCH, 3, IMAGE_SIZE, pretrained=False).to(DEVICE)
    backbone = InferenceBackbone(float_backbone, get_fastest_dtype(DEVICE))
    generator = np.random.default_rng(0)
    photos = [generate_jpeg(generator, WIDTH, HEIGHT) for _ in range(DISTINCT_PHOTO_COUNT)]
    table = ResultTable("features")
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "photos")
        for description, contents in {"without metadata": photos, "with EXIF": list(map(add_exif, photos))}.items():
            write_files(directory, contents, file_count)
            measure_directory(table, backbone, directory, f"{file_count:,} JPEGs of {WIDTH} × {HEIGHT} {description}")
            shutil.rmtree(directory)


if __name__ == "__main__":
    main()
