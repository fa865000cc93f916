"""The language task, from its files to its answers."""

import copy
import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from chatting import (
    END,
    answer_losses,
    chat,
    in_float64,
    peft,
    save_model,
    spelled,
    transformers,
    write,
)
from helpers import assert_near

import privkernels as pk
from privkernels.data.chats import parse
from privkernels.data.manifest import Manifest
from privkernels.data.statistics import EXACT
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.methods import registry
from privkernels.models import language
from privkernels.ops.noise import NoiseStream
from privkernels.runtime import storage
from privkernels.runtime.ranks import ALONE, Ranks
from privkernels.training.setup import Given
from privkernels.training.trainer import Trainer
from privkernels.training.written import Written, is_language

TURNS = [
    ("hi", "hello"),
    ("where is my café order?", "on its way"),
    ("a", "b", "and then?", 'c, "d"\ne'),
    ("ping", "pong " * 7 + "pong"),
]
RECORDS = [{"customer": f"c{i // 2}", "messages": chat(*TURNS[i % 4])} for i in range(48)]
QUICK = {"model": "hf:tiny", "noise_multiplier": 1.0, "accountant": "rdp", "device": "cpu"}
FLAGS = "--model hf:tiny --noise-multiplier 1 --accountant rdp --epochs 1"


@pytest.fixture(autouse=True)
def _tiny(scratch):
    save_model()
    write("chats.jsonl", RECORDS)


def read(data, **settings):
    """The examples that a run would take, and the records that it would leave out."""
    given = Given() if isinstance(data, str) else Given(data=data)
    config = pk.DPSGDConfig(**QUICK | settings, data=data if isinstance(data, str) else "digits")
    assert is_language(config, given, None)
    reader = Written(config, given)
    return reader.parse(reader.with_size(EXACT))[0], reader.problems


def assert_spelled(example, turns):
    ids, learnt = spelled(*turns)
    assert example.tolist() == [ids.tolist(), ids.where(learnt, -100).tolist()]


def test_every_format_gives_the_same_tokens():
    frame = pd.DataFrame(RECORDS)
    frame.to_parquet("a.parquet")
    frame.to_csv("python.csv", index=False)
    frame.assign(messages=frame.messages.map(json.dumps)).to_csv("json.csv", sep=";")
    Path("parts").mkdir()
    frame[:9].to_parquet("parts/0.parquet")
    frame[9:].to_parquet("parts/1.parquet")
    for data in ("chats.jsonl", "a.parquet", "python.csv", "json.csv", "parts", frame, RECORDS):
        examples, problems = read(data, unit="Customer")
        assert (len(examples), len(set(examples.units)), problems) == (48, 24, [])
        for row, example in enumerate(examples.x):
            assert_spelled(example, TURNS[row % 4])


def test_each_record_is_read_by_its_own_fields():
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    records = [
        {"Prompt": "2+2", "completion": 4},
        {"messages": chat("hi", parts), "text": "unread"},
        {"text": "ab"},
        {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]},
    ]
    pair, listed, text, continued = read(records)[0].x
    assert_spelled(pair, ("2+2", "4"))
    assert_spelled(listed, ("hi", "hello"))
    assert text.tolist() == [[END, 97, 98, END], [-100, 97, 98, END]]
    assert continued[0].tolist() == spelled(*"abcd")[0].tolist()
    assert continued[1][continued[1] >= 0].tolist() == [*b" d", END]


def learnt(example):
    return bytes(token for token in example[1].tolist() if 0 <= token < END).decode()


