"""timm's vision transformer at any image size, in a form that exports to one graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .pretrained import create_timm_model


class PatchTokens(nn.Module):
    """Normalized images [B, 3, H, W] to the normed patch tokens [B, h * w, D] of each of `blocks`, in fp32."""

    def __init__(self, timm_name: str, blocks: Sequence[int], *, fused_attention: bool = True):
        super().__init__()
        vit: Any = create_timm_model(timm_name, weight_init="skip")
        self.channels: int = vit.embed_dim
        self.output_indices = list(blocks)
        self.embed, self.blocks, self.norm = vit.patch_embed.proj, vit.blocks[: max(blocks) + 1], vit.norm
        prefix = torch.cat([token for token in (vit.cls_token, vit.reg_token) if token is not None], 1)
        extra, positions = vit.pos_embed.tensor_split([-vit.patch_embed.num_patches], 1)
        self.prefix = nn.Parameter(prefix if vit.no_embed_class else prefix + extra)
        self.positions = nn.Parameter(positions.reshape(*vit.patch_embed.grid_size, -1))
        for block in self.blocks:
            block.attn.fused_attn = fused_attention
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        patches = self.embed(images.to(self.prefix.dtype))
        batch, _, height, width = patches.shape
        rows, columns = (
            _compute_resampling_weights(old_size, new_size, images)
            for old_size, new_size in zip(self.positions.shape, (height, width), strict=False)
        )
        positions = columns @ (rows @ self.positions.float().flatten(1)).reshape(-1, *self.positions.shape[1:])
        tokens = patches.flatten(2).transpose(1, 2) + positions.flatten(0, 1).to(patches.dtype)
        tokens, outputs = torch.cat([self.prefix.expand(batch, -1, -1), tokens], 1), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.output_indices:
                outputs.append(self.norm(tokens[:, self.prefix.shape[1] :]).float())
        return tuple(outputs)


def _compute_resampling_weights(old_size: int, new_size: int, like: Tensor) -> Tensor:
    """Weights [new_size, old_size] of antialiased bicubic resizing, which timm uses and ONNX export lacks."""
    old_centers, new_centers = (torch.arange(n, device=like.device).float() + 0.5 for n in (old_size, new_size))
    step = (old_centers[-1] + 0.5) / (new_centers[-1] + 0.5)
    x = (old_centers - step * new_centers[:, None]).abs() / step.clamp(min=1)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2).square() * (x < 2))
    return weights / weights.sum(1, keepdim=True)
