"""Stock architectures from other libraries, small and with random weights."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_exact, private, step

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


def test_gpt2_with_dropout_autocast_and_an_empty_batch():
    model = gpt2(dropout=0.1)
    optimizer = private(model, 1e-3)
    ids, mask = text()
    with torch.autocast("cpu", torch.bfloat16):
        assert step(model, optimizer, own_loss, (ids[:0], mask[:0])).norm() == 0
        assert 0.9999e-3 < step(model, optimizer, own_loss, (ids[:1], mask[:1])).norm() <= 1e-3
    assert model.eval().generate(ids[:1], max_new_tokens=2).shape[1] > T


def test_the_built_in_loss_over_padded_labels_is_refused():
    model = gpt2()
    with pytest.raises(pk.PrivacyError, match="unmasked"):
        step(
            model,
            private(model),
            lambda model, ids, mask: model(ids, labels=ids.where(mask > 0, -100)).loss,
            text(),
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "vit_tiny_patch16_224",
            {"img_size": 16, "patch_size": 8, "depth": 2, "embed_dim": 24, "init_values": 0.1},
        ),
        ("resnet10t", {"norm_layer": "groupnorm", "channels": (32, 32, 64, 64), "stem_width": 128}),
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
