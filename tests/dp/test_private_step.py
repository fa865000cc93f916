"""PrivateStep, against one record at a time in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import clipped, make_private, mlp, padded, pooling, record_gradients, table, texts
from oracle import flat, relative_error
from torch.nn.utils.rnn import pad_sequence

import privkernels as pk


def each(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def through_numpy(model, x, y):
    rows = x.numpy()
    return each(model, torch.from_numpy(rows / np.abs(rows).max(1, keepdims=True)), y)


def tokenised(model, words, y):
    ids = pad_sequence([torch.tensor([*map(int, word)]) for word in words], True)
    return each(model, ids, torch.as_tensor(y))


def words():
    return [("12345678"[i % 3 : 4 + i % 5], i % 3) for i in range(24)]


def trimmed(model, x, y):
    return each(model, x[:, : int((x > 0).sum(1).max())], y)


def unmasked():
    return pooling(lambda values, mask: values.mean(1))


SOUND = {
    "plain": (each, mlp, table, None),
    "NumPy": (through_numpy, mlp, table, None),
    "padded": (trimmed, pooling, texts, padded),
    "tokenised": (tokenised, pooling, words, None),
    "no tensors": (tokenised, pooling, words, lambda records: [*zip(*records, strict=True)]),
    "a penalty": (lambda m, x, y: each(m, x, y) + m[0].weight.square().sum(), mlp, table, None),
}


def run(made, losses, most=None):
    model, optimizer, loader = made
    step = pk.PrivateStep(optimizer, lambda batch: losses(model, *batch), most)
    means = [step(batch) for batch in loader]
    return flat(p.grad for p in model.parameters()) * optimizer.expected_batch_size, means


@pytest.mark.parametrize("most", [None, 7])
@pytest.mark.parametrize("name", SOUND)
def test_a_step_is_exact_and_charged(name, most):
    losses, build, data, collate = SOUND[name]
    model, records, engine = build(), data(), pk.PrivacyEngine()
    gradients = record_gradients(model, lambda *given: losses(*given).mean(), records, collate)
    bound = gradients.norm(dim=1).median().item()
    made = make_private(model, records, None, collate, engine, max_grad_norm=bound)
    total, (mean,) = run(made, losses, most)
    assert relative_error(total, clipped(gradients, bound)) < 2e-5
    with torch.no_grad():
        expected = losses(model, *(collate or torch.utils.data.default_collate)(records)).mean()
    assert mean.item() == pytest.approx(expected.item())
    assert (engine.accountant.history, engine.accountant.caveats) == ([(0, 1, 1)], set())


@pytest.mark.parametrize("most", [None, 2])
@pytest.mark.parametrize("name", SOUND)
def test_small_and_empty_draws(name, most):
    losses, build, data, collate = SOUND[name]
    engine = pk.PrivacyEngine()
    run(make_private(build(), data(), 2, collate, engine, noise_multiplier=1), losses, most)
    assert engine.accountant.history == [(1, 1 / 12, 12)]


def test_a_persons_rows_stay_together():
    model, records = mlp(), table()
    rows = record_gradients(model, lambda *given: each(*given).mean(), records)
    made = make_private(model, records, 8, units=np.arange(24) // 3, rows_per_unit=3)
    assert relative_error(run(made, each, 3)[0], clipped(rows.view(8, 3, -1).mean(1), 1)) < 2e-5


@pytest.mark.parametrize("route", ["accelerate", "views", "fixed size", "pieces"])
def test_with_the_engines_other_options(route):
    model, records = mlp(), table()
    expected = clipped(record_gradients(model, lambda *given: each(*given).mean(), records), 1)
    options = {"views": {"augmentation_multiplicity": 2}, "fixed size": {"poisson_sampling": False}}
    model, optimizer, loader = made = make_private(model, records, **options.get(route, {}))
    if route == "accelerate":
        made = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(*made)
        made[1].expected_batch_size = 24  # for the helper
    if route == "pieces":
        parts = {"data_loader": loader, "max_physical_batch_size": 10, "optimizer": optimizer}
        made = model, optimizer, pk.BatchMemoryManager(**parts).__enter__()
    assert relative_error(run(made, each, 4)[0], expected) < 2e-5


def remembering():
    centre = [0]

    def losses(model, x, y):
        centre[0] = 0.5 * centre[0] + 0.5 * x.numpy().mean(0)
        return each(model, x - torch.from_numpy(centre[0]), y)

    return losses


UNSOUND = {
    "a number": (lambda m, x, y: each(m, x / float(x.max()), y), mlp, table),
    "NumPy": (lambda m, x, y: each(m, torch.tensor(x.numpy() - x.numpy().mean(0)), y), mlp, table),
    "the batch's size": (lambda m, x, y: each(m, x, y) / len(x) ** 0.5, mlp, table),
    "padding": (tokenised, unmasked, words),
    "a memory": (remembering(), mlp, table),
    "a public seed": (
        lambda m, x, y: each(m, x + torch.randn(x.shape, generator=torch.Generator()), y),
        mlp,
        table,
    ),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_mixing_by_any_python_is_refused(name):
    losses, build, data = UNSOUND[name]
    engine = pk.PrivacyEngine()
    made = make_private(build(), data(), engine=engine)
    with pytest.raises(pk.PrivacyError, match="per-example"):
        run(made, losses)
    with pytest.raises(pk.PrivacyError):
        made[1].step()
    assert not len(engine.accountant)


def test_a_generator_that_the_function_holds_is_secret():
    def noised():
        torch.manual_seed(0)
        own = np.random.default_rng(0)
        model, optimizer, loader = make_private(mlp(), table())

        def losses(batch):
            noise = torch.from_numpy(own.normal(size=batch[0].shape)).float()
            return each(model, batch[0] + noise, batch[1])

        return pk.PrivateStep(optimizer, losses)(next(iter(loader))).item()

    assert noised() != noised()


def test_what_the_step_cannot_take():
    model, optimizer, loader = make_private(mlp(), table())
    step, (x, y) = pk.PrivateStep(optimizer, lambda batch: each(model, *batch)), next(iter(loader))
    for batch in ((x - x.mean(0), y), torch.utils.data.default_collate(table())):
        with pytest.raises(pk.PrivacyError, match="as the private data loader gave it"):
            step(batch)
    with pytest.raises(ValueError, match="one loss for each"):
        pk.PrivateStep(optimizer, lambda batch: each(model, *batch).mean())((x, y))
    with pytest.raises(TypeError, match="make_private returned"):
        pk.PrivateStep(optimizer.original_optimizer, each)
    with pytest.raises(ValueError, match="micro_batch_size"):
        pk.PrivateStep(optimizer, each, 0)
    loss = step((x.to("cpu", copy=True), y))
    with pytest.raises(pk.PrivacyError, match="learning rate"):
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step(loss.item())
    with pytest.warns(UserWarning, match="without amplification"):
        step((x, y))
