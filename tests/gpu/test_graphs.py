"""CUDA graphs: real ones if TEST_DEVICE names a GPU, else emulated."""

import copy
import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import Net, flat, loop_sum, private, relative_error, step, wavy
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.dp.accounting.correlation import Correlation, Plan
from privkernels.dp.cuda_graphs.micro_batch import MicroBatchGraph
from privkernels.dp.gradients import two_pass
from privkernels.ops._gpu.capture import GraphRecorder
from privkernels.ops.clipping import sq_norms
from privkernels.ops.noise import reference
from privkernels.ops.noise.graphed import GraphedNoise
from privkernels.runtime import memory
from privkernels.tasks.supervised import Supervised

pytest.importorskip("triton")
import emulated_graphs

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type != "cpu"

pytestmark = pytest.mark.filterwarnings(
    "ignore:noise_generator is seeded", "ignore:The CUDA Graph is empty"
)


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    if ON_GPU:
        gc.collect()  # earlier tests' graphs must not be destroyed in a capture
    else:
        emulated_graphs.install(monkeypatch)
    torch.set_default_device(None)  # as in a user's loop, whose loader is on the CPU
    yield
    torch.set_default_device(DEVICE if ON_GPU else None)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize("what", ["add_noise_", "clip_and_noise", "an old key"])
def test_noise_is_refused_in_another_graph(what):
    stream, x = pk.NoiseStream(), torch.ones(2, 3, device=DEVICE)
    key = stream._draw()
    work = {
        "add_noise_": lambda: pk.ops.add_noise_(x, 1.0, stream=stream),
        "clip_and_noise": lambda: pk.ops.clip_and_noise(x, 1.0, 1.0),
        # As torch.compile's reduce-overhead may call it, with the draw outside the capture.
        "an old key": lambda: torch.ops.privkernels.add_noise_(
            [x], torch.ones((), device="cpu"), key
        ),
    }
    with pytest.raises(RuntimeError, match="every replay would repeat it"):
        captured(work[what])
    assert x.eq(1).all()


@pytest.mark.parametrize("part", ["forward", "backward", "step"])
def test_a_private_step_is_refused_in_another_graph(part):
    model, x = nn.Linear(3, 2, device=DEVICE), torch.randn(4, 3, device=DEVICE)
    optimizer = private(model, noise=1.0)
    step(model, optimizer, wavy, (x,))
    loss = wavy(model, x)
    work = {"forward": lambda: model(x), "backward": loss.backward, "step": optimizer.step}
    with pytest.raises(pk.PrivacyError, match="unchecked and uncharged"):
        captured(work[part])
    assert len(optimizer._mechanism.accountant) == 1


def test_an_op_without_noise_replays_in_another_graph(kernels):
    rows = [torch.randn(3, 40, device=DEVICE), torch.randn(3, 2, 5, device=DEVICE)]
    sq_norms(rows)
    graph, norms = captured(lambda: sq_norms(rows))
    for _ in range(2):
        sq_norms(
            [torch.randn(2, 9, device=DEVICE)]
        )  # its table must not take the place of the graph's
        for tensor in rows:
            tensor.normal_()
        graph.replay()
        expected = sum(tensor.double().flatten(1).square().sum(1) for tensor in rows)
        torch.testing.assert_close(norms, expected)


@pytest.mark.parametrize("name", ["clip", "count", "ghost", "cka", "cmi", "club", "head"])
def test_the_ops_replay_in_a_users_graph(monkeypatch, name):
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "triton")
    z, labels = torch.randn(6, 4, device=DEVICE), torch.arange(6, device=DEVICE) % 2
    op = {
        "clip": lambda z: pk.ops.clip_and_sum(z, 0.5)[0],
        "count": lambda z: pk.ops.plausible_count(z[0], z[1], z, 1.0, 2.0),
        "ghost": lambda z: pk.ops.ghost_sq_norm(z.view(2, 3, 4), z.view(2, 3, 4)),
        "cka": lambda z: pk.ops.cka_matrix(z, z.square()).sum(),
        "cmi": lambda z: pk.ops.power_cmi(z, labels, [0.5, 1.0]),
        "club": lambda z: pk.ops.club_categorical(z, labels) + pk.ops.club_gaussian(z, z),
        "head": lambda z: pk.ops.linear_cross_entropy(z, z, labels).sum(),
    }[name]

    def work():
        if name in ("clip", "count", "ghost"):
            return op(z)
        value = op(leaf := z.detach().requires_grad_())
        return value.detach(), *torch.autograd.grad(value, leaf)

    work()
    graph, replayed = captured(work)
    z.normal_()[0] *= 1e6  # which takes CKA to float64
    graph.replay()
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "reference")
    torch.testing.assert_close(replayed, work(), rtol=1e-4, atol=1e-5)


