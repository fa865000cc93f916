"""Stock architectures from other libraries, small and with random weights."""

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_outputs_to_fp32
from loops import Case, padded
from oracle import assert_exact, loop_sum, no_loops, private, relative_error, step  # noqa: F401

import privkernels as pk

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

B = T = 6
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def gpt2(dropout=0.0):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **rates
    )
    return transformers.GPT2LMHeadModel(config)


def text():
    mask = (torch.arange(T) < torch.tensor([6, 3, 5, 6, 2, 4])[:, None]).long()
    return torch.randint(1, 50, (B, T)) * mask, mask


def own_loss(model, ids, _):
    return model(input_ids=ids, labels=ids, position_ids=torch.arange(T)[None]).loss


def per_caption_loss(model, ids, mask):
    logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1]
    losses = F.cross_entropy(logits.mT, ids[:, 1:], reduction="none") * mask[:, 1:]
    return (losses.sum(1) / mask[:, 1:].sum(1)).mean()


def sentence_loss(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2).loss


def images():
    return torch.randn(B, 3, 16, 16), torch.arange(B) % 2


MODELS = {
    "gpt2": (gpt2, own_loss, text),
    "gpt2 padded": (gpt2, per_caption_loss, text),
    "bert": (
        lambda: transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=50, **SIZES, **NO_DROPOUT)
        ),
        sentence_loss,
        text,
    ),
    "bert masked": (
        lambda: transformers.BertForMaskedLM(
            transformers.BertConfig(vocab_size=50, **SIZES, **NO_DROPOUT)
        ),
        per_caption_loss,
        text,
    ),
    "llama": (
        lambda: transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=50, num_key_value_heads=1, **SIZES)
        ),
        per_caption_loss,
        text,
    ),
    "vit": (
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)
        ),
        lambda model, x, y: model(pixel_values=x, labels=y).loss,
        images,
    ),
}


@pytest.mark.parametrize("variant", ["whole", "lora", "checkpointed"])
@pytest.mark.parametrize("name", MODELS)
def test_hugging_face(name, variant):
    make, loss, batch = MODELS[name]
    model = make()
    if variant == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out="gpt2" in name)
        )
    if variant == "checkpointed":
        model.gradient_checkpointing_enable()
    assert_exact(model.train(), loss, batch())


@pytest.mark.usefixtures("no_loops")
@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_with_autocast_inside_as_under_accelerate(name):
    make, loss, batch = MODELS[name]
    model, given = make().train(), batch()
    expected, bound = loop_sum(model, loss, given)
    autocast = torch.autocast(given[0].device.type, torch.bfloat16)
    model.forward = convert_outputs_to_fp32(autocast(model.forward))
    assert relative_error(step(model, private(model, bound), loss, given), expected) < 5e-2


def test_t5_shares_its_table_three_ways_and_its_position_bias_across_layers():
    config = transformers.T5Config(
        vocab_size=50,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        dropout_rate=0,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config)
    assert_exact(model, lambda model, ids, mask: model(ids, mask, labels=ids).loss, text())


def deberta():
    config = transformers.DebertaV2Config(
        vocab_size=50,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=8,
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        **SIZES,
        **NO_DROPOUT,
    )
    return transformers.DebertaV2ForSequenceClassification(config)


def dinov2():
    """For smaller images than it gets, so that its positions are interpolated."""
    config = transformers.Dinov2Config(image_size=8, patch_size=4, layerscale_value=0.5, **SIZES)
    return transformers.Dinov2Model(config)


def masked_patches(model, x, _):
    return model(x, bool_masked_pos=x[:, 0, 0] > 0).last_hidden_state.sin().mean()


def xlnet():
    config = transformers.XLNetConfig(
        vocab_size=50, d_model=16, n_layer=1, n_head=2, d_inner=32, dropout=0.0
    )
    return transformers.XLNetLMHeadModel(config)


def experts(kind, implementation, **options):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=50,
        num_key_value_heads=1,
        num_experts_per_tok=2,
        experts_implementation=implementation,
        initializer_range=0.2,
        **SIZES | {"num_hidden_layers": 1},
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def switch():
    """Its capacity is for each sequence."""
    config = transformers.SwitchTransformersConfig(
        vocab_size=50,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_sparse_encoder_layers=1,
        num_heads=2,
        num_experts=4,
        expert_capacity=2,
        dropout_rate=0.0,
        router_jitter_noise=0.0,
    )
    return transformers.SwitchTransformersEncoderModel(config)


