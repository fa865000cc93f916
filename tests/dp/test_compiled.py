"""A program that asks for torch.compile trains eagerly, and as exactly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from loops import classify, clipped, epoch, make_private, record_gradients, table
from oracle import Net, loop_sum, private, relative_error, step, wavy
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*without torch.compile")


class Backend:
    """Keeps the graphs that it gets."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, examples):
        self.graphs.append(graph)
        return graph.forward

    def layers(self):
        return sum(graph.code.count("nn.linear(") for graph in self.graphs)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))


def data(*shape):
    return (torch.randn(7, *(shape or (6,)), dtype=torch.float64),)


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
    assert not backend.graphs


def squashed(x, weight):
    return F.linear(x, weight).tanh()


@pytest.mark.parametrize("how", ["before", "after", "blocks", "blocks before", "function", "step"])
def test_ways_to_compile(how, recwarn):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
    model = Net(
        lambda m, x: checkpoint(
            m.blocks[1], m.blocks[0](m.first(m.a(x), m.w)), use_reentrant=False
        ),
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
    if how == "after":
        model.compile(backend=backend, fullgraph=True)
    elif how == "blocks":
        for block in blocks:
            block.compile(backend=backend)
    elif how == "function":
        model.first = torch.compile(squashed, backend=backend)
    elif how == "step":
        train = torch.compile(step, backend=backend)
    for _ in range(2):
        assert relative_error(train(model, optimizer, wavy, batch), expected) < 1e-11
    assert not backend.layers()
    told = sum("without torch.compile" in str(own.message) for own in recwarn)
    assert told == (how != "function")


def test_evaluation_is_compiled_as_a_plain_model():
    backend, model, (x,) = Backend(), mlp().double(), data()
    expected = model(x)
    private(model)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend=backend)(x), expected)
    assert (len(backend.graphs), backend.layers()) == (1, 2)


def test_a_language_models_own_loss():
    def loss(model, ids):
        return model(ids, labels=ids.masked_fill(ids < 5, -100)).loss

    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, intermediate_size=8, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(20, (7, 6))
    ids[:, -1] = 9
    expected, bound = loop_sum(copy.deepcopy(model), loss, (ids,))
    optimizer = private(model, bound)
    found = step(torch.compile(model, backend="eager", fullgraph=True), optimizer, loss, (ids,))
    assert relative_error(found, expected) < 2e-5
