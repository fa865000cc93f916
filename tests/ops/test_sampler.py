"""The sampler on chosen words, which reach where no key can. `-s` prints its measured error."""

import ctypes
import math
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from noise_oracle import ERROR, assert_released

from privkernels.ops import _native, noise
from privkernels.ops._dispatch import kernels

STDS = [1.0, 0.728, 1.0000000596, 0.3e-5]  # the third is the worst to round to float32


@pytest.fixture(scope="module", params=["separate", "fused"])
def sampler(request, tmp_path_factory):
    if request.param == "fused" and "avx2" not in _native.instruction_sets():
        pytest.skip("needs x86's multiply-add")
    flags = ["-mfma", "-ffp-contract=fast"] if request.param == "fused" else ["-ffp-contract=off"]
    source, built = (
        Path(__file__).with_name("sampler.cpp"),
        tmp_path_factory.mktemp("sampler") / "so",
    )
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC", *flags]
    subprocess.run([*command, source, "-o", built], check=True)
    return ctypes.CDLL(str(built))


def run(function, words, std):
    """The radius in standard deviations, and the pair's direction."""
    words, out = np.ascontiguousarray(words, np.uint32), np.empty((len(words), 3), np.float32)
    function(len(words), words.ctypes, ctypes.c_float(std), out.ctypes)
    return out[:, 0].astype(float) * math.sqrt(2) / std, out[:, 1:].astype(float) / math.sqrt(2)


def radius_words(uniforms):
    return np.stack([uniforms >> 8, uniforms & 255], -1)


def radius_error(radii, uniforms, levels):
    """Against every real uniform that starts with these bits, over the radius."""
    ends = [np.log((uniforms + end) * 2.0**-40) - 16 * math.log(2) * levels for end in (0, 1)]
    far, near = np.sqrt(-2 * np.array(ends))
    # Near zero, the forty bits themselves set the limit.
    return ((np.maximum(far - radii, radii - near) - 2.0**-39 / far) / far).max()


def test_the_error_is_within_its_documented_bound(sampler):
    draws, angles = np.random.default_rng(0), np.arange(2**22)
    _, found = run(sampler.pairs, np.stack([angles * 0 + 2**31, angles << 8], 1), 1.0)
    ends = [(angles + end) * (math.pi / 2**23) for end in (0, 1)]
    direction = max(abs(found - np.stack([np.cos(t), np.sin(t)], 1)).max() for t in ends)

    def spread(low, high, count):
        return np.exp2(draws.uniform(low, high, count)).astype(np.int64)

    errors = dict.fromkeys(["bulk", "near zero", "tail"], 0.0)
    for std in STDS:
        near_zero = 2**40 - np.concatenate([np.arange(1, 2**16), spread(16, 39, 2**20)])
        for name, uniforms in (("bulk", spread(24, 40, 2**20)), ("near zero", near_zero)):
            radii, _ = run(sampler.pairs, radius_words(uniforms), std)
            errors[name] = max(errors[name], radius_error(radii, uniforms, 0))
        levels, uniforms = np.arange(2**16) % 31 + 1, spread(24, 40, 2**16)
        words = draws.integers(2**16, size=(len(levels), 32, 2))
        words[np.arange(len(levels)), levels] = radius_words(uniforms)
        radii, _ = run(sampler.tails, words, std)
        errors["tail"] = max(errors["tail"], radius_error(radii, uniforms, levels))
    print(f"\ndirection {direction:.2e}", *(f"{k} {v:.2e}" for k, v in errors.items()), sep=", ")
    assert direction + max(errors.values()) <= ERROR


def test_the_tail_goes_on_to_its_stated_mass(sampler):
    words = np.zeros((2, 32, 2))
    words[0, 31, 0] = 2**16
    edge, end = run(sampler.tails, words, 1.0)[0]
    assert -(edge**2) / 2 == pytest.approx(math.log(noise.TAIL_MASS), rel=1e-6)
    assert end == pytest.approx(math.sqrt(2 * 537 * math.log(2)), rel=1e-6)


def test_the_noise_is_not_rounded_before_it_is_added(sampler):
    """The product's last bit, 2⁻²⁴, decides which cell the sum is in."""
    sampler.noised.restype, factor = ctypes.c_float, 1 + 2.0**-12
    found = sampler.noised(*map(ctypes.c_float, (-1, factor, factor)), ctypes.c_double(1))
    assert found == 2.0**-10


def chosen_words(block, level):
    """Pair p of block b stays in the tail down to level (b + 5p) mod 33."""
    words = np.random.default_rng([block, level]).integers(2**16, 2**32, 16)
    words[0::2] >>= 16 * (level < (block + 5 * np.arange(8)) % 33)
    return words.tolist()


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_the_other_samplers_at_every_level(monkeypatch, name):
    def words(blocks):
        blocks = np.asarray(blocks).view(np.uint64).tolist()
        return np.array([chosen_words(block % 2**59, block >> 59) for block in blocks])

    if name == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("only the interpreter can be given words")
    tl = pytest.importorskip("triton.language") if name == "triton" else None
    backend = kernels(noise.__name__, noise.CPU, name)

    def interpreted(_, blocks):
        pairs = words(blocks.handle.data).reshape(-1, 2, 2, 2, 2).transpose(4, 0, 3, 2, 1)
        halves = [tl.zeros(pairs.shape[1:], tl.uint32) for _ in pairs]
        for half, data in zip(halves, pairs, strict=True):
            half.handle.data = data.astype(np.uint32)
        return halves

    if name == "triton":
        monkeypatch.setattr("privkernels.ops._gpu.triton_streaming._chacha20", interpreted)
    else:
        monkeypatch.setattr(backend, "chacha20", lambda _, b: torch.from_numpy(words(b).T))
    with noise.CPU:
        values = torch.randn(512)
        backend.add_noise([got := values.clone()], 0.728, 1.0, noise.example_key())
    assert_released(got, values, 0.728, chosen_words)
    assert got.abs().max() > 24 * 0.728


def test_the_tail_costs_nothing_at_any_accepted_delta():
    assert noise.tail_delta(math.log(3), 1000) == pytest.approx(4000 * 2.0**-512, rel=1e-12, abs=0)
    assert noise.tail_delta(200, 1e24) < 1e-13 * noise.SMALLEST_DELTA
    assert noise.tail_delta(math.inf, 1) == 1
