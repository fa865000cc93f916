import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import flat, relative_error
from torch import nn

import privkernels as pk
from privkernels.methods.split.channels import CHANNELS, Channel


def network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(inplace=True), nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5),
        nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(20, 3),
    ).double()  # fmt: skip


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("sampled", [False, True])
def test_each_group_gets_exactly_its_gradient(sampled, reduction):
    x, y, model = torch.randn(6, 2, 8, 8).double(), torch.arange(6) % 3, network()
    negatives = (torch.randn_like(x), torch.randint(3, (6,))) if sampled else None
    split = pk.SplitModel(model, x, "0", "3")
    loss = pk.InfoScissorsLoss(split, lambda_d=0.3, lambda_l=0.2, reduction=reduction, clamp=False)
    twin, before = copy.deepcopy(model), copy.deepcopy([loss.generator, loss.guesser])
    loss(x, y, negatives).backward()
    assert model[3].num_batches_tracked == 1

    r = twin[0](x)
    z = twin[1:4](r.clone())
    task = F.cross_entropy(twin[4:](z.clone()), y)

    def bounds(generator, guesser):
        """L_da, L_dr, L_la and L_lr, one example at a time."""
        means, log_h = generator(r), guesser(z).log_softmax(1)
        scale, terms = 1 / 128 if reduction == "mean" else 1, []
        for b in range(6):
            other_x, other_y = (part[b : b + 1] for part in negatives) if sampled else (x, y)
            terms.append([
                -scale / 2 * (x[b] - means[b]).square().sum(),
                scale / 2 * (other_x - means[b]).square().sum() / len(other_x),
                log_h[b, y[b]],
                -log_h[b, other_y].mean(),
            ])  # fmt: skip
        return [sum(column) / 6 for column in zip(*terms, strict=True)]

    fitted_d, _, fitted_l, _ = bounds(*before)
    da, dr, la, lr = bounds(loss.generator, loss.guesser)
    table = [
        (loss.generator, before[0], -fitted_d),
        (loss.guesser, before[1], -fitted_l),
        (model[4:], twin[4:], task),
        (model[1:4], twin[1:4], 0.5 * task + 0.2 * (la + lr)),
        (model[0], twin[0], 0.5 * task + 0.2 * (la + lr) + 0.3 * (da + dr)),
    ]
    for actual, oracle, objective in table:
        expected = torch.autograd.grad(objective, [*oracle.parameters()], retain_graph=True)
        assert relative_error(flat(p.grad for p in actual.parameters()), flat(expected)) < 1e-10
    assert not torch.equal(flat(loss.generator.parameters()), flat(before[0].parameters()))
    assert not set(loss.parameters()) & set(model.parameters())


