import math
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models import ModelLoader, NoModelError, VersionStore, read_assignments, write_assignments
from peerloom.node.models.store import ASSIGNMENTS_FILE
from tests.node.models.examples import assign, mlp, scaled_sum

ONE, TWO = scaled_sum(1), scaled_sum(2)


@pytest.fixture
def loader(tmp_path):
    assign(tmp_path, ONE)
    return ModelLoader(tmp_path)


def test_a_restarted_game_has_its_last_model_at_once(loader):
    model = loader.model("bot")
    assert (model.version, model(x=3)) == (ONE.hash, {"y": 3})
    assert loader.model("bot") is model


def test_wait_takes_an_infinite_timeout(loader, tmp_path):
    model = loader.model("bot")
    assign(tmp_path, TWO, release=2)
    with model._slot.changed:  # The swap needs this lock, so it comes only once `wait` is waiting.
        refresh = threading.Thread(target=loader.refresh)
        refresh.start()
        assert model.wait(math.inf, newer_than=ONE.hash)
    refresh.join()


def test_wait_ends_when_a_newer_version_is_in_use(loader, tmp_path):
    model = loader.model("bot")
    assert not model.wait(0, newer_than=ONE.hash)
    assign(tmp_path, TWO, release=2)
    loader = threading.Thread(target=loader.refresh)
    loader.start()
    assert model.wait(60, newer_than=ONE.hash)
    loader.join()
    assert model(x=3) == {"y": 6}


def test_a_held_version_stays_until_the_last_hold_ends(loader, tmp_path):
    model = loader.model("bot")
    with model.hold():
        with model.hold():
            assign(tmp_path, TWO, release=2)
            VersionStore(tmp_path, Disk()).prune([TWO.hash])
            loader.refresh()
        assert (model(x=1)["y"], model.status()["waiting"]) == (1, TWO.hash)
        assert loader.context()["assigned"] == {"bot": ONE.hash}
    assert (model(x=1)["y"], model.status()["waiting"]) == (2, None)


def test_the_context_follows_who_answers(loader, tmp_path):
    assert loader.context() == {"versions": {}, "assigned": {}, "fallback": (), "units": {}}
    model = loader.model("bot", lambda **_: None)
    assign(tmp_path, TWO, release=2, unit=b"unit")
    loader.refresh()
    epoch = loader.epoch
    model(x=1)
    loader.refresh()
    assert loader.epoch == epoch
    given = {"assigned": {"bot": TWO.hash}, "units": {"bot": b"unit"}}
    assert loader.context() == {"versions": {"bot": TWO.hash}, "fallback": (), **given}
    model(wrong=1)
    assert loader.epoch != epoch
    assert loader.context() == {"versions": {}, "fallback": ("bot",), **given}


def test_an_old_build_reports_its_own_version_across_a_swap(tmp_path):
    assign(tmp_path, scaled_sum(3, ("x", "z")), ONE)
    loader = ModelLoader(tmp_path)
    model = loader.model("bot")
    model(x=1)
    assign(tmp_path, scaled_sum(4, ("x", "z")), ONE, release=2)
    loader.refresh()
    assert model.version == ONE.hash


@pytest.mark.parametrize("damage", [lambda data: data[:-70], lambda data: data[:-64] + bytes(64), lambda _: b""])
def test_a_damaged_version_leaves_the_last_good_one_running(loader, tmp_path, damage):
    model = loader.model("bot")
    assign(tmp_path, TWO, release=2)
    path = tmp_path / f"{TWO.hash}.version"
    path.write_bytes(damage(path.read_bytes()))
    loader.refresh()
    assert (model(x=1)["y"], model.version) == (1, ONE.hash)
    assert "cannot be loaded" in loader.status()["bot"]["reason"]
    with pytest.raises(NoModelError, match="cannot be loaded"):
        ModelLoader(tmp_path).model("bot")(x=1)
    assign(tmp_path, TWO, release=2)
    loader.refresh()
    assert (model(x=1)["y"], loader.status()["bot"]["reason"]) == (2, None)


def test_damaged_assignments_change_nothing_and_a_withdrawn_model_stops(loader, tmp_path):
    model = loader.model("bot")
    (tmp_path / ASSIGNMENTS_FILE).write_bytes(b"\xc1")
    loader.refresh()
    assert model.version == ONE.hash
    write_assignments(tmp_path, Disk(), {})
    loader.refresh()
    assert model.version is None


def test_the_store_keeps_all_of_a_version_and_prunes_the_rest(tmp_path):
    store, version = VersionStore(tmp_path / "new", Disk()), mlp(samples={"x": [[0, 1, 2, 3]] * 40})
    store.put(version)
    store.put(ONE)
    store.prune([version.hash])
    stored = store.get(version.hash)
    assert (stored.hash, stored.probes, stored.ranges) == (version.hash, version.probes, {"x": (0, 3)})
    assert not store.has(ONE.hash)
    with pytest.raises(MalformedError, match="not a version hash"):
        store.get("../elsewhere")


def test_stored_files_with_any_damage_load_the_same_or_are_refused(tmp_path):
    assign(tmp_path, ONE)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}

    @given(st.integers(0, 10**4), st.binary(min_size=1, max_size=4))
    def check(at, patch):
        for path, data in originals.items():
            path.write_bytes(data[: at % len(data)] + patch + data[at % len(data) + len(patch) :])
        model = ModelLoader(tmp_path).model("bot", lambda x: {"y": x})
        assert model(x=5) == {"y": 5}
        try:
            read_assignments(tmp_path)
            assert VersionStore(tmp_path).get(ONE.hash).tensors["factor"] == 1
        except MalformedError:
            pass

    check()


def test_a_game_loads_a_model_with_telemetry_off_on_one_thread_and_without_heavy_imports(tmp_path):
    assign(tmp_path, mlp((4, 512, 3)))
    script = """
import os, pathlib, sys
os.environ.pop("ORT_DISABLE_TELEMETRY")
class Spy:
    def find_spec(self, name, *rest):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.meta_path.insert(0, Spy())
from peerloom.node.models import ModelLoader
loader = ModelLoader(pathlib.Path(sys.argv[1]))
assert "onnxruntime" not in sys.modules
threads = lambda: len(list(pathlib.Path("/proc/self/task").glob("*")))
loader.model("other")
before = threads()
loader.model("bot")(x=[1, 2, 3, 4])
assert threads() == before
assert not {"torch", "onnx", "trio", "libp2p", "click"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr
