"""The text towers of the named backbones, for searching images by a text query.

A tower's weights are in the file that its image tower is loaded from. Only the tokenizer is a separate download.
"""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.errors import InputError
from sdm_fast.models import catalog

_TOKENIZER_FILE_NAME = "tokenizer.json"
_HEAD_DIM = 64
_PADDING_TOKEN_ID = 0


class TextTowerSpec(NamedTuple):
    """A pre-norm transformer in OpenCLIP's ``state_dict`` layout. The output is that of the last token."""

    key_prefix: str
    is_causal: bool  # If False, the tokens are padded to the context length.
    layer_norm_epsilon: float
    gelu_approximation: Literal["none", "tanh"]
    tokenizer_megabytes: int


# By backbone. The text tower belongs to the backbone's first network, whose features come first.
TEXT_TOWERS = {
    "clip-dinov2": TextTowerSpec("", True, 1e-5, "none", 2),
    "siglip2": TextTowerSpec("text.", False, 1e-6, "tanh", 34),
}


class TextEncoder:
    """Maps a text to the embedding space of an image tower, on the CPU.

    Args:
        spec: the architecture.
        weights_path: a safetensors file, from which only the text tower is read.
        tokenizer_path: a file of the ``tokenizers`` library.
    """

    def __init__(self, spec: TextTowerSpec, weights_path: Path, tokenizer_path: Path) -> None:
        from tokenizers import Tokenizer

        self._spec = spec
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        with safetensors.safe_open(weights_path, "pt") as file:
            keys = [key for key in file.keys() if not key.startswith("visual.")]  # noqa: SIM118 (it is not a dict)
            self._weights = {key.removeprefix(spec.key_prefix): file.get_tensor(key).float() for key in keys}

    def _apply_linear(self, name: str, inputs: Tensor, separator: str = ".") -> Tensor:
        return F.linear(inputs, self._weights[f"{name}{separator}weight"], self._weights[f"{name}{separator}bias"])

    def _apply_layer_norm(self, name: str, inputs: Tensor) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.layer_norm(inputs, weight.shape, weight, bias, self._spec.layer_norm_epsilon)

    def _apply_block(self, name: str, tokens: Tensor) -> Tensor:
        """Map (length, width) token embeddings through one residual block."""
        projected = self._apply_linear(f"{name}.attn.in_proj", self._apply_layer_norm(f"{name}.ln_1", tokens), "_")
        query, key, value = projected.reshape(len(tokens), 3, -1, _HEAD_DIM).permute(1, 2, 0, 3)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self._spec.is_causal)
        tokens = tokens + self._apply_linear(f"{name}.attn.out_proj", attended.transpose(0, 1).flatten(1))
        hidden = self._apply_linear(f"{name}.mlp.c_fc", self._apply_layer_norm(f"{name}.ln_2", tokens))
        hidden = F.gelu(hidden, approximate=self._spec.gelu_approximation)
        return tokens + self._apply_linear(f"{name}.mlp.c_proj", hidden)

    def _tokenize(self, text: str) -> list[int]:
        """Return the token IDs of ``text``. A text that exceeds the context is truncated before its end token."""
        context_length = len(self._weights["positional_embedding"])
        token_ids = list(self._tokenizer.encode(" ".join(text.lower().split())).ids)
        token_ids = token_ids[:-1][: context_length - 1] + token_ids[-1:]
        padding_count = 0 if self._spec.is_causal else context_length - len(token_ids)
        return token_ids + [_PADDING_TOKEN_ID] * padding_count

    @torch.no_grad()
    def encode_text(self, text: str) -> np.ndarray:
        """Return the (embedding_dim) float32 unit vector of ``text``."""
        weights = self._weights
        token_ids = self._tokenize(text)
        tokens = weights["token_embedding.weight"][token_ids] + weights["positional_embedding"][: len(token_ids)]
        for layer in range(sum(key.endswith(".ln_1.weight") for key in weights)):
            tokens = self._apply_block(f"transformer.resblocks.{layer}", tokens)
        pooled = self._apply_layer_norm("ln_final", tokens[-1])
        if "text_projection" in weights:
            return F.normalize(pooled @ weights["text_projection"], dim=0).numpy()
        return F.normalize(self._apply_linear("text_projection", pooled), dim=0).numpy()


def load_text_encoder(arch: str, weights: Path | None) -> TextEncoder:
    """Load the text tower of the backbone ``arch``. A ``tokenizer.json`` beside local ``weights`` avoids a download.

    Raises:
        InputError: ``arch`` has no text tower, or a download fails.
    """
    if arch not in TEXT_TOWERS:
        raise InputError(f"the backbone {arch} has no text tower; text search needs --arch {' or '.join(TEXT_TOWERS)}")
    spec = TEXT_TOWERS[arch]
    weights_path = catalog.locate_weights(arch, weights)[0]
    tokenizer_path = weights_path.with_name(_TOKENIZER_FILE_NAME)
    if not tokenizer_path.is_file():
        network = catalog.NAMED_BACKBONES[arch][0].network
        tokenizer_path = catalog.fetch_weights(
            network._replace(file_name=_TOKENIZER_FILE_NAME, megabytes=spec.tokenizer_megabytes)
        )
    return TextEncoder(spec, weights_path, tokenizer_path)
