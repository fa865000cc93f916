"""Rows end to end, against one row at a time in float64."""

import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from integrations import tiny
from oracle import flat, relative_error
from torch import nn
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.dp.packed import PackedModel, probe, terms
from privkernels.models import packing
from privkernels.runtime.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("error:the model's rows stay padded", "ignore:fan_in")
SIZES = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 150, "initializer_range": 0.2, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 1, "max_position_embeddings": 64,
}  # fmt: skip
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
KINDS = {
    "llama": {},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "gemma2": {
        "head_dim": 8, "sliding_window": 4, "attn_implementation": "eager",
        "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {"head_dim": 8, "sliding_window": 4},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # whose head has a bias
    "mixtral": EXPERTS,
}  # fmt: skip
LENGTHS, OWNERS = [9, 4, 16, 2, 1, 13, 7], [0, 0, 1, 2, 3, 3, 3]


def build(kind="llama", lora=False, **changes):
    config = hf.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes)
    model = hf.AutoModelForCausalLM.from_config(config)
    layers = ["q_proj", "v_proj"] if kind == "mixtral" else "all-linear"
    settings = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False)
    return peft.get_peft_model(model, settings) if lora else model


def records():
    draws = np.random.default_rng(0)
    rows = [draws.choice([0, 2, 3, 70, 71, 149], n).tolist() for n in LENGTHS]
    return [
        {"input_ids": ids, "labels": [-100] * (i % 3) + ids[i % 3 :]} for i, ids in enumerate(rows)
    ]


def collate(rows, side="right"):
    def padded(rows, value):
        tensors = [*map(torch.tensor, rows)]
        return nn.utils.rnn.pad_sequence(tensors, True, value, side)

    ids, labels = ([row[name] for row in rows] for name in ("input_ids", "labels"))
    mask = padded([[1] * len(own) for own in ids], 0)
    return {"input_ids": padded(ids, 0), "labels": padded(labels, -100), "attention_mask": mask}


def one_at_a_time(model, data):
    """Each person's gradient."""
    model, found = copy.deepcopy(model).double(), []
    for row in data:
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:], dtype=torch.int64)
        loss = F.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum().clamp(min=1)
        found.append(flat(torch.autograd.grad(loss, tiny.trainable(model), materialize_grads=True)))
    return torch.stack(
        [own.mean(0) for own in torch.stack(found).split(np.bincount(OWNERS).tolist())]
    )


def private_sum(model, data, bound, collate=collate, most=None, **options):
    model, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model.train(), optimizer=torch.optim.SGD(tiny.trainable(model), 0.0),
        data_loader=DataLoader(data, 4, collate_fn=collate), noise_multiplier=0.0,
        max_grad_norm=bound, units=OWNERS, rows_per_unit=3,
    )  # fmt: skip
    pk.PrivateStep(optimizer, pk.NextTokenLosses(model, **options), most)(next(iter(loader)))
    return 4 * flat([p.grad for p in tiny.trainable(model)])


def assert_exact(model, tolerance=2e-5, reference=None, **options):
    each = one_at_a_time(reference or model, records())
    bound = each.norm(dim=1).median().item()
    expected = (bound / each.norm(dim=1)).clamp(max=1) @ each
    assert relative_error(private_sum(model, records(), bound, **options), expected) < tolerance


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setitem(terms.TILE, "cpu", 1)
    monkeypatch.setitem(pk.dp.packed.model.MOST_TOKENS, "cpu", 64)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [*((kind, kind == "mixtral") for kind in KINDS), ("llama", True), ("gpt2", True)],
)
def test_a_step_is_exact(kind, lora):
    assert_exact(build(kind, lora))


