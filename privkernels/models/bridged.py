"""A captioner from a public image encoder and a public language model, both of them frozen."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from . import cache
from .probe import Probe, Whitening

PROMPT = "Photo caption:"
# Noise is the same on every weight, so a part's gain sets both its step and its share of the clip
# norm. At a gain of 1, the prompt's gradient is a tenth as long as either map's.
PROMPT_GAIN = 8
# At a gain of 1, the bridge's learning rate makes the adapters diverge. On Flickr8k, 1/8 and 1/32
# both gave a higher validation loss than this.
ADAPTER_GAIN = 1 / 16


class BridgedCaptioner(nn.Module):
    """The bridge is a learnt prompt and two linear maps of the image's features. One is added to
    every token's embedding. The other is added to the last hidden state, where it raises the odds
    of the words that go with the image, which takes far fewer private steps to learn.

    Its state is the bridge and any adapters, with a digest of the public weights.
    """

    mean: Tensor
    whitening: Tensor
    start: Tensor
    public: Tensor

    def __init__(self, encoder: Probe, language: Any, prompt: list[int]) -> None:
        super().__init__()
        self.language = language
        takes = inspect.signature(getattr(language, "get_base_model", lambda: language)().forward)
        self._past = "cache" if "cache" in takes.parameters else "past_key_values"  # its old name
        words, head = (
            layer.weight.detach()
            for layer in (language.get_input_embeddings(), language.get_output_embeddings())
        )
        self._input_unit = words.var(0).mean().sqrt().item()
        self._output_unit = head.var(0).sum().rsqrt().item()  # moves a logit by about one
        self.prompt = nn.Parameter(torch.zeros(len(prompt), words.shape[1]))
        self.to_input = nn.Linear(encoder.width, words.shape[1])
        self.to_output = nn.Linear(encoder.width, head.shape[1])
        for parameter in (*self.to_input.parameters(), *self.to_output.parameters()):
            nn.init.zeros_(parameter)
        for layer in language.modules():
            if hasattr(layer, "lora_A"):
                layer.scale_layer(ADAPTER_GAIN**2)
                layer.lora_A.default.weight.data /= ADAPTER_GAIN
        frozen = [p for p in language.parameters() if not p.requires_grad]
        digest = bytearray.fromhex(cache.digest([*encoder.tensors(), *frozen]))
        self.register_buffer("public", torch.tensor(digest, dtype=torch.uint8))
        start = language.get_input_embeddings()(torch.tensor(prompt)).detach()
        self.register_buffer("start", start, persistent=False)
        self.register_buffer("mean", torch.zeros(encoder.width))
        self.register_buffer("whitening", torch.eye(encoder.width))
        self.register_state_dict_post_hook(_without_public)
        self.register_load_state_dict_pre_hook(_with_public)

    def narrow_frozen(self) -> None:
        """Stores the frozen matrices in bfloat16, which autocast would otherwise cast in every
        call."""
        for parameter in self.language.parameters():
            if parameter.ndim > 1 and not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()

    def whiten(self, whitening: Whitening) -> None:
        self.mean.copy_(whitening.mean)
        self.whitening.copy_(whitening.matrix)

    def _run(self, features: Tensor, ids: Tensor, past: Any = None, **options: Any) -> Any:
        """`ids` follow the prompt, or else the tokens that `past` holds."""
        with torch.autocast(features.device.type, enabled=False):
            seen = (features - self.mean) @ self.whitening
        tokens, skipped = self.language.get_input_embeddings()(ids).to(seen.dtype), 0
        if past is None:
            prompt = self.start + self.prompt * (PROMPT_GAIN * self._input_unit)
            tokens = torch.cat([prompt.expand(len(ids), -1, -1), tokens], 1)
            skipped = len(prompt) - 1
        tokens = tokens + self.to_input(seen)[:, None] * self._input_unit
        shift = self.to_output(seen)[:, None] * self._output_unit
        head = self.language.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][:, skipped:] + shift):
            return self.language(inputs_embeds=tokens, **{self._past: past}, **options)

    def forward(self, features: Tensor, ids: Tensor | None = None, *, memory: bool = False) -> Any:
        """As `Captioner.forward`. The prompt replaces the first of `ids`."""
        return features if ids is None else self._run(features, ids[:, 1:], use_cache=False).logits

    def next_logits(self, features: Tensor, ids: Tensor, past: Any) -> tuple[Tensor, Any]:
        new = ids[:, 1:] if past is None else ids[:, -1:]
        found = self._run(features, new, past, use_cache=True)
        return found.logits[:, -1], found[self._past]


def _frozen(model: BridgedCaptioner) -> dict[str, Tensor]:
    trained = {name for name, p in model.language.named_parameters() if p.requires_grad}
    weights = model.language.state_dict()
    return {f"language.{name}": value for name, value in weights.items() if name not in trained}


def _without_public(model: BridgedCaptioner, state: dict[str, Tensor], *_: Any) -> None:
    for name in _frozen(model):
        del state[name]


def _with_public(model: BridgedCaptioner, state: dict[str, Tensor], *_: Any) -> None:
    if "public" in state and not torch.equal(state["public"].cpu(), model.public.cpu()):
        raise RuntimeError(
            "the encoder or the language model has changed since it was trained: use the same "
            "pretrained weights as the run did"
        )
    state |= _frozen(model)
