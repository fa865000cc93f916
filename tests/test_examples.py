"""The README's snippets run, and the benchmarks' rivals compute what the ops do."""

import re
from pathlib import Path

import pytest
import torch

import privkernels as pk
from privkernels.bench import ops

ROOT = Path(__file__).parents[1]


def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(snippet, scope)
    assert 2.9 < scope["engine"].get_epsilon(1e-5) <= 3


@pytest.mark.parametrize("page", ["pdsgd", "membership", "cmim", "pkd", "infoscissors"])
def test_method_pages(scratch, page):
    x = torch.randn(256, 1, 8, 8)
    y = (x.mean((1, 2, 3)) > 0).long()

    def network():
        layers = [torch.nn.Linear(64, 64) for _ in range(3)]
        return torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Linear(64, 10))

    model, loader = network(), list(zip(x.split(64), y.split(64), strict=True))
    before = model[1].weight.clone()
    scope = {"pk": pk, "torch": torch, "F": torch.nn.functional, "x": x, "y": y, "model": model}
    scope |= {"x_test": -x, "y_test": 1 - y, "teacher": network(), "loader": loader}
    scope |= {"train_like_it": lambda x, y: network()}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S):
        exec(snippet, scope)
    assert "result" in scope or not torch.equal(before, model[1].weight)


def test_opacus_import_paths():
    imports = re.search(r"```python\n(.*?)```", (ROOT / "docs/migration.md").read_text(), re.DOTALL)
    scope = {}
    exec(imports[1], scope)
    assert all(getattr(pk, name) is value for name, value in scope.items() if name[0] != "_")


@pytest.mark.parametrize(
    "make",
    [lambda: ops.ghost(3, 4, 20, 21), lambda: ops.sqdist(3, 4, 5), lambda: ops.count(30, 2),
     lambda: ops.cka(2, 9, 5), lambda: ops.cmi(12, 4, 3), lambda: ops.club(5, 7)],
)  # fmt: skip
def test_the_eager_rival_agrees(make):
    case = make()
    torch.testing.assert_close(
        case.bind(case.fused)(), case.bind(case.eager)(), check_dtype=False, atol=1e-5, rtol=1e-5
    )
