"""The checks run in true float32, and without cuDNN."""

import pytest
import torch
from oracle import Net, private, wavy
from torch import nn

import privkernels as pk
from privkernels.dp.checks.arithmetic import true_float32


def test_an_inherited_setting_stays_inherited():
    torch.backends.fp32_precision = "tf32"
    try:
        with true_float32():
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


def like_cudnn():
    """Whose recurrent layers have a backward pass in training mode only."""

    def refuse(_):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def run(m, x):
        out = m.lstm(x)[0]
        if out.requires_grad and torch.backends.cudnn.enabled and not m.training:
            out.register_hook(refuse)
        return out

    return Net(run, lstm=nn.LSTM(3, 4, 2, dropout=0.5, batch_first=True))


@pytest.mark.filterwarnings("ignore:.*one example at a time")
def test_verify_takes_a_recurrent_layer_with_dropout():
    assert pk.verify(like_cudnn(), wavy, torch.randn(4, 5, 3))


@pytest.mark.filterwarnings("ignore:.*one example at a time")
def test_the_probe_takes_a_recurrent_layer_in_eval_mode():
    model, x = like_cudnn().eval(), torch.randn(4, 5, 3)
    expected = model(x)
    private(model)
    torch.testing.assert_close(model(x).detach(), expected.detach())
