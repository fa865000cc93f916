"""The engine on a simulated GPU: no waiting, late refusals, two devices, and TF32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import Net, flat, loop_sum, private, relative_error, step, wavy
from simulated_gpu import GPU, OTHER, machine, syncs_of, true_values  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.bench.simulation import second_device
from privkernels.runtime.transfer import sent

pytestmark = pytest.mark.filterwarnings("ignore:noise_generator is seeded")


def tagger():
    return nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 5))


def token_loss(model, ids, targets):
    return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clipping": "automatic"},
        {"clipping": "per_layer", "max_grad_norm": [1.0] * 5},
        {"units": [row // 3 + row % 2 for row in range(96)], "rows_per_unit": 3},
    ],
    ids=["flat", "automatic", "per layer", "people"],
)
def test_a_step_without_a_check_does_not_wait(options):
    model = tagger().to(GPU)
    data = TensorDataset(torch.randint(9, (96, 4)), torch.randint(5, (96, 4)))
    model, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        data_loader=DataLoader(data, batch_size=8),
        noise_multiplier=1.0,
        noise_generator=pk.NoiseStream(0),
        **{"max_grad_norm": 1.0} | options,
    )

    def train(batch):
        token_loss(model, *(t.to(GPU, non_blocking=True) for t in batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    syncs = [syncs_of(lambda batch=batch: train(batch)) for batch in loader]
    assert syncs[0], "the first step is checked"
    assert sum(map(bool, syncs[1:])) <= 1, syncs[1:]  # the secret check


@pytest.mark.parametrize("noticed_by", ["a later step", "state_dict", "get_epsilon"])
def test_unequal_counts_teach_nothing_and_are_refused_late(noticed_by):
    model = tagger().to(GPU)
    optimizer = private(model)
    ids, targets = torch.randint(9, (6, 4), device=GPU), torch.randint(5, (6, 4), device=GPU)
    masked = targets.clone()
    masked[0, 0] = -100
    step(model, optimizer, token_loss, (ids, targets))
    assert not step(model, optimizer, token_loss, (ids, masked)).any()

    notice = {
        "a later step": lambda: step(model, optimizer, token_loss, (ids, targets)),
        "state_dict": optimizer.state_dict,
        "get_epsilon": lambda: optimizer._mechanism.accountant.get_epsilon(1e-5),
    }[noticed_by]
    with pytest.raises(pk.PrivacyError, match="number of unmasked targets"):
        notice()
    assert step(model, optimizer, token_loss, (ids, targets)).any()


def test_asking_for_epsilon_waits_for_a_flag_that_is_on_its_way():
    model = tagger().to(GPU)
    optimizer, ids = private(model), torch.randint(5, (6, 4), device=GPU)
    step(model, optimizer, token_loss, (ids, ids))
    masked = ids.clone()
    masked[0, 0] = -100
    assert not syncs_of(lambda: step(model, optimizer, token_loss, (ids, masked)))
    with pytest.raises(pk.PrivacyError, match="number of unmasked targets"):
        optimizer._mechanism.accountant.get_epsilon(1e-5)


def test_unequal_counts_in_a_checked_step_are_refused_at_once():
    model, ids = tagger().to(GPU), torch.randint(5, (6, 4), device=GPU)
    optimizer, masked = private(model), ids.clone()
    masked[0, 0] = -100
    with pytest.raises(pk.PrivacyError, match="number of unmasked targets"):
        step(model, optimizer, token_loss, (ids, masked))


def halves():
    """A model and its twin on the CPU. Each half has a ghost term and a stored one."""

    def run(m, ids):
        return m.second(m.first(ids).to(m.second[0].weight.device))

    first = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.LayerNorm(16))
    model = Net(run, first=first, second=nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)))
    twin = copy.deepcopy(model)
    model.first.to(GPU)
    model.second.to(OTHER)
    return model, twin


def on_host(model, optimizer, loss, batch):
    optimizer.zero_grad()
    loss(model, *batch).backward()
    optimizer.step()
    return flat(p.grad.cpu() for p in model.parameters())


@pytest.mark.parametrize("views", [1, 2])
def test_a_model_on_two_devices_is_exact(views):
    (model, twin), ids = halves(), torch.randint(9, (6, 3))
    expected, bound = loop_sum(twin, wavy, (ids,), views=views)
    with second_device():
        optimizer = private(model, bound, augmentation_multiplicity=views)
        assert relative_error(on_host(model, optimizer, wavy, (ids.to(GPU),)), expected) < 2e-5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clipping": "per_layer", "max_grad_norm": [0.1] * 9},
        {"units": [row // 3 + row % 2 for row in range(24)], "rows_per_unit": 3},
    ],
    ids=["flat", "per layer", "people"],
)
def test_two_devices_release_what_the_cpu_does(options):
    data, released = TensorDataset(torch.randint(9, (24, 3))), []
    for model, device in zip(halves(), (GPU, "cpu"), strict=True):
        model, optimizer, loader = pk.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=DataLoader(data, batch_size=8),
            noise_multiplier=0.0,
            noise_generator=pk.NoiseStream(0),
            **{"max_grad_norm": 0.3} | options,
        )
        with second_device():
            released.append(on_host(model, optimizer, wavy, (next(iter(loader))[0].to(device),)))
    assert relative_error(*released) < 2e-5


def test_each_device_gets_its_own_noise():
    model = nn.ModuleList(nn.Linear(100, 100, bias=False).to(device) for device in (GPU, OTHER))
    private(model, noise=1.0).step()
    noise = torch.stack([p.grad.cpu().flatten() for p in model.parameters()])
    assert (noise.cov() - torch.eye(2)).abs().max() < 0.1


def test_verify_takes_two_devices():
    with second_device():
        assert pk.verify(halves()[0], wavy, torch.randint(9, (5, 3), device=GPU))


def test_the_loader_works_where_the_gpu_is_the_default_device():
    model = tagger()
    loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        data_loader=DataLoader(range(4), batch_size=4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )[2]
    with GPU:
        assert sorted(next(iter(loader)).tolist()) == [0, 1, 2, 3]


def test_sent_does_not_wait():
    assert not syncs_of(lambda: sent(torch.arange(3), GPU))
    assert sent(torch.arange(3), GPU).tolist() == [0, 1, 2]


@pytest.fixture
def tf32():
    """cuDNN's convolutions use it by default, and many users switch it on for products."""
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    assert torch.backends.cudnn.enabled
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.cuda.matmul.fp32_precision = "none"


