import copy
import math
import os
import pickle

import numpy as np
import pytest
import torch
from helpers import DTYPES, LAYOUTS, assert_near, relaid

from privkernels import NoiseStream, ops
from privkernels.ops._dispatch import host_kernels


def noise(count, seed=0, dtype=torch.float32):
    return ops.add_noise_(torch.zeros(count, dtype=dtype), 1.0, stream=NoiseStream(seed))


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


def test_noise_is_box_muller_on_the_key_stream(backend):
    key = bytes.fromhex(NoiseStream(3).state_dict()["key"])
    expected = np.empty((2, 16, 16))
    for number in range(32):
        words = np.frombuffer(block(key, number, bytes(12)), "<u4").tolist()
        for w in range(0, 16, 2):
            a, b = words[w : w + 2]
            uniform = np.float32((((a << 8) | (b & 255)) + 0.5) / 2**40)
            radius = math.sqrt(-2 * math.log(uniform))
            angle = (((b >> 8) % 2**22) + 0.5) / 2**22 * math.pi / 2
            expected[number // 16, w, number % 16] = radius * math.cos(angle) * (-1) ** (b >> 31)
            expected[number // 16, w + 1, number % 16] = (
                radius * math.sin(angle) * (-1) ** (b >> 30)
            )
    assert_near(noise(500, seed=3), expected.flatten()[:500], 3e-7)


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
    flat = torch.cat([value.flatten() for value in values]).double()
    expected = flat + 0.25 * noise(len(flat))
    got = torch.cat([target.flatten() for target in targets])
    torch.testing.assert_close(got.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_survives(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    torch.testing.assert_close(
        ops.add_noise_(values.clone(), 0), values, rtol=0, atol=0, equal_nan=True
    )


def test_float64_noise_masks_the_low_bits(backend):
    low_bits = noise(4096, dtype=torch.float64).view(torch.int64) % 16
    assert (
        (low_bits.bincount(minlength=16) - 256) ** 2 / 256
    ).sum() < 37.7  # chi-squared, p = 0.001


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
    assert len(torch.cat(draws).unique()) == 64 * len(draws)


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


def test_compiled_code_draws_fresh_noise():
    stream, twin = NoiseStream(0), NoiseStream(0)

    def step(grads, stream):
        return ops.add_noise_(
            ops.clip_and_noise(grads, 1.0, 1.0, stream=stream), 1.0, stream=stream
        )

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        assert torch.equal(compiled(torch.ones(2, 9), stream), step(torch.ones(2, 9), twin))


def test_autograd_sees_the_mutation():
    x = torch.ones(3, requires_grad=True)
    y = x.exp()
    with torch.no_grad():
        ops.add_noise_(y, 1.0)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