def test_sharegpts_and_alpacas_layouts_in_json_files():
    turns = [("human", "a"), ("gpt", "b"), ("human", "c\n\nd"), ("gpt", "e")]
    records = [
        {"conversations": [{"from": who, "value": text} for who, text in turns]},
        {"history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e", "text": "-"},
    ]
    Path("list.json").write_text(json.dumps(records, indent=1), "utf-8-sig")
    write("lines.json", records)
    pd.DataFrame(records).to_csv("a.csv", index=False)
    for data in ("list.json", "lines.json", "a.csv"):
        for example in (examples := read(data)[0]).x:
            assert_spelled(example, ("a", "b", "c\n\nd", "e"))
        assert len(examples) == 2
    Path("cut.json").write_text(json.dumps(records)[:-9])
    with pytest.raises(ValueError, match=r"cannot read cut\.json as JSON"):
        read("cut.json")


def test_tools_reasoning_a_system_and_weights_are_kept():
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "assistant", "content": "rude", "weight": 0},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "z", "reasoning_content": "y"},
    ]
    record = {"system": "S", "tools": [{"name": "f"}], "messages": messages}
    pd.DataFrame([record]).to_parquet("a.parquet")
    save_model(positions=256)
    written = ' <call>{"name": "f", "arguments": {"x": 1}}</call>'
    for (example,) in (read([record])[0].x, read("a.parquet")[0].x):
        assert learnt(example) == f"{written} <think>y</think>z"
        assert learnt(example[::-1]).startswith(
            'Tools: [{"name": "f"}]\nSystem: S\nAssistant: rude\n'
        )
    save_model("own", "{% for m in messages %}<{{ m.content }}>{% endfor %}")
    form = language.chat_format("hf:own", None)
    for name, own in (
        ("tool calls", {"messages": messages[:2]}),
        ("tools", {"messages": chat("a", "b"), "tools": record["tools"]}),
        ("reasoning", {"messages": messages[2:]}),
    ):
        with pytest.raises(ValueError, match=f"does not write its {name}:"):
            form.example(parse(own))


def test_a_workbooks_cells_keep_their_spelling():
    cells = [3.125, 4, pd.Timestamp("2024-01-02")]
    pd.DataFrame({"prompt": "a", "completion": cells}).to_excel("a.xlsx", index=False)
    assert [*map(learnt, read("a.xlsx")[0].x)] == [" 3.125", " 4", " 2024-01-02"]


def test_a_run_of_version_0_3_reads_what_it_read():
    rude = {"role": "assistant", "content": "b", "weight": 0, "reasoning": "unread"}
    records = [{"system": "unread", "messages": [*chat("a"), rude]}] * 3
    records += [{"text": "a" * 99}, {"instruction": "a", "output": "b"}]
    earlier = Manifest(task="language", revision=0)
    examples = Written(pk.PlainConfig(model="hf:tiny"), Given(data=records), earlier).parse(earlier)
    assert len(examples[0]) == 3
    assert_spelled(examples[0].x[0], ("a", "b"))


def test_a_long_text_is_cut_into_pieces_that_are_clipped_together():
    text = "".join(chr(97 + i % 26) for i in range(50))
    Path("schema.json").write_text('{"manifest": 1, "size": 2}')
    config = pk.DPSGDConfig(
        **QUICK | {"noise_multiplier": 1e-9}, schema="schema.json", max_tokens=16, lora_rank=0,
        batch_size=2, max_grad_norm=1e-3, optimizer="sgd", lr=2, momentum=0,
    )  # fmt: skip
    setup = registry.prepare(config, Given(data=[{"text": text}], test_data=[{"text": "b"}]))
    task = setup.train
    assert "".join(map(learnt, task.examples)) == text
    assert [(len(ids), ids[0]) for ids, _ in task.examples] == [(14, END)] * 3 + [(13, END)]
    before = torch.nn.utils.parameters_to_vector(task.module.parameters()).detach()
    trainer = registry.method_of(config).trainer(setup.config, task).fit(1)
    moved = torch.nn.utils.parameters_to_vector(task.module.parameters()) - before
    assert moved.norm().item() == pytest.approx(1e-3, rel=1e-2)
    assert trainer.rule.ledger.state_dict()["unit"] == "row"


