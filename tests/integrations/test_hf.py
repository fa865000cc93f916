import copy
import dataclasses
import hashlib
import json
import math
import pickle
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import datasets
import huggingface_hub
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
from privkernels.dp.accounting import advice
from privkernels.dp.accounting.correlation import Plan
from privkernels.dp.packed import PackedModel
from privkernels.dp.spending import files, publishing
from privkernels.integrations.hf import known, settings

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


def crash_at(step):
    class Crash(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == step:
                raise KeyboardInterrupt

    return {"callbacks": [Crash]}


def test_correlated_noise_resumes_from_a_key_that_lasts_until_the_end(monkeypatch):
    monkeypatch.setenv("PRIVKERNELS_KEYS", "keys")
    privacy = pk.Privacy(8, noise="correlated")
    saving = {"save_strategy": "steps", "save_steps": 4, "max_steps": 6}
    with tiny.drawn() as draws:
        with pytest.raises(KeyboardInterrupt):
            trainer(privacy, more=crash_at(5), **saving).train()
        key = json.loads(next(Path("keys").iterdir()).read_text())["key"]["key"].encode()
        (resumed := trainer(privacy, **saving)).train("out/checkpoint-4")
    rows = [sorted(int(own[0]) for own in draw) for draw in draws]
    assert rows[5:] == rows[1:3]
    spent = resumed.privacy_engine.get_epsilon(1e-5)
    assert 7.9 < spent <= 8
    saved = json.loads(Path("out/checkpoint-6/privacy.json").read_text())
    assert (saved["noise"], saved["epsilon"]) == ("correlated", spent)
    assert not any(key in path.read_bytes() for path in Path().rglob("*.*"))
    with pytest.raises(pk.PrivacyError, match="already spent"):
        trainer(privacy, **saving).train("out/checkpoint-4")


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
        tiny.arguments(trl.SFTConfig, bf16=lora, padding_free=lora),
        train_dataset=tiny.texts().rename_column("chosen", "completion").remove_columns("rejected"),
        processing_class=tiny.tokenizer(),
        peft_config=peft.LoraConfig(r=2, init_lora_weights=False) if lora else None,
        privacy=pk.Privacy(**EXACT, **PEOPLE),
    )
    assert -100 in own.train_dataset[0]["labels"]
    assert_exact(own, own.train_dataset, tolerance=0.03 if lora else 1e-4)
    assert own._packer._usable
    assert {*own.state.log_history[-1]} == {"epoch", "epsilon", "step"}


@pytest.mark.parametrize("packed", [True, False])
def test_dpo(packed, monkeypatch):
    if packed:
        monkeypatch.setattr(hf.Trainer, "training_step", None)
    else:
        monkeypatch.setattr(PackedModel, "obstacle", lambda _: "this is a test")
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
    changes = {"max_steps": -1, "num_train_epochs": 1.5, "logging_steps": 1, "save_steps": 2}
    changes |= {"save_strategy": "steps", "eval_strategy": "epoch", "optim": "adamw_torch"}
    lora = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2))
    more = {"eval_dataset": tiny.records(3)}
    own = trainer(pk.Privacy(8), lora, data=tiny.records(14), more=more, **changes)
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

    with pytest.raises(KeyboardInterrupt):
        trainer(more=crash_at(5), output_dir="b", **saving).train()
    weights = []
    for copied in ("c", "d"):
        shutil.copytree("b", copied)
        (resumed := trainer(output_dir=copied, **saving)).train(resume_from_checkpoint=True)
        assert resumed.privacy_engine.accountant.history == spent
        weights.append(flat(resumed.model.parameters()))
    assert not torch.equal(*weights)  # no key was saved

    Path("b/checkpoint-4/trainer_state.json").write_text("{")  # as a kill leaves it
    with pytest.raises(ValueError, match="half written: delete it"):
        trainer(output_dir="b", **saving).train("b/checkpoint-4")
    with pytest.warns(UserWarning, match="2 other steps"), pytest.warns(match="is skipped"):
        (earlier := trainer(output_dir="b", **saving)).train(resume_from_checkpoint=True)
    assert earlier.privacy_engine.accountant.history == [(*spent[0][:2], 8)]

    longer = trainer(output_dir="e", **saving | {"max_steps": 9})
    shutil.copytree("c/checkpoint-4", "e/checkpoint-4")
    longer.train("e/checkpoint-4")
    assert 0.499 < longer.privacy_engine.get_epsilon(1e-5) <= 0.5
    with pytest.raises(pk.PrivacyError, match="pass the same units"):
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
    assert "After" not in Path("out/README.md").read_text() + Path("out/privacy.json").read_text()
    assert steps_of(first.model.from_pretrained("out")) == 6  # the journal has the later three
    tiny.model().save_pretrained("out")
    with pytest.raises(pk.PrivacyError, match="not those that its ε is about"):
        trainer(NOISY).train("out")


