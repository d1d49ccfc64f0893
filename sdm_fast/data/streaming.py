"""Decode a stream of paths, directories, Pillow images, encoded bytes or uint8 arrays, or a collection of those."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from sdm_fast.data import reading, sources
from sdm_fast.data.arrays import convert_to_pillow, is_single_image
from sdm_fast.data.cache.file_index import PARTIAL_READ_PREFIX
from sdm_fast.data.collection import load_image_table
from sdm_fast.data.datasets import get_inference_batch_size
from sdm_fast.data.decoding import ImageDecoder, ImageMetadata, group_by_bit_depth
from sdm_fast.data.listing import list_nonempty_source
from sdm_fast.data.reading import ReadRequest
from sdm_fast.data.sources.collection import split_image_cell
from sdm_fast.errors import InputError
from sdm_fast.utils.parallel import map_in_threads

ImageSource = str | os.PathLike[str] | Image.Image | bytes | np.ndarray | Tensor
# A DataFrame and a Hugging Face Dataset are iterables too; `sources.is_collection` recognizes them.
ImageSources = ImageSource | Iterable[Any] | Dataset[Any]
_ImageItem = str | Image.Image | bytes  # exactly one image; a string is a file path


def iter_entries(images: ImageSources) -> Iterator[Any]:
    """Yield the elements of a collection of images, or ``images`` itself if it is a single one. No file is opened."""
    is_single_array = isinstance(images, np.ndarray | Tensor) and is_single_image(images)
    if is_single_array or isinstance(images, str | os.PathLike | Image.Image | bytes):
        yield images
    elif isinstance(images, Dataset) and isinstance(images, Sized) and not isinstance(images, IterableDataset):
        yield from (images[index] for index in range(len(images)))
    elif isinstance(images, Iterable):
        yield from images
    else:
        raise InputError(f"{type(images).__name__} is neither an image nor a collection of them")


class ImageStream:
    """An iterable of decoded batches. Background threads prefetch the next batches.

    The images are in input order, except that a container's members are in storage order; see ``get_input_order``.

    Skipping an unreadable file misaligns all later outputs with the inputs. So it raises ``InputError``, unless
    ``skip_unreadable`` is set, or the file was found in a directory and the caller returns each output's path.

    Attributes:
        decoder: The decoder. It must be set before the iteration.
        file_paths: The paths of all images if they are all files that are known in advance, and otherwise None.
        image_count: The number of images, or 0 if it is unknown.
        ignored: The reason for each file in the listed directories that is not an image.
        paths: The paths of the images decoded so far; "" for an in-memory image.
        skipped: The reason for each file skipped so far.

    Example:
        >>> stream = ImageStream.from_sources(np.zeros((2, 30, 40, 3), np.uint8), ImageDecoder(size=16))
        >>> [batch.shape for batch in stream]
        [(2, 16, 16, 3)]
    """

    def __init__(
        self,
        file_paths: list[str],
        decoder: ImageDecoder | None,
        *,
        skip_unreadable: bool = False,
        returns_paths: bool = True,
    ) -> None:
        """Stream ``file_paths``, which are treated like the files of a directory."""
        self.decoder = decoder
        self.skip_unreadable = skip_unreadable
        self.returns_paths = returns_paths
        self.file_paths: list[str] | None = file_paths
        self.image_count = len(file_paths)
        self.ignored: dict[str, str] = {}
        self.paths: list[str] = []
        self.skipped: dict[str, str] = {}
        self._input_indices: list[int] = []  # of each of `paths`
        self._entries: Iterable[Any] = ()  # a list, unless the images are created lazily
        self._explicit_paths: set[str] = set()

    @classmethod
    def from_sources(
        cls,
        images: ImageSources,
        decoder: ImageDecoder | None,
        *,
        skip_unreadable: bool = False,
        returns_paths: bool = True,
    ) -> Self:
        """Stream a path, a directory, a Pillow image, encoded bytes or a uint8 array, or a collection of those."""
        stream = cls([], decoder, skip_unreadable=skip_unreadable, returns_paths=returns_paths)
        if sources.is_collection(images):
            stream.file_paths = load_image_table(images, "images").paths
            stream._explicit_paths = set(stream.file_paths)
            stream.image_count = len(stream.file_paths)
            return stream
        stream._entries = iter_entries(images)
        stream.image_count = len(images) if isinstance(images, Sized) else 0
        stream.file_paths = None
        # A Dataset or an iterator may create its images lazily, so it is not materialized.
        if not isinstance(images, Dataset | Iterator):
            stream._entries = list(stream._entries)
            stream.image_count = len(stream._entries)
            if all(isinstance(entry, str | os.PathLike) for entry in stream._entries):
                stream.file_paths = [str(item) for item in stream.expand_entries()]
                stream.image_count = len(stream.file_paths)
        return stream

    def resolve_bit_depth(self, decoder: ImageDecoder) -> None:
        """Use ``decoder``, and infer its bit depth from all images if it is None. A lazy source is not inspected."""
        if decoder.bit_depth is None and (self.file_paths is not None or isinstance(self._entries, list)):
            names, bit_depths, sample_formats = [], [], []
            for request in self._iter_requests():
                metadata = _read_metadata(request, decoder)
                names.append(request.path or f"image {request.image_index}")
                bit_depths.append(metadata.required_bit_depth)
                sample_formats.append(metadata.sample_format)
            decoder = decoder.resolve_bit_depth(group_by_bit_depth(names, bit_depths, sample_formats))
        self.decoder = decoder

    def expand_entries(self) -> Iterator[_ImageItem]:
        for entry in self._entries:
            # A Dataset item is often an (image, label) pair.
            image = entry[0] if isinstance(entry, tuple | list) and entry else entry
            if isinstance(image, dict) and "bytes" in image:  # a cell of a Hugging Face image column
                content, path = split_image_cell(image)
                image = path if content is None else content
            if isinstance(image, str | os.PathLike):
                self._explicit_paths.add(str(Path(image)))
                listing = list_nonempty_source(Path(image))
                self.ignored |= listing.ignored
                yield from listing.images
            elif isinstance(image, np.ndarray | Tensor):
                yield convert_to_pillow(image)
            elif isinstance(image, Image.Image):
                image.load()  # Lazy loading is not thread-safe if the same image occurs twice.
                yield image
            elif isinstance(image, bytes):
                yield image
            else:
                raise InputError(f"{type(image).__name__} is not a path, a Pillow image, bytes or a uint8 array")

    def _iter_requests(self) -> Iterator[ReadRequest]:
        items = enumerate(self.expand_entries() if self.file_paths is None else self.file_paths)
        for are_paths, group in itertools.groupby(items, lambda indexed_item: isinstance(indexed_item[1], str)):
            if are_paths:
                indices, paths = zip(*group)
                yield from reading.iter_requests(paths, indices)
            else:
                yield from (ReadRequest(index, "", item) for index, item in group if not isinstance(item, str))

    def record_skipped(self, skipped: dict[str, str]) -> None:
        """Add to ``self.skipped``, or raise ``InputError`` for an unreadable file that may not be skipped."""
        for path, reason in skipped.items():
            if self.skip_unreadable or reason.startswith(PARTIAL_READ_PREFIX):
                continue
            if path in self._explicit_paths:
                raise InputError(f"{path} cannot be read: {reason}. Pass skip_unreadable=True to skip it")
            if not self.returns_paths:
                raise InputError(
                    f"{path} cannot be read: {reason}. Skipping it would shift the later rows: pass "
                    "return_paths=True to get each row's path, or skip_unreadable=True"
                )
        self.skipped |= skipped

    def get_input_order(self) -> np.ndarray:
        """Return the permutation that puts the images decoded so far, and ``paths``, in input order."""
        return np.argsort(np.array(self._input_indices, np.int64))

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield (B, size, size, 3) uint8 batches."""
        assert self.decoder is not None
        chunks = reading.group_requests(self._iter_requests(), get_inference_batch_size(self.decoder.size))
        for paths_by_index, decoded in map_in_threads(functools.partial(_decode_chunk, decoder=self.decoder), chunks):
            for index, reason in decoded.errors.items():
                if not paths_by_index[index]:
                    raise InputError(f"image {index} cannot be read: {reason}")
                self.record_skipped({paths_by_index[index]: reason})
            self.paths += [paths_by_index[index] for index in decoded.indices]
            self._input_indices += decoded.indices
            yield decoded.pixels


def _read_metadata(request: ReadRequest, decoder: ImageDecoder) -> ImageMetadata:
    if isinstance(request.content, Image.Image):
        return decoder.get_image_metadata(request.content)
    # An error is suppressed here because decoding will report it.
    with contextlib.suppress(OSError, ValueError), reading.open_request(request) as file:
        return decoder.read_metadata(file)
    return ImageMetadata()


def _decode_chunk(requests: list[ReadRequest], decoder: ImageDecoder) -> tuple[dict[int, str], reading.DecodedChunk]:
    return {request.image_index: request.path for request in requests}, reading.decode_requests(requests, decoder)