def test_no_record_passes_for_the_header_of_a_single_column():
    Path("a.csv").write_text("text\nfirst\ntext, and more\nlast\n")
    texts = [bytes(ids[1:-1].tolist()) for ids, _ in read("a.csv")[0].x]
    assert texts == [b"first", b"text, and more", b"last"]


def test_the_models_own_template_may_write_the_last_turn_unlike_the_others():
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "<{{ m.role[0] }}>{{ '~' if loop.last and m.role == 'assistant' else '' }}{{ m.content }}"
        "</> {% endfor %}{{ '<a>' if add_generation_prompt else '' }}"
    )
    save_model("own", template)
    form = language.chat_format("hf:own", None)
    ids, labels = form.example(parse({"messages": chat("a", "a", "b", "c")}))
    assert bytes(ids.tolist()) == b"<u>a</> <a>a</> <u>b</> <a>~c</> "
    assert bytes(labels[labels >= 0].tolist()) == b"a</>~c</>"
    with pytest.raises(ValueError, match="template refuses"):
        form.example(parse({"messages": [{"role": "system", "content": "x"}, *chat("a", "b")]}))


def test_a_bad_record_costs_itself_alone():
    bad = {
        '{"messages": [': "no JSON object",
        "[1]": "no JSON object",
        '{"customer": "x", "text": "caf\udce9"}': "not UTF-8",
        json.dumps({"customer": "x", "messages": "[" * 10**5}): "not a list",
        json.dumps({"customer": "x", "messages": [{"role": "bot", "content": "a"}]}): "role",
        json.dumps({"customer": "x", "messages": chat("a", None)}): "not text",
        json.dumps({"customer": "x", "messages": chat("a")}): "no answer",
        json.dumps({"customer": "x", "prompt": "a", "completion": "b" * 90}): "--max-tokens 96",
        json.dumps({"customer": "x", "prompt": "b" * 10**6, "completion": "c"}): "--max-tokens 96",
        json.dumps(
            {"customer": "x", "messages": [{"role": "user", "content": "", "weight": 2}]}
        ): "0 or 1",
        json.dumps({"customer": "x", "label": 1}): "no messages",
        json.dumps({"text": "whose?"}): "no customer",
    }
    write("bad.jsonl", [*bad, *RECORDS])
    examples, problems = read("bad.jsonl", unit="customer")
    assert examples.fingerprint() == read("chats.jsonl", unit="customer")[0].fingerprint()
    assert [problem.row for problem in problems] == [*range(len(bad))]
    assert all(cause in own.cause for cause, own in zip(bad.values(), problems, strict=True))