def test_a_checkpoint_holds_the_users_generators_and_not_the_secret_ones():
    def states(folder):
        trainer(output_dir=folder, save_strategy="steps", save_steps=1, max_steps=1).train()
        saved = torch.load(f"{folder}/checkpoint-1/rng_state.pth", weights_only=False)
        return saved["cpu"].tolist(), saved["numpy"][1].tolist(), saved["python"]

    assert states("a") == states("b")


def steps_of(model):
    return len(trainer(model=model).privacy_engine.accountant)


def test_an_adapter_keeps_what_it_spent(monkeypatch):
    lora = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2))
    (own := trainer(model=lora, save_strategy="steps", save_steps=2)).train()
    own.model.save_pretrained("bare")
    assert steps_of(peft.PeftModel.from_pretrained(tiny.model(), "bare").merge_and_unload()) == 3
    assert steps_of(peft.PeftModel.from_pretrained(tiny.model(), "out/checkpoint-2")) == 3
    assert steps_of(tiny.model()) == 0
    copy.deepcopy(own.model).merge_and_unload().save_pretrained("merged")
    assert b"privkernels" not in pickle.dumps(own.model)

    monkeypatch.setenv("XDG_STATE_HOME", "another-machine")
    assert steps_of(peft.PeftModel.from_pretrained(tiny.model(), "bare")) == 3
    assert steps_of(hf.LlamaForCausalLM.from_pretrained("merged")) == 3


@pytest.mark.parametrize("trained", [torch.float32, torch.bfloat16])
def test_an_adapter_that_is_merged_in_another_dtype(trained):
    def base(dtype):
        return tiny.model().to(trained).to(dtype)

    lora = peft.get_peft_model(base(trained), peft.LoraConfig(r=2))
    (own := trainer(model=lora, learning_rate=0.05)).train()
    own.save_model("adapter")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for safe in (False, True):
            adapted = peft.PeftModel.from_pretrained(base(dtype), "adapter")
            assert steps_of(adapted.merge_and_unload(safe_merge=safe)) == 3
        assert steps_of(base(dtype)) == 0


def test_weights_that_have_lost_their_training_are_not_charged():
    lora = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2))
    trainer(model=lora).train()
    assert steps_of(lora.unload()) == 0
    (own := trainer()).train()
    own.save_model("m")
    torch.manual_seed(1)
    assert steps_of(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained("m"))) == 0


def test_another_unit_is_refused_and_version_0_3s_checkpoint_resumes(monkeypatch):
    data = [own | {"home": own["who"][-1] < "2"} for own in tiny.records()]
    privacy = dataclasses.replace(NOISY, unit="who")
    saving = {"save_strategy": "steps", "save_steps": 1, "data": data}
    (own := trainer(privacy, max_steps=2, **saving)).train()
    homes = dataclasses.replace(NOISY, unit="home")
    with pytest.raises(pk.PrivacyError, match="protect a who, and the coming ones a home"):
        trainer(homes, own.model)

    monkeypatch.setenv("XDG_STATE_HOME", "another-machine")
    shutil.rmtree("out/checkpoint-2")
    tiny.model().config.save_pretrained(folder := Path("out/checkpoint-1"))

    def ledger(steps):
        history = [[2.0, 0.8, steps]]
        rest = {"mechanism": "rdp", "unit": "person", "caveats": []}
        return {"history": history, "signed": {"old": history}, **rest}

    record = {"unit": "who", "sha256": files.digests(folder), "ledger": ledger(1)}
    files.write(folder / "privacy.json", record)
    files.write(Path("out/privacy-ledger.json"), {"old": ledger(2)})
    with pytest.raises(pk.PrivacyError, match="protect a who"):
        trainer(homes, **saving).train(folder)
    with pytest.warns(UserWarning, match="1 other steps"):
        (resumed := trainer(privacy, **saving)).train(folder)
    assert resumed.privacy_engine.accountant.history == [(2.0, 0.8, 4)]


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_a_persons_id_that_repeats_needs_a_decision(form):
    def people(count):
        data = form([own | {"Patient_ID": i % count} for i, own in enumerate(tiny.records())])
        return trainer(data=data).get_train_dataloader()

    assert len(people(12).dataset) == 12
    with pytest.raises(pk.PrivacyError, match="pass unit='Patient_ID'"):
        people(4)
    nested = form([own | {"about": {"user_id": i % 4}} for i, own in enumerate(tiny.records())])
    with pytest.raises(pk.PrivacyError, match=r"'about\.user_id' .* make it a column"):
        trainer(data=nested).train()


