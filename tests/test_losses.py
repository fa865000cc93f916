import pytest
import torch
from scipy import stats

from privkernels.losses import dist_loss, dkd_loss, kd_loss, ofa_loss

LOSSES = {
    "kd": lambda s, t, y: kd_loss(s, t),
    "dkd": dkd_loss,
    "dist": lambda s, t, y: dist_loss(s, t),
    "ofa": lambda s, t, y: ofa_loss(s, t, y, exponent=1.5),
}


def by_definition(name, student, teacher, labels):
    heat = 4 if "kd" in name else 1
    q, p = ((z.double() / heat).softmax(1).numpy() for z in (student, teacher))
    if name == "dist":
        pairs = (zip(q, p, strict=True), zip(q.T, p.T, strict=True))
        return sum(1 - stats.tmean([stats.pearsonr(a, b)[0] for a, b in way]) for way in pairs)
    total = 0
    for own, other, y in zip(q, p, labels.tolist(), strict=True):
        rest = [c for c in range(len(own)) if c != y]
        if name == "kd":
            total += stats.entropy(other, own)
        elif name == "dkd":
            total += stats.entropy([other[y], 1 - other[y]], [own[y], 1 - own[y]])
            total += 8 * stats.entropy(other[rest], own[rest])
        else:
            weights = [(v + (c == y)) ** 1.5 - (c == y) for c, v in enumerate(other)]
            total -= (torch.tensor(weights) * torch.tensor(own).log()).sum().item()
    return heat**2 * total / len(q)


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients(name, classes):
    student, teacher = (2 * torch.randn(9, classes, dtype=torch.float64) for _ in range(2))
    labels = torch.randint(classes, (9,))
    expected = by_definition(name, student, teacher, labels)
    assert LOSSES[name](student.float(), teacher.float(), labels).item() == pytest.approx(
        expected, rel=1e-4
    )
    assert torch.autograd.gradcheck(
        lambda s: LOSSES[name](s, teacher, labels), student.requires_grad_()
    )
    assert not LOSSES[name](student.detach(), teacher.requires_grad_(), labels).requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("scale", [0, 1e4])
@pytest.mark.parametrize(("batch", "classes"), [(1, 2), (6, 2), (6, 5)])
@pytest.mark.parametrize("name", LOSSES)
def test_extreme_logits(name, batch, classes, scale, dtype):
    student, teacher = ((scale * torch.randn(batch, classes)).to(dtype) for _ in range(2))
    teacher[0, 1:] = -torch.inf
    for label in (0, 1):
        loss = LOSSES[name](student.requires_grad_(), teacher, torch.full((batch,), label))
        assert loss.isfinite()
        assert torch.autograd.grad(loss, student)[0].isfinite().all()


def test_mistakes():
    with pytest.raises(ValueError, match="one shape"):
        kd_loss(torch.ones(2, 3), torch.ones(2, 4))
    with pytest.raises(ValueError, match="temperature"):
        kd_loss(torch.ones(2, 3), torch.ones(2, 3), 0)
    with pytest.raises(ValueError, match="labels"):
        dkd_loss(torch.ones(2, 3), torch.ones(2, 3), torch.ones(2))
