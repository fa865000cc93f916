"""The cases of `privkernels bench` under pytest-benchmark.

pytest bench --benchmark-group-by=param:name
"""

import pytest

from privkernels.bench import ops, steps

OPS = ops.HEADLINE | ops.AWKWARD


@pytest.mark.parametrize("kind", ["fused", "eager"])
@pytest.mark.parametrize("name", OPS)
def test_op(benchmark, name, kind):
    case = OPS[name]()
    benchmark(case.bind(getattr(case, kind)))


@pytest.mark.parametrize("kind", steps.kinds())
@pytest.mark.parametrize("name", steps.SMALL)
def test_step(benchmark, name, kind):
    benchmark.pedantic(steps.SMALL[name]().step(kind), rounds=5, warmup_rounds=1)