def test_labels_still_train_a_classifier(cli, refusal):
    rows = [{"text": f"text {i}", "label": i % 2} for i in range(40)]
    write("labelled.jsonl", rows)
    pd.DataFrame(rows).to_csv("labelled.csv", index=False)
    for data in ("labelled.jsonl", "labelled.csv"):
        assert not is_language(pk.PlainConfig(data=data, model="hf:tiny"), Given(), None)
        assert len(read(data, task="language")[0]) == 40
    assert "test_accuracy" in cli(
        "train plain --data labelled.csv --model hf:tiny --epochs 1 --out r"
    )
    settings = json.loads(Path("r/config.json").read_text())
    assert (settings["lora_rank"], settings["max_tokens"]) == (0, 128)
    # One customer, however many rows they have, does not change the task.
    write("loud.jsonl", [*RECORDS, *[{"customer": "x", "text": "a", "label": 1}] * 200])
    assert len(read("loud.jsonl", unit="customer")[0]) == 248
    write("mixed.jsonl", rows + RECORDS)
    assert "give --task" in refusal(f"train dpsgd --data mixed.jsonl {FLAGS}")
    assert "no language model" in refusal("audit extraction r")
    assert "language models only" in refusal("predict r --data labelled.csv --temperature 1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("dpsgd --data chats.jsonl --task language", "needs --model hf:NAME"),
        ("dpsgd --model hf:tiny --task language", "needs a file"),
        ("cmim --data chats.jsonl --model hf:tiny --task language", "only plain, dpsgd and pdsgd"),
        ("plain --data other.csv --model hf:tiny", "has no column messages"),
        ("plain --data chats.jsonl --model hf:tiny --unit who", "it has no who"),
        ("plain --data chats.jsonl --model hf:tiny --max-tokens 97", "takes 96 at most"),
        ("plain --data chats.jsonl --model hf:tiny --max-tokens 9", "longer than --max-tokens"),
        ("plain --quantize nf4", "needs the task language"),
        ("plain --data chats.jsonl --model hf:tiny --quantize nf4 --lora-rank 0", "are frozen"),
        ("plain --data chats.jsonl --model hf:tiny --augment", "does not apply"),
    ],
)
def test_refusals(refusal, line, cause):
    Path("other.csv").write_text("prompt,answer\na,b\n")
    message = refusal(f"train {line} --out r")
    assert cause in message
    assert message.count("\n") == 1
    assert not Path("r").exists()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_private_step_is_the_clipped_mean_of_each_customer(rank):
    hostile = [("x" * 20, "\x7f" * 50), ("?", "!"), TURNS[0]]
    people = [TURNS[:1], TURNS[1:3], TURNS[::3], hostile, TURNS[1:2], TURNS[2:]]
    rows = [{"who": i, "messages": chat(*t)} for i, own in enumerate(people) for t in own]
    write("people.jsonl", rows)
    write("others.jsonl", [{"who": 9, "messages": chat("who else?", "nobody")}])
    Path("schema.json").write_text('{"manifest": 1, "size": 6}')
    bound = 0.55 if rank else 2.8
    config = pk.DPSGDConfig(
        **QUICK | {"noise_multiplier": 1e-9}, data="people.jsonl", test_data="others.jsonl",
        schema="schema.json", unit="who", lora_rank=rank, batch_size=6, max_grad_norm=bound,
        optimizer="sgd", lr=1, momentum=0, micro_batch_tokens=200,
    )  # fmt: skip
    setup = registry.prepare(config)
    twin = copy.deepcopy(setup.train.module).double().eval()
    weights, expected, norms = [p for p in twin.parameters() if p.requires_grad], 0, []
    for own in people:
        loss = sum(answer_losses(twin, *turns).mean() for turns in own) / len(own)
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)])
        norms.append(gradient.norm().item())
        expected = expected + gradient * min(1, bound / norms[-1]) / 6
    assert min(norms) < bound < max(norms)
    registry.method_of(config).trainer(setup.config, setup.train).fit(1)
    after = [p for p in setup.train.module.parameters() if p.requires_grad]
    moved = torch.cat([(a - b).flatten() for a, b in zip(weights, after, strict=True)])
    assert_near(moved, expected, 1e-5)


@pytest.mark.parametrize("size", [1, 3])
def test_padded_micro_batches_hold_whole_units_of_like_length(size):
    config = pk.PlainConfig(data="chats.jsonl", test_data="chats.jsonl", model="hf:tiny")
    task = registry.prepare(config).train
    task.micro_batch_tokens, task.packer = 300, None
    rows, counts = np.argsort(np.arange(48) % 4, kind="stable"), np.tile([1, 2], 16)
    everyone = [ALONE] if size == 1 else [Ranks(rank, size) for rank in range(size)]
    shares = [task.unit_pieces(rows, counts, 8, ranks) for ranks in everyone]
    assert len(set(map(len, shares))) == 1
    pieces, padded = [piece for share in shares for piece in share if len(piece)], 0
    assert sorted(np.concatenate(pieces)) == [*range(32)]
    padded_widths = task._widths(task._lengths)
    for piece in pieces:
        widths = padded_widths[rows[np.isin(np.repeat(np.arange(32), counts), piece)]]
        assert len(widths) <= 8
        assert len(widths) * widths.max() <= 300
        padded += len(widths) * widths.max()
    assert padded < 1.1 * padded_widths.sum()


