from pathlib import Path

import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import nn

from privkernels.audit.inversion import completion, quality, reconstruction


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 11, 17)])
def test_quality_agrees_with_scikit_image(shape):
    a = torch.rand(3, *shape, dtype=torch.float64)
    b = (a + torch.tensor([0.02, 0.2, 2]).view(3, 1, 1, 1) * torch.randn_like(a)).clamp(0, 1)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    pairs = list(zip(a.numpy(), b.numpy(), strict=True))
    expected = [structural_similarity(*pair, data_range=1, **options) for pair in pairs]
    assert quality.ssim(a, b).tolist() == pytest.approx(expected, abs=1e-9)
    expected = [peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]
    assert quality.psnr(a, b).tolist() == pytest.approx(expected)


HEADS = {
    "map": lambda: nn.Conv2d(3, 16, 3, padding=1),
    "strided": lambda: nn.Conv2d(3, 24, 2, stride=2),
    "vector": lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 400)),
}


@pytest.mark.parametrize("kind", HEADS)
def test_each_attack_undoes_an_invertible_head_and_not_a_blind_one(kind):
    head, images = HEADS[kind]().requires_grad_(False), torch.rand(608, 3, 8, 8)
    for r, least, most in ((head(images), 0.9, 1), (head(images.flip(0)), -1, 0.15)):
        found = [
            attack(r[8:], images[8:], r[:8], 300) for attack in reconstruction.BLACK_BOX.values()
        ]
        found.append(reconstruction.rmle(head, r[:8], images.shape[1:], 200, 0))
        assert all(least < quality.ssim(guess, images[:8]).mean() <= most for guess in found)


def test_the_active_server_lengthens_steady_updates():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], 1)
    completion.make_greedy(optimizer, [weight])
    for sign in (1, -1):
        weight.grad = -torch.tensor([1.0, sign])
        optimizer.step()
    assert weight.tolist() == [3, 0]


def test_a_run(cli, refusal):
    cli("train split --epochs 3 --out open")
    result = cli("audit inversion open --steps 60 --victims 16 --no-device-only")
    assert result["ssim"] >= result["ssim_40"] > 0.7
    assert result["completion_accuracy"] >= result["completion_accuracy_40"] > 0.5
    assert {row["samples"] for row in result["completion"]} == {40, 719}
    assert len({row["attack"] for row in result["completion"]}) == 4
    assert "data:image/png" in Path(result["report"]).read_text()
    cli("train split --epochs 1 --defence noise --strength 100 --out shut")
    result = cli(
        "audit inversion shut --steps 20 --victims 16 --no-device-only --passive-only --samples 100"
    )
    assert result["completion_accuracy"] < 0.25
    cli("train plain --epochs 1 --model resnet8 --out plain")
    assert (
        cli("audit inversion plain --steps 5 --head-end 3 --no-device-only --passive-only")[
            "head_end"
        ]
        == "3"
    )
    assert "are fixed" in refusal("audit inversion open --head-end 3")
    assert "samples must" in refusal("audit inversion open --samples 99999")


def test_a_negative_counts_as_found():
    images = torch.rand(4, 3, 12, 12)
    guesses = torch.cat([images[:2], 1 - images[2:]])
    assert quality.ssim(guesses, images)[2:].max() < 0
    torch.testing.assert_close(quality.oriented(guesses, images), images)


def test_shrinking_defeats_only_the_published_attacker():
    images = torch.nn.functional.interpolate(torch.rand(208, 3, 4, 4), 8, mode="bilinear")
    conv = HEADS["map"]().requires_grad_(False)
    r = 1e-5 * conv(images)
    guesses = [
        reconstruction.decoder(r[8:], images[8:], r[:8], 100, standardise=False),
        reconstruction.ssim_decoder(lambda x: 1e-5 * conv(x), images[8:], r[:8], 60),
    ]
    fooled, strong = (
        quality.ssim(quality.oriented(g, images[:8]), images[:8]).mean() for g in guesses
    )
    assert fooled < 0.2 < 0.8 < strong
