"""`peerloom model` and `publish`, against a real edge on loopback."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from peerloom.node.cli import cli
from peerloom.node.models import Session
from peerloom.node.studio import create_network
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.export import from_onnx
from peerloom.trainer.publishing import publish_candidate
from peerloom.trainer.registry import Terms
from tests.support.processes import wait_for
from tests.support.releasing import PROJECT, linear, linear_onnx, weight


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "peerloom.toml").write_text(PROJECT)
    with LocalNetwork(folder / "peerloom.toml", folder, 1, trainer=False) as network:
        yield network


@pytest.fixture
def model(network):
    def run(*arguments, fails=None, text=False):
        command = ["model", *map(str, arguments), "--home", str(network.studio.path), *([] if text else ["--json"])]
        result = CliRunner().invoke(cli, command, catch_exceptions=False)
        assert (result.exit_code == 0) == (fails is None), result.output
        assert fails is None or fails in result.stderr
        return result.stdout if text or fails else json.loads(result.stdout)

    return run


@pytest.fixture
def files(tmp_path):
    for seed in range(3):
        onnx.save(linear_onnx(weight(seed)), tmp_path / f"{seed}.onnx")
    return sorted(tmp_path.glob("*.onnx"))


def test_a_model_is_published_staged_promoted_rolled_back_and_exported(model, files, tmp_path):
    first = model("publish", "judged", files[0])["version"]
    second = model("publish", "judged", files[1])["version"]
    assert model("status", "judged")["judged"]["live"] == {first: 95, second: 5}
    assert model("promote", "judged")["live"] == {first: 75, second: 25}
    assert model("promote", "judged", "--all")["live"] == {second: 100}
    model("promote", "judged", fails="nothing to promote")
    assert f"{first[:12]} on 100%" in model("rollback", "judged", text=True)
    model("publish", "judged", files[1], fails="was rolled back before")

    log = model("log", "judged")
    assert [entry["release"] for entry in log] == [5, 4, 3, 2, 1]
    assert model("log", "judged", "--at", log[2]["time"]) == [log[2]]
    assert f"parent {first[:12]}" in model("log", "judged", text=True)
    model("export", "judged", second[:8], "--output", tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx")
    assert np.array_equal(from_onnx(tmp_path / "out.onnx").tensors["w"], weight(1))


def test_a_version_is_scheduled_and_pinned(model, files):
    first = model("publish", "timed", files[0])["version"]
    later = model("publish", "timed", files[1], "--at", "+2h")
    assert later["state"]["scheduled"]["version"] == later["version"]
    assert "for everyone from" in model("schedule", "timed", "--at", "+3d", text=True)
    assert model("schedule", "timed", "--cancel")["scheduled"] is None
    assert model("pin", "timed")["live"] == {first: 100}
    model("publish", "timed", files[2], fails="pinned")
    assert not model("publish", "timed", files[2], "--register-only")["released"]
    assert model("pin", "timed", "--off")["hold"] is None


def test_mistakes_are_named(model, files, tmp_path):
    model("publish", "known", files[0])
    (tmp_path / "junk").write_text("not a model")
    onnx.save(linear_onnx(weight(0) * np.nan), tmp_path / "nan.onnx")
    model("publish", "known", tmp_path / "junk", fails="not an ONNX file")
    model("publish", "known", tmp_path / "nan.onnx", fails="not finite")
    model("publish", "known", files[1], "--samples", tmp_path / "junk", fails="not a .npz")
    np.savez(tmp_path / "other.npz", X=np.zeros((2, 16)))
    model("publish", "known", files[1], "--samples", tmp_path / "other.npz", fails="samples, which hold X,")
    model("publish", "known", files[1], "--at", "2001-01-01", fails="next ten years")
    model("schedule", "known", "--at", "01/02/2030", fails="is not a time")
    model("log", "unknown", fails="the registry has: ")
    model("pin", "known", "ffffffff", fails="no version")
    model("rollback", "known", fails="no earlier version")
    assert len(model("log", "known")) == 1


def test_a_mistyped_model_or_dataset_does_not_pass_in_silence(network, model, files, caplog):
    model("publish", "Judged", files[0], fails="did you mean 'judged'")
    model("log", "Judged", fails="no version")
    for slip in ("jugded", "judge", "judged_", "judqed"):
        model("publish", slip, files[0], fails="did you mean 'judged'")
    assert model("publish", "judged2", files[0])["released"]
    command = [
        "model",
        "publish",
        "jugded",
        str(files[0]),
        "--force",
        "--dataset",
        "v9",
        "--home",
        str(network.studio.path),
    ]
    result = CliRunner().invoke(cli, command, catch_exceptions=False)
    assert result.exit_code == 0
    assert "no dataset version 'v9'" in result.stderr
    assert "'jugded' is a new model" in caplog.text + result.stderr


def test_status_warns_of_a_release_that_no_edge_has(files, tmp_path, caplog):
    (tmp_path / "peerloom.toml").write_text(PROJECT)
    home = ["--home", str(tmp_path / "studio")]
    with create_network(tmp_path / "peerloom.toml", tmp_path / "studio") as studio, socket.socket() as closed:
        early = CliRunner().invoke(cli, ["model", "publish", "a", str(files[1]), *home])
        assert early.exit_code == 0, "a network may have its first model before its first edge"
        assert "no edge has the newest release of a" in caplog.text + early.stderr
        caplog.clear()
        closed.bind(("127.0.0.1", 0))
        studio.invite("down", "edge", [f"/ip4/127.0.0.1/tcp/{closed.getsockname()[1]}"])
        assert "no edge has taken it" in CliRunner().invoke(cli, ["model", "publish", "a", str(files[0]), *home]).stderr
        caplog.clear()
        result = CliRunner().invoke(cli, ["model", "status", *home], catch_exceptions=False)
    assert "no edge has the newest release of a" in caplog.text + result.stderr


def test_replacing_the_release_key_signs_the_live_state_again(network, model, files):
    version = model("publish", "rekeyed", files[0])["version"]
    rotate = ["network", "rotate-key", "release", "--home", str(network.studio.path)]
    assert CliRunner().invoke(cli, rotate, catch_exceptions=False).exit_code == 0
    expected = {"release": 2, "epoch": 2, "stable": version}
    wait_for(lambda: network.edges[0].read_status()["releases"]["models"].get("rekeyed") == expected, 60)


def test_publishers_at_once_get_a_number_each(network, model):
    def publish(version):
        return publish_candidate(network.studio.path, "busy", Candidate(version), Terms()).release

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(publish, [linear(seed) for seed in range(4)])) == [1, 2, 3, 4]
    assert len(model("log", "busy")) == 4


async def test_a_training_loop_publishes_its_module(network, model, tmp_path):
    """It is async to show that `publish` also works where an event loop runs."""
    import torch

    from peerloom.trainer import publish

    torch.manual_seed(0)
    module, x = torch.nn.Linear(8, 4), torch.randn(512, 8)
    for step in range(2):
        module.weight.data += 0.5
        decision = publish(
            module, "own", home=network.studio.path, example={"x": x[:2]}, outputs=["y"], samples={"x": x},
            scores={"loss": torch.tensor(0.5)}, settings={"step": step},
        )  # fmt: skip
        assert decision.released
    with ThreadPoolExecutor(1) as thread:
        thread.submit(model, "export", "own", "--output", tmp_path / "own.onnx").result()
        added = thread.submit(model, "log", "own").result()[0]["added"]
    found, expected = Session(from_onnx(tmp_path / "own.onnx")).run_batch({"x": x.numpy()})["y"], module(x).detach()
    assert (torch.tensor(found) - expected).std() < 0.012 * expected.std()
    assert (added["payload"], added["scores"], added["settings"]) == ("diff", {"loss": 0.5}, {"step": 1})


def test_the_registry_and_its_commands_load_neither_torch_nor_onnx():
    code = "import sys, peerloom.trainer.cli; from peerloom.trainer import publish; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "onnx"} & set(loaded)
