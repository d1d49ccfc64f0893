"""Times files to features against timm, ONNX Runtime and OpenVINO: `python -m bench.inference PHOTO_DIR [COUNT]`.

PHOTO_DIR is any directory tree of photos. A runtime is included if it is installed, at its default precision, both with
a batch per core and with all cores on one batch. Building a network and its first batch are never timed. The default
backbone is exported once, to bench/results/.
"""

import importlib.util
import itertools
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bench.environment import DEVICE
from bench.result_table import ResultTable
from bench.timing import time_call
from sdm_fast import process
from sdm_fast.config.options import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, DINOV2_BACKBONE, DINOV2_IMAGE_SIZE
from sdm_fast.data.cache.eviction import clear_cache
from sdm_fast.data.cache.file_index import scan_files
from sdm_fast.data.listing import find_images
from sdm_fast.models import Backbone, build_backbone
from sdm_fast.models.inference import get_fastest_dtype, load_inference_backbone, resolve_inference_dtype
from sdm_fast.pipeline.embedding import create_decoder
from sdm_fast.pipeline.feature_cache import extract_file_features
from sdm_fast.utils.parallel import get_cpu_count

Extractor = Callable[[list[str]], np.ndarray]  # maps paths to features
Network = Callable[[np.ndarray], np.ndarray]  # maps normalized (B, 3, H, W) images to features

DEFAULT_IMAGE_COUNT = 160
SHARED_BATCH_SIZE = 16  # of a batch that all cores compute together
PER_CORE_BATCH_SIZE = 8
OTHER_BACKBONES = [(DINOV2_BACKBONE, DINOV2_IMAGE_SIZE)]
ONNX_PATH = Path(__file__).with_name("results") / f"{DEFAULT_BACKBONE}-{DEFAULT_IMAGE_SIZE}.onnx"


def create_sdm_fast_extractor(arch: str, image_size: int, precision: str) -> Extractor:
    """Return the feature extraction that `score` and `embed` run on uncached files."""
    decoder = create_decoder(arch, image_size, None)
    dtype = resolve_inference_dtype(precision, DEVICE, arch)
    backbone = load_inference_backbone(arch, decoder.size, None, DEVICE, dtype)

    def extract_features(paths: list[str]) -> np.ndarray:
        clear_cache()
        return extract_file_features(backbone, scan_files(paths), decoder).features

    return extract_features


def decode_file(path: str) -> np.ndarray:
    size = (DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE)
    with Image.open(path) as image:
        image.draft("RGB", size)  # A large JPEG is then decoded at a reduced resolution.
        return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC))


def create_loop_extractor(backbone: Backbone, network: Network, is_per_core: bool) -> Extractor:
    """Decode in a thread per core, which with ``is_per_core`` also calls ``network``. Decoding releases the GIL."""
    mean, std = 255 * np.array([backbone.mean, backbone.std], np.float32)[..., None, None]

    def decode_batch(paths: tuple[str, ...]) -> np.ndarray:
        images = np.stack([decode_file(path) for path in paths]).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        images -= mean
        images /= std
        return images

    executor = ThreadPoolExecutor(get_cpu_count())

    def extract_features(paths: list[str]) -> np.ndarray:
        if is_per_core:
            batches = itertools.batched(paths, PER_CORE_BATCH_SIZE)
            return np.concatenate(list(executor.map(lambda batch: network(decode_batch(batch)), batches)))
        decoded = executor.map(decode_batch, itertools.batched(paths, SHARED_BATCH_SIZE))
        return np.concatenate([network(images) for images in decoded])

    return extract_features


def create_timm_network(backbone: Backbone, dtype: torch.dtype) -> Network:
    @torch.inference_mode()
    def run_network(images: np.ndarray) -> np.ndarray:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            return backbone(torch.from_numpy(images).to(DEVICE)).float().cpu().numpy()

    return run_network


def export_onnx_once(backbone: Backbone) -> Path:
    if not ONNX_PATH.exists():
        example = torch.zeros(2, 3, DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE)
        program = torch.onnx.export(backbone.eval(), (example,), dynamic_shapes=({0: "batch"},), verbose=False)
        assert program
        ONNX_PATH.parent.mkdir(exist_ok=True)
        partial_path = ONNX_PATH.with_suffix(".partial.onnx")
        program.save(partial_path, external_data=False)
        partial_path.replace(ONNX_PATH)
    return ONNX_PATH


