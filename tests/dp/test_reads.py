"""What Python reads from a batch may go to a log, and neither to the loss nor to a setting."""

import copy
import json
import math
import pickle
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import Case, classify, epoch, make_private, mlp, padded, pooling, table, texts
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import StandardScaler
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import privkernels as pk


def before(change):
    return Case(lambda m, x, y: classify(m, change(x), y))


def after(reduce):
    return Case(lambda m, x, y: reduce(F.cross_entropy(m(x), y, reduction="none"), y))


def with_side(side, loss):
    def collate(records):
        return *padded(records), side([len(ids) for ids, _ in records])

    return Case(lambda m, x, y, lengths: loss(classify(m, x, y), lengths), pooling, texts, collate)


def branching(model, x, y):
    if x.max() > 100:
        x = x / 255
    return classify(model, x, y)


def branching_on_the_loss(model, x, y):
    loss = classify(model, x, y)
    return (0.1 if loss.item() > 5 else 1) * loss


def balanced(model, x, y):
    loss = classify(model, x, y)
    figure = loss.item()
    weight = np.clip(1 / np.sqrt(figure), 0.1, 10)
    return weight * loss


def through_an_attribute(model, x, y):
    model.scale = x.max().item()
    return classify(model, x, y)


def padding_in_the_loop(model, words, y):
    return classify(model, pad_sequence([torch.tensor([*map(int, w)]) for w in words], True), y)


def weighing_by_texts(model, x, y, names):
    weights = torch.tensor([1 / names.count(name) for name in names])
    return (weights * F.cross_entropy(model(x + torch.randn(x.shape)), y, reduction="none")).mean()


