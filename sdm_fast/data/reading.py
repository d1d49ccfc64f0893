"""Read and decode many images in parallel workers, with one pass over each container.

The calling thread creates the requests in storage order, and reads the bytes of a sequential source itself. A worker
opens any other file.
"""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from sdm_fast.data import sources
from sdm_fast.data.decoding import ImageDecoder, files
from sdm_fast.data.sources.base import compute_stream_digest

CHANGED_FILE_REASON = "the file changed while it was being read"
RECORD_LENGTH = 4  # a file's digest, and the three fields of its `ImageMetadata`
_MAX_CHUNK_BYTES = 32 << 20  # of content that waits in memory for a worker
_MAX_LOADED_BYTES = 8 << 20  # A larger file is decoded from disk, and may be read only in part.

Digests = np.ndarray | Mapping[int, int]  # by `image_index`


class ReadRequest(NamedTuple):
    """One image for a worker to read."""

    image_index: int
    path: str  # "" for an image that was passed in memory
    content: bytes | Image.Image | ValueError | None = None  # None if the worker opens `path`


class DecodedChunk(NamedTuple):
    """The result of a list of requests, which are identified by their ``image_index``."""

    pixels: np.ndarray  # (readable_count, size, size, 3) uint8
    indices: list[int]  # (readable_count,)
    errors: dict[int, str]  # the reason for each image that is not in `indices`
    stale_indices: list[int]  # those of `errors` whose file could not be opened, or had another digest than expected


class ScannedChunk(NamedTuple):
    """The result of ``scan_requests``."""

    indices: np.ndarray  # (M,) the `image_index` of each file that could be opened
    records: np.ndarray  # (M, RECORD_LENGTH) uint64
    errors: dict[int, str]  # the reason for each other file


def iter_requests(paths: Sequence[str], indices: Sequence[int]) -> Iterator[ReadRequest]:
    """Yield a request for each of ``paths``, with the corresponding element of ``indices``, in storage order."""
    resolved_paths = sources.resolve_paths(paths)
    for position in sources.get_storage_order(resolved_paths):
        source, name = resolved_paths[position]
        content: bytes | ValueError | None = None
        if source.is_sequential:
            try:
                content = source.read_bytes(name)
            except (OSError, ValueError) as error:
                content = ValueError(files.format_error(error))
        yield ReadRequest(indices[position], paths[position], content)


def group_requests(requests: Iterable[ReadRequest], max_chunk_size: int) -> Iterator[list[ReadRequest]]:
    """Yield lists of ``max_chunk_size`` requests, or of fewer if their content is large."""
    chunk = []
    byte_count = 0
    for request in requests:
        chunk.append(request)
        byte_count += len(request.content) if isinstance(request.content, bytes) else 0
        if len(chunk) >= max_chunk_size or byte_count >= _MAX_CHUNK_BYTES:
            yield chunk
            chunk = []
            byte_count = 0
    if chunk:
        yield chunk


def iter_request_chunks(
    paths: Sequence[str] | np.ndarray, indices: Iterable[int], chunk_size: int
) -> Iterator[list[ReadRequest]]:
    """Yield chunks of the requests for the elements of ``paths`` at ``indices``."""
    index_list = [int(index) for index in indices]
    return group_requests(iter_requests([paths[index] for index in index_list], index_list), chunk_size)


def open_request(request: ReadRequest) -> contextlib.AbstractContextManager[BinaryIO]:
    """Open the encoded image of ``request``, or raise ``OSError`` or ``ValueError`` with the reason."""
    content = request.content
    if content is None:
        return files.open_image_file(request.path)
    if isinstance(content, ValueError):
        raise content
    assert isinstance(content, bytes)
    files.check_file_name(request.path)
    files.check_not_empty(content)
    return io.BytesIO(content)


def _load_if_small(file: BinaryIO) -> BinaryIO:
    """Return the content as a ``BytesIO``, which is decoded faster and hashed without a second read, if it is small."""
    if isinstance(file, io.BytesIO):
        return file
    byte_count = file.seek(0, io.SEEK_END)
    file.seek(0)
    return io.BytesIO(file.read(byte_count)) if byte_count <= _MAX_LOADED_BYTES else file


def scan_requests(requests: Sequence[ReadRequest], decoder: ImageDecoder) -> ScannedChunk:
    """Hash each file of ``requests``, and read its metadata."""
    records_by_index = {}
    errors = {}
    for request in requests:
        try:
            with open_request(request) as file:
                metadata = decoder.read_metadata(file)
                digest = compute_stream_digest(file)
        except (OSError, ValueError) as error:
            errors[request.image_index] = files.format_error(error)
        else:
            fields = metadata.required_bit_depth, int(metadata.discarded), metadata.sample_format
            records_by_index[request.image_index] = digest, *fields
    records = np.array(list(records_by_index.values()), np.uint64).reshape(-1, RECORD_LENGTH)
    return ScannedChunk(np.array(list(records_by_index), np.int64), records, errors)


def apply_to_requests(
    requests: Sequence[ReadRequest],
    decode: Callable[[int, BinaryIO | Image.Image], None],
    expected_digests: Digests | None,
) -> tuple[list[int], dict[int, str], list[int]]:
    """Call ``decode(position, image)`` for each request, where ``position`` counts the readable images before it.

    Returns:
        The ``indices``, ``errors`` and ``stale_indices`` of a ``DecodedChunk``.
    """
    indices: list[int] = []
    errors: dict[int, str] = {}
    stale_indices: list[int] = []

    def try_decode(image: BinaryIO | Image.Image) -> str | None:
        try:
            decode(len(indices), image)
        except Exception as error:  # The image libraries raise many exception types for corrupt files.
            return files.format_error(error)
        return None

    for request in requests:
        index, _, content = request
        if isinstance(content, Image.Image):
            reason = try_decode(content)
        else:
            try:
                with open_request(request) as opened_file:
                    file = _load_if_small(opened_file)
                    reason = try_decode(file)
                    if expected_digests is not None and compute_stream_digest(file) != int(expected_digests[index]):
                        raise ValueError(CHANGED_FILE_REASON)
            except (OSError, ValueError) as error:
                reason = files.format_error(error)
                stale_indices.append(index)
        if reason is None:
            indices.append(index)
        else:
            errors[index] = reason
    return indices, errors, stale_indices


def decode_requests(
    requests: Sequence[ReadRequest], decoder: ImageDecoder, expected_digests: Digests | None = None
) -> DecodedChunk:
    """Decode the readable images of ``requests``, in order.

    Args:
        requests: The images.
        decoder: The decoder, with its bit depth resolved.
        expected_digests: The digest for each ``image_index``. Each file is hashed through the handle from which it was
            decoded, and is rejected on a mismatch, so that no result is cached under the digest of other content.
    """
    pixels = np.empty((len(requests), decoder.size, decoder.size, 3), np.uint8)

    def decode_image(position: int, image: BinaryIO | Image.Image) -> None:
        if isinstance(image, Image.Image):
            pixels[position] = decoder.convert_image(image)
        else:
            pixels[position] = decoder.decode_stream(image)

    indices, errors, stale_indices = apply_to_requests(requests, decode_image, expected_digests)
    return DecodedChunk(pixels[: len(indices)], indices, errors, stale_indices)
