"""Each private trainer and integration, as a job from (dice, hostile unit or None) to its files.

`dice` falls alike in both runs, and picks the ordinary data and the settings.
"""

import csv
import io
import json
import random
from pathlib import Path

import chatting
import datasets
import lightning
import numpy as np
import pandas as pd
import peft
import timm
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from integrations import tiny
from neighbours import hostile as data
from neighbours.harness import Published
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.integrations.sklearn import PrivateClassifier, PrivateRegressor
from privkernels.lightning import PrivacyCallback

EPSILON, DELTA = 8.0, 1e-5
SHORT = {"epsilon": EPSILON, "epochs": 1, "batch_size": 100}
JOBS = {}


class Dice(random.Random):
    """`first` says where the stand-ins are, if the job has any."""

    def __init__(self, seed, first):
        super().__init__(seed)
        self.first = first


def job(parts=("train", "test"), stand_ins=0):
    """`parts` are where the job may put a unit. `stand_ins` is for a job whose number of rows is
    public: so many harmless rows keep the hostile unit's place."""

    def register(function):
        function.parts, function.stand_ins = parts, stand_ins
        return JOBS.setdefault(function.__name__, function)

    return register


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if "private" not in path.parts)
    return {str(path): path.read_bytes() for path in paths if path.is_file()}


def finished(metrics):
    assert metrics["private"]
    files = files_in(metrics["run"]) | {"the result": json.dumps(metrics).encode()}
    return Published(files, metrics["epsilon"], metrics["delta"])


def dpsgd(given=(), **settings):
    return finished(pk.train(pk.DPSGDConfig(**SHORT | settings, out="run"), **dict(given)))


def write_csv(rows, name="a.csv"):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return name


def task_of(dice):
    """The kind of labels, and the settings that they need."""
    task = dice.choice(list(data.LABELS))
    return task, {"task": task} if task == "multilabel" else {}


@job()
def table(dice, hostile):
    task, settings = task_of(dice)
    return dpsgd(data=write_csv(data.visits(dice, hostile, task)), **settings)


@job()
def people(dice, hostile):
    task, settings = task_of(dice)
    rows = data.visits(dice, hostile, task, people=True)
    return dpsgd(data=write_csv(rows), unit="who", rows_per_unit=dice.choice([1, 8]), **settings)


@job()
def damaged_file(dice, hostile):
    """With or without a header. The hostile line need not be a well-formed record."""
    rows = [[*map(str, row.values())] for row in data.visits(dice, None, "classify")]
    names, mark = list(data.visit(dice, "classify")), dice.choice(",;\t")
    lines = [mark.join(row).encode() for row in rows]
    if hostile:
        cells = [cell.encode() for cell in rows[1]]
        cells[hostile.dice.randrange(len(cells) - 1)] = hostile.dice.choice(data.BYTES)
        odd = [cells[:2], cells * 3, [name.encode() for name in names], [b"# a comment"], [b""]]
        lines = hostile.among(lines, [mark.encode().join(hostile.label([cells], *odd))])
    header = [mark.join(names).encode()] if dice.random() < 0.5 else []
    Path("a.csv").write_bytes(b"\n".join([*header, *lines, b""]))
    return dpsgd(data="a.csv", columns=None if header else ",".join(names))


@job()
def workbook(dice, hostile):
    pd.DataFrame(data.visits(dice, hostile, "numbered")).to_excel("a.xlsx", index=False)
    return dpsgd(data="a.xlsx")


@job()
def json_lines(dice, hostile):
    """Its records name their own columns, so the hostile one brings more."""
    rows = data.visits(dice, hostile, "numbered")
    if hostile:
        rows[0 if hostile.first else -1] |= {"Ødegård's ssn": 1, "nested": {"a": [1, None]}}
    chatting.write("a.jsonl", rows)
    return dpsgd(data="a.jsonl")


@job()
def data_frame(dice, hostile):
    """pandas gives a column another type for one odd cell."""
    (task, settings), unit = task_of(dice), dice.choice([None, "who"])
    frame = pd.DataFrame(data.visits(dice, hostile, task, people=bool(unit)))
    return dpsgd({"data": frame}, unit=unit, **settings)


