"""Run a backbone for inference with the fastest dtype and kernels that the device supports."""

import copy
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sdm_fast.errors import InputError
from sdm_fast.models.backbone import Backbone, build_backbone, convert_to_channels_last
from sdm_fast.models.batching import run_batches
from sdm_fast.models.inference_optimization import enable_onednn_linear, optimize_transformer, quantize_linear_layers
from sdm_fast.models.int8_loading import load_int8_backbone
from sdm_fast.models.int8_network import convert_to_int8
from sdm_fast.models.joined import get_component_networks
from sdm_fast.models.seeding import fork_seeded_rng
from sdm_fast.ops import int8_transformer, quantized_linear

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_BF16_CAPABILITY = (8, 0)  # Ampere
_INT8_ARCHITECTURES = ("clip-dinov2",)
_NUMERICS_VERSION = 1  # Increment this whenever a change to inference changes the features.


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 or float16 if ``device`` supports it in hardware, and float32 otherwise."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= _MIN_BF16_CAPABILITY else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def _is_int8_fastest() -> bool:
    # AMX multiplies four times as many bfloat16 values per cycle as the int8 kernels' vector instructions do.
    if torch.cpu.get_capabilities().get("amx_bf16") and get_fastest_dtype(torch.device("cpu")) == torch.bfloat16:
        return False
    return int8_transformer.select_instruction_set() is not None and quantized_linear.passes_self_check()


def resolve_inference_dtype(precision: str, device: torch.device, arch: str | None = None) -> torch.dtype:
    """Return the dtype for ``precision``, which is "auto" or a key of ``DTYPES``.

    "auto" selects the fastest dtype. On a CPU that may be an integer type, if its kernels pass their self-check:

    - ``torch.int8`` denotes int8 linear layers with token merging. It changes the features noticeably, so it applies
      only if ``arch`` is a backbone whose accuracy has been measured with it.
    - ``torch.int16`` denotes float32 with int16 linear layers, and replaces float32.
    """
    if precision == "auto":
        if device.type == "cpu" and arch in _INT8_ARCHITECTURES and _is_int8_fastest():
            return torch.int8
        dtype = get_fastest_dtype(device)
        return torch.int16 if dtype == torch.float32 and quantized_linear.is_usable() else dtype
    if precision not in DTYPES:
        raise InputError(f"the precision must be auto, {', '.join(DTYPES)}, not {precision!r}")
    return DTYPES[precision]


def get_numerics_key(dtype: torch.dtype, device: torch.device) -> str:
    """Name the arithmetic of an ``InferenceBackbone``. Features with different keys must not share a cache store."""
    key = f"{device.type} {dtype} version {_NUMERICS_VERSION}"
    # Quantization amplifies the differences in floating-point rounding between instruction sets.
    return f"{key} {int8_transformer.select_instruction_set()}" if dtype == torch.int8 else key


class InferenceBackbone(Backbone):
    """A frozen copy of a backbone that is optimized for inference and returns float32 features.

    Args:
        backbone: The backbone to copy. It is not modified, and the copy is on the same device.
        dtype: The compute dtype, as ``resolve_inference_dtype`` returns it.

    Example:
        >>> from sdm_fast.models import build_backbone
        >>> backbone = InferenceBackbone(build_backbone("small", 3, 16), torch.float32)
        >>> backbone.embed_batches([np.zeros((2, 16, 16, 3), np.uint8)]).shape
        (2, 128)
    """

    is_thread_safe = True

    def __init__(self, backbone: Backbone, dtype: torch.dtype) -> None:
        int8_network = convert_to_int8(backbone.network) if dtype == torch.int8 else None
        network = (int8_network or copy.deepcopy(backbone.network)).eval().requires_grad_(False)
        super().__init__(network, backbone.feature_dim, backbone.mean, backbone.std)
        self.dtype = dtype
        self.numerics_key = get_numerics_key(dtype, self.device)
        self.float_dtype = dtype if dtype.is_floating_point else torch.float32
        if int8_network is None:
            self._optimize_layers()

    def _optimize_layers(self) -> None:
        # On CPUs without bfloat16, torch's default BLAS is faster than oneDNN.
        is_bf16_cpu = self.device.type == "cpu" and get_fastest_dtype(self.device) == torch.bfloat16
        if is_bf16_cpu and torch.backends.mkldnn.is_available() and self.dtype in (torch.float32, torch.bfloat16):
            enable_onednn_linear(self.network)
        for component in get_component_networks(self.network):
            if type(component).__module__.startswith("timm."):
                optimize_transformer(component, self.device, self.float_dtype)
        if not self.dtype.is_floating_point:
            quantize_linear_layers(self.network)
        for layer in self.network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(self.float_dtype)  # Otherwise autocast would cast the weights in every call.
        convert_to_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self.float_dtype, enabled=self.float_dtype != torch.float32):
            return self.network(images).float()

    def embed_batches(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        """Return the (N, feature_dim) float32 features of all (B, H, W, C) uint8 ``batches``."""
        results = run_batches(self, lambda inputs: (self(inputs),), batches)
        return torch.cat([torch.empty(0, self.feature_dim), *(features for (features,) in results)]).numpy()


def load_inference_backbone(
    arch: str, image_size: int, weights: Path | None, device: torch.device, dtype: torch.dtype
) -> InferenceBackbone:
    """Load the pretrained RGB backbone ``arch`` for inference. The arguments are those of ``build_backbone``."""
    with fork_seeded_rng(0):
        backbone = load_int8_backbone(arch, image_size) if dtype == torch.int8 and weights is None else None
        backbone = backbone or build_backbone(arch, 3, image_size, weights=weights)
    return InferenceBackbone(backbone.to(device), dtype)
