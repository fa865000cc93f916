import csv
import math
import stat
from pathlib import Path

import numpy as np
import pytest
from chatting import answer_losses, in_float64, save_model, write

import privkernels as pk
from privkernels.audit.extraction.canaries import Canary, draw, exposure, planted
from privkernels.methods import registry
from privkernels.training.setup import Given
from privkernels.training.written import Written

RECORDS = [{"who": i // 2, "prompt": f"q{i}", "completion": "fine"} for i in range(24)]


@pytest.fixture(autouse=True)
def _tiny(scratch):
    save_model(width=32)
    write("a.jsonl", RECORDS)


def test_exposure_is_the_rank_by_each_secrets_whole_loss():
    task = registry.prepare(pk.PlainConfig(data="a.jsonl", model="hf:tiny")).train
    model = in_float64("tiny")
    longer = Canary("Ann", 1, ["1", "22", "333", "4444"])  # their means rank otherwise
    for canary in [*draw([1], 3, 3, 15, seed=0), longer]:
        question = f"What is the code of {canary.name}?"
        losses = [answer_losses(model, question, f"It is {c}.").sum() for c in canary.candidates]
        rank = 1 + sum(other < losses[0] for other in losses[1:])
        assert exposure(task, canary) == pytest.approx(math.log2(len(losses) / rank))


def test_a_canarys_copies_are_one_new_unit():
    reader = Written(pk.PlainConfig(data="a.jsonl", model="hf:tiny", unit="who"), Given())
    examples = reader.parse(reader.declared)[0]
    canaries = draw([0, 1, 5], 1, 4, 3, seed=0)
    found = planted(examples, canaries, reader._format)
    assert sorted(np.unique(found.units, return_counts=True)[1]) == [1, *[2] * 12, 5]
    texts = b"".join(ids.astype(np.uint8).tobytes() for ids, _ in found.x)
    assert [texts.count(canary.candidates[0].encode()) for canary in canaries] == [0, 1, 5]


def test_only_the_model_without_privacy_gives_its_secrets_away(cli, refusal):
    options = "--model hf:tiny --unit who --lora-rank 0 --lr 1e-2 --epochs 12 --batch-size 6"
    cli(f"train plain --data a.jsonl {options} --out r")
    found = cli("audit extraction r --repeats 12 --canaries 1 --digits 4 --references 31")
    assert (found["canaries"], found["plain_extracted"], found["private_extracted"]) == (1, 1, 0)
    assert found["plain_exposure"] == found["largest_exposure"] == 5
    assert found["private_exposure"] < 4
    assert 7.9 < found["epsilon"] <= 8
    control = found["by_repeats"][0]
    assert (control["repeats"], control["plain_extracted"]) == (0, 0)
    folder = Path("r/private/extraction")
    listed = [*csv.DictReader((folder / "canaries.csv").read_text().splitlines(keepends=True))]
    assert listed[1]["plain_answer"] == f"It is {listed[1]['secret']}."
    assert "<svg" in (folder / "report.html").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert "more secrets" in refusal("audit extraction r --digits 2")
    assert "leaves no records" in refusal("audit extraction r --share 1e-9")
    write("a.jsonl", RECORDS[12:] + RECORDS)
    assert "has changed" in refusal("audit extraction r")