def classifier(*middle):
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), *middle, nn.Linear(4, 3, bias=False))


def mean_loss(model, x, y):
    return F.cross_entropy(model(x), y)


class Run:
    """A private loop over 24 records, with a graphed step of 4 examples at a time."""

    def __init__(self, model, *, x=None, batch_size=6, noise=0.0, lr=0.0, size=4, **options):
        public, model = torch.Generator().manual_seed(1), model.to(DEVICE)
        x = torch.randn(24, 5, generator=public) if x is None else x
        data = TensorDataset(x, torch.randint(3, (24,), generator=public))
        self.model, self.engine, self.calls = model, pk.PrivacyEngine(accountant="rdp"), 0
        _, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=lr),
            data_loader=DataLoader(data, batch_size),
            noise_multiplier=noise,
            noise_generator=pk.NoiseStream(0),
            **{"max_grad_norm": 1.0, **options},
        )
        self.step = self.optimizer.graphed(self.losses, size)
        self.batches = (batch for _ in range(1000) for batch in self.loader)

    def losses(self, batch):
        self.calls += 1
        return F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")

    def graphed(self, batch=None):
        self.loss = self.step(batch or next(self.batches))
        return flat(p.grad for p in self.model.parameters() if p.requires_grad)

    def eager(self):
        batch = [tensor.to(DEVICE) for tensor in next(self.batches)]
        return step(self.model, self.optimizer, mean_loss, batch)

    def until_replayed(self):
        while not self.step.replays:
            self.graphed()
        return self

    def assert_exact(self, views=1):
        """Takes a step, and returns its number of examples."""
        batch = next(self.batches)
        plain = [tensor.to(DEVICE) for tensor in plain_copy(batch)]
        got, bound = self.graphed(batch), self.optimizer.max_grad_norm
        if not len(plain[0]):
            assert not got.any()
            return 0
        expected, _ = loop_sum(self.model, mean_loss, plain, bound, views)
        torch.testing.assert_close(got * self.optimizer.expected_batch_size, expected, **CLOSE)
        with torch.no_grad():
            loss = mean_loss(self.model, *plain).item()
        assert self.loss.item() == pytest.approx(loss, rel=1e-5, nan_ok=True)
        return len(plain[0]) // views


CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def plain_copy(batch):
    with torch._C.DisableTorchFunctionSubclass():
        return [tensor.clone() for tensor in batch]


def test_batches_of_any_size_get_the_oracles_gradient():
    run, replayed = Run(classifier(), batch_size=2, size=3).until_replayed(), set()
    while not {0, 1, 3, 4} <= replayed:
        calls = run.calls
        examples = run.assert_exact()
        replayed |= {examples} if run.calls == calls else set()


def test_a_run_has_the_eager_runs_noise_weights_and_epsilon():
    """With every setting changed on the way, a draw between replays, and a resume."""
    model = classifier()
    graphed, eager = (Run(each, noise=1.0, lr=0.1) for each in (model, copy.deepcopy(model)))
    changes = {
        3: lambda optimizer: setattr(optimizer, "noise_multiplier", 2.0),
        4: lambda optimizer: optimizer._stream._draw(),
        5: lambda optimizer: setattr(optimizer, "max_grad_norm", 0.25),
        6: lambda optimizer: optimizer.param_groups[0].update(lr=0.5),
        7: lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    }
    for index in range(9):
        for run in (graphed, eager) if index in changes else ():
            changes[index](run.optimizer)
        assert relative_error(graphed.graphed(), eager.eager()) < 1e-3  # a step of the noise's grid
    assert graphed.step.replays > 8
    assert relative_error(*(flat(run.model.parameters()) for run in (graphed, eager))) < 1e-3
    assert graphed.optimizer._stream.state_dict() == eager.optimizer._stream.state_dict()
    assert graphed.engine.accountant.history == [(1.0, 0.25, 3), (2.0, 0.25, 6)]
    pytest.importorskip("dp_accounting")
    assert graphed.engine.get_epsilon(1e-5) == eager.engine.get_epsilon(1e-5)
    assert graphed.engine.statement() == eager.engine.statement()


