"""What users do around a loop is carried out or refused, and never ignored."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import Case, classify, clipped, epoch, make_private, mlp, record_gradients, table
from oracle import Net, Scale, flat, relative_error
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import privkernels as pk


class Scan(torch.Tensor):
    def spacing(self):
        return self.millimetres


def scans(records):
    x, y = default_collate(records)
    x = x.as_subclass(Scan)
    x.millimetres = 2
    return x, y.as_subclass(Scan)


def test_another_librarys_tensors_are_checked_and_keep_their_class():
    x, _ = next(iter(make_private(mlp(), table(), collate=scans)[2]))
    assert isinstance(x, Scan)
    assert x.spacing() == 2
    plain = Case(lambda m, x, y: classify(m, x.as_subclass(torch.Tensor), y), collate=scans)
    assert not plain.assert_exact().accountant.caveats
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        Case(lambda m, x, y: classify(m, x - x.mean(0), y), collate=scans).run()


def test_torchvisions_images_through_its_transforms():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision.tv_tensors import Image

    def collate(records):
        x, y = default_collate(records)
        return Image(x.view(-1, 1, 2, 3)), y

    def loss(model, x, y):
        return classify(model, v2.Normalize([0.5], [2.0])(x).flatten(1), y)

    assert not Case(loss, collate=collate).assert_exact().accountant.caveats


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("slow", [False, True])
def test_hooks_on_parameters_see_the_noised_gradient_once(slow):
    model = Net(lambda m, x: m.n(Scale.apply(x, m.w) if slow else x), w=torch.ones(6), n=mlp())
    records, seen, weight = table(), [], model.n[0].weight
    expected = epoch(*make_private(copy.deepcopy(model), records))[6:102].view(16, 6) / 24
    early = weight.register_hook(lambda grad: 3 * grad)
    made = make_private(model, records)
    weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    epoch(*made)
    early.remove()
    epoch(*made)
    assert len(seen) == 2
    assert relative_error(torch.stack(seen), torch.stack([3 * expected, expected])) < 1e-5
    model.to_standard_module()
    classify(model, *default_collate(records)).backward()
    assert len(seen) == 3


def hooking(hook):
    def loss(model, x, y):
        (out := model(x)).register_hook(hook)
        return F.cross_entropy(out, y)

    return Case(loss)


def test_a_hook_on_an_activation_is_checked_if_it_changes_the_gradient():
    hooking(lambda grad: -2 * grad).assert_exact()
    seen = []
    hooking(seen.append).run()
    assert len(seen) == 1
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        hooking(lambda grad: grad - grad.mean(0)).run()


@pytest.mark.parametrize("when", ["before backward", "after backward"])
def test_a_value_written_to_grad_is_refused(when):
    model, optimizer, loader = make_private(mlp(), table())
    for _ in range(2):  # the last step's gradient, cleared or not, is no such value
        for batch in loader:
            classify(model, *batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    (batch,) = loader
    if when == "before backward":
        model[0].bias.grad += 1
    classify(model, *batch).backward()
    if when == "after backward":
        model[0].bias.grad = torch.ones(16)
    with pytest.raises(pk.PrivacyError, match=r"writes to p\.grad"):
        optimizer.step()


def correct(model):
    for p in model.parameters():
        if p.grad is not None:
            p.grad.data.add_(1)


def mask(model):
    for p in model.parameters():
        if p.grad is None:
            continue
        p.grad[0] *= 0


def cancel(model):
    model[0].weight.grad = None


def measure(model):
    total = 0
    for p in model.parameters():
        if p.grad is not None:
            total += p.grad.norm().item()


@pytest.mark.parametrize(
    "edit", [correct, mask, cancel, lambda m: nn.utils.clip_grad_value_(m.parameters(), 1)]
)
def test_an_edit_of_the_gradients_that_exist_is_not_skipped_in_silence(edit):
    def step(between):
        optimizer.zero_grad()
        classify(model, *next(iter(loader))).backward()
        between(model)
        optimizer.step()

    model, optimizer, loader = make_private(mlp(), table())
    step(measure)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    with pytest.raises(pk.PrivacyError, match=r"writes to p\.grad"):
        step(edit)


def test_gradients_may_be_looked_at_in_a_loop_that_clears_them_itself():
    model, optimizer, loader = make_private(mlp(), table(), 12)
    for batch in loader:
        for p in model.parameters():
            p.grad = None
        classify(model, *batch).backward()
        assert not [p.grad.norm() for p in model.parameters() if p.grad is not None]
        assert {type(p) for p in copy.deepcopy(model).parameters()} == {nn.Parameter}
        optimizer.step()


def proximal(model):
    return sum((p - 0.1).square().sum() for p in model.parameters())


def added_in_place(model, x, y):
    loss = classify(model, x, y)
    for p in model.parameters():
        loss += 0.05 * (p - 0.1).norm()
    return loss


PENALTIES = {
    "FedProx": lambda m, x, y: classify(m, x, y) + 0.05 * proximal(m),
    "first": lambda m, x, y: 0.05 * proximal(m) + classify(m, x, y),
    "one by one": added_in_place,
    "for each row": lambda m, x, y: (
        F.cross_entropy(m(x), y, reduction="none") + proximal(m)
    ).mean(),
}


@pytest.mark.parametrize("name", PENALTIES)
def test_a_term_on_the_weights_is_clipped_with_each_row(name):
    assert not Case(PENALTIES[name]).assert_exact().accountant.caveats
    assert len(Case(PENALTIES[name]).run(epochs=2, batch_size=2).accountant) == 24


def mixed_layers():
    def run(m, x):
        hidden = m.c(m.e(x).mT).tanh().mT
        return F.linear(m.n(hidden), m.e.weight).mean(1)[:, :3] + m.f(x).sum(1)

    tables = {"e": nn.Embedding(30, 16), "f": nn.Embedding(30, 3)}
    return Net(run, c=nn.Conv1d(16, 16, 3), n=nn.Linear(16, 16), **tables)


@pytest.mark.parametrize("people", [None, [0] * 3 + [*range(1, 22)]])
def test_two_terms_on_the_weights_beside_every_kind_of_layer(people):
    def loss(model, x, y):
        return classify(model, x, y) + 0.01 * proximal(model) + 0.1 * model.e.weight.abs().mean()

    model, records = mixed_layers(), [(torch.randint(30, (4,)), y) for _, y in table()]
    rows = record_gradients(model, loss, records)
    rows = torch.cat([rows[:3].mean(0, keepdim=True), rows[3:]]) if people else rows
    bound = rows.norm(dim=1).median().item()
    units = {"units": people, "rows_per_unit": 3} if people else {}
    made = make_private(model, records, max_grad_norm=bound, **units)
    assert relative_error(epoch(*made, loss), clipped(rows, bound)) < 2e-5


def initialising_late(m, x):
    m.calls += 1
    if m.calls == 3:
        m.centre.data.copy_(x[0])
    return m.n(x)


def test_a_buffer_that_is_set_once_later_in_the_run():
    model, engine = Net(initialising_late, n=mlp(), calls=0), pk.PrivacyEngine()
    model.register_buffer("centre", torch.zeros(6))
    made = make_private(model, table(), engine=engine)
    epoch(*made), epoch(*made)
    for attempt in (lambda: epoch(*made), engine.statement):
        with pytest.raises(pk.PrivacyError, match="centre was written from the data"):
            attempt()


@pytest.mark.parametrize("grad", [True, False])
def test_a_layer_that_initialises_itself_is_left_as_it_was(grad):
    def run(m, x):
        if not m.ready:
            m.ready = m.n[0].weight.data[0].copy_(x[0]) is not None
        return m.n(x)

    model = Net(run, n=mlp(), ready=False)
    before, _ = flat(model.parameters()), make_private(model, table())
    with torch.set_grad_enabled(grad), pytest.raises(pk.PrivacyError):
        model(torch.randn(8, 6))
    assert flat(model.parameters()).equal(before)


class Changing(DataLoader):
    def __init__(self, records, change):
        super().__init__(records, len(records))
        self.change = change

    def __iter__(self):
        return ((self.change(x), y) for x, y in super().__iter__())


def with_loader(model, loader, **options):
    return pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        data_loader=loader,
        **{"noise_multiplier": 0, "max_grad_norm": 1.0, **options},
    )


@pytest.mark.parametrize("most", [None, 7])
def test_a_loaders_own_iter_is_kept_and_checked(most):
    def run(change):
        net, optimizer, loader = with_loader(copy.deepcopy(model), Changing(records, change))
        if most:
            loader = pk.BatchMemoryManager(
                data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
            ).__enter__()
        return epoch(net, optimizer, loader)

    model, records = mlp(), table()
    expected = clipped(record_gradients(model, classify, [(x / 4, y) for x, y in records]), 1)
    assert relative_error(run(lambda x: x / 4), expected) < 2e-5
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        run(lambda x: x / x.max())


@pytest.mark.parametrize("convert", [torch.clone, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_record_is_one_row_in_batches_of_fixed_size(convert):
    def crops(records):
        return [t.repeat_interleave(3, 0) for t in default_collate(records)]

    with pytest.raises(pk.PrivacyError, match="several times"):
        Case(lambda m, *batch: classify(m, *map(convert, batch)), collate=crops).run(
            poisson_sampling=False
        )


def test_repeats_in_a_hugging_face_data_set():
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_dict({"x": torch.randn(9, 6).tolist()}).with_format("torch")
    first, second = whole.train_test_split(3).values()
    for sound in (whole.shuffle(), datasets.concatenate_datasets([first, second])):
        make_private(mlp(), sound)
    for repeated in (whole.select([0, 1, 0]), datasets.concatenate_datasets([whole, second])):
        with pytest.raises(pk.PrivacyError, match="same record"):
            make_private(mlp(), repeated)


def test_ids_are_compared_as_people_write_them():
    ids = [f"P{row // 2}" if row % 2 else f" p{row // 2}" for row in range(24)]
    assert make_private(mlp(), table(), 12, units=ids)[1].expected_batch_size == 12
    for units in ([*ids[:-1], "NA"], [*range(23), -1], torch.tensor([*range(-40, -17), -1])):
        with pytest.raises(ValueError, match="no usable id for row 23"):
            make_private(mlp(), table(), units=units)


def skipping(made, skip, leave):
    model, optimizer, loader = made
    for number, batch in enumerate(loader):
        loss = classify(model, *batch)
        if number == skip and not loss.item() < -math.inf:
            if leave:
                break
            continue
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(("skip", "leave"), [(0, False), (2, False), (1, True)])
def test_a_batch_that_is_skipped_for_its_loss_is_refused(skip, leave):
    engine = pk.PrivacyEngine()
    made = make_private(mlp(), table(90), 30, engine=engine, noise_multiplier=1)
    with pytest.raises(pk.PrivacyError, match="got no step"):  # noqa: PT012
        skipping(made, skip, leave)
        epoch(*made)
    assert len(engine.accountant) == skip
    assert "skipped without a step" in engine.statement()


def test_skipping_the_last_batch_shows_when_epsilon_is_asked_for():
    engine = pk.PrivacyEngine()
    skipping(make_private(mlp(), table(90), 30, engine=engine, noise_multiplier=1), 2, False)
    with pytest.raises(pk.PrivacyError, match="got no step"):
        engine.get_epsilon(1e-5)


def test_a_look_at_a_batch_and_a_break_at_a_set_step_are_sound():
    engine = pk.PrivacyEngine()
    model, optimizer, loader = make_private(mlp(), table(90), 30, engine=engine, noise_multiplier=1)
    assert classify(model, *next(iter(loader))).item() != 0
    for stop in (1, 2, 3):
        for number, batch in enumerate(loader):
            if number == stop:
                break
            classify(model, *batch).backward()
            optimizer.step()
        engine.get_epsilon(1e-5)
    assert len(engine.accountant) == 6
    assert not engine.accountant.caveats


def test_a_copy_cannot_be_trained_with_the_originals_optimizer():
    model, optimizer, loader = make_private(mlp(), table())
    with pytest.raises(pk.PrivacyError, match="a copy"):
        epoch(copy.deepcopy(model), optimizer, loader)


def test_another_model_learns_from_the_private_loader_only_once_the_run_is_over():
    model, _, loader = make_private(mlp(), table())
    other, (batch,) = mlp(), loader
    adam, before = torch.optim.Adam(other.parameters()), flat(other.parameters())
    classify(other, *batch).backward()
    with pytest.raises(pk.PrivacyError, match="outside the private module"):
        adam.step()
    assert flat(other.parameters()).equal(before)
    model.to_standard_module()
    adam.step()
    assert not flat(other.parameters()).equal(before)


def test_the_loader_that_was_given_is_refused_in_place_of_the_private_one():
    with pytest.raises(pk.PrivacyError, match="that make_private returned"):
        epoch(*make_private(mlp(), table())[:2], DataLoader(table(), 8))


def test_accelerate_may_skip_the_first_batches():
    accelerator, engine = (
        pytest.importorskip("accelerate").Accelerator(cpu=True),
        pk.PrivacyEngine(),
    )
    model, optimizer, loader = make_private(mlp(), table(60), 10, engine=engine)
    epoch(model, optimizer, accelerator.skip_first_batches(accelerator.prepare(loader), 2))
    assert engine.accountant.history == [(0, 1 / 6, 4)]


@pytest.mark.parametrize("number", [float, np.float32, torch.tensor])
def test_mixing_whose_weight_was_tiny_when_it_was_checked(number):
    made = make_private(mlp(), table())
    epoch(*made, lambda m, x, y: classify(m, x + x.flip(0) * number(1e-7), y))
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*made, lambda m, x, y: classify(m, x + x.flip(0) * number(0.3), y))


def test_a_call_without_gradients_writes_no_data():
    norm = nn.BatchNorm1d(6).eval()
    model = nn.Sequential(norm, nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)))
    epoch(*make_private(model, table()))
    x = default_collate(table())[0]
    with torch.no_grad():
        model(x)  # which moves the spectral norm's vectors, as any input would
    with pytest.raises(pk.PrivacyError, match="running_mean from its inputs"):
        torch.optim.swa_utils.update_bn([x], model)
    assert not norm.running_mean.any()


@pytest.mark.filterwarnings("ignore")
def test_observers_of_ranges_are_refused_and_left_empty():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PrivacyError):
        epoch(*make_private(model, table()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def remembering(m, x):
    m.inputs, m.hidden, m.picture = x, m.n[0](x).detach(), x.numpy().copy()
    return m.n(x)


def test_a_pickled_model_holds_nothing_of_its_last_batch():
    model = Net(remembering, n=mlp())
    epoch(*make_private(model, table()))
    twin = pickle.loads(pickle.dumps(model))
    assert twin.inputs is twin.hidden is twin.picture is None
    assert flat(twin.parameters()).equal(flat(model.parameters()))


@pytest.mark.parametrize("save", [lambda model: model.state_dict(), pickle.dumps])
def test_a_buffer_that_was_set_from_the_last_batch_is_not_saved(save):
    model, _, loader = made = make_private(mlp(), table())
    model.register_buffer("centre", torch.zeros(6))
    epoch(*made)
    model.centre.copy_(next(iter(loader))[0].mean(0))
    with pytest.raises(pk.PrivacyError, match="centre was written from the data"):
        save(model)


def test_an_exported_program_keeps_no_batch(tmp_path):
    model, _, loader = make_private(mlp(), table())
    torch.export.save(torch.export.export(model, (next(iter(loader))[0],)), tmp_path / "model.pt2")
    (example,), _ = torch.export.load(tmp_path / "model.pt2").example_inputs
    assert example.equal(torch.zeros(24, 6))


class Epochs(list):
    """Its inputs change with the epoch, as under a seeded augmentation."""

    shift = 0

    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + self.shift, y


def test_the_rows_of_people_may_be_augmented_and_not_shuffled():
    records = Epochs(table())
    made = make_private(mlp(), records, units=[row // 2 for row in range(24)], rows_per_unit=2)
    records.shift = 1
    epoch(*made)
    records.reverse()
    with pytest.raises(pk.PrivacyError, match="rows have moved"):
        epoch(*made)


def sequences(lengths):
    return [(1 + torch.randn(length, 6), torch.tensor(0)) for length in lengths]


def stacked(records):
    return pad_sequence([x for x, _ in records], True), torch.stack([y for _, y in records])


def test_new_padded_lengths_are_checked_without_end():
    model, records = Net(lambda m, x: m.n(x.mean(1)), n=mlp()), sequences([3] * 8)
    made = make_private(model, records, collate=stacked)
    for length in range(3, 18):
        records[:] = sequences([length] * 8)
        epoch(*made)
    records[0] = sequences([18])[0]
    with pytest.raises(pk.PrivacyError, match="one fixed length"):
        epoch(*made)


def test_a_list_of_tensors_that_is_padded_in_the_loop():
    def loss(model, rows, y):
        return classify(model, pad_sequence(rows, True), y)

    def case(pool):
        def collate(records):
            return [x for x, _ in records], torch.stack([y for _, y in records])

        model = Net(lambda m, x: m.n(pool(x, 1)), n=mlp())
        return Case(loss, lambda: model, lambda: sequences([3, 4, 9] * 8), collate)

    assert len(case(torch.sum).run(epochs=2, batch_size=8).accountant) == 6
    with pytest.raises(pk.PrivacyError, match="per-example"):
        case(torch.mean).run()


def test_slight_padding_in_half_precision_is_refused():
    def loss(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(x).float(), y)

    def model():
        return Net(lambda m, x: m.n(x.mean(1)), n=mlp())

    with pytest.raises(pk.PrivacyError, match="one fixed length"):
        Case(loss, model, lambda: sequences([96, 97, 98, 99] * 6), stacked).run()


def test_a_sum_with_a_factor_that_may_be_the_batchs_size():
    def loss(model, x, y):
        return 0.25 * F.cross_entropy(model(x.view(len(x), -1)), y, reduction="sum")

    with pytest.raises(pk.PrivacyError, match="looks like a sum"):
        Case(loss).run()
    assert not Case(loss).run(loss_reduction="sum").accountant.caveats
