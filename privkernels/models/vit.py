"""A vision transformer, and the block that it is made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .classifier import Shape


class Block(nn.Module):
    def __init__(self, width: int, *, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = max(1, width // 64), causal
        self.norm = nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ViT(nn.Module):
    """Cuts an image into about 8 x 8 patches, and classifies their mean."""

    def __init__(self, shape: Shape, classes: int, width: int = 192, depth: int = 6) -> None:
        super().__init__()
        patch = max(1, min(shape[1:]) // 8, min(2, *shape[1:]))
        self.patches = nn.Conv2d(shape[0], width, patch, stride=patch)
        tokens = (shape[1] // patch) * (shape[2] // patch)
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.Sequential(*[Block(width) for _ in range(depth)], nn.LayerNorm(width))
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).mT.contiguous() + self.positions
        return self.head(self.blocks(tokens).mean(1))
