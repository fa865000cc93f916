"""A private model under torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from loops import (
    classify,
    clipped,
    epoch,
    keeping,
    make_private,
    padded,
    pooling,
    record_gradients,
    table,
    texts,
)
from oracle import Net, loop_sum, private, relative_error, rows, step, wavy
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import privkernels as pk

pytestmark = pytest.mark.filterwarnings("error:.*without torch.compile")


class Backend:
    """Counts the graphs that it gets, and their runs."""

    def __init__(self, inner=lambda graph, _: graph.forward):
        self.inner, self.graphs, self.runs, self.options = inner, [], 0, None

    def __call__(self, graph, examples, **options):
        self.graphs.append(graph)
        self.options = options
        compiled = self.inner(graph, examples)

        def run(*inputs):
            self.runs += 1
            return compiled(*inputs)

        return run

    def count(self, name):
        nodes = [node for graph in self.graphs for node in graph.graph.nodes]
        return sum(getattr(node.target, "__name__", node.target) == name for node in nodes)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))


def data(*shape):
    return (torch.randn(7, *(shape or (6,)), dtype=torch.float64),)


def assert_exact(model, backend, loss, batch, sizes=(7, 5), tolerance=1e-11, part=None, **options):
    twin = copy.deepcopy(model)
    bound = loop_sum(twin, loss, batch)[1]
    optimizer = private(model, bound)
    (model if part is None else part).compile(backend=backend, **options)
    for size in sizes:
        some = rows(batch, slice(size))
        expected = loop_sum(twin, loss, some, bound)[0]
        assert relative_error(step(model, optimizer, loss, some), expected) < tolerance


def compiled_step(model, loss, batch):
    optimizer = private(model)
    return step(torch.compile(model, backend="eager"), optimizer, loss, batch)


def test_one_graph_serves_every_batch_size_and_no_layer_runs_twice():
    backend, model, options = Backend(aot_eager), mlp().double(), {"level": 3}
    assert_exact(model, backend, wavy, data(), (7, 2, 6, 3), fullgraph=True, options=options)
    assert (len(backend.graphs), backend.runs, backend.count("linear")) == (1, 4, 2)
    assert backend.options == {"options": options}
    with torch.profiler.profile() as profile:
        model(*data())
    assert sum(event.name == "aten::addmm" for event in profile.events()) == 2


def test_poisson_batches_of_none_and_one():
    backend, model, records = Backend(), mlp(), table(6)
    gradients = record_gradients(model, classify, records)
    model, optimizer, loader = make_private(model, records, 1, max_grad_norm=0.5)
    model, seen = torch.compile(model, backend=backend, fullgraph=True), set()
    inputs = torch.stack([x for x, _ in records])
    while not seen >= {0, 1, 2, 3}:
        for x, y in loader:
            got = epoch(model, optimizer, [(x, y)])
            drawn = torch.tensor([row in x.tolist() for row in inputs.tolist()])
            torch.testing.assert_close(got, clipped(gradients[drawn], 0.5), rtol=0, atol=1e-6)
            seen.add(len(x))
    assert len(backend.graphs) == 2  # dynamo keeps one row apart


def squashed(x, weight):
    return F.linear(x, weight).tanh()


@pytest.mark.parametrize(
    ("how", "graphs", "layers"),
    [
        ("before", 1, 4),
        ("blocks", 1, 1),
        ("blocks before", 1, 1),
        ("function", 1, 1),
        ("step", 1, 4),
    ],
)
def test_ways_to_compile(how, graphs, layers):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
    model = Net(
        lambda m, x: m.blocks[1](m.blocks[0](m.first(m.a(x), m.w))),
        first=squashed,
        a=nn.Linear(6, 6),
        w=torch.randn(6, 6),
        blocks=blocks,
    ).double()
    backend, batch, train = Backend(), data(), step
    expected, bound = loop_sum(model, wavy, batch)
    if how == "before":
        model = torch.compile(model, backend=backend)
    elif how == "blocks before":
        blocks[0], blocks[1] = (torch.compile(block, backend=backend) for block in blocks)
    optimizer = private(model, bound)
    if how == "blocks":
        for block in blocks:
            block.compile(backend=backend)
    elif how == "function":
        model.first = torch.compile(squashed, backend=backend)
    elif how == "step":
        train = torch.compile(step, backend=backend)
    for _ in range(2):
        assert relative_error(train(model, optimizer, wavy, batch), expected) < 1e-11
    with_layers = [graph for graph in backend.graphs if "linear" in graph.code]
    assert (len(with_layers), backend.count("tie")) == (graphs, layers)


def test_evaluation_is_compiled_as_a_plain_model():
    backend, model, (x,) = Backend(), mlp().double(), data()
    expected = model(x)
    private(model)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend=backend)(x), expected)
    assert (len(backend.graphs), backend.count("linear"), backend.count("tie")) == (1, 2, 0)


def odd_uses(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.places(torch.arange(5))
    y = m.a(m.attend(x, x, x, need_weights=False)[0] * m.gain)
    y += m.shift
    return torch.einsum("btd,de->bte", y, m.mix) @ m.a.weight.T


def odd():
    shapes = {"token": (1, 1, 6), "gain": (6,), "shift": (6,), "mix": (6, 6)}
    return Net(
        odd_uses,
        attend=nn.MultiheadAttention(6, 2, batch_first=True),
        places=nn.Embedding(5, 6),
        a=nn.Linear(6, 6),
        **{name: torch.randn(shape) / 3 for name, shape in shapes.items()},
    )


def cnn():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3, stride=2))
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding="same"), nn.GroupNorm(2, 4), nn.ReLU(), normed)


@torch.compiler.disable
def eagerly(layer, x):
    return layer(x)


def broken(m, x):
    weight = m.a.weight.tanh()
    x = eagerly(m.b, m.a(x))
    return F.linear(x, weight)


def checkpointed(reentrant=False):
    return Net(
        lambda m, x: m.b(checkpoint(m.block, m.a(x), use_reentrant=reentrant)),
        a=nn.Linear(6, 6),
        block=mlp(),
        b=nn.Linear(3, 3),
    )


MODELS = {
    "cnn": (cnn, (2, 5, 5), 1),
    "odd uses": (odd, (4, 6), 1),
    "graph break": (lambda: Net(broken, a=nn.Linear(6, 6), b=nn.Linear(6, 6)), (4, 6), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_exact(name):
    (make, shape, graphs), backend = MODELS[name], Backend(aot_eager)
    assert_exact(make().double(), backend, wavy, data(*shape))
    assert (len(backend.graphs), backend.runs) == (graphs, 2 * graphs)


def test_floats_that_are_inputs_of_the_graph():
    backend, model = Backend(), nn.Sequential(nn.LayerNorm(6), nn.LeakyReLU(0.3)).double()
    assert_exact(model, backend, wavy, data(), (7, 6, 5, 4), dynamic=True)
    assert backend.runs == 4
    assert len(backend.graphs) <= 2  # dynamo starts again, to make constants of them


def test_a_frame_that_dynamo_skips_is_recorded_eagerly():
    def run(m, x):
        return m.b(skipped(m.attend, x, x, x)[0])

    skipped = torch.compiler.disable(nn.MultiheadAttention.forward, recursive=False)
    model = Net(run, attend=nn.MultiheadAttention(6, 2, batch_first=True), b=mlp()).double()
    assert_exact(model, backend := Backend(), wavy, data(4, 6))
    assert backend.count("tie") == 2


def test_a_checkpoint_inside_the_graph():
    with pytest.warns(UserWarning, match="saves little memory"):
        assert_exact(checkpointed().double(), "aot_eager", wavy, data())


def test_a_checkpoint_around_a_compiled_block_keeps_no_input_and_may_run_twice(monkeypatch):
    def loss(model, x):
        kept = len(inputs)
        total = wavy(model, x)
        assert all(storage.expired() for storage in inputs[kept:])
        return total

    def backend(graph, examples):
        def run(*given):
            outputs = compiled(*given)
            inputs.append(StorageWeakRef(outputs[-1].untyped_storage()))
            return outputs

        compiled = aot_eager(graph, examples)
        return run

    inputs, model = [], checkpointed().double()
    monkeypatch.setattr("privkernels.dp.loop.instalments.LEAST_VALUES", 70)
    assert_exact(model, backend, loss, data(), sizes=(3, 7), part=model.block)
    assert len(inputs) == 2 + 3  # too few values for a second pass, and then enough


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_in_an_eager_checkpoint(reentrant):
    backend, model = Backend(aot_eager), checkpointed(reentrant).double()
    twice = lambda model, x: wavy(model, x) + wavy(model, x.cos())  # noqa: E731
    assert_exact(model, backend, twice, data(), part=model.block)
    assert (backend.count("tie"), backend.runs) == (2, 8)


def test_llama_with_lora_under_autocast():
    def loss(model, ids):
        exact = next(model.parameters()).dtype == torch.float64
        with torch.autocast("cpu", torch.bfloat16, enabled=not exact):
            return model(ids, labels=ids).loss

    transformers, peft = map(pytest.importorskip, ["transformers", "peft"])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, intermediate_size=8, **sizes)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    backend, batch = Backend(aot_eager), (torch.randint(20, (7, 4)),)
    tolerance = 2 * torch.finfo(torch.bfloat16).eps
    assert_exact(model, backend, loss, batch, tolerance=tolerance, fullgraph=True)
    assert (len(backend.graphs), backend.runs) == (1, 2)


def test_padded_lengths_cost_one_more_graph_and_pass_the_check():
    backend, model, records = Backend(), pooling(), texts()
    model, optimizer, _ = make_private(model, records, 4, padded, poisson_sampling=False)
    model.compile(backend=backend)
    for size in (24, 2, 3, 5):
        expected = clipped(record_gradients(model, classify, records[:size], padded), 1.0)
        got = epoch(model, optimizer, [padded(records[:size])])
        assert relative_error(got, expected) < 2e-5
    assert len(backend.graphs) == 2


def test_an_input_that_changes_after_its_layer_is_saved_as_it_was():
    def run(m, x):
        hidden = x.cos()
        y = m.a(hidden)
        return y * (hidden.add_(1) if torch.compiler.is_compiling() else hidden + 1)

    assert_exact(Net(run, a=nn.Linear(6, 6)).double(), "aot_eager", wavy, data())


def test_a_kept_activation_may_join_the_loss():
    loss = lambda model, x: wavy(model, x) + model.hidden.square().mean()  # noqa: E731
    assert_exact(keeping().double(), "aot_eager", loss, data())


def test_dropout_draws_the_eager_model_s_secret_masks():
    def train(model, compile, key):
        generator = torch.Generator().manual_seed(key)
        optimizer = private(model := copy.deepcopy(model), noise_generator=generator)
        if compile:
            model.compile(backend="aot_eager")
        return torch.stack([step(model, optimizer, wavy, batch) for _ in range(2)])

    model, batch = mlp().double().insert(1, nn.Dropout()), data()
    with pytest.warns(UserWarning, match="seeded"):
        eager, same, other = (train(model, *case) for case in [(False, 1), (True, 1), (True, 2)])
    assert relative_error(same, eager) < 1e-11
    assert min(relative_error(other, same), relative_error(same[1], same[0])) > 0.1


def test_mixing_that_only_the_compiled_graph_does_is_refused():
    def run(m, x):
        return m.a(x - x.mean(0) if torch.compiler.is_compiling() else x)

    with pytest.raises(pk.PrivacyError, match="change another's gradient"):
        compiled_step(Net(run, a=mlp()).double(), wavy, data())


def test_a_gradient_from_outside_the_graph_is_refused():
    def loss(model, x):
        return wavy(model, x) + torch.stack([p.norm() for p in model.parameters()]).sum()

    with pytest.raises(pk.PrivacyError, match="outside the model's forward"):
        compiled_step(mlp().double(), loss, data())


def test_a_gradient_penalty_is_refused():
    def loss(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    with pytest.raises(pk.PrivacyError, match="no second derivative"):
        compiled_step(mlp().double(), loss, data())


def test_the_model_s_mean_over_unmasked_targets_is_refused_only_if_it_is_used():
    def run(m, x, y):
        logits = m.a(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), y.flatten())

    model, (x,), y = Net(run, a=nn.Linear(6, 3)).double(), data(4, 6), torch.randint(3, (7, 4))
    optimizer, masked = private(model), y.clone()
    masked[6, 0] = -100
    model.compile(backend="aot_eager")
    step(model, optimizer, lambda model, *batch: model(*batch)[1], (x, y))
    step(model, optimizer, lambda model, *batch: model(*batch)[0].sin().mean(), (x, masked))
    with pytest.raises(pk.PrivacyError, match="number of unmasked targets"):
        step(model, optimizer, lambda model, *batch: model(*batch)[1], (x, masked))


def test_a_graph_that_cannot_be_private_runs_eagerly_and_says_why():
    def run(m, x):
        return x @ m.w.T if torch.compiler.is_compiling() else F.linear(x, m.w)

    with pytest.warns(UserWarning, match="without torch.compile: .* not the one that was probed"):
        assert_exact(Net(run, w=torch.randn(3, 6)).double(), "eager", wavy, data())


def test_an_older_torch_runs_eagerly_and_says_so(monkeypatch):
    monkeypatch.setattr("privkernels.dp.compiled.compiler.OLDEST_TORCH", "99")
    with pytest.warns(UserWarning, match="without torch.compile: .* needs torch 99"):
        assert_exact(mlp().double(), backend := Backend(), wavy, data(), fullgraph=True)
    assert not backend.graphs


def test_inductor_keeps_its_options_but_for_cuda_graphs_and_its_own_generator(monkeypatch):
    def compile_fx(graph, _, config_patches, **__):
        options.update(config_patches)
        return graph.forward

    options = {}
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    with pytest.warns(UserWarning, match="without the compiler's CUDA graphs"):
        assert_exact(mlp().double(), "inductor", wavy, data(), mode="max-autotune")
    assert options["max_autotune"]
    assert options["fallback_random"]
    assert not options["triton.cudagraphs"]