def test_correlated_noise_replays():
    model, plan = classifier(), Plan(1.0, 0.25, 8, Correlation(4, 3, 0.5))
    graphed, eager = (Run(m, noise=1.0, lr=0.1, _plan=plan) for m in (model, copy.deepcopy(model)))
    for _ in range(6):
        assert relative_error(graphed.graphed(), eager.eager()) < 1e-3
    assert graphed.step.replays


def test_the_graph_itself_advances_the_nonce(kernels):
    sums, outputs = torch.zeros(2, 1, 300, device=DEVICE)
    stream, twin = pk.NoiseStream(0), pk.NoiseStream(0)
    noise = GraphedNoise([sums], [outputs], GraphRecorder(sums.device))
    for replay in (lambda: noise(1.0, 0.5, stream), noise._replay):
        expected = [sums.zero_().cpu().clone()]
        reference.add_noise(expected, 1.0, 0.5, twin._draw())
        replay()
        assert relative_error(outputs.cpu(), expected[0]) < 1e-3


def test_the_kernels_of_every_fast_rule_replay(kernels):
    def forward(m, x):
        tokens = m.norm(m.words(x.abs().long().clamp(max=2)) + x[..., None])
        image = m.image(tokens.mT[..., None]).flatten(2).mT
        return m.wide(image.tanh()).mean(1) @ m.words.weight.T

    image = nn.Sequential(nn.Conv2d(16, 4, 1), nn.GroupNorm(2, 4), nn.Conv2d(4, 16, 1))
    parts = {"words": nn.Embedding(3, 16), "norm": nn.LayerNorm(16), "wide": nn.Linear(16, 16)}
    run = Run(Net(forward, image=image, **parts), batch_size=3, size=5)
    with pytest.MonkeyPatch.context() as checks:  # which would take the interpreter long
        if not ON_GPU:
            checks.setenv("PRIVKERNELS_BACKEND", "reference")
        run.until_replayed()
    run.optimizer.max_grad_norm, replays = 0.5, run.step.replays  # so that it captures anew
    assert run.assert_exact()
    assert run.step.replays > replays


def test_a_record_of_nan_spoils_neither_its_batch_nor_the_padding():
    x = torch.randn(24, 5)
    run = Run(classifier(), x=x, batch_size=3).until_replayed()
    x[::2, 0], replays = torch.nan, run.step.replays
    while run.step.replays < replays + 4:
        run.assert_exact()


@pytest.mark.parametrize("options", [{"augmentation_multiplicity": 2}, {"units": range(24)}])
def test_units_of_one_size(options):
    run = Run(classifier(), **options).until_replayed()
    run.assert_exact(options.get("augmentation_multiplicity", 1))


def test_a_checkpointed_models_two_passes_replay(monkeypatch):
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False).tanh()
        return x

    monkeypatch.setattr(two_pass, "LEAST_VALUES", 0)
    blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(5))
    run = Run(Net(forward, blocks=blocks)).until_replayed()
    replays = run.step.replays
    run.assert_exact()
    assert run.step.replays > replays


def test_dropout_is_fresh_and_secret():
    def gradients(public_seed):
        torch.manual_seed(0)
        run = Run(classifier(nn.Dropout()), batch_size=24, size=24).until_replayed()
        torch.manual_seed(public_seed)
        generator = torch.cuda if ON_GPU else torch
        state, calls = generator.get_rng_state(), run.calls
        found = torch.stack([run.graphed(), run.graphed()])
        assert run.calls == calls
        assert generator.get_rng_state().equal(state)
        return found

    one, other = gradients(1), gradients(2)
    assert relative_error(*one) > 0.05
    torch.testing.assert_close(one, other, **CLOSE)


