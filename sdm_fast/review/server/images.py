"""Encode the thumbnails and the originals that the server sends."""

import collections
import contextlib
import dataclasses
import io
import threading
from collections.abc import Callable

from PIL import Image

from sdm_fast.data import reading
from sdm_fast.data.decoding import ImageDecoder, files
from sdm_fast.errors import InputError
from sdm_fast.review.workspace import Workspace

_THUMBNAIL_SIZE = 480  # the long side; a tile of the default size on a display with a pixel ratio of 2
_THUMBNAIL_MIN_SHORT_SIDE = 270
_THUMBNAIL_QUALITY = 82
_ORIGINAL_MIN_SHORT_SIDE = 4096
_ORIGINAL_QUALITY = 95
_MAX_CACHE_BYTES = 256 << 20
_BROWSER_FORMATS = {b"\xff\xd8\xff": "image/jpeg", b"\x89PNG": "image/png", b"GIF8": "image/gif"}  # by magic bytes


class ImageEncoder:
    """Reads the images of ``workspace`` by index. Recent thumbnails stay in memory."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._thumbnails: collections.OrderedDict[int, bytes] = collections.OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def _get_decoder(self, content: bytes, min_short_side: int) -> ImageDecoder:
        """Return a decoder at the session's bit depth, or at the image's own while that is unresolved."""
        learner = self._workspace.learner
        bit_depth = learner.extractor.decoder.bit_depth if learner else self._workspace.options.bit_depth
        decoder = ImageDecoder(min_short_side, bit_depth)
        if bit_depth is None:
            required_bit_depth = decoder.read_metadata(io.BytesIO(content)).required_bit_depth
            return dataclasses.replace(decoder, bit_depth=required_bit_depth or None)
        return decoder

    def _convert_to_jpeg(self, content: bytes, min_short_side: int, max_size: int | None, quality: int) -> bytes:
        image = Image.fromarray(self._get_decoder(content, min_short_side).decode_frame(io.BytesIO(content)))
        if max_size:
            image.thumbnail((max_size, max_size), Image.Resampling.BILINEAR)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=quality)
        return buffer.getvalue()

    def _process_file[Result](self, request: reading.ReadRequest, process: Callable[[bytes], Result]) -> Result:
        try:
            with reading.open_request(request) as file:
                return process(file.read())
        except Exception as error:  # The image libraries raise many exception types for corrupt files.
            raise InputError(f"the image cannot be read: {files.format_error(error)}") from None

    def _create_thumbnail(self, request: reading.ReadRequest) -> bytes:
        thumbnail = self._process_file(
            request,
            lambda content: self._convert_to_jpeg(
                content, _THUMBNAIL_MIN_SHORT_SIDE, _THUMBNAIL_SIZE, _THUMBNAIL_QUALITY
            ),
        )
        with self._lock:
            self._cached_bytes += len(thumbnail) - len(self._thumbnails.get(request.image_index, b""))
            self._thumbnails[request.image_index] = thumbnail
            while self._cached_bytes > _MAX_CACHE_BYTES:
                self._cached_bytes -= len(self._thumbnails.popitem(last=False)[1])
        return thumbnail

    def get_thumbnail(self, index: int) -> bytes:
        """Return a JPEG of the whole frame, or raise ``InputError``."""
        with self._lock:
            if index in self._thumbnails:
                self._thumbnails.move_to_end(index)
                return self._thumbnails[index]
        return self._create_thumbnail(reading.ReadRequest(index, self._workspace.catalog.paths[index]))

    def get_original(self, index: int) -> tuple[bytes, str]:
        """Return the file and its media type. A format or bit depth that a browser may not display becomes a JPEG."""

        def encode_original(content: bytes) -> tuple[bytes, str]:
            media_type = next((name for magic, name in _BROWSER_FORMATS.items() if content.startswith(magic)), None)
            if media_type and not ImageDecoder(1).read_metadata(io.BytesIO(content)).sample_format:
                return content, media_type
            return self._convert_to_jpeg(content, _ORIGINAL_MIN_SHORT_SIDE, None, _ORIGINAL_QUALITY), "image/jpeg"

        return self._process_file(reading.ReadRequest(index, self._workspace.catalog.paths[index]), encode_original)

    def prefetch_thumbnails(self) -> None:
        """Fill the cache in one pass over the pool, for a container in which each random access can cost a pass."""
        catalog = self._workspace.catalog
        for request in reading.iter_requests(catalog.paths[: catalog.pool_count].tolist(), range(catalog.pool_count)):
            if self._cached_bytes > 0.95 * _MAX_CACHE_BYTES:
                return
            with contextlib.suppress(InputError):
                self._create_thumbnail(request)