def test_a_save_that_is_cut_short(monkeypatch):
    (own := trainer()).train()
    own.save_model("old")
    with pytest.warns(UserWarning, match="3 other steps"):
        own.train()
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "write_statement", mock.Mock(side_effect=KeyboardInterrupt))
        patch.setattr(files, "write_to_configs", mock.Mock())
        for folder in ("old", "new"):
            with pytest.raises(KeyboardInterrupt):
                own.save_model(folder)
    monkeypatch.setenv("XDG_STATE_HOME", "another-machine")
    assert steps_of(hf.LlamaForCausalLM.from_pretrained("new")) == 6
    assert steps_of(hf.LlamaForCausalLM.from_pretrained("old")) == 6


def test_what_is_pushed_has_its_own_statement_and_no_path(tmp_path, monkeypatch):
    pushed, hub = [], mock.MagicMock()

    def receive(paths):
        sent = {path.name: path.read_bytes() for path in paths if path.is_file()}
        saved = json.loads(sent["privacy.json"])
        weights = hashlib.sha256(sent["adapter_model.safetensors"]).hexdigest()
        assert saved["sha256"] == {"adapter_model.safetensors": weights}
        assert sent["README.md"].decode().count("After ") == 1
        assert saved["statement"] in sent["README.md"].decode()
        assert not [name for name, content in sent.items() if bytes(tmp_path) in content]
        pushed.append(saved["steps"])
        return mock.MagicMock()

    hub.create_repo.return_value.repo_id = "a/b"
    hub.upload_folder = lambda folder_path, **_: receive(Path(folder_path).iterdir())
    hub.create_commit = lambda operations, **_: receive(Path(o.path_or_fileobj) for o in operations)
    for module in (hf.trainer, hf.utils.hub):
        monkeypatch.setattr(module, "hf_api", lambda: hub)
    card = huggingface_hub.ModelCard("## Differential privacy\n\nAfter 1 step\n")
    monkeypatch.setattr(hf.utils.hub, "create_and_tag_model_card", lambda *_, **__: card)
    tiny.model().save_pretrained(base := tmp_path / "base")
    lora = peft.get_peft_model(hf.LlamaForCausalLM.from_pretrained(base), peft.LoraConfig(r=2))
    saving = {"save_strategy": "steps", "save_steps": 2, "output_dir": str(tmp_path / "out")}
    (own := trainer(model=lora, push_to_hub=True, hub_always_push=True, **saving)).train()
    own.push_to_hub()
    own.model.push_to_hub("a/b")
    assert pushed == [2, 3, 3, 3]


@pytest.mark.parametrize("call", ["evaluate", "predict"])
@pytest.mark.parametrize("unit", [None, "who"])
def test_scores_on_the_training_people_are_refused(unit, call):
    own = trainer(pk.Privacy(noise_multiplier=1, unit=unit))
    with pytest.raises(pk.PrivacyError, match="shares people" if unit else "shares rows"):
        getattr(own, call)(tiny.records(2) if unit else own.train_dataset[:2])
    with pytest.raises(pk.PrivacyError, match="shares rows"):
        trainer(data=own.train_dataset, more={"eval_dataset": {"a": own.train_dataset}})


