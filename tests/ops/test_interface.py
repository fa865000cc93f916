"""What holds for every op: registration, argument checks and the choice of back end."""

import contextlib
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import ones

from privkernels import NoiseStream, ops
from privkernels.ops import _dispatch, _native
from privkernels.ops.noise import example_key


def trained(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def freed(*shape):
    tensor = ones(shape)
    tensor.untyped_storage().resize_(0)
    return tensor


LABELS, ONE = torch.tensor([0, 1, 0, 1]).cpu(), ones(())
GRADIENTS = [torch.randn(5)], [torch.randn(5)], [torch.randn(3, 5)], ONE
REGISTERED = {
    "add_noise_": ([ones(3), ones(2, 2).T], ONE, example_key()),
    "clip_and_noise": ([ones(3, 4), ones(3)], ONE, ONE, example_key()),
    "clip_and_sum": ([ones(3, 4).half(), ones(3)], ones(2)),
    "ghost_sq_norm": (ones(2, 3, 4), ones(2, 3, 5).half(), None),
    "linear_cross_entropy": (trained(4, 3), trained(2, 3), None, LABELS, ONE, ONE),
    "pairwise_sqdist": (ones(2, 3), ones(4, 3)),
    "plausibility_log_ratios": GRADIENTS,
    "plausible_count": (*GRADIENTS, ONE, "bins", ONE / 2),
    "cka_matrix": ([trained(6, 3), trained(6, 2, 2)], 1, ONE, True),
    "club_gaussian": (trained(4, 3, 2), trained(4, 3, 2)),
    "club_categorical": (trained(4, 3), LABELS),
    "power_cmi": (trained(4, 3), LABELS, ones(2), None, 25 * ONE, True),
}


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.privkernels, name).default, REGISTERED[name])
    assert set(results.values()) == {"SUCCESS"}