def class_gap(**weights):
    """How far apart the classes lie in z, after training."""
    torch.manual_seed(1)
    y = torch.arange(512) % 2
    x = F.interpolate(torch.randn(512, 2, 4, 4), 8, mode="bilinear")
    x[:, 0] += 2 * y[:, None, None] - 1
    model = nn.Sequential(
        nn.Conv2d(2, 2, 2, 2), nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2)
    )
    split = pk.SplitModel(model, x, "0", "2")
    loss = pk.InfoScissorsLoss(split, **{"lambda_d": 0, "lambda_l": 0} | weights)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randint(512, (200, 32)):
        optimizer.zero_grad()
        loss(x[rows], y[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        z = split.encoder(split.head(x)).flatten(1)
        gap = (z[y == 1].mean(0) - z[y == 0].mean(0)).square() / z.var(0)
        return gap.mean()


def test_the_label_term_brings_the_classes_together_at_the_server():
    assert class_gap(lambda_l=0.6) < class_gap() / 2


@pytest.mark.parametrize("term", [{"lambda_d": 0.6}, {"lambda_s": 3}])
def test_an_input_term_makes_the_head_drop_what_the_task_does_not_need(term):
    def recovered(**weights):
        """The head has one filter to share between the label's channel and the secret's."""
        torch.manual_seed(1)
        y = torch.arange(256) % 2
        secret = F.interpolate(torch.randn(256, 1, 4, 4), 8, mode="bilinear")
        x = torch.cat([(y - 0.5).view(-1, 1, 1, 1).expand_as(secret), secret, secret], 1)
        model = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Conv2d(1, 2, 8), nn.Flatten(), nn.Linear(2, 2))
        nn.init.constant_(model[0].weight, 0.5)
        split = pk.SplitModel(model, x, "0", "1")
        loss = pk.InfoScissorsLoss(split, **{"lambda_d": 0, "lambda_l": 0} | weights)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for rows in torch.randint(256, (120, 32)):
            optimizer.zero_grad()
            loss(x[rows], y[rows]).backward()
            optimizer.step()
        assert (model(x).argmax(1) == y).float().mean() > 0.95
        return torch.stack([split.head(x).flatten(), secret.flatten()]).corrcoef()[0, 1].square()

    assert recovered(**term) < recovered() / 4


@pytest.mark.parametrize(("d", "label"), [(0.05, 0.05), (0.4, 0.4)])
def test_a_step_with_sampled_negatives_is_clipped(scratch, d, label):
    model, y = network().float(), torch.arange(12) % 3
    before, data = flat(model.parameters()).detach(), (torch.randn(12, 2, 8, 8), y)
    config = pk.InfoScissorsConfig(
        lambda_d=d, lambda_l=label, bound="sampled", max_grad_norm=0.01, head_end="0",
        encoder_end="3", optimizer="sgd", lr=1, epochs=1, batch_size=12,
    )  # fmt: skip
    pk.train(config, model=model, data=data, test_data=data)
    assert (flat(model.parameters()) - before).norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(("d", "warned"), [(0.4, True), (0.1, False)])
def test_a_label_weight_above_the_tasks_is_pointed_out(cli, d, warned):
    cli(f"train infoscissors --lambda-d {d} --lambda-l 0.4 --epochs 1 --model mlp-3")
    assert ("accuracy may fall" in cli.errors) == warned


def test_small_images_get_the_published_method(cli):
    metrics = cli("train infoscissors --epochs 1")
    assert "link_bits" not in metrics
    assert not metrics["private"]
    assert metrics["bytes_to_server"] == 16 * 8 * 8 * 4


def test_several_devices_train_one_encoder(cli):
    accuracies = cli("train split --devices 3 --epochs 6")["device_accuracies"]
    assert len(accuracies) == 3
    assert min(accuracies) > 0.75


def test_mistakes(refusal):
    assert "must be under 1" in refusal("train infoscissors --lambda-d 0.6 --lambda-l 0.4")
    assert "lambda_d" in refusal("train infoscissors --lambda-d -1")
    assert "no layer 'x'" in refusal("train infoscissors --head-end x")
    assert "needs a defence" in refusal("train split --strength 1")


def test_channels():
    x = 5 * torch.randn(4, 10, 1000)
    assert (Channel("noise", 0.5)(x) - x).abs().mean() == pytest.approx(
        0.5 * x.abs().mean().item(), rel=0.03
    )
    assert torch.allclose(Channel("laplace", 1e-9)(x).abs().mean((1, 2)), torch.ones(4))
    assert (Channel("mid", 1)(x) - x).std() == pytest.approx(1, rel=0.03)
    sent = Channel("compression", 0.9)(x)
    assert (sent != 0).sum() == 4000
    assert sent[0][sent[0] != 0].abs().min() >= x[0][sent[0] == 0].abs().max()
    assert (Channel("ppdl", 0.9)(x) != 0).float().mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("defence", CHANNELS)
def test_a_baseline_stays_on_at_inference(cli, defence):
    metrics = cli(f"train split --defence {defence} --epochs 2 --batch-size 64 --out r")
    assert metrics["test_accuracy"] > 0.15
    assert cli("eval r")["test_accuracy"] == metrics["test_accuracy"]