def test_a_subclass_logs_no_figure_of_the_training_data():
    class Adding(hf.Trainer):
        def log(self, logs, *arguments):
            super().log(logs | {"own": 1.0, "eval_own": 2.0}, *arguments)

    own = trainer(kind=Adding, max_steps=1, logging_steps=1)
    own.train(), own.evaluate(tiny.records(14)[12:])
    *training, evaluation = own.state.log_history
    assert {name for entry in training for name in entry} <= {
        "epoch",
        "epsilon",
        "learning_rate",
        "step",
    }
    assert {"own", "eval_own", "eval_loss"} & evaluation.keys() == {"eval_own", "eval_loss"}


def test_oversampled_records():
    records, texts = tiny.records(), tiny.texts().select([0, 1, 2, 0])
    prepared = pk.private(trl.SFTTrainer)(
        tiny.model(),
        args=tiny.arguments(trl.SFTConfig, dataset_text_field="chosen"),
        train_dataset=texts.select_columns("chosen"),
        processing_class=tiny.tokenizer(),
        privacy=NOISY,
    )
    for own in (prepared, trainer(data=records + records[:2])):
        with pytest.raises(pk.PrivacyError, match="the same record"):
            own.train()
    ids = torch.randint(2, 12, (150, 10), generator=torch.Generator().manual_seed(0))
    copied = datasets.Dataset.from_dict({"input_ids": [*ids.tolist(), *ids[:10].tolist() * 5]})
    for data in (copied, copied.to_list()):
        with pytest.raises(pk.PrivacyError, match="50 training records are exact copies"):
            trainer(data=data).train()


def test_a_subclass_that_also_scores_the_training_data_is_refused():
    class Both(hf.Trainer):
        def evaluate(self, *_, **__):
            return super().evaluate(self.train_dataset, metric_key_prefix="train")

    with pytest.raises(pk.PrivacyError, match="shares rows"):
        trainer(kind=Both).evaluate()


