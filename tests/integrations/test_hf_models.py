"""Hugging Face models that share something between the rows of a batch."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
import trl
from integrations import tiny
from integrations.test_hf import EXACT, NOISY, assert_exact, trainer

import privkernels as pk
from privkernels.methods import registry
from privkernels.models import rotary

pytestmark = [
    pytest.mark.usefixtures("scratch"),
    pytest.mark.filterwarnings("ignore:noise_generator is seeded", "ignore:.*pin_memory"),
]
SIZES = {
    "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "bos_token_id": 1, "initializer_range": 0.3, **tiny.SIZE,
}  # fmt: skip
REACH = 6  # the records have 4 to 8 tokens


def scaled(kind):
    torch.manual_seed(0)
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        factors = {"short_factor": [1.0, 1.0], "long_factor": [4.0, 4.0]}
        rope |= {"original_max_position_embeddings": REACH, **factors}
    most = REACH if kind == "dynamic" else 4 * REACH
    config = hf.LlamaConfig(max_position_embeddings=most, rope_parameters=rope, **SIZES)
    return hf.LlamaForCausalLM(config)


def alone(model, ids, **more):
    """The stock model on one row. It keeps a longer row's scaling until a short one comes."""
    model(torch.tensor([[2]]))
    return model(torch.tensor([ids]), **more)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_row_is_scaled_by_its_own_length(kind):
    def loss(model, record):
        return alone(model, record["input_ids"], labels=torch.tensor([record["labels"]])).loss

    assert_exact(trainer(pk.Privacy(**EXACT), scaled(kind)), tiny.records(), loss)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_scaling_with_any_padding_and_after_a_longer_batch(kind, side):
    model, rows = scaled(kind), [record["input_ids"] for record in tiny.records()]
    reference = copy.deepcopy(model).double()
    model(torch.full((1, 20), 2))
    for own in (rows, [ids for ids in rows if len(ids) <= REACH]):
        batch = tiny.tokenizer().pad({"input_ids": own}, padding_side=side, return_tensors="pt")
        found = rotary.rows_apart(model, model)(**batch).logits
        for ids, logits, real in zip(own, found, batch["attention_mask"].bool(), strict=True):
            assert (logits[real] - alone(reference, ids).logits[0]).abs().max() < 1e-4
    assert not any("forward" in vars(part) or part._forward_pre_hooks for part in model.modules())


def test_the_scores_of_a_run_and_dpos_reference_are_scaled_row_by_row():
    (model := scaled("longrope")).save_pretrained("m")
    tiny.tokenizer().save_pretrained("m")
    reference = copy.deepcopy(model).double()
    texts = (json.dumps({"text": " " + "a b " * n}) for n in (1, 2, 5))
    Path("a.jsonl").write_text("\n".join(texts))
    task = registry.prepare(pk.PlainConfig(data="a.jsonl", test_data="a.jsonl", model="hf:m")).train
    for (ids, labels), loss in zip(task.examples, task.outputs(), strict=True):
        expected = alone(reference, ids.tolist(), labels=torch.tensor(labels[None]).long()).loss
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)

    own = pk.private(trl.DPOTrainer)(
        model, scaled("longrope"), tiny.arguments(trl.DPOConfig), train_dataset=tiny.texts(),
        processing_class=tiny.tokenizer(), privacy=NOISY,
    )  # fmt: skip
    for record in own.train_dataset:
        prompt, answer = record["prompt_ids"], record["chosen_ids"]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        loss = alone(reference, prompt + answer, labels=labels).loss.item()
        assert record["ref_chosen_logps"] == pytest.approx(-loss * len(answer), rel=1e-5)


def unpadded(model):
    data = [{"input_ids": [2 + i] * 8, "labels": [2 + i] * 8} for i in range(4)]
    return pk.private(hf.Trainer)(model, tiny.arguments(), train_dataset=data, privacy=NOISY)


def test_scaling_that_cannot_be_set_apart_is_refused():
    with pytest.raises(pk.PrivacyError, match="Pass an attention_mask"):
        unpadded(scaled("dynamic")).train()
    del (foreign := scaled("dynamic")).model.rotary_emb.rope_type
    with pytest.raises(pk.PrivacyError, match="not transformers' own"):
        unpadded(foreign).train()


def mixtral(**settings):
    torch.manual_seed(0)
    config = hf.MixtralConfig(num_local_experts=3, **SIZES, **settings)
    return hf.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def test_experts_that_share_nothing_are_exact():
    assert_exact(trainer(pk.Privacy(**EXACT), mixtral()), tiny.records())


def test_experts_that_share_a_balancing_loss_or_a_capacity_are_refused():
    with pytest.raises(pk.PrivacyError, match="output_router_logits = False"):
        trainer(model=mixtral(output_router_logits=True, router_aux_loss_coef=1e-9)).train()

    sizes = {"d_model": 8, "num_experts": 2, "decoder_start_token_id": 0, **tiny.SIZE}
    layers = {
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in {"layers": 1, "sparse_step": 1, "attention_heads": 1}.items()
    }
    config = hf.NllbMoeConfig(expert_capacity=1000, **sizes, **layers)  # never reached here
    with pytest.raises(pk.PrivacyError, match="push another's out"):
        trainer(model=hf.NllbMoeForConditionalGeneration(config)).train()

    layers = dict.fromkeys(["num_layers", "num_decoder_layers", "num_sparse_encoder_layers"], 2)
    config = hf.SwitchTransformersConfig(d_kv=4, d_ff=8, num_heads=1, **sizes, **layers)
    own = trainer(model=hf.SwitchTransformersForConditionalGeneration(config))
    own.data_collator.tokenizer.padding_side = "left"
    own.data_collator.pad_to_multiple_of = 9
    with pytest.raises(pk.PrivacyError, match="Pad on the right"):
        own.train()


@pytest.mark.parametrize("lora", [False, True])
def test_the_hubs_kernels_stay_only_on_frozen_layers(lora):
    tiny.model().save_pretrained("m")
    model = hf.LlamaForCausalLM.from_pretrained("m")
    assert model.use_kernels
    whole = peft.get_peft_model(model, peft.LoraConfig(r=2)) if lora else model
    trainer(model=whole, max_steps=1).train()
    assert model.use_kernels == lora


def test_a_tuned_prompt_takes_dp_sgds_steps():
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny.model(), settings).double()
    assert_exact(trainer(pk.Privacy(**EXACT), model), tiny.records())