@job(parts=["preparation"])
def described(dice, hostile):
    rows = data.visits(dice, hostile, "classify", people=True)
    pk.describe(write_csv(rows), "schema.json", epsilon=EPSILON, label="label", unit="who")
    return Published({"schema.json": Path("schema.json").read_bytes()}, EPSILON, DELTA)


@job(parts=["validation", "test"])
def calibration(dice, hostile):
    rows = data.visits(dice, hostile, "classify", people=(people := dice.random() < 0.5))
    return dpsgd(data=write_csv(rows), unit="who" if people else None, validation=0.3, lr=20.0)


@job()
def arrays(dice, hostile):
    x, y, who = data.arrays(dice, hostile, (6,), people=(people := dice.random() < 0.5))
    given = {"data": (x, y), "units": who if people else None}
    return dpsgd(given, clipping=dice.choice(["flat", "automatic"]), class_weights=("balanced",))


@job(parts=["test", "test", "train"])
def lazy_model(dice, hostile):
    """A layer that initialises from its first batch must not see a record."""

    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6))
            self.ready = False

        def forward(self, x):
            if not self.ready:
                self.mean, self.ready = x.detach().mean(0), True
            return x - self.mean

    x, y, _ = data.arrays(dice, hostile, (6,))
    return dpsgd({"data": (x, y), "model": nn.Sequential(Centre(), nn.LazyLinear(2))})