def test_wide_layers_keep_their_factors_and_no_logits_are_formed():
    model, shapes = build(hidden_size=64, intermediate_size=64, num_hidden_layers=1), []
    model.register_forward_hook(lambda _, __, out: shapes.append(out.logits.shape))
    assert_exact(model, most=2)
    assert [shape[::2] for shape in shapes[-2:]] == [(1, 1), (1, 1)]
    assert sum(shape[1] for shape in shapes[-2:]) == sum(LENGTHS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_padding_on_the_left(reentrant):
    (model := build("qwen3")).activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(
        model, reference=copy.deepcopy(model).eval(), collate=lambda rows: collate(rows, "left")
    )


def test_under_autocast():
    assert_exact(build("qwen3"), 0.05, bfloat16=True)


def quantized(folder, **settings):
    pytest.importorskip("bitsandbytes")
    build(hidden_size=64, intermediate_size=64, num_hidden_layers=1).save_pretrained(folder)
    settings = hf.BitsAndBytesConfig(**settings)
    return hf.LlamaForCausalLM.from_pretrained(folder, quantization_config=settings)


@pytest.mark.parametrize("packed", [True, False])
def test_qlora(tmp_path, monkeypatch, packed):
    model = quantized(
        tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    plain = hf.LlamaForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():  # in eval mode a CPU may repack the weights, which rounds their scales
        model.eval()(input_ids=torch.tensor([[2, 3]]))
    model.state_dict()  # unpacks them
    for name, layer in model.train().named_modules():
        if type(layer).__name__ == "Linear4bit":
            plain.get_submodule(name).weight.data = layer(torch.eye(64)).T
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, plain = (peft.get_peft_model(own, settings) for own in (model, plain))
    plain.load_state_dict({k: p for k, p in model.named_parameters() if "lora" in k}, strict=False)
    with torch.no_grad():
        model.eval()(input_ids=torch.tensor([[2, 3]]))  # the engine must unpack them again
    assert PackedModel(model).obstacle() is None
    if not packed:
        monkeypatch.setattr(pk.NextTokenLosses, "rows", lambda *_: None)
    assert_exact(model, 1e-4, plain)


def test_llm_int8_depends_on_the_batch_and_is_refused(tmp_path):
    model = quantized(tmp_path, load_in_8bit=True, llm_int8_threshold=6.0)
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(2, 64)
    outlier = torch.stack([x[0], x[1].index_fill(0, torch.arange(8), 20)])
    assert not torch.equal(layer(x)[0], layer(outlier)[0])
    with pytest.raises(pk.PrivacyError, match="outlier columns"):
        private_sum(peft.get_peft_model(model, peft.LoraConfig(r=2)), records(), 1.0)


class Fused(torch.autograd.Function):
    """Opaque, as a kernel is."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight.data

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight.data, (grad * x).flatten(0, -2).sum(0)


def test_a_fused_layer_stays_while_it_is_frozen(monkeypatch):
    def forward(norm, x):
        return Fused.apply(F.rms_norm(x, x.shape[-1:], eps=1e-6), norm.weight)

    monkeypatch.setattr(hf.models.llama.modeling_llama.LlamaRMSNorm, "forward", forward)
    assert_exact(build(lora=True))
    assert "trained weight" in PackedModel(build()).obstacle()


def test_a_person_whose_gradient_is_not_finite_adds_nothing(monkeypatch):
    model, data = build("gpt2", hidden_size=64), records()
    each = one_at_a_time(model, data)[[0, 2, 3]]
    data[2]["input_ids"][5] = 100

    def poison(_, inputs, output):
        return (
            output
            * torch.where((inputs[0] == 100) & (inputs[0].shape[1] == sum(LENGTHS)), torch.inf, 1)[
                ..., None
            ]
        )

    model.transformer.wte.register_forward_hook(poison)
    assert relative_error(private_sum(model, data, 1e6), each.sum(0)) < 2e-5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x + 1e-7 * x.roll(1, 1), "mixes tokens"),
        (lambda x: x / x.detach().abs().mean(), "depends on its neighbours"),
        (lambda x: x * (1 + torch.arange(x.shape[1]) // 50)[:, None], "depends on its place"),
        (lambda x: x * (1 + torch.arange(x.shape[1]) % 2)[:, None], "changes when it is packed"),
    ],
)
def test_the_probe_finds_what_rows_share(change, reason):
    model = build(num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: change(output))
    assert reason in PackedModel(model).obstacle()


def test_the_probe_needs_no_setting_to_find_mamba_or_scaled_positions(monkeypatch):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    scaled = build(rope_parameters=rope, max_position_embeddings=16)
    mamba = build("mamba", state_size=2, num_hidden_layers=1)
    assert "rotary positions" in PackedModel(scaled).obstacle()
    with pytest.warns(UserWarning, match="stay padded"):
        assert_exact(mamba, 1e-4)
    monkeypatch.setattr(probe, "_check_settings", lambda model: None)
    (mamba := build("mamba").requires_grad_(False)).get_input_embeddings().requires_grad_()
    assert "mixes tokens" in PackedModel(mamba).obstacle()
    with pytest.raises(packing.Unpackable, match="longest row"):
        probe.probe(scaled, 64, 40, bfloat16=False, half=False)


def test_the_probe_leaves_the_model_as_it_was():
    model = build(lora=True).eval()
    model.base_model.model.model.layers[0].mlp.up_proj.lora_B["default"].weight.data.zero_()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert PackedModel(model).obstacle() is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert (model.training, model.config._attn_implementation) == (False, "sdpa")
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())

    model.register_buffer("seen", torch.zeros(()))
    model.register_forward_hook(lambda module, *_: module.seen.add_(1) and None)
    assert "writes into the model" in PackedModel(model).obstacle()


def test_a_collator_that_mixes_records_is_left_to_the_engines_check():
    def mixing(rows):
        batch = collate(rows)
        batch["input_ids"][:, 0] = batch["input_ids"][:, 0].roll(1)
        return batch

    with pytest.raises(pk.PrivacyError):
        private_sum(build(num_hidden_layers=1), records(), 1.0, mixing)


@pytest.mark.parametrize("size", [1, 3])
def test_packs_hold_whole_units_up_to_their_size(size):
    draws = np.random.default_rng(0)
    for _ in range(30):
        sizes = draws.lognormal(3, 1, draws.integers(1, 40)).astype(int) + 1
        shares = [packing.cut(sizes, 100, Ranks(rank, size)) for rank in range(size)]
        parts = [part for share in shares for part in share]
        assert len({*map(len, shares)}) == 1
        assert sorted(np.concatenate(parts)) == [*range(len(sizes))]
        assert all(len(part) == 1 or sizes[part].sum() <= 100 for part in parts)
        assert len(parts) < 2 * sizes.sum() / 100 + 2 * size


def test_the_probe_runs_the_model_as_it_trains():
    def noise_by_length(layer, _, output):
        size = 5 / output[0].numel() ** 0.5
        return output + torch.empty_like(output).uniform_(-size, size) * layer.training

    def penalty(model, _, output):
        if model.training and output.loss is not None:
            output.loss = output.loss + output.logits.square().mean()

    (model := build()).get_input_embeddings().register_forward_hook(noise_by_length)
    assert "changes when it is packed" in PackedModel(model).obstacle()
    (model := build()).register_forward_hook(penalty)
    assert "not the next token's" in PackedModel(model).obstacle()
    (model := build("gpt2", resid_pdrop=0.5)).activation_checkpointing_enable()
    assert PackedModel(model).obstacle() is None


def test_a_model_is_probed_anew_after_a_change_and_not_after_a_log_or_an_evaluation(monkeypatch):
    model, probes, log = build("granite", num_hidden_layers=1), [], []
    monkeypatch.setattr(
        pk.dp.packed.model, "probe", lambda *a, **k: probes.append(1) or probe.probe(*a, **k)
    )
    model.model.norm.register_forward_hook(lambda *_: log.append(1))
    packed, ids = PackedModel(model), torch.tensor([[2, 3, 70]])
    pack = packing.Pack.of([torch.cat([ids, ids]).numpy()], model.device)
    for step in range(12):
        model.train(step % 2 == 0)
        model.config.logits_scaling = model.config.logits_scaling if step != 9 else 0.5
        assert packed.obstacle() is None
        loss = model(ids, labels=ids).loss
        assert packed.row_losses(pack).item() == pytest.approx(loss.item(), rel=1e-5)
    assert len(probes) == 2
    model.model.norm.register_forward_hook(lambda _, __, h: h - h.mean(1, keepdim=True))
    assert packed.obstacle()


def test_a_model_that_keeps_changing_stays_padded():
    packed = PackedModel(model := build(num_hidden_layers=1))
    for model.step in range(6):
        obstacle = packed.obstacle()
    assert "from step to step" in obstacle
