"""Two torchrun agents, each with a disk of its own. One is killed, and started again."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file


def test_a_node_is_killed_and_comes_back(tmp_path, subtests):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    first, second, log = tmp_path / "0", tmp_path / "1", tmp_path / "log"

    with contextlib.ExitStack() as stack:

        def start(disk):
            disk.mkdir(exist_ok=True)
            line = (
                "-m torch.distributed.run --nnodes=2 --max-restarts=1 "
                f"--local-addr={'127.0.0.1' if disk == first else 'localhost'} "  # ranks go by name
                f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-conf="
                f"is_host={int(disk == first)},keep_alive_interval=1,keep_alive_max_attempt=5"
            )
            agent = subprocess.Popen(
                [sys.executable, *line.split(), Path(__file__).with_name("node.py")],
                cwd=disk,
                env={
                    **os.environ,
                    "OMP_NUM_THREADS": "1",
                    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
                },
                stderr=stack.enter_context(log.open("a")),
            )
            stack.callback(agent.wait)
            stack.callback(agent.terminate)
            return agent

        agents, deadline = [start(first), start(second)], time.monotonic() + 400
        while not (second / "pid").exists():
            alive = all(agent.poll() is None for agent in agents)
            assert alive and time.monotonic() < deadline, log.read_text()[-6000:]  # noqa: PT018
            time.sleep(0.1)
        agents[1].kill()
        os.kill(int((second / "pid").read_text()), signal.SIGKILL)
        agents[1] = start(second)
        assert [agent.wait(400) for agent in agents] == [0, 0], log.read_text()[-6000:]

    def weights(run):
        return load_file(first / run / "model.safetensors")

    found = json.loads((first / "found.json").read_text())
    epsilon, expected = found["unbroken"]["epsilon"], weights("unbroken")
    assert "lost contact with another rank" in log.read_text()
    assert found["redone"] == [3, 4, 5]
    assert found["resumed"]["private"]
    assert found["resumed"]["epsilon"] == epsilon
    torch.testing.assert_close(weights("run"), expected, rtol=0, atol=0)
    assert not any((second / "run").rglob("*.*"))

    with subtests.test("a node that rounds otherwise gets no replayed noise"):
        assert found["slower"]["epsilon"] == epsilon
        assert not any(torch.allclose(v, expected[k]) for k, v in weights("slower").items())

    with subtests.test("the first node's disk is not the one that it was"):
        assert "on the disk of rank 1" in found["moved"]
        assert "unfinished run on another node" in found["unannounced"]
        assert (found["lost"]["lost_steps"], found["lost"]["epsilon"]) == (3, epsilon)

    with subtests.test("the model is never whole"):
        model = sum(tensor.nbytes for tensor in expected.values())
        for disk in (first, second):
            peaks = json.loads((disk / "found.json").read_text())["peaks"]
            assert peaks["prepare"] < model
            assert peaks["write_on_first"] < model / 2
            assert peaks["restore"] < model  # the file holds the momentum too, so twice that
