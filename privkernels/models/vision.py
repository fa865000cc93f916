"""The captioner and the two masked autoencoders. The encoder's weights have timm's names."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.transfer import sent

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
MASKED = 0.75


@dataclass(frozen=True)
class Stack:
    depth: int
    width: int
    heads: int


@dataclass(frozen=True)
class Size:
    side: int
    patch: int
    encoder: Stack
    decoder: Stack
    vip_decoder: Stack = Stack(4, 512, 16)

    @property
    def grid(self) -> int:
        return self.side // self.patch


SIZES = {
    "micro": Size(32, 8, Stack(2, 64, 2), Stack(2, 64, 2), Stack(1, 64, 2)),
    "mini": Size(64, 8, Stack(4, 128, 4), Stack(3, 128, 4), Stack(2, 128, 4)),
    "tiny": Size(224, 16, Stack(12, 384, 6), Stack(6, 384, 6)),
    "small": Size(224, 16, Stack(12, 576, 12), Stack(6, 576, 12)),
    "base": Size(224, 16, Stack(12, 768, 12), Stack(6, 768, 12)),
    "large": Size(224, 16, Stack(24, 1024, 16), Stack(6, 768, 12)),
}


def normalised(pixels: Tensor) -> Tensor:
    """Applies ImageNet's mean and deviation to pixels [B, 3, H, W] from 0 to 255."""
    mean, std = sent(torch.tensor([MEAN, STD], device="cpu"), pixels.device)[..., None, None]
    return (pixels / 255 - mean) / std


