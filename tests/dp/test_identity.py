"""A batch knows its draw wherever the loop takes it, and is otherwise a plain tensor."""

import copy
import gc
import io
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import STRICT, Case, classify, epoch, make_private, mlp, table
from oracle import flat, relative_error
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import privkernels as pk

pytestmark = STRICT


def standardised(model, x, y):
    return classify(model, x - x.mean(0), y)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("accelerated", [False, True])
def test_identity_survives_workers_devices_and_accelerate(workers, accelerated):
    engine, options = pk.PrivacyEngine(), {"num_workers": workers}
    made = make_private(mlp(), table(48), 16, engine=engine, loader=options, noise_multiplier=1)
    if accelerated:
        made = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(*made)
        made[1].expected_batch_size = 16  # for the helper
    moved = ([t.to("cpu", copy=True) for t in batch] for batch in made[2])
    epoch(*made[:2], moved)
    assert engine.accountant.history == [(1, 1 / 3, 3)]
    assert not engine.accountant.caveats
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*made, standardised)


def test_batches_may_be_fetched_ahead():
    engine = pk.PrivacyEngine()
    model, optimizer, loader = make_private(mlp(), table(), 2, engine=engine, noise_multiplier=1)
    epoch(model, optimizer, [[t.clone() for t in batch] for _ in range(3) for batch in loader])
    assert engine.accountant.history == [(1, 1 / 12, 36)]
    assert not engine.accountant.caveats


def test_strings_are_matched_by_size_only_on_trust():
    def loss(model, words, y):
        x = torch.tensor([[float(ord(c) % 7) for c in word] for word in words])
        return classify(model, x.to(model[0].weight.dtype), y)

    records = [("".join(random.Random(i).choices("abcdefg", k=6)), i % 3) for i in range(24)]
    case = Case(loss, mlp, lambda: records)
    with pytest.raises(pk.PrivacyError, match="cannot be traced"):
        case.run()
    assert case.assert_exact(trust_loop=True).accountant.caveats == {"identity", "trusted"}
    assert case.assert_exact(poisson_sampling=False).accountant.caveats >= {"identity"}


