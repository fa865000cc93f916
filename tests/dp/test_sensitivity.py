"""The property that the guarantee rests on, over randomly composed models."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import Net, private, step, wavy
from torch import nn, randn

D = 6
BLOCKS = [
    lambda: nn.Linear(D, D),
    lambda: nn.LayerNorm(D),
    lambda: nn.Sequential(nn.Linear(D, D), nn.ReLU(inplace=True), nn.Identity(), nn.Linear(D, D)),
    lambda: nn.PReLU(),
    lambda: nn.TransformerEncoderLayer(D, 2, 8, dropout=0.0, batch_first=True),
    lambda: Net(lambda m, x: m.r(x)[0], r=nn.GRU(D, D, batch_first=True)),
    lambda: Net(
        lambda m, x: m.n(m.c(x.mT)).mT,
        c=nn.Conv1d(D, D, 3, padding=1, groups=2),
        n=nn.GroupNorm(1, D),
    ),
    lambda: Net(
        lambda m, x: x * m.s.tanh() + m.e(torch.arange(x.shape[1], device=x.device)),
        s=randn(D),
        e=nn.Embedding(20, D),
    ),
    lambda: Net(lambda m, x: torch.cat([m.t.expand(len(x), 1, D), x], 1), t=randn(D)),
    lambda: Net(
        lambda m, x: (x.transpose(0, 1).flatten(0, 1) @ m.w.T).view(-1, len(x), D).transpose(0, 1),
        w=randn(D, D),
    ),
]


@given(
    picks=st.lists(st.integers(0, len(BLOCKS) - 1), min_size=1, max_size=5),
    size=st.integers(1, 6),
    tokens=st.integers(1, 6),
    scale=st.sampled_from([1, 1e4, torch.nan]),
    place=st.integers(0, 6),
)
def test_one_more_example_moves_the_sum_by_at_most_the_bound(picks, size, tokens, scale, place):
    torch.manual_seed(0)
    blocks = {pick: BLOCKS[pick]() for pick in picks}  # a repeated pick shares its weights
    model = nn.Sequential(*[blocks[pick] for pick in picks]).double()
    optimizer, x = private(model, 1e-3), randn(size, tokens, D).double()
    larger = torch.cat([x[:place], scale * randn(1, tokens, D), x[place:]])
    without = step(model, optimizer, wavy, (x,))
    assert (step(model, optimizer, wavy, (larger,)) - without).norm() <= 1e-3 * (1 + 1e-9)
