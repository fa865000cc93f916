import copy
import json
import math
import re
import shutil
from pathlib import Path

import datasets
import lightning
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from integrations import test_lightning, tiny
from oracle import flat, relative_error
from torch.utils.data import DataLoader

import privkernels as pk

pytestmark = [
    pytest.mark.usefixtures("scratch"),
    pytest.mark.filterwarnings("ignore:noise_generator is seeded", "ignore:.*pin_memory"),
]
EXACT = {"noise_multiplier": 0.0, "max_grad_norm": tiny.BOUND, "noise_seed": 0}
PEOPLE = {"unit": "who", "rows_per_unit": 2}
BUDGET, NOISY = pk.Privacy(0.5, accountant="rdp"), pk.Privacy(noise_multiplier=2, accountant="rdp")


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr("privkernels.ops.tokens.CHUNK", 60)


def trainer(privacy=NOISY, model=None, kind=hf.Trainer, data=None, more=(), **changes):
    config = hf.Seq2SeqTrainingArguments if kind is hf.Seq2SeqTrainer else hf.TrainingArguments
    return pk.private(kind)(
        model=model or tiny.model(),
        args=tiny.arguments(config, **changes),
        train_dataset=data or tiny.records(),
        data_collator=hf.DataCollatorForSeq2Seq(tiny.tokenizer()),
        privacy=privacy,
        **dict(more),
    )


def assert_exact(trainer, data, loss=tiny.own_loss, tolerance=1e-4):
    before = copy.deepcopy(trainer.model)
    with tiny.drawn() as draws:
        trainer.train()
    assert len(draws) == len(trainer.privacy_engine.accountant) == 3
    change = (flat(tiny.trainable(trainer.model)) - flat(tiny.trainable(before))).detach()
    assert relative_error(change, tiny.expected_change(before, data, draws, 4, loss)) < tolerance
    assert trainer.privacy_engine.accountant.caveats == {"seeded"}


def test_correlated_noise_resumes_from_a_key_outside_the_output():
    privacy, saving = pk.Privacy(8, noise="correlated"), {"save_strategy": "steps", "save_steps": 4}
    with tiny.drawn() as draws:
        (whole := trainer(privacy, max_steps=6, **saving)).train()
        with pytest.warns(UserWarning, match="2 other steps"):
            (redone := trainer(privacy, max_steps=6)).train("out/checkpoint-4")
    Path("out/privacy-ledger.json").unlink()
    (resumed := trainer(privacy, max_steps=6)).train("out/checkpoint-4")
    rows = [sorted(int(own[0]) for own in draw) for draw in draws]
    assert rows[:3] == rows[3:6]
    assert rows[6:] == rows[4:6]
    spent = [each.privacy_engine.get_epsilon(1e-5) for each in (whole, resumed, redone)]
    assert 7.9 < spent[0] == spent[1] <= 8 < spent[2]
    saved = json.loads(Path("out/checkpoint-6/privacy.json").read_text())
    assert (saved["noise"], saved["epsilon"]) == ("correlated", spent[0])
    key = whole._steps._optimizer._mechanism.secret()["key"]["key"].encode()
    assert not any(key in path.read_bytes() for path in Path("out").rglob("*.*"))


@pytest.mark.parametrize("kind", ["causal", "seq2seq", "masked", "tokens"])
def test_a_models_own_loss_in_your_own_loop(kind):
    data = [{k: r[k] for k in ("input_ids", "labels")} for r in tiny.records()]
    before = copy.deepcopy(model := tiny.model(kind).double())
    model, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.5),
        data_loader=DataLoader(data, 6, collate_fn=hf.DataCollatorForSeq2Seq(tiny.tokenizer())),
        noise_multiplier=0.0,
        max_grad_norm=tiny.BOUND,
        noise_generator=pk.NoiseStream(0),
    )
    with tiny.drawn() as draws:
        for batch in loader:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    change = (flat(model.parameters()) - flat(before.parameters())).detach()
    assert relative_error(change, tiny.expected_change(before, data, draws, 6)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "model", "privacy", "changes"),
    [
        (hf.Trainer, "causal", {}, {}),
        (hf.Trainer, "masked", PEOPLE, {"remove_unused_columns": False}),
        (hf.Trainer, "causal", PEOPLE, {"gradient_checkpointing": True, "max_grad_norm": 1e-3}),
        (hf.Seq2SeqTrainer, "seq2seq", {}, {}),
    ],
)
def test_a_trainer_takes_dp_sgds_steps(kind, model, privacy, changes):
    data = datasets.Dataset.from_list(tiny.records()) if privacy else tiny.records()
    own = trainer(pk.Privacy(**EXACT, **privacy), tiny.model(model), kind, data, **changes)
    assert_exact(own, tiny.records())