def test_a_batch_is_saved_copied_and_compiled_as_a_plain_tensor():
    model, optimizer, loader = make_private(mlp(), table())
    x, y = next(iter(loader))
    torch.save(x, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor
    assert np.array_equal(np.asarray(x), copy.deepcopy(x).numpy())
    assert repr(y).startswith("tensor([")
    expected = epoch(model, optimizer, [(x, y)])
    assert (
        relative_error(
            epoch(model, optimizer, loader, torch.compile(classify, backend="eager")), expected
        )
        < 1e-6
    )


def test_collected_predictions_keep_no_batch_alive():
    model, optimizer, loader = make_private(mlp(), table(), 1)
    kept, inputs, total = [], [], 0
    gc.disable()
    try:
        for mode in (True, False, False, False):
            for x, y in loader:
                inputs.append(weakref.ref(x.untyped_storage()))
                out = model.train(mode)(x)
                kept.append(out.detach().argmax(1))
                total = total + (kept[-1] == y).sum()
                if mode:
                    F.cross_entropy(out, y).backward()
                    optimizer.step()
    finally:
        gc.enable()
    assert not any(held() for held in inputs[:-20])


def test_dropout_and_augmentation_come_from_the_secret_key():
    class Augmented(list):
        def __getitem__(self, i):
            return randn(6), torch.tensor([random.random(), np.random.rand()])

    def run(seed):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = nn.Sequential(nn.Linear(6, 64), nn.Dropout())
        stream = None if seed is None else pk.NoiseStream(seed)
        model, optimizer, loader = make_private(model, Augmented(range(8)), noise_generator=stream)
        x, numbers = next(iter(loader))
        drawn = x, *numbers.T, model(torch.ones(8, 6)), torch.rand_like(x), F.dropout(x * 0 + 1)
        drawn += randn(8), torch.tensor(random.random()), torch.tensor(np.random.rand())
        model(x).mean().backward()
        optimizer.step()
        return drawn, (torch.rand(()), random.random(), np.random.rand())

    (first, after), (second, same_after) = run(None), run(None)
    assert not any(map(torch.equal, first, second))
    assert after == same_after
    with pytest.warns(UserWarning, match="seeded"):
        assert all(map(torch.equal, run(1)[0], run(1)[0]))


@pytest.mark.filterwarnings("ignore:noise_generator is seeded")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_draws_its_dropout_again(reentrant):
    class Model(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    layers, records = [nn.Linear(6, 6), nn.Sequential(nn.Dropout(0.3), mlp())], table()
    sums = [
        epoch(
            *make_private(kind(*copy.deepcopy(layers)), records, noise_generator=pk.NoiseStream(0))
        )
        for kind in (nn.Sequential, Model)
    ]
    assert relative_error(*sums) < 1e-6


def test_dropout_keeps_its_share():
    model = make_private(nn.Sequential(nn.Linear(6, 4000), nn.Dropout(0.1)), table())[0]
    dropped = (model(torch.ones(25, 6)) == 0).double()
    assert dropped.mean().item() == pytest.approx(0.1, abs=0.005)
    assert (dropped.corrcoef() - torch.eye(25)).abs().max() < 0.09


@pytest.mark.parametrize("strict", [False, True])
def test_a_private_model_exports_in_eval_mode(strict):
    made = make_private(mlp(), table(), lr=0.1)
    epoch(*made)
    model, x = made[0].eval(), randn(5, 6)
    exported = torch.export.export(model, (x,), strict=strict).module()
    torch.testing.assert_close(exported(x), copy.deepcopy(model)(x))
    assert epoch(model.train(), *made[1:]).any()


def test_assigned_param_groups_reach_the_wrapped_optimizer():
    _, optimizer, _ = make_private(mlp(), table(), lr=0.1)
    optimizer.param_groups = [dict(group, lr=0.01) for group in optimizer.param_groups]
    assert optimizer.original_optimizer.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "reduce", [F.cross_entropy, lambda *pair: F.cross_entropy(*pair, reduction="none").mean()]
)
@pytest.mark.parametrize("count", [255, 256, 1027, 3000])
def test_half_precision_keeps_the_bound(dtype, reduce, count, monkeypatch):
    """Equal records round alike, so their errors add up. The sum is read before it is cast."""
    sums, model = [], mlp().to(dtype)
    monkeypatch.setattr(
        "privkernels.dp.mechanism.sums.noise_and_scale_",
        lambda totals, *_: sums.append(flat(totals)),
    )
    records = [(x, torch.tensor(0)) for x in randn(6).to(dtype).repeat(count, 1)]
    bound = (
        1.01
        * flat(torch.autograd.grad(classify(model, *records[0]), [*model.parameters()]))
        .norm()
        .item()
    )
    for data in (records, [*records, (50 * records[0][0], torch.tensor(1))]):
        made = make_private(copy.deepcopy(model), data, max_grad_norm=bound)
        epoch(*made, lambda m, x, y: reduce(m(x), y))
    assert (sums[1] - sums[0]).norm() <= bound * 1.005


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_private_model_and_its_parts_can_be_scripted_and_copied():
    model, x = make_private(nn.Sequential(mlp(), nn.Linear(3, 2)), table())[0], randn(5, 6)
    for part in (model, model[0]):
        with torch.no_grad():
            assert torch.equal(torch.jit.script(part)(x), part(x))
    plain = copy.deepcopy(model).to_standard_module()
    assert vars(plain).keys() == vars(nn.Sequential()).keys()
    assert "forward" in vars(model[0])


def test_the_names_in_an_older_versions_pickled_models_and_ledgers():
    for module, name in (
        ("per_example.private_model", "_plain_forward"),
        ("engine", "to_standard_module"),
        ("stand_in", "to_standard_module"),
        ("stand_in", "_pause"),
        ("stand_in", "_plain_forward"),
        ("accounting", "Accountant"),
        ("accounting", "CorrelatedRun"),
        ("correlation", "Plan"),
        ("correlation", "Correlation"),
    ):
        assert callable(pickle.loads(f"cprivkernels.dp.{module}\n{name}\n.".encode()))