def line_table(count: int, width: int) -> Tensor:
    angles = torch.arange(count)[:, None] * 10_000 ** -(torch.arange(width // 2) / (width // 2))
    return torch.cat([angles.sin(), angles.cos()], 1)


def _grid_table(grid: int, width: int) -> Tensor:
    """[1, 1 + grid², width], with zeros for the class token."""
    line = line_table(grid, width // 2)
    table = torch.cat([line.repeat(grid, 1), line.repeat_interleave(grid, 0)], 1)
    return F.pad(table, (0, 0, 1, 0))[None]


def _linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, 1e-6)


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int, *, causal: bool = False) -> Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def _rows(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.gather(1, places[..., None].expand(-1, -1, tokens.shape[2]))


class _SelfAttention(nn.Module):
    def __init__(self, stack: Stack, *, bias: bool, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = stack.heads, causal
        self.qkv = _linear(stack.width, 3 * stack.width, bias=False)
        self.proj = _linear(stack.width, stack.width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(_attend(*self.qkv(x).chunk(3, 2), heads=self.heads, causal=self.causal))  # type: ignore[misc]


class _Mlp(nn.Module):
    def __init__(self, width: int, *, bias: bool) -> None:
        super().__init__()
        self.fc1 = _linear(width, 4 * width, bias=bias)
        self.fc2 = _linear(4 * width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class _Block(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.norm1, self.attn = _norm(stack.width), _SelfAttention(stack, bias=True)
        self.norm2, self.mlp = _norm(stack.width), _Mlp(stack.width, bias=True)
        # Never trained, and zero unless public weights bring one.
        del self.attn.qkv.bias
        self.attn.qkv.register_buffer("bias", torch.zeros(3 * stack.width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    cls_token: Tensor
    pos_embed: Tensor

    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.encoder.width
        patches = nn.Conv2d(3, width, size.patch, size.patch)
        nn.init.xavier_uniform_(patches.weight.view(width, -1))
        self.patch_embed = nn.ModuleDict({"proj": patches})
        self.register_buffer("cls_token", 0.02 * torch.randn(1, 1, width))
        self.register_buffer("pos_embed", _grid_table(size.grid, width))
        self.blocks = nn.Sequential(*(_Block(size.encoder) for _ in range(size.encoder.depth)))
        self.norm = _norm(width)

    def embed(self, images: Tensor) -> Tensor:
        patches = self.patch_embed["proj"](images).flatten(2).mT
        return torch.cat([self.cls_token.expand(len(images), -1, -1), patches], 1) + self.pos_embed

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """`kept` lists the tokens that it may see, where 0 is the class token."""
        tokens = self.embed(images)
        return self.norm(self.blocks(tokens if kept is None else _rows(tokens, kept)))


class _DecoderLayer(nn.Module):
    """Post-norm, and without biases."""

    def __init__(self, stack: Stack, causal: bool) -> None:
        super().__init__()
        width = stack.width
        self.attn = _SelfAttention(stack, bias=False, causal=causal)
        self.query, self.mix = _linear(width, width, bias=False), _linear(width, width, bias=False)
        self.key_value = _linear(width, 2 * width, bias=False)
        self.mlp = _Mlp(width, bias=False)
        self.norm1, self.norm2, self.norm3 = _norm(width), _norm(width), _norm(width)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        x = self.norm1(x + self.attn(x))
        keys, values = self.key_value(memory).chunk(2, 2)
        x = self.norm2(x + self.mix(_attend(self.query(x), keys, values, self.attn.heads)))
        return self.norm3(x + self.mlp(x))


class _Bridged(nn.Module):
    """An encoder, and the map from its tokens to a decoder's width."""

    image_table: Tensor

    def __init__(self, size: Size, width: int) -> None:
        super().__init__()
        self.size, self.encoder = size, Encoder(size)
        self.bridge, self.norm = _linear(size.encoder.width, width), _norm(width)
        self.register_buffer(
            "image_table", _grid_table(size.grid, width) + 0.02 * torch.randn(width)
        )

    def memory(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        table = self.image_table if kept is None else self.image_table[0, kept]
        return self.bridge(self.encoder(images, kept)) + table


class _CrossAttending(_Bridged):
    def __init__(self, size: Size, *, causal: bool) -> None:
        super().__init__(size, size.decoder.width)
        layers = (_DecoderLayer(size.decoder, causal) for _ in range(size.decoder.depth))
        self.decoder = nn.ModuleList(layers)

    def decode(self, x: Tensor, memory: Tensor) -> Tensor:
        for layer in self.decoder:
            x = layer(x, memory)
        return self.norm(x)


def quietened(weights: dict[str, Tensor], divisor: int = 16) -> dict[str, Tensor]:
    """Scales down the output layers of the decoder's residual branches. Otherwise a post-norm
    decoder, above all one that was pre-trained on pixels, drowns its input and only learns the
    tokens' frequencies (on Flickr8k, a loss of 2.9 with a divisor of 4, against 2.2 with 16)."""
    ends = ("proj.weight", "mix.weight", "fc2.weight")
    return {
        k: v / divisor if k.startswith("decoder.") and k.endswith(ends) else v
        for k, v in weights.items()
    }


class Captioner(_CrossAttending):
    text_table: Tensor

    def __init__(self, size: Size, vocabulary: int, tokens: int) -> None:
        super().__init__(size, causal=True)
        width = size.decoder.width
        self.words, self.head = nn.Embedding(vocabulary, width), _linear(width, vocabulary)
        self.register_buffer("text_table", line_table(tokens, width) + 0.02 * torch.randn(width))
        self.load_state_dict(quietened(self.state_dict(), 4))

    def forward(self, images: Tensor, ids: Tensor | None = None, *, memory: bool = False) -> Tensor:
        """The next token's logits at each place. Without `ids`, the images' tokens, which can be
        given back as `memory` to save encoding them again."""
        seen = images if memory else self.memory(images)
        if ids is None:
            return seen
        return self.head(self.decode(self.words(ids) + self.text_table[: ids.shape[1]], seen))


def split_order(order: Tensor) -> tuple[Tensor, Tensor]:
    """A permutation of the patches -> the tokens that are kept, and the patches that are masked."""
    kept = order.shape[1] - math.floor(MASKED * order.shape[1])
    return F.pad(order[:, :kept] + 1, (1, 0)), order[:, kept:]


def masked_pixels(images: Tensor, order: Tensor, patch: int) -> Tensor:
    return _rows(F.unfold(images, patch, stride=patch).mT, split_order(order)[1])


class CrossAutoencoder(_CrossAttending):
    """A masked autoencoder with the captioner's layers, without causality. A masked patch's query
    is its position."""

    def __init__(self, size: Size) -> None:
        super().__init__(size, causal=False)
        self.pixels = _linear(size.decoder.width, 3 * size.patch**2)

    def forward(self, images: Tensor, order: Tensor) -> Tensor:
        kept, masked = split_order(order)
        return self.pixels(self.decode(self.image_table[0, masked + 1], self.memory(images, kept)))


class MaskedAutoencoder(_Bridged):
    """ViP's: the decoder attends over the kept tokens and the masked ones together."""

    def __init__(self, size: Size) -> None:
        stack = size.vip_decoder
        super().__init__(size, stack.width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(stack.width))
        self.blocks = nn.Sequential(*(_Block(stack) for _ in range(stack.depth)))
        self.pixels = _linear(stack.width, 3 * size.patch**2)

    def forward(self, images: Tensor, order: Tensor) -> Tensor:
        kept, masked = split_order(order)
        queries = self.mask_token + self.image_table[0, masked + 1]
        tokens = self.blocks(torch.cat([self.memory(images, kept), queries], 1))
        return self.pixels(self.norm(tokens[:, kept.shape[1] :]))


def caption_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each caption's own mean, over the targets that are not negative. [B]"""
    flat = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(flat, targets.flatten(), ignore_index=-1, reduction="none")
    return losses.view_as(targets).sum(1) / (targets >= 0).sum(1).clamp(min=1)