def test_a_later_secret_check_catches_a_loss_that_has_begun_to_mix():
    run, mixing = Run(classifier()), torch.zeros((), device=DEVICE)

    def losses(batch):
        return run.losses([batch[0] + mixing * batch[0].mean(0), batch[1]])

    run.step = run.optimizer.graphed(losses, 4)
    run.until_replayed()
    mixing.fill_(1)
    with pytest.raises(pk.PrivacyError, match="change another's gradient"):
        [run.graphed() for _ in range(60)]
    with pytest.raises(pk.PrivacyError):
        run.optimizer.step()


def test_a_model_that_mixes_only_under_capture_is_refused():
    def forward(m, x):
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return m.layers(x - x.mean(0) if capturing else x)

    with pytest.raises(pk.PrivacyError, match="in the CUDA graph one example changes"):
        Run(Net(forward, layers=classifier())).until_replayed()


def test_a_gradient_that_is_kept_never_shows_a_sum_without_noise():
    run = Run(classifier(), noise=1.0).until_replayed()
    released, kept = run.graphed(), [p.grad for p in run.model.parameters()]
    manager = pk.BatchMemoryManager(
        data_loader=run.loader, max_physical_batch_size=2, optimizer=run.optimizer
    )
    with manager as loader:
        steps, first = len(run.engine.accountant), next(iter(loader))
        run.step(first)
        assert len(run.engine.accountant) == steps
        assert flat(kept).equal(released)
        with pytest.raises(pk.PrivacyError, match="twice on the same rows"):
            run.step(first)


def test_a_batch_that_is_stepped_on_again_earns_no_amplification():
    run = Run(classifier(), noise=1.0).until_replayed()
    run.graphed(batch := next(run.batches))
    with pytest.warns(UserWarning, match="not freshly sampled"):
        run.graphed(batch)
    assert run.engine.accountant.history[-1] == (0.5, 1.0, 1)


def test_new_weights_and_frozen_ones_are_followed():
    run = Run(classifier()).until_replayed()
    run.model[0].bias.requires_grad_(False)
    run.model[0].weight.data = torch.randn(4, 5, device=DEVICE)
    replays = run.step.replays
    while run.step.replays == replays:
        run.assert_exact()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: (x - x.mean(0), y), "as the private data loader gave it"),
        (lambda x, y: (x.view(-1).sub_(1), x, y)[1:], "as the private data loader gave it"),
        (lambda x, y: plain_copy([x, y]), "as the private data loader gave it"),
        (lambda x, y: (x, y.tolist()), "keep for all later batches"),
    ],
)
def test_a_batch_that_a_graph_cannot_follow_is_refused(change, cause):
    run = Run(classifier())
    with pytest.raises(pk.PrivacyError, match=cause):
        run.step(change(*next(run.batches)))
    assert not len(run.engine.accountant)


def test_what_graphs_do_not_support_is_refused():
    adaptive = {
        "clipping": "adaptive", "target_unclipped_quantile": 0.5, "clipbound_learning_rate": 0.1,
        "max_clipbound": 2, "min_clipbound": 0.1, "unclipped_num_std": 1,
    }  # fmt: skip
    with pytest.raises(pk.PrivacyError, match="adaptive clipping"):
        Run(classifier(), **adaptive)
    run = Run(classifier())
    with pytest.raises(ValueError, match="one loss for each"):
        run.optimizer.graphed(lambda batch: run.losses(batch).mean(), 4)(next(run.batches))


@pytest.mark.filterwarnings("ignore:batches were drawn")
def test_a_loss_that_draws_noise_or_reads_a_value_is_refused():
    run = Run(classifier())

    def noisy(batch):
        return run.losses(batch) + pk.ops.add_noise_(torch.zeros((), device=DEVICE), 1.0)

    run.step = run.optimizer.graphed(noisy, 4)
    with pytest.raises(RuntimeError, match="every replay would repeat it"):
        run.until_replayed()
    if not ON_GPU:  # there it would spoil the process's CUDA context
        run = Run(classifier())
        run.step = run.optimizer.graphed(lambda b: run.losses(b) * torch.ones(()).item(), 4)
        with pytest.raises(RuntimeError, match="may read a value back"):
            run.until_replayed()