class Eager(torch.nn.Module):
    """Hands the oracle's float64 copy the experts' loop, since grouped_mm has no such kernel."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def double(self):
        self.model.set_experts_implementation("eager")
        return super().double()

    def forward(self, **inputs):
        return self.model(**inputs)


def mixtral(implementation, **options):
    return Eager(experts("mixtral", implementation, num_local_experts=10, **options))


BATCHED = {
    "deberta-v2": (deberta, sentence_loss, text),
    "dinov2": (dinov2, masked_patches, images),
    "xlnet": (xlnet, per_caption_loss, text),
    "mixtral eager": (lambda: mixtral("eager"), per_caption_loss, text),
    "mixtral grouped": (lambda: mixtral("grouped_mm"), per_caption_loss, text),
    "mixtral batched": (lambda: mixtral("batched_mm"), per_caption_loss, text),
    "gpt-oss grouped": (
        lambda: Eager(experts("gpt_oss", "grouped_mm", num_local_experts=4, head_dim=8)),
        per_caption_loss,
        text,
    ),
    "switch": (switch, lambda model, *inputs: model(*inputs)[0].sin().mean(), text),
}


@pytest.mark.usefixtures("no_loops")
@pytest.mark.parametrize(
    ("name", "checkpointed"),
    [*((name, False) for name in BATCHED), ("mixtral grouped", True)],
)
def test_no_operation_runs_example_by_example(name, checkpointed):
    make, loss, batch = BATCHED[name]
    model = make().train()
    if checkpointed:
        getattr(model, "model", model).gradient_checkpointing_enable()
    assert_exact(model, loss, batch())


def test_the_balancing_loss_of_a_mixture_of_experts_is_refused():
    model = mixtral("grouped_mm", output_router_logits=True)
    optimizer = private(model)
    assert step(model, optimizer, per_caption_loss, text()).any()
    with pytest.raises(pk.PrivacyError, match="mixes examples"):
        step(model, optimizer, own_loss, text())


def segformer():
    config = transformers.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8, 8, 16, 16],
        num_attention_heads=[1, 1, 2, 2],
        decoder_hidden_size=8,
        num_labels=3,
        drop_path_rate=0,
        classifier_dropout_prob=0,
    )
    return pk.ModuleValidator.fix(
        transformers.SegformerForSemanticSegmentation(config), num_groups=2
    )


def test_segformer():
    batch = torch.randn(3, 3, 32, 32).double(), torch.randint(3, (3, 32, 32))
    assert_exact(segformer().double(), lambda model, x, y: model(x, labels=y).loss, batch)


def sentences():
    return [(torch.randint(1, 50, (5 + i * 5 % 7,)), torch.tensor(0)) for i in range(10)]


def masked(records):
    ids, _ = padded(records)
    return ids, (ids > 0).long()


def hidden_states(model, ids, mask):
    states = model(ids, mask, output_hidden_states=True).hidden_states
    assert len(states) == 3
    return states[-2][:, 0].sin().mean()


def preference(reference):
    def loss(model, ids, mask):
        def log_ratio(ids):
            with torch.no_grad():
                before = F.cross_entropy(
                    reference(ids, attention_mask=mask).logits.mT, ids, reduction="none"
                )
            now = F.cross_entropy(model(ids, attention_mask=mask).logits.mT, ids, reduction="none")
            return ((before - now) * mask).sum(1)

        return F.softplus(log_ratio(ids // 2) - log_ratio(ids)).mean()

    return loss


@pytest.mark.parametrize("name", ["gpt2 padded", "bert", "llama", "hidden states", "preference"])
def test_padded_batches_from_the_loader(name):
    make, loss, _ = MODELS.get(name) or MODELS["bert" if name == "hidden states" else "llama"]
    loss = {"hidden states": hidden_states, "preference": preference(make())}.get(name, loss)
    assert not Case(loss, make, sentences, masked).assert_exact().accountant.caveats


def test_a_transformer_without_its_mask_is_refused():
    case = Case(
        lambda m, ids, _: m(ids, labels=ids[:, 0] % 2).loss, MODELS["bert"][0], sentences, masked
    )
    with pytest.raises(pk.PrivacyError, match="mask the padding"):
        case.run()


def test_gpt2_with_dropout_autocast_and_an_empty_batch():
    model = gpt2(dropout=0.1)
    optimizer = private(model, 1e-3)
    ids, mask = text()
    with torch.autocast("cpu", torch.bfloat16):
        assert step(model, optimizer, own_loss, (ids[:0], mask[:0])).norm() == 0
        assert 0.9999e-3 < step(model, optimizer, own_loss, (ids[:1], mask[:1])).norm() <= 1e-3
    assert model.eval().generate(ids[:1], max_new_tokens=2).shape[1] > T


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "vit_tiny_patch16_224",
            {"img_size": 16, "patch_size": 8, "depth": 2, "embed_dim": 24, "init_values": 0.1},
        ),
        ("resnet10t", {"norm_layer": "groupnorm", "channels": (32, 32, 64, 64), "stem_width": 128}),
        ("test_nfnet", {}),
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16), "patch_size": 1}),
        (
            "swin_tiny_patch4_window7_224",
            {
                "img_size": 16,
                "patch_size": 2,
                "window_size": 4,
                "embed_dim": 12,
                "depths": (2, 1),
                "num_heads": (2, 2),
                "drop_path_rate": 0,
            },
        ),
    ],
)
def test_timm(name, options):
    model = pytest.importorskip("timm").create_model(name, num_classes=2, **options).double()
    x, y = images()
    assert_exact(model, lambda model, x, y: F.cross_entropy(model(x), y), (x.double(), y))


def test_bit_standardises_its_weights_with_batch_norm():
    timm = pytest.importorskip("timm")
    model = timm.models.resnetv2.ResNetV2(
        (1, 1), (256, 256), num_classes=2, stem_type="fixed", conv_layer=timm.layers.StdConv2d
    )
    x, y = images()
    assert_exact(model.double(), lambda m, x, y: F.cross_entropy(m(x), y), (x.double(), y))