def test_the_micro_batch_follows_the_memory(monkeypatch):
    model, found = language.load("hf:tiny"), []
    for memory in (1, 2**21, 2**23):
        monkeypatch.setattr(language.memory, "total_bytes", lambda device, memory=memory: memory)
        found.append(language.tokens_that_fit(model, torch.device("cpu")))
    assert found[0] == 1
    assert 1 < found[1] < found[2]
    kept = []  # by autograd
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes), lambda t: t):
        logits = model(input_ids=torch.zeros(found[2] // 64, 64, dtype=torch.int64)).logits
    assert sum(kept) + logits.nbytes < 2**23


def test_one_customer_moves_the_published_losses_by_a_bounded_amount():
    config = pk.PlainConfig(data="chats.jsonl", test_data="chats.jsonl", model="hf:tiny")
    task = registry.prepare(config).held_out["test"]
    task.units, task.untrained = np.minimum(np.arange(48), 9), None  # the last has 39 rows
    losses = torch.where(torch.arange(48) < 9, 2.0, 1e9).double()
    found = task.scores(losses, NoisedStatistics(1e9, 0, NoiseStream(0))).figures
    assert found == {"loss": pytest.approx((9 * 2 + np.log(257) + 1) / 10)}


def test_a_private_run_resumes_and_loads_without_privkernels(cli, monkeypatch):
    secret = {"customer": "Zebedee", "Quetzal": 1, "messages": [{"role": "Xylophone"}]}
    write("chats.jsonl", [*RECORDS, secret])
    line = f"train dpsgd --data chats.jsonl {FLAGS} --unit customer --epochs 2 --noise-seed 1"
    metrics, step = cli(f"{line} --out whole"), Trainer.step

    def interrupted(self, index):
        if index == metrics["steps"] - 1:
            raise KeyboardInterrupt
        return step(self, index)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        with pytest.raises(SystemExit):
            cli(f"{line} --out r")
    assert cli("train dpsgd --out r --resume --noise-seed 1") == metrics | {"run": "r"}
    assert Path("r/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()

    assert all("lora" in name for name in storage.load("r/private/checkpoint.safetensors")["model"])
    assert len(Path("whole/private/losses.csv").read_text().split()) == 1 + metrics["steps"]
    exact = json.loads(Path("r/private/scores.json").read_text())
    assert cli("eval r")["test_loss"] == pytest.approx(exact["test_loss"], rel=1e-5)
    assert {"test_loss", "untrained_test_loss"} <= metrics["left_out"].keys() - metrics.keys()
    assert "line 49" in Path("r/private/unusable.csv").read_text()
    for path in Path("r").rglob("*"):
        if path.is_file() and "private" not in path.parts:
            assert not re.search(b"(?i)Zebedee|Quetzal|Xylophone", path.read_bytes())

    adapted = peft.PeftModel.from_pretrained(in_float64("tiny"), "r/adapter")
    merged, before = (answer_losses(in_float64(f), *TURNS[1]) for f in ("r/model", "tiny"))
    assert_near(answer_losses(adapted, *TURNS[1]), merged, 1e-6)
    assert (merged - before).abs().max() > 1e-3
    tokenizer = transformers.AutoTokenizer.from_pretrained("r/model")
    assert (
        tokenizer.apply_chat_template(chat("a", "b"))["input_ids"] == spelled("a", "b")[0].tolist()
    )


def test_it_learns_the_answers_and_writes_them(cli, refusal):
    save_model("wide", width=32)
    pairs = {"hi": "hello", "where is it?": "coming", "ping": "pong"}
    write("a.jsonl", [{"prompt": q, "completion": a} for q, a in pairs.items()] * 2)
    options = "--model hf:wide --lora-rank 0 --lr 1e-2 --epochs 80 --out r"
    metrics = cli(f"train plain --data a.jsonl --test-data a.jsonl {options}")
    for name, folder in (("untrained_test_loss", "wide"), ("test_loss", "r/model")):
        model = in_float64(folder)
        losses = [answer_losses(model, *pair).mean().item() for pair in pairs.items()]
        assert metrics[name] == pytest.approx(np.mean(losses), rel=1e-4)
    assert cli("eval r")["test_loss"] == pytest.approx(metrics["test_loss"], rel=1e-4)

    near_limit, too_long = {"prompt": "x" * 76}, {"prompt": "x" * 99}
    asked = [{"messages": chat("ping", "unseen")}, too_long, near_limit, {"prompt": "where is it?"}]
    write("ask.jsonl", asked)
    cli("predict r --data ask.jsonl --out p.csv --max-new-tokens 9")
    rows = [*csv.reader(Path("p.csv").read_text().splitlines(keepends=True))]
    assert rows[:3] + rows[4:] == [["row", "prediction"], ["0", "pong"], ["1", ""], ["3", "coming"]]
    writer = pk.load("r")
    assert writer.predict(["hi", chat("ping")], max_new_tokens=9) == ["hello", "pong"]
    with pytest.raises(ValueError, match="row 1: it is longer"):
        writer.predict(["hi", too_long])
    assert "this needs a classifier" in refusal("audit membership r")
    assert pk.compare(["r"])["runs"][0]["test_loss"] == metrics["test_loss"]


@pytest.mark.parametrize("method", ["dpsgd --unit customer --noise-multiplier 1", "pdsgd"])
def test_a_quantized_run_keeps_its_adapter_and_loads_again(cli, method):
    pytest.importorskip("bitsandbytes")
    save_model("wide", width=64)
    write("test.jsonl", [{"customer": "x", "messages": chat("who?", "on its way")}])
    flags = "--data chats.jsonl --test-data test.jsonl --model hf:wide --epochs 1 --batch-size 12"
    flags += " --accountant rdp" if "dpsgd" in method else " --threshold 1"
    metrics = cli(f"train {method} {flags} --quantize nf4 --out r")
    assert abs(metrics["test_loss"] - metrics["untrained_test_loss"]) > 1e-3
    assert not Path("r/model").exists()
    writer = pk.load("r")
    assert sum(type(m).__name__ == "Linear4bit" for m in writer.module.modules()) == 8
    loss = answer_losses(writer.module, "who?", "on its way").mean().item()
    assert loss == pytest.approx(metrics["test_loss"], rel=1e-4)
    assert len(writer.predict(["hi"], max_new_tokens=2)) == 1


def test_the_manuals_recipe_for_synthetic_text():
    page = (Path(__file__).parents[1] / "docs/language.md").read_text()
    recipe = re.search(r"## Synthetic text.*?```python\n(.*?)```", page, re.DOTALL)[1]
    write("notes.jsonl", [{"patient": i, "text": f"note {i}"} for i in range(80)])
    recipe = recipe.replace('"hf:distilbert/distilgpt2"', '"hf:tiny", accountant="rdp", epochs=1')
    exec(recipe.replace("1000", "6"), scope := {"pk": pk})
    assert scope["metrics"]["private"]
    assert 7.9 < scope["metrics"]["epsilon"] <= 8
    assert len(set(scope["texts"])) == 6
    assert scope["writer"].sample(6, max_new_tokens=64, seed=0) == scope["texts"]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "words.csv"])
def test_a_tag_for_each_token_is_not_taken_for_a_class(refusal, form):
    tags = [["O"] * (i % 3) + ["B-PER", "O", "B-LOC"] for i in range(90)]
    frame = pd.DataFrame({"text": [f"w{i} " * len(own) for i, own in enumerate(tags)]})
    frame["label"] = [*map(" ".join, tags)] if form == "words.csv" else tags
    write("a.jsonl", frame.to_dict("records"))
    frame.to_parquet("a.parquet")
    frame.to_csv("a.csv" if form == "csv" else "a.words.csv", index=False)
    for flags in ("dpsgd", "plain --task classify"):
        assert "a tag for each token" in refusal(f"train {flags} --data a.{form} --out r")
