"""Save and load models and checkpoints. They are safetensors files with a JSON header, so loading runs no code."""

import collections
import json
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from sdm_fast.errors import InputError
from sdm_fast.models import BackboneSignature
from sdm_fast.runs import migrations
from sdm_fast.runs.metrics import Estimates
from sdm_fast.runs.migrations import FORMAT_VERSION
from sdm_fast.runs.model_spec import ModelSpec
from sdm_fast.utils.atomic_io import write_file
from sdm_fast.utils.serialization import parse_json, to_json_dict

_HEADER_KEY = "sdm_fast"
_CHECKSUM_KEY = "checksum"
_FIRST_FORMAT_WITH_CHECKSUM = 3


@dataclass(frozen=True)
class Header:
    """The metadata of a tensor file."""

    model_spec: ModelSpec
    step: int
    train_seconds: float = 0.0  # up to `step`
    threshold: float | None = None  # the inlier score below which a model flags an image as an outlier
    has_open_set_head: bool = False  # True for a backbone with an OpenSetHead, False for a Method with its own heads
    estimates: Estimates | None = None  # from fitting the OpenSetHead
    fall_back: str | None = None  # why a fine-tuned run kept the pretrained backbone, or None if it did not
    backbone_signature: BackboneSignature | None = None  # None before format 4, and for networks trained from scratch
    omits_pretrained_weights: bool = False  # If true, resuming from this checkpoint loads the backbone's pinned files.


@dataclass(frozen=True)
class TensorFile:
    """A loaded model or checkpoint. ``header`` and the keys of ``tensors`` are migrated to the current format."""

    path: Path
    format_version: int  # of the file on disk
    header: Header
    tensors: dict[str, Tensor]

    def restore_state(self, state: dict[str, Tensor]) -> None:
        """Copy the saved tensors into ``state`` in place, which keeps flat buffers and captured CUDA graphs valid."""
        saved = migrations.add_missing_tensors(self.tensors, self.format_version, state)
        for key, tensor in state.items():
            if key.endswith("num_batches_tracked"):  # The trainer neither updates nor saves these counters.
                continue
            if key not in saved or saved[key].shape != tensor.shape:
                raise InputError(f"{self.path} does not match its model: {key} is missing or has a different shape")
            tensor.copy_(saved[key])


def _compute_checksum(header_text: str, tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(header_text.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def serialize_tensors(tensors: dict[str, Tensor], header: Header) -> bytes:
    """Return the content of a tensor file in the current format."""
    # safetensors rejects tensors that share memory. The others are not copied, since a backbone has hundreds of MB.
    storage_counts = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    cpu_tensors = {
        key: tensor.detach().to("cpu", copy=storage_counts[tensor.untyped_storage().data_ptr()] > 1).contiguous()
        for key, tensor in tensors.items()
    }
    header_text = json.dumps({"format": FORMAT_VERSION} | to_json_dict(header))
    metadata = {_HEADER_KEY: header_text, _CHECKSUM_KEY: _compute_checksum(header_text, cpu_tensors)}
    return safetensors.torch.save(cpu_tensors, metadata)


def save_tensor_file(path: Path, tensors: dict[str, Tensor], header: Header) -> None:
    """Atomically write a tensor file in the current format."""
    write_file(path, serialize_tensors(tensors, header))


def load_tensor_file(path: Path) -> TensorFile:
    """Load a tensor file of any format up to the current one.

    Raises:
        InputError: if the file is corrupt, was not written by sdm_fast, or has a newer format.
    """
    with path.open("rb"):  # safetensors reports every failure to open a file as FileNotFoundError.
        pass
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        header_text = metadata[_HEADER_KEY]
        format_version = json.loads(header_text)["format"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or was not written by sdm_fast") from None
    migrations.check_format_version(format_version, path)

    if format_version >= _FIRST_FORMAT_WITH_CHECKSUM:
        if metadata.get(_CHECKSUM_KEY) != _compute_checksum(header_text, tensors):
            raise InputError(f"{path} is damaged: its checksum does not match its content")
    elif any(tensor.isnan().any() for tensor in tensors.values()):  # Those versions never saved NaN.
        raise InputError(f"{path} is damaged: it contains NaN")
    header = parse_json(Header, migrations.migrate_header(header_text, format_version, path), path)
    return TensorFile(path, format_version, header, migrations.migrate_tensor_keys(tensors, format_version))
