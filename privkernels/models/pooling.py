"""Mean pooling, written into a BERT-like classifier's own weights so that transformers loads it.

Frozen, the first token says much less than the mean of all: a head on MiniLM gets 78% of SST-2 from
its pooler, and 83% from the mean before its last block. So that block is made to take the mean.
"""

from typing import Any

import torch
from torch import nn

# Each has query, key, value, output and feed-forward layers in that order, and normalises after
# them. The number is the bias that keeps its pooler's activation nearly linear.
KINDS = {
    "bert": 0.0,
    "roberta": 0.0,
    "xlm-roberta": 0.0,
    "camembert": 0.0,
    "mpnet": 0.0,
    "distilbert": 0.25,
}


@torch.no_grad()
def pool_by_mean(module: Any) -> None:
    """Rewrites the last block to average the tokens, and zeroes the head. A model that is not in
    KINDS stays as it is."""
    config = module.config
    if config.model_type not in KINDS or getattr(config, "is_decoder", False):
        return
    parts = list(module.base_model.modules())
    parts += [part for part in module.modules() if part not in parts]
    block = next(part for part in parts if isinstance(part, nn.ModuleList))[-1]
    query, _, value, output, _, down = (m for m in block.modules() if isinstance(m, nn.Linear))
    later = [m for m in parts[parts.index(down) + 1 :] if isinstance(m, nn.Linear)]
    # With no query every token gets the same attention, and the mean swamps the residual.
    for layer, gain in ((query, 0), (value, 1), (output, 1000), (down, 0)):
        nn.init.eye_(layer.weight).mul_(gain)
        layer.bias.zero_()
    for norm in (m for m in block.modules() if isinstance(m, nn.LayerNorm)):
        norm.reset_parameters()
    for pooler in later[:-1]:
        nn.init.eye_(pooler.weight).mul_(0.25)
        pooler.bias.fill_(KINDS[config.model_type])
    for parameter in later[-1].parameters():
        parameter.zero_()