@pytest.mark.parametrize("lora", [False, True])
def test_sft(lora):
    own = pk.private(trl.SFTTrainer)(
        tiny.model(),
        tiny.arguments(trl.SFTConfig, bf16=lora),
        train_dataset=tiny.texts().rename_column("chosen", "completion").remove_columns("rejected"),
        processing_class=tiny.tokenizer(),
        peft_config=peft.LoraConfig(r=2, init_lora_weights=False) if lora else None,
        privacy=pk.Privacy(**EXACT, **PEOPLE),
    )
    assert -100 in own.train_dataset[0]["labels"]
    assert_exact(own, own.train_dataset, tolerance=0.03 if lora else 1e-4)
    assert {*own.state.log_history[-1]} == {"epoch", "epsilon", "step"}


def test_dpo():
    check_dpo()


def check_dpo(**changes):
    reference, model = tiny.model().double(), tiny.model()
    own = pk.private(trl.DPOTrainer)(
        model,
        args=tiny.arguments(trl.DPOConfig, beta=2.0, **changes),
        train_dataset=tiny.texts(),
        processing_class=tiny.tokenizer(),
        privacy=pk.Privacy(**EXACT, **PEOPLE),
    )

    def log_prob(model, record, name):
        answer = record[f"{name}_ids"]
        logits = model(torch.tensor([record["prompt_ids"] + answer])).logits[
            0, -len(answer) - 1 : -1
        ]
        return -F.cross_entropy(logits, torch.tensor(answer), reduction="sum")

    def loss(model, record):
        chosen, rejected = (
            log_prob(model, record, name) - log_prob(reference, record, name).detach()
            for name in ("chosen", "rejected")
        )
        return -F.logsigmoid(2 * (chosen - rejected))

    assert_exact(own, own.train_dataset, loss)
    assert {*own.state.log_history[-1]} == {"epoch", "epsilon", "step"}


def test_what_is_logged_and_saved():
    settings = {"max_steps": -1, "num_train_epochs": 1.5, "logging_steps": 1, "save_steps": 2}
    settings |= {"save_strategy": "steps", "eval_strategy": "epoch", "optim": "adamw_torch"}
    lora = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2))
    more = {"eval_dataset": tiny.records(3)}
    own = trainer(pk.Privacy(8), lora, data=tiny.records(14), more=more, **settings)
    assert math.isnan(own.train().training_loss)
    sigma = pk.get_noise_multiplier(
        target_epsilon=8, target_delta=1e-5, sample_rate=4 / 14, steps=6
    )
    assert own.privacy_engine.accountant.history == [(sigma, 4 / 14, 6)]
    history = json.loads(Path("out/checkpoint-6/trainer_state.json").read_text())
    names = {name for entry in history["log_history"] for name in entry}
    assert {n for n in names if "eval_" not in n} == {"epoch", "epsilon", "learning_rate", "step"}
    assert ("eval_loss" in names, history["total_flos"]) == (True, 0)
    growing = [entry["epsilon"] for entry in history["log_history"] if "learning_rate" in entry]
    assert growing == sorted(set(growing))
    assert 7.9 < growing[-1] == own.privacy_engine.get_epsilon(1e-5) <= 8

    for _ in range(2):
        own.save_model("saved")
    assert json.loads(Path("saved/privacy.json").read_text())["epsilon"] == growing[-1]
    assert Path("saved/README.md").read_text().count("## Differential privacy") == 1
    loaded = peft.PeftModel.from_pretrained(tiny.model(), "saved")
    assert torch.equal(flat(loaded.parameters()), flat(lora.parameters()))
    with pytest.raises(pk.PrivacyError, match="already spent"):
        own.train()


def test_the_manual(capsys):
    page = Path(__file__).parents[2].joinpath("docs/trainers.md").read_text()
    scope = {
        "pk": pk, "transformers": hf, "model": tiny.model(), "args": tiny.arguments(),
        "dataset": tiny.records(), "collator": hf.DataCollatorForSeq2Seq(tiny.tokenizer()),
        "lightning": lightning, "module": test_lightning.Model(),
        "loader": DataLoader(test_lightning.DATA, 3),
    }  # fmt: skip
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, scope)
    assert len(re.findall(r"private with ε = (7\.99|8,)", capsys.readouterr().out)) == 2