MISTAKES = [
    ("x", lambda: ops.club_gaussian(ones(2, 3), ones(2, 4))),
    ("means", lambda: ops.club_gaussian(freed(2, 3), ones(2, 3))),
    ("labels", lambda: ops.club_categorical(ones(4, 1), LABELS)),
    ("labels", lambda: ops.club_categorical(ones(3, 2), LABELS)),
    ("max_norm", lambda: ops.clip_and_noise(ones(2, 3), 0, 1)),
    ("max_norm", lambda: ops.clip_and_noise(ones(2, 3), math.nan, 1)),
    ("max_norm", lambda: ops.clip_and_noise(ones(2, 3), "1", 1)),
    ("noise_multiplier", lambda: ops.clip_and_noise(ones(2, 3), 1, -1)),
    ("noise_multiplier", lambda: ops.clip_and_noise(ones(2, 3), 1e-200, 1e-200)),
    ("noise_multiplier", lambda: ops.clip_and_noise(ones(2, 3), 1e200, 1e200)),
    ("grads", lambda: ops.clip_and_noise([], 1, 1)),
    ("grads", lambda: ops.clip_and_noise(None, 1, 1)),
    ("grads", lambda: ops.clip_and_noise(ones(()), 1, 1)),
    ("grads", lambda: ops.clip_and_noise(ones(2, 3).long(), 1, 1)),
    ("grads", lambda: ops.clip_and_noise(ones(2, 3).to_sparse(), 1, 1)),
    ("grads", lambda: ops.clip_and_noise([ones(2, 3), ones(3, 3)], 1, 1)),
    ("grads", lambda: ops.clip_and_noise([ones(2, 3), ones(2, 3, device="meta")], 1, 1)),
    ("grads", lambda: ops.clip_and_noise(freed(2, 3), 1, 1)),
    ("stream", lambda: ops.clip_and_noise(ones(2, 3), 1, 1, stream=torch.Generator())),
    ("key", lambda: torch.ops.privkernels.clip_and_noise([ones(2, 3)], ONE, ONE, ones(1))),
    (r"grads\['b'\]", lambda: ops.clip_and_noise({"a": ones(2), "b": None}, 1, 1)),
    (r"one has \['a'\]", lambda: ops.clip_and_noise({"a": ones(2)}, {"b": 1}, 1)),
    ("max_norm has 1", lambda: ops.clip_and_sum([ones(2), ones(2)], [1])),
    (r"max_norm\[1\]", lambda: ops.clip_and_sum([ones(2), ones(2)], torch.tensor([1, 0]))),
    ("max_norm", lambda: ops.clip_and_sum([ones(2)], ones(2, 2))),
    ("offsets must rise", lambda: ops.ghost_sq_norm(ones(4, 2), ones(4, 2), [0, 2])),
    ("offsets must rise", lambda: ops.ghost_sq_norm(ones(4, 2), ones(4, 2), [1, 4])),
    ("offsets must rise", lambda: ops.ghost_sq_norm(ones(4, 2), ones(4, 2), [0, 3, 2, 4])),
    ("offsets", lambda: ops.ghost_sq_norm(ones(4, 2), ones(4, 2), [0.0, 4.0])),
    ("targets", lambda: ops.linear_cross_entropy(ones(4, 2), ones(1, 2), LABELS)),
    ("targets", lambda: ops.linear_cross_entropy(ones(4, 2), ones(2, 2), -LABELS)),
    ("targets", lambda: ops.linear_cross_entropy(ones(3, 2), ones(2, 2), LABELS)),
    ("weight", lambda: ops.linear_cross_entropy(ones(4, 2), ones(2, 3), LABELS)),
    ("softcap", lambda: ops.linear_cross_entropy(ones(1), ones(2, 1), ONE.long(), softcap=0)),
    ("seed", lambda: NoiseStream(0.5)),
    ("std", lambda: ops.add_noise_(ones(3), math.inf)),
    ("tensors", lambda: ops.add_noise_(ones(1).expand(3), 1)),
    ("tensors", lambda: ops.add_noise_([ones(3)] * 2, 1)),
    ("tensors", lambda: ops.add_noise_(ones(3, dtype=torch.complex64), 1)),
    ("inputs", lambda: ops.ghost_sq_norm(ones(2, 3), ones(2, 3, 4))),
    ("grad_outputs", lambda: ops.ghost_sq_norm(ones(2, 3, 4), ones(2, 4, 4))),
    ("y has 4", lambda: ops.pairwise_sqdist(ones(2, 3), ones(2, 4))),
    ("sigma", lambda: ops.plausibility_log_ratios(ones(3), ones(3), ones(2, 3), 0)),
    ("seed", lambda: ops.plausibility_log_ratios(ones(3), ones(4), ones(2, 3), 1)),
    ("noisy", lambda: ops.plausibility_log_ratios([ones(3)] * 2, ones(3), ones(2, 3), 1)),
    ("gamma", lambda: ops.plausible_count(*GRADIENTS, -1)),
    ("counting", lambda: ops.plausible_count(*GRADIENTS, 1, counting="all")),
    ("offset", lambda: ops.plausible_count(*GRADIENTS, 1, counting="bins")),
    ("four", lambda: ops.cka_matrix([ones(3, 2)])),
    ("ys", lambda: ops.cka_matrix([ones(5, 2)], [ones(6, 2)])),
    ("kernel", lambda: ops.cka_matrix([ones(5, 2)], kernel="cosine")),
    ("labels", lambda: ops.power_cmi(ones(4, 2), LABELS + 1, [1])),
    ("labels", lambda: ops.power_cmi(ones(4, 2), LABELS - 100, [1])),
    ("labels", lambda: ops.power_cmi(ones(4, 2), LABELS.float(), [1])),
    ("labels", lambda: ops.power_cmi(ones(5, 2), LABELS, [1])),
    ("powers", lambda: ops.power_cmi(ones(4, 2), LABELS, [])),
    ("powers", lambda: ops.power_cmi(ones(4, 2), LABELS, [-1])),
    ("omega", lambda: ops.power_cmi(ones(4, 2), LABELS, [1], omega=0)),
    ("log_centroids", lambda: ops.power_cmi(ones(4, 2), LABELS, [1], log_centroids=ones(2, 2))),
]


@pytest.mark.parametrize(("named", "call"), MISTAKES)
def test_errors_name_the_argument(named, call):
    with pytest.raises((TypeError, ValueError), match=named):
        call()


def test_ops_without_a_gradient_say_so():
    with pytest.raises(RuntimeError, match="no gradient"):
        ops.pairwise_sqdist(trained(2, 3), ones(2, 3)).sum().backward()


@pytest.mark.parametrize("variable", ["PRIVKERNELS_BACKEND", "PRIVKERNELS_ISA"])
def test_an_unknown_choice_is_an_error(monkeypatch, variable):
    monkeypatch.setenv(variable, "abacus")
    with pytest.raises(ValueError, match=variable):
        ops.add_noise_(ones(3), 1)


