import copy
import math
import os
import pickle

import numpy as np
import pytest
import torch
from helpers import DTYPES, LAYOUTS, relaid
from noise_oracle import FAR, assert_released, gaussian, grid, stream_words

from privkernels import NoiseStream, ops
from privkernels.ops._dispatch import host_kernels, kernels
from privkernels.ops.noise import example_key, grid_step, noise_and_scale_, noise_and_scale_parts_


def noise(count, seed=0, dtype=torch.float32):
    return ops.add_noise_(torch.zeros(count, dtype=dtype), 1.0, stream=NoiseStream(seed))


def seeded(seed):
    return stream_words(NoiseStream(seed)._draw())


def block(key, counter, nonce):
    """RFC 8439's first nonce word is the high word of our block counter."""
    words = torch.from_numpy(np.frombuffer(key + nonce[4:], "<i8").copy()).cpu()
    first = counter + (int.from_bytes(nonce[:4], "little") << 32)
    return host_kernels("privkernels.ops.noise").keystream(words, first, 1).cpu().numpy().tobytes()


def test_rfc_8439_vectors(backend):
    assert block(bytes(range(32)), 1, bytes.fromhex("000000090000004a00000000")).hex() == (
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )
    assert block(bytes(32), 0, bytes(12)).hex() == (
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
        "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("std", [1.0, 0.728, 2 - 2.0**-30])
def test_a_release_is_box_muller_rounded_to_the_grid(backend, dtype, std):
    values = torch.randn(500).to(dtype)
    got = ops.add_noise_(values.clone(), std, stream=NoiseStream(3))
    assert_released(got, values, std, seeded(3))


@pytest.mark.parametrize(("dtype", "bands"), [(torch.float32, 16), (torch.float64, 2)])
def test_earlier_draws_are_made_again_and_weighted(backend, dtype, bands):
    values, start, weights = torch.randn(300, dtype=dtype), 200, -1 / np.arange(2, bands + 1)
    stream = NoiseStream(0)
    stream._earlier = [(NoiseStream(seed), weight) for seed, weight in enumerate(weights, 1)]
    noise_and_scale_parts_([got := values.clone()], [start], 0.7, 0.5, stream)
    past = sum(w * gaussian(seeded(seed), start, 300)[0] for seed, w in enumerate(weights, 1))
    before = values.double().cpu() + 0.7 * torch.from_numpy(past)
    assert_released(got, before, 0.7, seeded(0), start=start, scale=0.5, slack=4e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("level", FAR)
def test_the_tail_comes_from_deeper_levels(backend, dtype, level):
    start, got = FAR[level] - 100, torch.zeros(300, dtype=dtype)
    kernels("privkernels.ops.noise", got.device).add_noise([got], 1.0, 1.0, example_key(), start)
    assert_released(got, torch.zeros(300), 1.0, stream_words(example_key()), start=start)
    assert got[[100, 116]].square().sum() > 2 * 16 * level * math.log(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "std", [1e-320, 1e-60, 1e-40, 2.0**-100, 1e-12, 1e12, 2.0**100, 1e37, 1e60, 1e300]
)
def test_any_std_with_values_of_any_size(backend, dtype, std):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(-12, 60, 292, 2, dtype=torch.float64) * std
    values = (sizes * torch.randn(292)).clamp(-limits.max / 2, limits.max / 2)
    values = torch.cat([values, values.new_tensor([0, limits.tiny, 1, -limits.max / 2])]).to(dtype)
    got = ops.add_noise_(values.clone(), std, stream=NoiseStream(0))
    assert grid_step(std) == grid(std)
    assert_released(got, values, std, seeded(0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_has_one_sign_and_non_finite_values_stay(backend, dtype):
    values = -noise(256, dtype=torch.float64).to(dtype)
    values[:3] = torch.tensor([math.nan, math.inf, -math.inf])
    got = ops.add_noise_(values.clone(), 1.0, stream=NoiseStream(0))
    torch.testing.assert_close(got[:3], values[:3], equal_nan=True)
    assert (got == 0).sum() > 64
    assert not got[got == 0].signbit().any()


@pytest.mark.parametrize("std", [0.3, 1e-35])
def test_sums_are_rounded_before_they_are_scaled_and_shards_agree(backend, std):
    values = torch.randn(700) * std
    plain = ops.add_noise_(values.clone(), std, stream=NoiseStream(0))
    whole, parts = values.clone(), list(values.clone().split([3, 0, 397, 300]))
    noise_and_scale_([whole], std, 1 / 3, NoiseStream(0))
    noise_and_scale_parts_(parts[::-1], [400, 3, 3, 0], std, 1 / 3, NoiseStream(0))
    assert torch.equal(whole, torch.cat(parts))
    torch.testing.assert_close(whole.double(), plain.double() / 3, rtol=2.0**-23, atol=2.0**-149)


def test_no_noise_rounds_nothing(backend):
    values = torch.randn(300)
    noise_and_scale_([got := values.clone()], 0.0, 0.5, NoiseStream(0))
    assert torch.equal(got, values / 2)


@pytest.mark.parametrize("std", [2.5, 1e-200])
def test_single_numbers(backend, std):
    got = torch.tensor(NoiseStream(0)._noised(0.1 * std, std), dtype=torch.float64)
    assert_released(got, torch.tensor(0.1 * std, dtype=torch.float64), std, seeded(0))


def test_distribution_and_tails():
    stats = pytest.importorskip("scipy.stats")
    stream, values, total = NoiseStream(1), torch.empty(2**24), 2**28
    edges = [3, 4, 4.5, 5, 5.5]
    counts = np.zeros((2, len(edges)))
    for _ in range(total // len(values)):
        ops.add_noise_(values.zero_(), 1.0, stream=stream)
        far = values[values.abs() > 3]
        counts += [[(sign * far > edge).sum().item() for edge in edges] for sign in (1, -1)]
    low, high = stats.poisson.interval(1 - 1e-4, total * stats.norm.sf(edges))
    assert (low <= counts).all()
    assert (counts <= high).all()
    sample = values[: 2**21].double().cpu().numpy()
    assert stats.kstest(sample, "norm").pvalue > 1e-3
    assert abs(sample.var() - 1) < 4 * math.sqrt(2 / len(sample))
    for lag in (1, 8, 16, 32, 256, 4096):  # 16 apart are the two halves of a pair
        for power in (1, 2):
            correlation = np.corrcoef(sample[lag:] ** power, sample[:-lag] ** power)[0, 1]
            assert abs(correlation) < 4 / math.sqrt(len(sample))


def test_same_for_any_thread_count(threads):
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(noise(100_003))
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_lists_and_strides_take_one_run_of_noise(backend, dtype, layout):
    values = [torch.randn(shape).to(dtype) for shape in [(3, 5, 7), (), (0, 2), (2, 4100)]]
    targets = [relaid(value, layout) for value in values]
    assert ops.add_noise_(targets, 0.25, stream=NoiseStream(0)) is targets
    flat, got = (torch.cat([t.flatten() for t in tensors]) for tensors in (values, targets))
    assert_released(got, flat, 0.25, seeded(0))
    assert torch.equal(got, ops.add_noise_(flat, 0.25, stream=NoiseStream(0)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_survives(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    torch.testing.assert_close(
        ops.add_noise_(values.clone(), 0), values, rtol=0, atol=0, equal_nan=True
    )


def test_noise_never_repeats():
    stream = NoiseStream()
    streams = [
        None,
        None,
        stream,
        stream,
        copy.deepcopy(stream),
        pickle.loads(pickle.dumps(stream)),
    ]
    draws = []
    for source in [*streams, copy.copy(stream), stream._child("a"), stream._child("b")]:
        torch.manual_seed(0)
        draws += ops.add_noise_([torch.zeros(64), torch.zeros(64)], 1.0, stream=source)
    runs = torch.cat(draws).unfold(0, 6, 1)  # single values on the grid do recur
    assert len(runs.unique(dim=0)) == len(runs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("stream", [None, NoiseStream()])
def test_a_forked_process_draws_other_noise(stream):
    def draw():
        return ops.add_noise_(torch.zeros(8, device="cpu"), 1.0, stream=stream).numpy().tobytes()

    draw()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, draw())
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reader, 32) != draw()


def test_state_dict_resumes_and_seeds_use_all_their_bits():
    stream, resumed = NoiseStream(), NoiseStream()
    ops.add_noise_(torch.zeros(3), 1.0, stream=stream)
    resumed.load_state_dict(stream.state_dict())
    assert torch.equal(*(ops.add_noise_(torch.zeros(9), 1.0, stream=s) for s in (stream, resumed)))
    assert not torch.equal(noise(9, seed=1), noise(9, seed=1 + 2**64))
    assert stream.state_dict()["key"] not in repr(stream)
    with pytest.raises(ValueError, match="state"):
        resumed.load_state_dict({"key": "00", "draws": 0, "seeded": False})


def test_autograd_sees_the_mutation():
    x = torch.ones(3, requires_grad=True)
    y = x.exp()
    with torch.no_grad():
        ops.add_noise_(y, 1.0)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
