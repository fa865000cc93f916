"""Every op under torch.compile and torch.func."""

import numpy as np
import pytest
import torch
from torch.func import grad, vmap

from privkernels import NoiseStream, ops

LABELS, OTHER = torch.arange(8) % 3, torch.randn(8, 3, dtype=torch.float64)
OFFSETS = torch.tensor([0, 3, 8])

# Each takes [8, 3] and a number.
DIFFERENTIABLE = {
    "cka": lambda z, c: ops.cka_matrix({"z": z}, [OTHER, z * z], kernel="rbf", bandwidth=c).sum(),
    "cmi": lambda z, c: ops.power_cmi(z, LABELS, [0.5, 1.0], omega=c),
    "gaussian": lambda z, c: ops.club_gaussian(z * c, OTHER),
    "categorical": lambda z, c: ops.club_categorical(z * c, LABELS),
    "head": lambda z, c: ops.linear_cross_entropy(z, z[:5], LABELS, logit_scale=c, softcap=c).sum(),
}


def without_gradient(z, c, stream):
    tree = {"a": z, "b": (z[:, 0],)}
    first = {"b": (z[0, 0],), "a": z[0]}
    (streaming := ops.MinibatchCKA()).update(tree)
    return [
        streaming.compute(),
        ops.add_noise_({"a": z.clone()}, c, stream=stream),
        ops.clip_and_noise(tree, c, c, stream=stream),
        ops.clip_and_noise(tree, {"b": (c,), "a": 2.0}, c, stream=stream),
        ops.clip_and_sum(tree, c),
        ops.clip_and_sum(tree, [c, 2.0]),
        ops.ghost_sq_norm(z[None], z[None]),
        ops.ghost_sq_norm(z, z, OFFSETS),
        ops.pairwise_sqdist(z, z),
        ops.plausibility_log_ratios(z[0], z[1], z, c),
        ops.plausible_count(first, first, tree, c, c, counting="bins", offset=c / 4),
    ]


def sample(*batch):
    return torch.randn(*batch, 8, 3, dtype=torch.float64)


def autograd(loss, z, c):
    return torch.autograd.grad(loss(z := z.clone().requires_grad_(), c), z)[0]


@pytest.mark.parametrize(("kind", "compiler"), [(float, "aot_eager"), (np.float64, "eager")])
def test_one_graph_serves_every_number(kind, compiler):
    """NumPy's numbers are traced as 0-d tensors."""

    def everything(z, c, stream):
        total = sum(loss(z, c) for loss in DIFFERENTIABLE.values())
        return total, without_gradient(z.detach(), c, stream)

    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend=compiler)
    z, stream, twin = sample().requires_grad_(), NoiseStream(0), NoiseStream(0)
    for step, c in enumerate([0.3, 0.7, 1.1, 1.9]):
        # torch takes a Python number for a constant until it first changes.
        with torch.compiler.set_stance(
            "fail_on_recompile" if step > (kind is float) else "default"
        ):
            got = compiled(z, kind(c), stream)
        expected = everything(z, c, twin)
        torch.testing.assert_close(got, expected, rtol=1e-12, atol=0)
        torch.testing.assert_close(*(torch.autograd.grad(each[0], z) for each in (got, expected)))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_grad_and_vmap_agree_with_autograd(name):
    loss, zs = DIFFERENTIABLE[name], sample(2)
    expected = torch.stack([autograd(loss, z, 1.5) for z in zs])
    torch.testing.assert_close(grad(loss)(zs[0], 1.5), expected[0])
    torch.testing.assert_close(torch.func.jacrev(loss)(zs[0], 1.5), expected[0])
    torch.testing.assert_close(vmap(grad(loss), (0, None))(zs, 1.5), expected)
    torch.testing.assert_close(grad(lambda zs: vmap(loss, (0, None))(zs, 1.5).sum())(zs), expected)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(lambda z: grad(lambda z: loss(z, 1.5).square())(z).sum())(zs[0])


def test_ops_without_a_gradient_run_under_grad():
    def loss(z):
        return z.sum(), without_gradient(z.detach(), 0.5, NoiseStream(0))

    z = sample()
    torch.testing.assert_close(grad(loss, has_aux=True)(z)[1], loss(z)[1])
    with pytest.raises(RuntimeError, match="no gradient"):
        grad(lambda z: ops.clip_and_sum([z], 1.0)[0][0].sum())(z)


def test_a_whole_step_compiles():
    def step(weight, hidden, stream):
        def loss(weight, rows):
            return ops.linear_cross_entropy(rows, weight, LABELS).sum()

        return ops.clip_and_noise(vmap(grad(loss), (None, 0))(weight, hidden), 1, 1, stream=stream)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    arguments = sample(), sample(2)
    torch.testing.assert_close(
        compiled(*arguments, NoiseStream(0)), step(*arguments, NoiseStream(0))
    )


@pytest.mark.parametrize(
    "draw", [lambda z: ops.clip_and_noise(z, 1, 1), lambda z: z + ops.add_noise_(torch.zeros(3), 1)]
)
def test_vmap_cannot_repeat_noise(draw):
    with pytest.raises(RuntimeError, match="repeat"):
        vmap(draw, randomness="different")(sample(2))