def test_a_choice_made_at_run_time_counts(monkeypatch):
    cpu, used = torch.device("cpu"), []
    for name in ("cpu", "reference", "cpu"):
        monkeypatch.setenv("PRIVKERNELS_BACKEND", name)
        assert _dispatch.backend_name(cpu) == name
        assert _dispatch.kernels(ops.club.__name__, cpu).__name__.endswith(name)
    for isa in _native.instruction_sets():
        monkeypatch.setattr(_native._load(isa), "fma_ceiling", lambda *_, isa=isa: isa)
        monkeypatch.setenv("PRIVKERNELS_ISA", isa)
        used.append(_native.run("fma_ceiling"))
    assert tuple(used) == _native.instruction_sets()


@pytest.mark.parametrize("inherited", ["none", "tf32", "bf16"])
@pytest.mark.parametrize("own", ["none", "tf32"])
def test_full_precision_leaves_every_setting_as_it_was(inherited, own):
    backends = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    leaves = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv

    def modes():
        return [switch.fp32_precision for switch in leaves]

    def modes_under_each_parent():
        seen = [modes(), backends.fp32_precision]
        for parent in ("none", "ieee", "tf32"):
            with backends.flags(fp32_precision=parent):
                seen.append(modes())
        return seen

    try:
        mkldnn.conv.fp32_precision = own
        with backends.flags(fp32_precision=inherited), torch.autocast("cpu"):
            before = modes_under_each_parent()
            with contextlib.suppress(KeyError), _dispatch.full_precision():
                with _dispatch.full_precision():
                    pass
                assert set(modes()) == {"ieee"}
                assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float32
                raise KeyError
            assert modes_under_each_parent() == before
            assert (ones(2, 2) @ ones(2, 2)).dtype == torch.bfloat16
    finally:
        mkldnn.conv.fp32_precision = "none"


@pytest.mark.skipif(len(_native.instruction_sets()) < 2, reason="only the baseline runs here")
def test_first_use_catches_a_wrong_build(monkeypatch):
    monkeypatch.setattr(_dispatch, "_verified", {})
    monkeypatch.setattr(_dispatch, "_chosen", {})
    monkeypatch.setattr(_native._load(_native.instruction_set()), "add_noise", lambda *_: None)
    with pytest.raises(RuntimeError, match="PRIVKERNELS_ISA=baseline"):
        ops.add_noise_(ones(3), 1)


@pytest.mark.parametrize("family", [ops.noise, ops.clipping])
@pytest.mark.parametrize(("steps", "passes"), [(1, True), (0.25, False), (8, False)])
def test_first_use_allows_noise_one_step_of_the_grid(family, steps, passes):
    right = _dispatch.kernels(family.__name__, torch.device("cpu"), "reference")
    wrong = SimpleNamespace(**vars(right))
    name, written = ("add_noise", 0) if family is ops.noise else ("clip_and_noise", 4)

    def shifted(*args):
        getattr(right, name)(*args)
        scale = args[2] if family is ops.noise else 1
        args[written][0][7] += steps * scale * ops.noise.grid_step(ops.noise.EXAMPLE_STD)

    setattr(wrong, name, shifted)
    with contextlib.nullcontext() if passes else pytest.raises(RuntimeError, match="wrong result"):
        _dispatch._verify(family.__name__, wrong, "triton", torch.device("cpu"))


def test_more_than_two_billion_elements():
    count = 2**31 + 4099
    rows = ones(1, 1, dtype=torch.bfloat16).expand(count // 2**16 + 1, 2**16)  # without the memory
    assert ops.clip_and_noise(rows, 512, 0)[-1].item() == pytest.approx(len(rows), rel=2**-8)
    wide = ones(1, dtype=torch.bfloat16).expand(count)
    ratio = ops.plausibility_log_ratios(wide, wide, (0 * wide[:1]).expand(1, count), 1)
    assert ratio.item() == count / 2
    # Offsets past 2^31, in memory of which only two pages are ever touched.
    far = torch.empty(count, dtype=torch.bfloat16).as_strided((2, 3), (count - 3, 1)).zero_()
    ops.add_noise_(far, 1, stream=NoiseStream(0))
    assert torch.equal(far, ops.add_noise_(torch.zeros_like(far), 1, stream=NoiseStream(0)))


def test_the_core_imports_only_torch_and_numpy():
    heavy = ["scipy", "sklearn", "dp_accounting", "tyro", "matplotlib", "PIL", "safetensors"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({heavy}));"
        "import privkernels.ops, privkernels.dp, privkernels.bench.run"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
