"""One job of two ranks runs every case, since starting it costs more than the cases do."""

import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from unittest import mock

import torch
from distributed import cases, exchanges
from oracle import flat, relative_error
from safetensors.torch import load_file

from privkernels.data.pairs.generated import Scenes
from privkernels.runtime import storage
from privkernels.training.trainer import Trainer

CHECKPOINT = "private/checkpoint.safetensors"


def check_exchanges(name, *ranks):
    """An event is a collective's start or wait, or the bytes held once a bucket was computed."""
    expected, buckets = exchanges.stack()[0], exchanges.BUCKETS
    kept = {"none held": 0, "three held": 3, "three held, in parts": 3}.get(name, buckets)
    assert 0 in ranks[1][2]
    for weights, steps, _ in ranks:
        torch.testing.assert_close(weights, expected)
        assert len(steps) == exchanges.STEPS
        assert max(map(len, steps)) > 2
        for step in steps:
            *earlier, last = ("".join(e[0] if type(e) is str else "c" for e in m) for m in step)
            held = max(e for events in step for e in events if type(e) is int)
            assert held <= max(kept, 1) * exchanges.LAYER
            extra = kept == 3  # sending `scale` makes too little room for a layer
            assert all(order.count("s") <= buckets - kept + extra for order in earlier)
            if name == "replicated":  # two are under way at once; the unused layer is one more
                assert last == "cs" + "sw" * buckets + "w"
            elif "parts" in name:
                assert last.count("s") <= buckets + 1
            else:  # each travels while the next is computed
                assert last.endswith("scw" * (buckets - 1) + "sw")
                assert last.count("s") <= buckets + extra


def test_two_ranks_train_as_one_process_does(tmp_path, scratch, subtests):
    for part in range(3):
        with tarfile.open(f"part-{part}.tar", "w") as archive:
            for row in range(part, 20, 3):
                Scenes(20).get(row, 8).image.save(f"{row}.png")
                archive.add(f"{row}.png")
    two, one = tmp_path / "two", tmp_path / "one"
    cases.interrupted(two / "from one")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    job = subprocess.run(
        [*torchrun, "--nproc-per-node=2", cases.__file__, two],
        capture_output=True,
        text=True,
        timeout=500,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # for the tests' helpers
    )
    assert job.returncode == 0, job.stderr[-6000:]

    def metrics(run):
        return json.loads((run / "metrics.json").read_text())

    def weights(run):
        return flat(load_file(run / "model.safetensors").values())

    for name in cases.TRAINERS:
        with subtests.test(name):
            alone = cases.train(name, one / name)
            assert relative_error(weights(two / name), weights(one / name)) < 1e-5
            assert metrics(two / name).get("epsilon") == alone.get("epsilon")

    for kind in cases.ENGINES:
        with subtests.test(f"engine {kind}"):
            expected, sizes, _ = cases.engine(kind)
            ranks = [load_file(two / f"{kind}-{rank}.safetensors") for rank in range(2)]
            for found in ranks:
                torch.testing.assert_close({key: found[key] for key in expected}, expected)
                assert found["exchanges"] == (0 if "fsdp" in kind else 6)
            assert sum(found["sizes"].sum() for found in ranks) == sizes.sum()
            assert "units" in kind or 0 in ranks[1]["sizes"]

    found = [torch.load(two / f"exchanges-{rank}.pt") for rank in range(2)]
    for name in found[0]:
        with subtests.test(f"exchanges, {name}"):
            check_exchanges(name, *(each[name] for each in found))

    with subtests.test("a sharded model's check"):
        for rank in range(2):
            assert "another's gradient" in (two / f"refusal-{rank}.txt").read_text()

    with subtests.test("resuming on other ranks"):
        key = storage.load(two / "from two" / CHECKPOINT)["stream"]["key"]
        with mock.patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
            cases.train("dpsgd", two / "from two", noise_seed=None, resume=True)
        assert step.call_args.args[0].rule.stream.state_dict()["key"] != key
        for run in (two / "from one", two / "from two"):
            assert "key" not in storage.load(run / CHECKPOINT)["stream"]
            assert metrics(run)["private"]
            assert metrics(run)["epsilon"] == metrics(one / "dpsgd")["epsilon"]


def test_a_killed_rank_ends_the_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    line = [
        "-m",
        "privkernels",
        "train",
        "plain",
        "--epochs",
        "100000",
        "--checkpoint-minutes",
        "0",
        "--out",
    ]
    ranks = [
        subprocess.Popen(
            [sys.executable, *line, tmp_path],
            env=shared | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        while not Path(tmp_path, CHECKPOINT).exists() and all(r.poll() is None for r in ranks):
            time.sleep(0.1)
        ranks[1].send_signal(signal.SIGKILL)
        errors = ranks[0].communicate(timeout=100)[1]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert ranks[0].returncode == 2
    assert "lost contact with another rank" in errors
    assert "Traceback" not in errors
