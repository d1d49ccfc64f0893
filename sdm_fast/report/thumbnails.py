"""Encode the report's thumbnails within a total size budget."""

import base64
import dataclasses
import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from sdm_fast.data import reading
from sdm_fast.data.datasets import ImageDataset
from sdm_fast.report.predictions import ImageFiles
from sdm_fast.utils.parallel import map_in_threads

_MAX_IMAGE_SIZE = 256  # The tile and the viewer share one thumbnail.
_MIN_IMAGE_SIZE = 16
_MAX_TOTAL_PIXELS = 40_000_000  # With this limit, most photos fit their byte budget at the first attempt.
_MAX_TOTAL_BYTES = 8_500_000  # before base64 encoding, which adds a third
_JPEG_QUALITY = 75
_DOWNSCALE_FACTOR = 0.75  # applied repeatedly to a thumbnail that exceeds its byte budget
_FILES_PER_BATCH = 16


def encode_data_url(image_subtype: str, content: bytes) -> str:
    return f"data:image/{image_subtype};base64,{base64.b64encode(content).decode()}"


def _encode_thumbnail(pixels: np.ndarray, image_size: int, max_bytes: float) -> str:
    is_grayscale = pixels.shape[-1] == 1
    image = Image.fromarray(pixels[..., 0] if is_grayscale else pixels)
    while True:
        image.thumbnail((image_size, image_size), Image.Resampling.BILINEAR)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
        if buffer.tell() <= max_bytes or max(image.size) <= _MIN_IMAGE_SIZE:
            return encode_data_url("jpeg", buffer.getvalue())
        image_size = int(_DOWNSCALE_FACTOR * max(image.size))


def create_thumbnails(
    images: ImageDataset | ImageFiles | None, indices: Sequence[int], total_count: int
) -> list[str | None]:
    """Return a data URL for each index, or None if ``images`` is None or the file is no longer readable.

    ``total_count`` is the number of thumbnails in the whole report, among which the budget is divided equally.
    """
    if images is None or not indices:
        return [None] * len(indices)
    image_size = min(_MAX_IMAGE_SIZE, math.isqrt(_MAX_TOTAL_PIXELS // total_count))
    max_bytes = _MAX_TOTAL_BYTES / total_count
    if isinstance(images, ImageDataset):
        return [_encode_thumbnail(images.get_pixels(index), image_size, max_bytes) for index in indices]

    decoder = dataclasses.replace(images.decoder, size=image_size * 5 // 8)  # `size` bounds the short side.

    def encode_file(request: reading.ReadRequest) -> str | None:
        try:
            with reading.open_request(request) as file:
                frame = decoder.decode_frame(file)
        except Exception:  # The image libraries raise many exception types for corrupt files.
            return None
        return _encode_thumbnail(frame, image_size, max_bytes)

    def encode_files(requests: list[reading.ReadRequest]) -> dict[int, str | None]:
        return {request.image_index: encode_file(request) for request in requests}

    chunks = reading.iter_request_chunks(images.paths, dict.fromkeys(indices), _FILES_PER_BATCH)
    urls_by_index = {index: url for urls in map_in_threads(encode_files, chunks) for index, url in urls.items()}
    return [urls_by_index[index] for index in indices]