READS = {
    "item and arithmetic": before(lambda x: x / (x.max().item() + 1e-8)),
    "float": before(lambda x: x / float(x.max())),
    "int": before(lambda x: x / (1 + int(x.max()))),
    "math": before(lambda x: x / math.sqrt(x.var())),
    "a NumPy scalar": before(lambda x: x / x.numpy().max()),
    "a scaler": before(lambda x: torch.from_numpy(StandardScaler().fit_transform(x)).float()),
    "a scaler's mean": before(lambda x: x - torch.tensor(StandardScaler().fit(x).mean_).float()),
    "a list": before(lambda x: x / max(x[:, 0].tolist())),
    "a copy by torch.tensor": before(lambda x: x - torch.tensor(x).roll(1, 0)),
    "a copied statistic": before(lambda x: x - torch.tensor(x.mean(0))),
    "a count of distinct values": before(lambda x: x / len(x.round().unique())),
    "the share of a class": after(lambda each, y: each.mean() * (len(y[y == 0]) / len(y))),
    "a pickle": before(lambda x: x - pickle.loads(pickle.dumps(x)).roll(1, 0)),
    "a branch": Case(branching),
    "an attribute": Case(through_an_attribute),
    "class weights": after(
        lambda each, y: (each * torch.tensor(1 / np.bincount(y.tolist()))[y]).mean()
    ),
    "a count after the loss": after(lambda each, y: each.mean() / int(y.numpy().sum())),
    "the loss itself": after(lambda each, y: each.mean() / (each.mean().item() + 1)),
    "the loss as a float": after(lambda each, y: each.mean() / (float(each.detach().max()) + 1)),
    "the loss through math": after(lambda each, y: each.mean() / math.sqrt(each.mean().item())),
    "the loss as a tensor": after(lambda each, y: each.mean() / torch.tensor(each.sum().item())),
    "the loss through variables": Case(balanced),
    "a quantile of the losses": after(
        lambda each, y: (each * (each > np.median(each.detach().numpy()))).mean()
    ),
    "a branch on the loss": Case(branching_on_the_loss),
    "the longest of a list": with_side(list, lambda loss, n: loss * (2.0 / max(n))),
    "the sum of a tuple": with_side(tuple, lambda loss, n: loss * (1000 / sum(n))),
    "the mean of an array": with_side(np.array, lambda loss, n: loss / n.mean()),
    "weights from texts, beside noise": Case(
        weighing_by_texts, mlp, lambda: [(x, y, "abb"[y]) for x, y in table()]
    ),
    "padding in the loop": Case(
        padding_in_the_loop, pooling, lambda: [("1234"[: 1 + i % 4], i % 3) for i in range(24)]
    ),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", READS)
def test_a_read_that_may_reach_the_loss_is_refused_before_any_step(name):
    case, engine = READS[name], pk.PrivacyEngine()
    made = make_private(case.model(), case.records(), None, case.collate, engine)
    with pytest.raises(pk.PrivacyError, match=r"per.example"):
        epoch(*made, case.loss)
    with pytest.raises(pk.PrivacyError):
        made[1].step()
    assert not len(engine.accountant)


def test_the_refusal_names_the_line_and_trust_is_recorded():
    case = READS["a branch"]
    with pytest.raises(pk.PrivacyError, match=r"test_reads.py branches.*PrivateStep.*trust_loop"):
        case.run()
    with pytest.raises(pk.PrivacyError, match="branches"):
        case.run(poisson_sampling=False)
    assert "trust_loop=True" in case.assert_exact(trust_loop=True).statement()


def logged_everywhere(model, x, y):
    assert not x.isnan().any()
    if y.max().item() > 2:
        raise ValueError("a label is out of range")
    if not len(x) or x.abs().max() > 1e6:
        print("an odd batch", x.mean().item())
    out = model(x)
    log = [(out.argmax(1) == y).sum().item(), accuracy_score(y, out.argmax(1).numpy())]
    loss = F.cross_entropy(out.view(-1, 3), y)
    log += [loss.item(), float(loss.detach()), y.tolist(), y.numpy(), x.mean().item(), f"{loss:f}"]
    if loss > 1:
        log.append(max(log[0], loss.item()))
    return loss


def parts_logged(model, x, y):
    out = model(x)
    first, second = F.cross_entropy(out, y), out.square().mean()
    log = {"first": first.item(), "second": 2 * second.item()}
    return first + math.pi / 10 * second if log else None


def scored_by_torchmetrics(model, x, y):
    metrics = pytest.importorskip("torchmetrics")
    out = model(x)
    metrics.Accuracy("multiclass", num_classes=3)(out, y)
    return 0.5 * F.cross_entropy(out, y)


def labels_in_a_list(records):
    x, y = default_collate(records)
    return x, y.tolist(), [f"file {i}" for i in y]


@pytest.mark.parametrize(
    "case",
    [
        Case(logged_everywhere),
        Case(parts_logged),
        Case(scored_by_torchmetrics),
        Case(lambda m, x, y, _: classify(m, x, torch.tensor(y)), collate=labels_in_a_list),
    ],
)
def test_logs_and_values_that_are_passed_on_are_not_refused(case):
    assert not case.assert_exact().accountant.caveats
    assert len(case.run(epochs=2, batch_size=8).accountant) == 6


def test_accelerate_may_scale_a_loss_that_was_logged():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(*make_private(mlp(), table()))
    for batch in loader:
        accelerator.backward(logged_everywhere(model, *batch))
        optimizer.step()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("kind", ["losses", "inputs", "a meter"])
def test_a_figure_of_earlier_steps_does_not_come_back_through_numpy(kind):
    model, optimizer, loader = make_private(mlp(), table(), 12)
    log, spread, totals = [1.0], 1.0, {"loss": np.ones(1)}
    with pytest.raises(pk.PrivacyError, match="Python read"):  # noqa: PT012
        for x, y in loader:
            weight = 1 / totals["loss"][0]
            loss = (
                classify(model, x, y) if kind != "inputs" else F.cross_entropy(model(x / spread), y)
            )
            loss = loss / np.mean(log) if kind == "losses" else loss
            (weight * loss if kind == "a meter" else loss).backward()
            optimizer.step()
            log.append(loss.item())
            totals["loss"][0] += loss.item()
            spread = x.numpy().std()


def test_a_schedule_beside_logs_that_reuse_its_names_is_sound():
    engine = pk.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = make_private(mlp(), table(), 8, engine=engine)
    log, state = [], {"beta": math.pi}
    for x, y in loader:
        rows, beta = y.shape[0], math.tanh(1 + len(log))
        out = model(x)
        loss = F.cross_entropy(out, y, reduction="sum") / rows
        loss = loss + beta * state["beta"] * out.square().mean()
        loss.backward()
        optimizer.step()
        loss, out, y = loss.item(), out.detach().numpy(), y.numpy()
        state["loss"] = loss
        log.append(np.mean(out.argmax(1) == y))
    assert len(engine.accountant) == 3


def losses_of_an_epoch(made, read):
    seen = []

    def loss(model, x, y):
        seen.append(value := classify(model, x, y))
        return value

    epoch(*made, loss)
    return [read(value) for value in seen]


def test_a_marked_number_behaves_as_a_plain_one():
    (loss,) = losses_of_an_epoch(make_private(mlp(), table()), torch.Tensor.item)
    plain = float(loss)
    assert [2 - loss, loss**2, round(loss, 2), -loss] == [
        2 - plain,
        plain**2,
        round(plain, 2),
        -plain,
    ]
    assert (json.dumps(loss), repr(loss), f"{loss:.3f}") == (
        repr(plain),
        repr(plain),
        f"{plain:.3f}",
    )
    assert type(pickle.loads(pickle.dumps(loss))) is type(copy.deepcopy(loss)) is float
    assert statistics.mean([loss, loss]) == np.mean([loss, loss]) == plain


def test_logged_values_are_saved_as_plain_ones(tmp_path):
    model, optimizer, loader = make_private(mlp(), table(), collate=labels_in_a_list)
    x, y, names = next(iter(loader))
    (loss := classify(model, x, torch.tensor(y))).backward()
    optimizer.step()
    logs = {"loss": loss.item(), "labels": y, "names": names, "right": (x > 0).sum().item()}
    torch.save({"logs": logs, "model": model.state_dict()}, tmp_path / "saved")
    saved = torch.load(tmp_path / "saved", weights_only=True)
    torch.testing.assert_close(saved["model"], model.state_dict())
    yaml = pytest.importorskip("yaml")
    for found in (saved["logs"], *(yaml.safe_load(f(logs)) for f in (yaml.dump, yaml.safe_dump))):
        assert found == logs
        kinds = [found["loss"], found["labels"][0], found["names"][0], found["right"]]
        assert [*map(type, kinds)] == [float, int, str, int]


@pytest.mark.parametrize(
    ("read", "total"),
    [
        (torch.Tensor.item, statistics.mean),
        (torch.Tensor.item, np.mean),
        (torch.Tensor.item, lambda losses: sum(3 * loss for loss in losses) / 7),
        (torch.Tensor.detach, sum),
        (lambda loss: float(loss.detach()), sum),
        (lambda loss: loss.detach().numpy(), lambda losses: np.sqrt(np.mean(losses))),
    ],
)
def test_a_plateau_of_the_training_loss_is_refused(read, total):
    made = make_private(mlp(), table(), 12, lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(made[1])
    losses = losses_of_an_epoch(made, read)
    with pytest.raises(pk.PrivacyError, match="learning rate was set from the training data"):
        scheduler.step(total(losses))
    np.mean([float(loss) for loss in losses])
    with torch.no_grad():
        scheduler.step(classify(made[0], *default_collate(table())).item())
    assert epoch(*made).any()


def test_a_plateau_scheduler_of_the_wrapped_optimizer_needs_an_evaluation():
    made = make_private(mlp(), table(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(made[1].original_optimizer, patience=0)
    for _ in range(2):
        scheduler.step(np.round(losses_of_an_epoch(made, torch.Tensor.item)).mean())
    with pytest.raises(pk.PrivacyError, match="learning rate was set from the training data"):
        epoch(*made)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_warm_up_and_a_plateau_of_an_earlier_validation_are_sound(wrapped):
    model, optimizer, _ = made = make_private(mlp(), table(), lr=0.1)
    own = optimizer.original_optimizer if wrapped else optimizer
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(own, patience=0)
    for rate in (0.01, 0.1):
        optimizer.param_groups[0]["lr"] = rate
        epoch(*made)
    for _ in range(3):
        metric = 1 + 0 * torch.no_grad()(model)(torch.randn(2, 6)).sum().item()
        epoch(*made)
        scheduler.step(metric)
    epoch(*made)
    assert scheduler.get_last_lr() == [pytest.approx(0.001)]


def test_an_evaluation_does_not_vouch_for_the_mean_training_loss():
    made = make_private(mlp(), table(), 12, lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(made[1])
    with pytest.raises(pk.PrivacyError, match="learning rate"):  # noqa: PT012
        for _ in range(9):  # a mean that is a simple fraction may be an accuracy's by chance
            mean = np.mean(losses_of_an_epoch(made, torch.Tensor.item))
            torch.no_grad()(made[0])(torch.randn(2, 6))
            scheduler.step(mean)


@pytest.mark.parametrize("kind", ["private", "wrapped", "noise", "hook"])
def test_a_scheduler_must_not_count_micro_batches(kind):
    model, optimizer, loader = make_private(mlp(), table(), lr=0.1, noise_multiplier=1)
    own = optimizer.original_optimizer if kind == "wrapped" else optimizer
    build = pk.ExponentialNoise if kind == "noise" else torch.optim.lr_scheduler.ExponentialLR
    scheduler = build(own, gamma=0.5)

    def train(after_each):
        with pk.BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=10, optimizer=optimizer
        ) as pieces:
            for batch in pieces:
                classify(model, *batch).backward()
                optimizer.step()
                after_each()

    if kind == "hook":
        optimizer.attach_step_hook(lambda _: scheduler.step())
        train(scheduler.get_last_lr), train(scheduler.get_last_lr)
        assert scheduler.get_last_lr() == [0.025]
    else:
        with pytest.raises(pk.PrivacyError, match="between two micro-batches"):
            train(scheduler.step)


@pytest.mark.parametrize("setting", ["lr", "momentum", "max_grad_norm", "the next loss"])
def test_a_training_loss_reaches_no_later_step(setting):
    made = make_private(mlp(), table())
    value = 0.1 * (1 + losses_of_an_epoch(made, torch.Tensor.item)[0])
    if setting == "max_grad_norm":
        made[1].max_grad_norm = value
    elif setting != "the next loss":
        made[1].param_groups[0][setting] = value
    scale = value if setting == "the next loss" else 1
    with pytest.raises(pk.PrivacyError, match=r"from the training data|Python read"):
        epoch(*made, lambda *given: classify(*given) / scale)


def test_the_drawn_size_cannot_become_the_divisor():
    _, optimizer, loader = make_private(mlp(), table(25), 10)
    with pytest.raises(pk.PrivacyError, match="secret"):
        optimizer.expected_batch_size = len(next(iter(loader))[0])
