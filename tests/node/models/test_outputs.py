"""A build keeps the last version that gives the outputs it has had."""

import numpy as np
import pytest
from onnx import TensorProto

from peerloom.node.models import ModelLoader, NoModelError
from tests.node.models.examples import FLOAT, assign, node, onnx_model, version_of


def giving(factor, *names, width=2, takes="x", kind=FLOAT):
    nodes = [node("Mul", [takes, "w"], ["product"]), *(node("Cast", ["product"], [name], to=kind) for name in names)]
    weights = {"w": np.full(width, factor, np.float32)}
    return version_of(onnx_model(nodes, {takes: (FLOAT, (1,))}, dict.fromkeys(names, kind), weights))


OLD, RENAMED = giving(1, "y"), giving(2, "logits")


def opened(folder, *versions, fallback=None, **options):
    assign(folder, *versions)
    loader = ModelLoader(folder)
    return loader, loader.model("bot", fallback, **options)


def release(loader, folder, *versions):
    assign(folder, *versions, release=2)
    loader.refresh()


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (RENAMED, "there is no output 'y'"),
        (giving(2, "y", width=3), "has shape [3], not [2]"),
        (giving(2, "y", kind=TensorProto.INT64), "is int64, not float32"),
    ],
)
def test_a_changed_output_reaches_only_a_new_build(tmp_path, new, why):
    loader, model = opened(tmp_path, OLD)
    release(loader, tmp_path, new, OLD)
    assert model(x=[1])["y"].tolist() == [1, 1]
    assert model.batch(x=[[1]])["y"].tolist() == [[1, 1]]
    assert why in model.status()["reason"]
    assert loader.context()["versions"] == {"bot": OLD.hash}
    assert ModelLoader(tmp_path).model("bot").version == OLD.hash, "after a restart"
    assert ModelLoader(tmp_path, "2.0").model("bot").version == new.hash


def test_an_added_output_is_followed_and_can_be_rolled_back(tmp_path):
    loader, model = opened(tmp_path, OLD, fallback=lambda x: None)
    for version in (giving(2, "y", "value"), OLD):
        release(loader, tmp_path, version)
        assert model(x=[1]) is not None
        assert model.version == version.hash


def test_a_fresh_install_that_names_its_outputs_gets_them(tmp_path):
    assert opened(tmp_path, RENAMED, OLD, outputs=["y"])[1].version == OLD.hash
    assert opened(tmp_path, RENAMED, OLD, outputs=["logits"])[1].version == RENAMED.hash
    assert opened(tmp_path, giving(2, "y", width=3), OLD, outputs={"y": [2]})[1].version == OLD.hash
    with pytest.raises(NoModelError, match="no output 'z'"):
        opened(tmp_path, RENAMED, OLD, outputs=["z"])[1](x=[1])


def test_a_fresh_install_with_old_inputs_has_the_old_outputs(tmp_path):
    wider = giving(2, "logits", takes="wider")
    loader, model = opened(tmp_path, wider, OLD)
    assert "y" in model(x=[1])
    release(loader, tmp_path, RENAMED, wider, OLD)
    assert "y" in model(x=[1])


def test_where_a_rollback_takes_its_outputs_away_the_fallback_answers(tmp_path):
    loader, model = opened(tmp_path, RENAMED, fallback=lambda x: {"logits": [0, 0]})
    release(loader, tmp_path, OLD)
    assert [model(x=[1]) for _ in range(2)] == [{"logits": [0, 0]}] * 2
    assert model.version is None


def test_a_fallback_shows_that_the_build_reads_the_outputs_that_came_back(tmp_path):
    loader, model = opened(tmp_path, RENAMED, fallback=lambda x: {"y": [0, 0]})
    release(loader, tmp_path, OLD)
    assert [list(model(x=[1])["y"]) for _ in range(2)] == [[0, 0], [1, 1]]
    assert ModelLoader(tmp_path).model("bot", lambda x: None).version == OLD.hash


def test_with_no_fallback_a_withdrawn_version_answers_until_the_game_restarts(tmp_path):
    loader, model = opened(tmp_path, RENAMED)
    release(loader, tmp_path, OLD)
    assert "logits" in model(x=[1])
    assert ModelLoader(tmp_path).model("bot").version == OLD.hash


def test_an_engine_states_the_version_that_is_counted_and_credited(tmp_path):
    loader, _ = opened(tmp_path, OLD)
    for stated, versions, fallback in ((RENAMED.hash, {"bot": RENAMED.hash}, ()), (None, {}, ("bot",))):
        loader.set_engine_version("bot", stated)
        assert (loader.context()["versions"], loader.context()["fallback"]) == (versions, fallback)
        assert loader.status()["bot"]["version"] == stated