def test_a_model_from_your_own_loop_and_dpos_reference_are_charged(monkeypatch):
    data = [{"input_ids": torch.tensor([2, 3, 4]), "labels": torch.tensor([2, 3, 4])}] * 4
    model, optimizer, loader = pk.PrivacyEngine().make_private(
        module=(model := tiny.model()),
        optimizer=torch.optim.SGD(model.parameters(), 0.5),
        data_loader=DataLoader(data, 4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    model(**next(iter(loader))).loss.backward()
    optimizer.step()
    model.save_pretrained("own")
    monkeypatch.setenv("XDG_STATE_HOME", "another-machine")
    own = pk.private(trl.DPOTrainer)(
        tiny.model(),
        hf.LlamaForCausalLM.from_pretrained("own"),
        args=tiny.arguments(trl.DPOConfig),
        train_dataset=tiny.texts(),
        processing_class=tiny.tokenizer(),
        privacy=NOISY,
    )
    assert len(own.privacy_engine.accountant) == 1


def test_ids_that_are_missing_or_spelt_in_two_ways():
    def with_ids(*ids):
        data = [record | {"who": ids[i % len(ids)]} for i, record in enumerate(tiny.records())]
        (own := trainer(pk.Privacy(8, unit="who"), data=data)).get_train_dataloader()
        return own._steps.units

    assert with_ids("Ann", " ann", "Bo", "007", "7") == 3
    for missing in ("NA", ".", "", None):
        with pytest.raises(pk.PrivacyError, match="identifies nobody"):
            with_ids("Ann", missing)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_record_that_truncation_leaves_no_label_still_counts(kind):
    rows = [*tiny.texts()][:3]
    rows[1]["prompt"] = "a " * 20
    data = datasets.Dataset.from_list(rows)
    if kind == "SFT":
        data = data.rename_column("chosen", "completion").remove_columns("rejected")
    own = pk.private(getattr(trl, f"{kind}Trainer"))(
        tiny.model(),
        args=tiny.arguments(getattr(trl, f"{kind}Config"), max_length=12, max_steps=1),
        train_dataset=data,
        processing_class=tiny.tokenizer(),
        privacy=NOISY,
    )
    own.train()
    assert len(own.train_dataset) == own._steps.units == 3
    assert own.data_collator([*own.train_dataset])["input_ids"].shape[1] == 12
    assert flat(own.model.parameters()).isfinite().all()


def test_a_tuned_prompt_takes_the_stock_trainers_step():
    moved, exact = [], {"privacy": pk.Privacy(noise_multiplier=0, max_grad_norm=1e6)}
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for kind, more in ((trl.SFTTrainer, {}), (pk.private(trl.SFTTrainer), exact)):
        start = flat(tiny.trainable(model := peft.get_peft_model(tiny.model(), settings))).detach()
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        args = tiny.arguments(trl.SFTConfig, max_steps=1, max_grad_norm=0, **sizes)
        data = datasets.Dataset.from_list([{"text": "a b c "}])
        kind(model, args, train_dataset=data, processing_class=tiny.tokenizer(), **more).train()
        moved.append(flat(tiny.trainable(model)).detach() - start)
    assert relative_error(*moved) < 1e-3


def test_num_items_in_batch_counts_the_records():
    def summed(outputs, labels, num_items_in_batch):
        logits = outputs.logits.flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten(), reduction="sum") / num_items_in_batch

    def loss(model, record):
        return summed(model(torch.tensor([record["input_ids"]])), torch.tensor(record["labels"]), 1)

    data = [own | {"label_ids": torch.tensor(0)} for own in tiny.records()]  # with no length
    own = trainer(pk.Privacy(**EXACT), data=data, more={"compute_loss_func": summed})
    own.data_collator = lambda rows: hf.DataCollatorForSeq2Seq(tiny.tokenizer())(
        [{name: row[name] for name in ("input_ids", "labels")} for row in rows]
    )
    assert_exact(own, data, loss)


def test_an_optimizer_may_move_the_weights_for_evaluation():
    class ScheduleFree(torch.optim.SGD):
        def eval(self):
            self.param_groups[0]["params"][0].data.mul_(2)

    optimizer = ScheduleFree((model := tiny.model()).parameters(), 0.1)
    (own := trainer(model=model, more={"optimizers": (optimizer, None)}, max_steps=1)).train()
    own.evaluate(tiny.records(3))
    optimizer.eval()
    own.save_model()
    torch.nn.init.ones_(model.lm_head.weight)
    with pytest.raises(pk.PrivacyError, match="weights have changed"):
        optimizer.eval()


@pytest.mark.parametrize("seen", ["terminal", "tracker", "file"])
def test_the_loss_is_for_the_owner_alone(seen, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: seen != "file")
    if seen == "tracker":
        monkeypatch.setitem(sys.modules, "neptune", mock.Mock())
    data, model = tiny.records(4), tiny.model()
    expected = sum(tiny.own_loss(model, record).item() for record in data) / 4
    trainer(model=model, data=data, max_steps=1).train()
    said = capsys.readouterr().err
    log = Path(re.search(r"goes to (.*\.csv)", said)[1])
    assert float(log.read_text().split()[1].removeprefix("1,")) == pytest.approx(expected, 1e-4)
    assert log.stat().st_mode & 0o77 == 0
    assert not log.resolve().is_relative_to(Path("out").resolve())
    assert (f"loss {expected:.4g}" in said) == (seen == "terminal")
    assert "With 4 units in batches of 4, each step is mostly noise" in said


def test_the_advised_batch_size_has_the_noise_that_it_promises():
    def sigma(batch, steps):
        budget = {"target_epsilon": 3, "target_delta": 1e-5, "accountant": "rdp"}
        return pk.get_noise_multiplier(sample_rate=batch / 5000, steps=steps, **budget)

    text = advice.about_noise(Plan(sigma(8, 1875), 8 / 5000, 1875), 5000, 0.005)
    batch, steps = map(int, re.search(r"size of (\d+) for (\d+) steps .* 0.005", text).groups())
    assert advice.about_noise(Plan(sigma(batch, steps), batch / 5000, steps), 5000, 1) is None


def test_micro_batches_hold_like_lengths():
    masks = []

    class Watching(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            masks.append(inputs["attention_mask"])
            return super().compute_loss(model, inputs, **options)

    trainer(kind=Watching, max_steps=1, gradient_accumulation_steps=6).train()
    assert [n for own in masks for n in sorted(own.sum(1).tolist())] == sorted(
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
    ["packing", "neftune_noise_alpha", "include_num_input_tokens_seen"],
)
def test_settings_that_break_the_guarantee(setting):
    args = tiny.arguments(trl.SFTConfig, **{setting: True})
    with pytest.raises(pk.PrivacyError, match=f"cannot have {setting}"):
        pk.private(trl.SFTTrainer)(tiny.model(), args, privacy=BUDGET)


def test_only_known_options_and_losses_are_accepted():
    def check(kind=trl.DPOConfig, **changes):
        settings.check_arguments(tiny.arguments(kind, **changes))

    for changes in (
        {"loss_type": ["sigmoid", "aot"]},
        {"loss_type": ["sft"]},
        {"optim": "lomo"},
        {"debug": "underflow_overflow"},
    ):
        with pytest.raises(pk.PrivacyError, match=f"cannot have {next(iter(changes))}"):
            check(**changes)

    @dataclasses.dataclass
    class Newer(hf.TrainingArguments):
        novelty: bool = False

    check(Newer, novelty=True)  # the user's own
    Newer.__module__ = "transformers.training_args"
    check(Newer)
    with pytest.raises(pk.PrivacyError, match="cannot have novelty"):
        check(Newer, novelty=True)
    kinds = hf.Seq2SeqTrainingArguments, trl.SFTConfig, trl.DPOConfig
    names = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.init}
    assert names == known.OPTIONS | settings.REFUSED.keys()


def test_other_refusals(monkeypatch):
    with pytest.raises(ValueError, match="no column 'patient'"):
        trainer(pk.Privacy(8, unit="patient")).train()
    with pytest.raises(pk.PrivacyError, match="stream"):
        trainer(data=datasets.Dataset.from_list(tiny.records()).to_iterable_dataset()).train()
    for base in (hf.Trainer, pk.private(hf.Trainer)):
        with pytest.raises(pk.PrivacyError, match="bypass Poisson sampling"):
            trainer(kind=type("Own", (base,), {"_get_train_sampler": lambda _: None}))
    (words := tiny.tokenizer()).mask_token = "j"
    (own := trainer()).data_collator = hf.DataCollatorForLanguageModeling(words, seed=1)
    with pytest.raises(pk.PrivacyError, match="its own seed"):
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


def test_a_librarys_collator_that_gives_no_mask_is_not_taken_on_trust():
    (words := tiny.tokenizer()).model_input_names, words.padding_side = ["input_ids"], "left"
    own = trainer(per_device_train_batch_size=12, gradient_accumulation_steps=1)
    own.data_collator = hf.DataCollatorForSeq2Seq(words)
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        own.train()


def test_a_collator_that_remembers_is_found_behind_the_trainers_wrapper():
    class LongestSoFar:
        width = 0

        def __call__(self, records):
            rows = [record["input_ids"] for record in records]
            self.width = max(self.width, *map(len, rows))
            ids = torch.tensor([row + [1] * (self.width - len(row)) for row in rows])
            return {"input_ids": ids, "labels": ids}

    own = trainer(per_device_train_batch_size=12, gradient_accumulation_steps=1)
    own.data_collator = LongestSoFar()
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        own.train()


def tokenised_on_demand(padding):
    words = tiny.tokenizer()

    def transform(batch):
        ids = words(batch["text"], padding=padding)["input_ids"]
        return {"input_ids": ids, "labels": ids}

    texts = [" ".join(tiny.WORDS[3 + i % 4 : 9 + i // 4]) for i in range(12)]
    return datasets.Dataset.from_dict({"text": texts}).with_transform(transform)


def test_padding_in_a_data_sets_transform_is_not_taken_on_trust():
    data = tokenised_on_demand(padding=True)
    own = trainer(data=data, remove_unused_columns=False, per_device_train_batch_size=12)
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        own.train()


def test_a_data_sets_transform_never_gets_an_empty_batch():
    small = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 30}
    own = trainer(data=tokenised_on_demand(padding=False), remove_unused_columns=False, **small)
    with tiny.drawn() as draws:
        own.train()
    assert not all(draws)
    assert len(own.privacy_engine.accountant) == 30


@pytest.mark.parametrize("steps", [3, 4])
def test_resuming_a_finished_run_takes_no_step(steps):
    saving = {"max_steps": steps, "save_strategy": "steps", "save_steps": steps}
    (first := trainer(BUDGET, **saving)).train()
    (again := trainer(BUDGET, **saving)).train(resume_from_checkpoint=True)
    assert again.state.global_step == len(again.privacy_engine.accountant) == steps
    assert torch.equal(flat(again.model.parameters()), flat(first.model.parameters()))