def create_onnx_runtime_network(model_path: Path, is_per_core: bool) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1 if is_per_core else get_cpu_count()
    options.add_free_dimension_override_by_name("batch", PER_CORE_BATCH_SIZE if is_per_core else SHARED_BATCH_SIZE)
    session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    return lambda images: np.asarray(session.run(None, {input_name: images})[0])


def create_openvino_network(model_path: Path, is_per_core: bool) -> Network:
    """OpenVINO selects bf16 automatically if the CPU supports it."""
    import openvino

    core = openvino.Core()
    model = core.read_model(model_path)
    batch_size = PER_CORE_BATCH_SIZE if is_per_core else SHARED_BATCH_SIZE
    model.reshape([batch_size, 3, DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE])
    streams = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(get_cpu_count())}
    compiled = core.compile_model(model, "CPU", streams if is_per_core else {})
    thread_state = threading.local()

    def run_network(images: np.ndarray) -> np.ndarray:
        if not hasattr(thread_state, "request"):
            thread_state.request = compiled.create_infer_request()
        thread_state.request.start_async(images, share_inputs=True)
        thread_state.request.wait()
        return thread_state.request.get_output_tensor().data.copy()

    return run_network


def iter_extractors() -> Iterator[tuple[str, Extractor]]:
    """Yield each implementation and its name. The first is the reference for speedups and cosine similarities."""
    backbone = build_backbone(DEFAULT_BACKBONE, 3, DEFAULT_IMAGE_SIZE).to(DEVICE)
    for dtype in dict.fromkeys([torch.float32, get_fastest_dtype(DEVICE)]):
        name = "timm loop, float32" if dtype == torch.float32 else "timm loop, autocast"
        yield name, create_loop_extractor(backbone, create_timm_network(backbone, dtype), is_per_core=False)
    yield "sdm_fast", create_sdm_fast_extractor(DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, "auto")
    for name, package, create_network in (
        ("OpenVINO", "openvino", create_openvino_network),
        ("ONNX Runtime", "onnxruntime", create_onnx_runtime_network),
    ):
        if DEVICE.type == "cpu" and importlib.util.find_spec(package):
            for is_per_core, mode in ((True, "a batch per core"), (False, "all cores on one batch")):
                network = create_network(export_onnx_once(backbone), is_per_core)
                yield f"{name}, {mode}", create_loop_extractor(backbone, network, is_per_core)
    yield "sdm_fast, `--precision fp32`", create_sdm_fast_extractor(DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, "fp32")


def measure_extractor(extractor: Extractor, paths: list[str]) -> tuple[float, np.ndarray]:
    """Return the images per second after a warm-up, and the features."""
    extractor(paths[:SHARED_BATCH_SIZE])
    results = []
    seconds = time_call(lambda: results.append(extractor(paths)))
    return len(paths) / seconds, np.array(results[0])


def main(photo_directory: Path, image_count: int = DEFAULT_IMAGE_COUNT) -> None:
    process.tune_for_speed()  # for the baselines too
    all_paths = find_images(photo_directory)
    image_count = min(image_count, len(all_paths)) // SHARED_BATCH_SIZE * SHARED_BATCH_SIZE  # The shapes are static.
    paths = all_paths[:: len(all_paths) // image_count][:image_count]
    table = ResultTable("inference")
    expected = None
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["SDM_FAST_CACHE"] = cache_directory
        for name, extractor in iter_extractors():
            rate, features = measure_extractor(extractor, paths)
            expected = features if expected is None else expected
            cosines = torch.cosine_similarity(torch.from_numpy(features), torch.from_numpy(expected))
            table.add_row({"implementation": name, "images_per_second": rate, "min_cosine": float(cosines.min())})
        for arch, image_size in OTHER_BACKBONES:
            rate, _ = measure_extractor(create_sdm_fast_extractor(arch, image_size, "auto"), paths)
            table.add_row({"implementation": f"sdm_fast, `{arch}` at {image_size} px", "images_per_second": rate})


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