@job()
def images(dice, hostile):
    """A folder for each class. The hostile file may have another size and mode, or be damaged."""
    x, y, _ = data.arrays(dice, None, (8, 8, 3), count=200)
    for row, (pixels, label) in enumerate(zip(x, y, strict=True)):
        Path("images", ["cat", "dog"][label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{['cat', 'dog'][label]}/m{row}.png")
    if hostile:
        known, rare, name = ("cat", "ant", "a") if hostile.first else ("dog", "yak", "z")
        path = Path("images", hostile.label([known], known, rare), f"{name}.png")
        path.parent.mkdir(exist_ok=True)
        shape = hostile.dice.choice([(8, 8, 3), (1, 900), (300, 5, 4)])
        Image.fromarray(hostile.pixels(shape)).save(path)
        if not hostile.usable and path.parent.name == known:
            path.write_bytes(path.read_bytes()[:40])
    views = {"augment": True, "augmentation_multiplicity": 2} if dice.random() < 0.5 else {}
    return dpsgd(data="images", image_size=8, model="cnn", **views)


@job()
def whitening(dice, hostile):
    x, y, who = data.arrays(dice, hostile, (16, 16, 1), dice.random() < 0.5, count=150)
    np.savez("a.npz", x=x, y=y, who=who)
    return dpsgd(data="a.npz", unit="who", model="scattering", finetune="head")


@job(parts=["train"])
def tuning(dice, hostile):
    x, y, _ = data.arrays(dice, hostile, (6,))
    config = pk.DPSGDConfig(**SHORT, model="linear", out="run")
    return finished(pk.tune_dpsgd(config, factors=(1, 10), data=(x, y)))


@job(parts=["train"])
def correlated(dice, hostile):
    x, y, _ = data.arrays(dice, hostile, (6,))
    return dpsgd({"data": (x, y)}, model="linear", noise="correlated", epochs=2, batch_size=150)


@job()
def student(dice, hostile):
    """Its heads are trained with it, and its teacher sees every row."""
    x, y, who = data.arrays(dice, hostile, (6,), people=(people := dice.random() < 0.5))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        teacher = nn.Sequential(nn.Linear(6, 80), nn.Tanh(), nn.Linear(80, 5), nn.Linear(5, 2))
    kind, loss = dice.choice([(pk.PKDConfig, "kd"), (pk.PKDConfig, "dkd"), (pk.KDConfig, "ofa")])
    config = kind(**SHORT, loss=loss, model="mlp", public_teacher=True, out="run")
    return finished(pk.train(config, data=(x, y), units=who if people else None, teacher=teacher))


@job()
def texts(dice, hostile):
    rows = [
        {"note": own["note"], "label": own["label"]} for own in data.visits(dice, None, "classify")
    ]
    if hostile:
        rows = hostile.among(rows, [{"note": hostile.text(4000), "label": "sick"}])
    return dpsgd(data=write_csv(rows), text_column="note", model="words")


def language_model():
    """Without dropout, whose masks no patch could keep while a row joins the batch."""
    chatting.save_model()
    config = json.loads(Path("tiny/config.json").read_text())
    calm = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    Path("tiny/config.json").write_text(json.dumps(config | calm))
    return "hf:tiny"


@job()
def chats(dice, hostile):
    people = dice.random() < 0.5
    records = [
        {"messages": chatting.chat(*dice.sample(data.WORDS, 2)), "who": f"p{i // (1 + people)}"}
        for i in range(60)
    ]
    if hostile:
        turns = chatting.chat("hi", hostile.text(60))
        odd = [turns, turns[:1], turns * 500, [{"role": "tool", "content": 7}], "a text", None]
        record = {"messages": hostile.label([turns], *odd), "who": "Ødegård"}
        records = hostile.among(records, [record] * hostile.rows(people))
    chatting.write("a.jsonl", records)
    unit = "who" if people else None
    return dpsgd(data="a.jsonl", model=language_model(), unit=unit, batch_size=24)


def captioned(dice, hostile, kind, **settings):
    x, _, _ = data.arrays(dice, None, (8, 8, 3), count=30)
    pairs = [(pixels, dice.sample(data.WORDS, 2)) for pixels in x]
    if hostile:
        captions = [f"{hostile.text(300)}{i or ''}" for i in range(hostile.rows(hostile.usable))]
        pairs = hostile.among(pairs, [(hostile.pixels((90, 7, 3)), captions)])
    usual = {"init": "random", "steps": 2, "batch_size": 4, "workers": 0, "test_share": 0.2}
    return finished(pk.train(kind(**usual, **settings, out="run"), data=pairs))


@job()
def captions(dice, hostile):
    return captioned(dice, hostile, pk.DPCapConfig, model="micro", max_tokens=5)


@job()
def vip_or_bridge(dice, hostile):
    if dice.random() < 0.5:
        return captioned(dice, hostile, pk.ViPConfig, model="micro")
    timm.models.save_for_hf(timm.create_model("test_resnet"), "eye", safe_serialization=True)
    models = {"encoder": "timm:local-dir:eye", "language_model": language_model()}
    return captioned(dice, hostile, pk.DPCapConfig, **models, resolution=32, max_tokens=5)


@job(parts=["train"])
def estimator(dice, hostile):
    task, people = dice.choice(["classify", "regress"]), dice.random() < 0.5
    frame = pd.DataFrame(data.visits(dice, hostile, task, people))
    y, groups = frame.pop("label"), frame.pop("who") if people else None
    kind = PrivateClassifier if task == "classify" else PrivateRegressor
    schema = {"manifest": 1, "size": 400, "rows": 800 if people else 400}
    fitted = kind(**SHORT, schema=schema, random_state=0).fit(frame, y, groups=groups)
    files = {name: repr(value).encode() for name, value in vars(fitted).items()}
    files |= files_in(fitted.save("run"))
    torch.save(fitted.module_, module := io.BytesIO())
    return Published(files | {"module_": module.getvalue()}, fitted.epsilon_, fitted.delta_)


STAND_INS = 5


def records_of(dice, hostile, ordinary, odd, count=STAND_INS):
    """Two rows for each of 12 people, and those of the hostile one or of its stand-in."""
    rows = [ordinary() | {"who": f"p{i // 2}"} for i in range(24)]
    own = [(odd() if hostile else rows[0]) | {"who": "Ødegård"} for _ in range(count)]
    return [*own, *rows] if dice.first else [*rows, *own]


def vectors(dice, hostile):
    return records_of(
        dice,
        hostile,
        lambda: {"x": torch.tensor([dice.gauss(0, 1) for _ in range(4)]), "y": dice.randrange(2)},
        lambda: {"x": torch.from_numpy(hostile.values(4)).float(), "y": 0},
    )


def words(dice, count):
    return [dice.randrange(2, len(tiny.WORDS)) for _ in range(count)]


def privacy(dice):
    return pk.Privacy(EPSILON, unit="who", rows_per_unit=dice.choice([1, 3]), max_grad_norm=0.1)


def fitted_trainer(kind, config, **parts):
    arguments = tiny.arguments(config, save_strategy="steps", save_steps=3, logging_steps=1)
    trainer = pk.private(kind)(args=arguments, **parts)
    trainer.train()
    trainer.save_model("out/final")
    return Published(files_in("out"), trainer.privacy_engine.get_epsilon(DELTA), DELTA)


@job(parts=["train"], stand_ins=1)
def hugging_face(dice, hostile):
    """The unit is a row."""

    def odd():
        ids = words(hostile.dice, hostile.dice.choice([2, 90]))
        return {"input_ids": ids, "labels": ids if hostile.usable else [-100] * len(ids)}

    rows = records_of(
        dice,
        hostile,
        lambda: dict.fromkeys(["input_ids", "labels"], words(dice, dice.randint(4, 8))),
        odd,
        count=1,
    )
    return fitted_trainer(
        hf.Trainer,
        hf.TrainingArguments,
        model=tiny.model(dice.choice(["causal", "masked", "tokens"])),
        train_dataset=rows,
        data_collator=hf.DataCollatorForSeq2Seq(tiny.tokenizer()),
        privacy=pk.Privacy(EPSILON, max_grad_norm=0.1),
    )


@job(parts=["train"], stand_ins=STAND_INS)
def trl_trainer(dice, hostile):
    name, columns = dice.choice([("SFT", ["completion"]), ("DPO", ["chosen", "rejected"])])

    def record(own, lengths):
        return {
            column: "".join(f"{tiny.WORDS[i]} " for i in words(own, own.choice(lengths)))
            for column in ("prompt", *columns)
        }

    rows = records_of(
        dice,
        hostile,
        lambda: record(dice, [2, 3, 4]),
        lambda: record(hostile.dice, [1, 40] if hostile.usable else [0, 1, 1500]),
    )
    return fitted_trainer(
        getattr(trl, f"{name}Trainer"),
        getattr(trl, f"{name}Config"),
        model=tiny.model(),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        peft_config=peft.LoraConfig(r=2, init_lora_weights=False),
        privacy=privacy(dice),
    )


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))

    def training_step(self, batch, _):
        return F.cross_entropy(self.net(batch["x"]), batch["y"], label_smoothing=0.1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@job(parts=["train"], stand_ins=STAND_INS)
def lightning_trainer(dice, hostile):
    callback = PrivacyCallback(privacy(dice))
    trainer = lightning.Trainer(
        callbacks=[callback],
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=dice.choice([1, 2]),
        default_root_dir="out",
        logger=lightning.pytorch.loggers.CSVLogger("out"),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), DataLoader(vectors(dice, hostile), 3))
    return Published(files_in("out"), callback.privacy_engine.get_epsilon(DELTA), DELTA)


@job(parts=["train"], stand_ins=STAND_INS)
def own_loop(dice, hostile):
    rows, model, engine = vectors(dice, hostile), Module().net, pk.PrivacyEngine()
    clipping = dice.choice(["flat", "per_layer", "automatic", "adaptive"])
    adaptive = {
        "target_unclipped_quantile": 0.5,
        "clipbound_learning_rate": 0.2,
        "min_clipbound": 0.01,
        "max_clipbound": 10,
        "unclipped_num_std": 2.0,
    }
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.1),
        data_loader=DataLoader([(row["x"], row["y"]) for row in rows], 5),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=2,
        max_grad_norm=[0.1] * 4 if clipping == "per_layer" else 0.1,
        clipping=clipping,
        units=[row["who"] for row in rows],
        rows_per_unit=3,
        **(adaptive if clipping == "adaptive" else {}),
    )
    for x, y in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y, label_smoothing=0.1).backward()
        optimizer.step()
    Path("out").mkdir()
    engine.save_checkpoint(path="out/checkpoint", module=model, optimizer=optimizer)
    Path("out/statement.txt").write_text(engine.statement())
    return Published(files_in("out"), engine.get_epsilon(DELTA), DELTA)