def test_resuming():
    saving = {
        "privacy": BUDGET,
        "data": tiny.records(200),
        "max_steps": 6,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    (whole := trainer(**saving)).train()
    spent = whole.privacy_engine.accountant.history

    class Crash(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer(more={"callbacks": [Crash]}, output_dir="b", **saving).train()
    weights = []
    for copied in ("c", "d"):
        shutil.copytree("b", copied)
        (resumed := trainer(output_dir=copied, **saving)).train(resume_from_checkpoint=True)
        assert resumed.privacy_engine.accountant.history == spent
        weights.append(flat(resumed.model.parameters()))
    assert not torch.equal(*weights)  # no key was saved

    shutil.rmtree("b/checkpoint-4")
    with pytest.warns(UserWarning, match="2 other steps"):
        (earlier := trainer(output_dir="b", **saving)).train("b/checkpoint-2")
    assert earlier.privacy_engine.accountant.history == [(*spent[0][:2], 8)]

    longer = trainer(output_dir="e", **saving | {"max_steps": 9})
    shutil.copytree("c/checkpoint-4", "e/checkpoint-4")
    longer.train("e/checkpoint-4")
    assert 0.499 < longer.privacy_engine.get_epsilon(1e-5) <= 0.5
    with pytest.raises(pk.PrivacyError, match="keep that unit"):
        trainer(pk.Privacy(8, unit="who")).train("out/checkpoint-2")
    Path("out/checkpoint-2/privacy.json").unlink()
    with pytest.raises(ValueError, match="what was spent"):
        trainer().train("out/checkpoint-2")


def test_a_saved_model_keeps_what_it_spent():
    def spent(folder):
        return json.loads(Path(folder, "privacy.json").read_text())["steps"]

    trainer(NOISY).save_model("untrained")
    assert not Path("untrained/privacy.json").exists()
    (first := trainer(NOISY)).train()
    first.save_model()
    again = trainer(NOISY, hf.LlamaForCausalLM.from_pretrained("out"))
    again.create_model_card()
    again.save_model("copy")
    assert spent("out") == spent("copy") == 3
    assert "After 3 steps" in Path("out/README.md").read_text()
    with pytest.warns(UserWarning, match="3 other steps"):
        again.train()
    again.save_model()
    assert spent("out") == 6
    fresh = pk.Privacy(noise_multiplier=1, other_people=True)
    assert not len(trainer(fresh, first.model.from_pretrained("out")).privacy_engine.accountant)

    torch.nn.init.ones_(first.model.lm_head.weight)
    with pytest.raises(pk.PrivacyError, match="weights have changed"):
        first.save_model()
    first.model.save_pretrained("out")
    with pytest.raises(pk.PrivacyError, match="not those that its ε is about"):
        trainer(NOISY).train("out")


@pytest.mark.parametrize("unit", [None, "who"])
def test_scores_on_the_training_people_are_pointed_out(unit):
    own = trainer(pk.Privacy(noise_multiplier=1, unit=unit))
    own.eval_dataset = {"a": tiny.records(2) if unit else own.train_dataset}
    with pytest.warns(UserWarning, match="shares rows or people"):
        own.evaluate("a")
    assert "also trained on" in own.privacy_engine.statement()


def test_micro_batches_hold_like_lengths():
    lengths = []

    class Watching(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            lengths.append(inputs["attention_mask"].sum(1).tolist())
            return super().compute_loss(model, inputs, **options)

    trainer(kind=Watching, max_steps=1, gradient_accumulation_steps=6).train()
    assert [n for own in lengths for n in sorted(own)] == sorted(
        len(record["input_ids"]) for record in tiny.records()
    )


def test_a_loss_that_mixes_records_is_refused():
    class Mixing(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits[:, 0]
            return (logits - logits.mean(0)).square().mean()

    with pytest.raises(pk.PrivacyError):
        trainer(kind=Mixing, per_device_train_batch_size=6).train()


@pytest.mark.parametrize(
    "setting",
    ["packing", "padding_free", "neftune_noise_alpha", "include_num_input_tokens_seen"],
)
def test_settings_that_break_the_guarantee(setting):
    args = tiny.arguments(trl.SFTConfig, **{setting: True})
    with pytest.raises(pk.PrivacyError, match=f"cannot have {setting}"):
        pk.private(trl.SFTTrainer)(tiny.model(), args, privacy=BUDGET)


def test_other_refusals(monkeypatch):
    with pytest.raises(ValueError, match="no column 'patient'"):
        trainer(pk.Privacy(8, unit="patient")).train()
    with pytest.raises(pk.PrivacyError, match="stream"):
        trainer(data=datasets.Dataset.from_list(tiny.records()).to_iterable_dataset()).train()
    for base in (hf.Trainer, pk.private(hf.Trainer)):
        with pytest.raises(pk.PrivacyError, match="draw the batches"):
            trainer(kind=type("Own", (base,), {"_get_train_sampler": lambda _: None}))
    (words := tiny.tokenizer()).mask_token = "j"
    (own := trainer()).data_collator = hf.DataCollatorForLanguageModeling(words, seed=1)
    with pytest.raises(pk.PrivacyError, match="seed of its own"):
        own.train()
    with pytest.raises(TypeError, match="not KTOTrainer"):
        pk.private(trl.KTOTrainer)
    with pytest.raises(ValueError, match="either epsilon or"):
        pk.Privacy()
    monkeypatch.delattr(hf.Trainer, "get_resumed_dataloader")
    with pytest.raises(ImportError, match="no get_resumed_dataloader"):
        pk.private(type("Old", (hf.Trainer,), {}))


def test_a_private_model_in_a_stock_trainer_is_refused():
    model, _optimizer, _ = pk.PrivacyEngine().make_private(
        module=(model := tiny.model()),
        optimizer=torch.optim.SGD(model.parameters(), 0.5),
        data_loader=DataLoader(tiny.records(), 4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    data = [{"input_ids": [2, 3, 4], "labels": [2, 3, 4]}] * 12
    with pytest.raises(pk.PrivacyError):
        hf.Trainer(model, tiny.arguments(), train_dataset=data).train()