def test_a_loss_with_a_number_from_the_whole_batch_is_refused():
    """Every check finds it constant, and only an eager step would see it change."""
    run = Run(classifier())
    run.step = run.optimizer.graphed(lambda b: run.losses(b) * (b[0].abs().max() < 99), 4)
    with pytest.raises(pk.PrivacyError, match="computed from the whole batch"):
        run.until_replayed()


def test_the_manuals_graphed_loop():
    model = nn.Linear(3, 2, device=DEVICE)
    data = TensorDataset(torch.randn(120, 3), torch.randint(2, (120,)))
    _, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(data, 30), noise_multiplier=1.0, max_grad_norm=1.0,
    )  # fmt: skip
    scope = {"torch": torch, "F": F, "model": model, "optimizer": optimizer, "loader": loader}
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    exec(page.split("```python")[1].split("```")[0], scope)
    assert scope["step"].replays > 0


def test_people_with_different_numbers_of_rows():
    def steps(graphed):
        torch.manual_seed(0)
        people = [person for person in range(12) for _ in range(1 + person % 3)]
        run = Run(classifier(), units=people, rows_per_unit=3, batch_size=10, lr=0.1, noise=0.5)
        for _ in range(12):
            run.graphed() if graphed else run.eager()
        return flat(run.model.parameters()), run.step.replays

    (got, replays), (expected, _) = steps(True), steps(False)
    assert replays > 12
    torch.testing.assert_close(got, expected, **CLOSE)


def trained(folder, monkeypatch, **options):
    """The weights after a run of the trainer, and how many micro-batches graphs ran."""
    replays, replay = [], MicroBatchGraph.__call__
    monkeypatch.setattr(MicroBatchGraph, "__call__", lambda *a: replays.append(1) or replay(*a))
    public = np.random.default_rng(0)
    np.savez("a.npz", x=public.integers(0, 255, (80, 6, 6), np.uint8), y=np.arange(80) % 3)
    shared = {"data": "a.npz", "model": "mlp-2", "epochs": 2, "batch_size": 12, "out": folder}
    private = {"noise_multiplier": 1.0, "accountant": "rdp", "noise_seed": 0}
    pk.train(pk.DPSGDConfig(**shared | private | options, device=str(DEVICE)))
    return flat(load_file(f"{folder}/model.safetensors").values()), len(replays)


@pytest.mark.parametrize("options", [{}, {"augment": True, "augmentation_multiplicity": 2}])
def test_the_trainer_replays_graphs_without_being_asked(options, scratch, monkeypatch):
    got, replays = trained("graphed", monkeypatch, **options)
    monkeypatch.setattr(GraphRecorder, "takes", staticmethod(lambda device: False))
    expected, none = trained("eager", monkeypatch, **options)
    assert replays > 4
    assert not none
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


def test_the_trainer_runs_eagerly_where_it_must_and_says_why_once(scratch, monkeypatch):
    losses = Supervised.row_losses
    monkeypatch.setattr(
        Supervised, "row_losses", lambda *a: losses(*a) * torch.ones((), device=DEVICE).item()
    )
    with pytest.warns(match="runs eagerly") as said:
        got, replays = trained("eager", monkeypatch)
    assert not replays
    assert sum("runs eagerly" in str(each.message) for each in said) == 1
    monkeypatch.setattr(Supervised, "row_losses", losses)
    torch.testing.assert_close(got, trained("graphed", monkeypatch)[0], rtol=1e-3, atol=1e-4)


def test_a_step_picks_a_micro_batch_that_fits(monkeypatch):
    monkeypatch.setattr(memory, "bytes_for_activations", lambda *_: 1500)
    run, sizes = Run(classifier(), batch_size=24), []

    def losses(batch):
        sizes.append(len(batch[0]))
        return run.losses([tensor.to(DEVICE) for tensor in batch])

    run.step = pk.PrivateStep(run.optimizer, losses)
    assert run.assert_exact() == 24
    assert max(sizes) in (4, 8, 16)