def convnet(leak=0.0):
    def run(m, x):
        x = m.b(m.a(x).tanh()).tanh()
        return m.head((x + leak * x.mean(0)).flatten(1))

    return Net(run, a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 8, 3), head=nn.Linear(32, 4))


@pytest.mark.usefixtures("tf32")
def test_a_correct_model_passes_under_tf32():
    model, images = convnet(), torch.randn(10, 3, 6, 6)
    expected, bound = loop_sum(model, wavy, (images,))
    model, images = model.to(GPU), images.to(GPU)
    assert pk.verify(model, wavy, images).error < 1e-5
    error = relative_error(on_host(model, private(model, bound), wavy, (images,)), expected)
    assert 1e-5 < error < 1e-2, "the step itself runs in TF32"


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("where", ["model", "loop"])
def test_mixing_as_faint_as_tf32s_rounding_is_refused(where):
    model, images = convnet(2e-3 * (where == "model")).to(GPU), torch.randn(10, 3, 6, 6, device=GPU)

    def loss(model, x):
        return wavy(model, x + 5e-3 * x.mean(0) if where == "loop" else x)

    loader = DataLoader(TensorDataset(images.cpu()), batch_size=10)
    model, _, loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        noise_generator=pk.NoiseStream(0),
    )
    with pytest.raises(pk.PrivacyError, match=r"mixes the examples|change another's gradient"):
        loss(model, next(iter(loader))[0].to(GPU)).backward()
