"""The text towers, against torch's own transformer layers."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from sdm_fast import InputError
from sdm_fast.models.text import TEXT_TOWERS, load_text_encoder

WIDTH = 128
CONTEXT_LENGTH = 6
VOCABULARY = {"<pad>": 0, "<end>": 1, "brown": 2, "spots": 3}
TOKENIZER_JSON = """{
"version": "1.0", "added_tokens": [], "normalizer": null, "pre_tokenizer": {"type": "Whitespace"}, "decoder": null,
"model": {"type": "WordLevel", "vocab": {"<pad>": 0, "<end>": 1, "brown": 2, "spots": 3}, "unk_token": "<pad>"},
"post_processor": {
  "type": "TemplateProcessing", "special_tokens": {"<end>": {"id": "<end>", "ids": [1], "tokens": ["<end>"]}},
  "single": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<end>", "type_id": 0}}],
  "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}]}
}"""
OPEN_CLIP_NAMES = {
    "self_attn": "attn",
    "linear1": "mlp.c_fc",
    "linear2": "mlp.c_proj",
    "norm1": "ln_1",
    "norm2": "ln_2",
}


@pytest.mark.parametrize("arch", TEXT_TOWERS)
@pytest.mark.parametrize(("text", "token_ids"), [(" Brown\nSPOTS ", [2, 3, 1]), ("spots " * 9, [3] * 5 + [1])])
def test_text_encoder_matches_torch_transformer(tmp_path, arch, text, token_ids):
    spec = TEXT_TOWERS[arch]
    options = {"layer_norm_eps": spec.layer_norm_epsilon, "norm_first": True, "dropout": 0}
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 2, 32, activation=nn.GELU(spec.gelu_approximation), **options)
        for _ in range(2)
    ]
    embeddings, positions = torch.randn(len(VOCABULARY), WIDTH), torch.randn(CONTEXT_LENGTH, WIDTH)
    final_norm, projection = nn.LayerNorm(WIDTH, spec.layer_norm_epsilon), nn.Linear(WIDTH, 8, bias=not spec.is_causal)
    state = {"token_embedding.weight": embeddings, "positional_embedding": positions}
    state |= final_norm.state_dict(prefix="ln_final.")
    state |= (
        {"text_projection": projection.weight.T} if spec.is_causal else projection.state_dict(prefix="text_projection.")
    )
    for index, layer in enumerate(layers):
        for key, tensor in layer.state_dict().items():
            module, _, name = key.partition(".")
            state[f"transformer.resblocks.{index}.{OPEN_CLIP_NAMES[module]}.{name}"] = tensor
    state = {spec.key_prefix + key: tensor.detach().contiguous() for key, tensor in state.items()}
    safetensors.torch.save_file(state | {"visual.ln_1.weight": torch.ones(1)}, tmp_path / "open_clip_model.safetensors")
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "tokenizer.json").write_text(TOKENIZER_JSON)

    padded_ids = token_ids + [0] * (CONTEXT_LENGTH - len(token_ids))
    tokens = embeddings[padded_ids] + positions
    for layer in layers:
        tokens = layer(
            tokens, nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH) if spec.is_causal else None
        )
    expected = F.normalize(projection(final_norm(tokens[len(token_ids) - 1 if spec.is_causal else -1])), dim=0)
    np.testing.assert_allclose(load_text_encoder(arch, tmp_path).encode_text(text), expected.detach(), atol=1e-5)


def test_load_text_encoder_names_backbones_with_text_tower():
    with pytest.raises(InputError, match="timm/resnet18 has no text tower.*clip-dinov2 or siglip2"):
        load_text_encoder("timm/resnet18", None)
