"""The form of ``Tune`` for the default backbone: it trains CLIP's last attention layer on cached activations.

CLIP's embedding discards information that its patch tokens still hold, such as texture. The teacher is an open-set
head that also sees their mean. The last attention layer pools those tokens, so it can learn to reproduce the teacher's
embeddings without a change to the architecture. All earlier layers are frozen, and run once for each image.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.methods.activations import Activations, get_tuned_network
from sdm_fast.methods.base import Batch, MethodConfig, StepMetrics
from sdm_fast.methods.tune import Tune
from sdm_fast.models import Backbone


def compute_class_token(block: Any, tokens: Tensor, token_sizes: Tensor) -> Tensor:
    """Return the (B, width) class token after timm's transformer ``block``, given its (B, N, width) input.

    With a single query, the key projection can be applied to that query, and the value projection after pooling. No
    linear layer then runs on a patch token. Each token is attended to as ``token_sizes`` (B, N) copies of it would be.
    """
    attention, norm = block.attn, block.norm1
    head_shape = (attention.num_heads, -1)
    query_weight, key_weight, value_weight = attention.qkv.weight.chunk(3)
    query_bias, _, value_bias = attention.qkv.bias.chunk(3)  # Softmax is invariant to the keys' bias.
    # The norm's affine map is also applied after pooling, so that no (B, N, width) tensor needs a gradient.
    normalized = F.layer_norm(tokens, tokens.shape[2:], eps=norm.eps)

    queries = F.linear(normalized[:, 0] * norm.weight + norm.bias, query_weight, query_bias) * attention.scale
    queries = torch.einsum("bhe,hed->bhd", queries.unflatten(1, head_shape), key_weight.unflatten(0, head_shape))
    logits = (queries * norm.weight) @ normalized.mT + token_sizes.log()[:, None]
    pooled = logits.softmax(2) @ normalized * norm.weight + norm.bias
    values = torch.einsum("bhd,hed->bhe", pooled, value_weight.unflatten(0, head_shape)).flatten(1) + value_bias

    class_token = tokens[:, 0] + block.ls1(attention.proj(values))
    return class_token + block.ls2(block.mlp(block.norm2(class_token)))


class AttentionTune(Tune):
    """Trains the first tower's last block, except for its MLP, and its final norm and projection.

    ``Batch.images`` holds rows of ``Activations``. The loss is L_smoothing alone, so it uses no class labels.
    """

    def __init__(self, backbone: Backbone, config: MethodConfig) -> None:
        super().__init__(backbone, config)
        network = get_tuned_network(backbone)
        block = network.blocks[-1]
        backbone.requires_grad_(False)
        for module in (block.norm1, block.attn, block.norm2, network.norm, network.head):
            module.requires_grad_(True)

    def forward(self, batch: Batch) -> tuple[Tensor, StepMetrics]:
        network = get_tuned_network(self.backbone)
        activations = Activations.from_rows(batch.images, self.backbone.feature_dim, network.embed_dim)
        class_token = compute_class_token(network.blocks[-1], activations.tokens, activations.token_sizes)
        local_features = activations.join_features(self.backbone, network.head(network.norm(class_token)))
        embeddings = self.compute_embeddings(self.shard.all_gather_rows(local_features))
        loss = self.compute_smoothing_loss(batch, embeddings)
        return loss, {"loss_surroundings": loss}
