import datetime
import shutil

import numpy as np
import pytest

from peerloom.netflow.base.seams import Seams
from peerloom.trainer.tasks.segments.clustering import lasting_ids
from peerloom.trainer.tasks.segments.report import report_text, segment_report
from peerloom.trainer.training.learner import Learner
from tests.support.live_ops import adjusted_rand_index, segments_of

PROJECT = """name = "raids"
[streams.raids.fields]
weapon = { dtype = "uint8", classes = 3 }
range = "float32"
hidden = "bool"
noise = { dtype = "float32", shape = [3, 4] }
constant = "int64"
[models.style]
task = "segments"
stream = "raids"
inputs = ["weapon", "range", "hidden", "noise", "constant"]
"""
STYLES = [(0, 2, 0.1), (1, 12, 0.1), (0, 5, 0.9), (2, 7, 0.5)]


def raids(styles, seed):
    rng, episodes = np.random.default_rng(seed), []
    for weapon, distance, stealth in (STYLES[style] for style in styles):
        columns = {"weapon": np.where(rng.random(40) < 0.7, weapon, rng.integers(3, size=40))}
        columns |= {"range": rng.gamma(4, distance / 4, 40), "hidden": rng.random(40) < stealth}
        episodes.append((columns | {"noise": rng.normal(size=(40, 3, 4)), "constant": np.full(40, 10**9)}, {}))
    return episodes


def ids_of(version, count):
    """The id of each of the first `count` styles, which must be told apart."""
    truth = np.arange(20 * count) % count
    labels = segments_of(version, raids(truth, 99))
    assert adjusted_rand_index(labels, truth) > 0.9
    return [np.bincount(labels[truth == style]).argmax() for style in range(count)]


def test_ids_outlast_new_sizes_a_new_style_and_training_afresh(studio):
    room = studio(PROJECT, raids([0] * 90 + [1] * 60 + [2] * 30, 0))
    first = room.finish(learner := room.learner()).version
    assert ids_of(first, 3) == [0, 1, 2]

    room.add(raids([2] * 150 + [3] * 200, 1))
    second = room.finish(learner).version
    assert ids_of(second, 4) == [0, 1, 2, 3]
    assert learner.judge(second).value > learner.judge(first).value

    learner.close()
    shutil.rmtree(folder := room.studio.home / "training" / "style")
    assert ids_of(room.finish(room.learner()).version, 4) == [2, 3, 1, 0]  # By size, with no release to follow.
    shutil.rmtree(folder)
    afresh = Learner(room.task(), room.catalog, folder, clock=lambda: room.now, released=lambda *_: second)
    assert ids_of(room.finish(afresh).version, 4) == [0, 1, 2, 3]


def test_the_id_of_a_segment_that_is_gone_is_not_given_again():
    live, labels = np.array([4] * 50 + [7] * 4), np.array([1] * 30 + [0] * 24)
    assert lasting_ids(labels, live, 9).tolist() == [9, 4]


@pytest.mark.parametrize(("episodes", "segments"), [(5, None), (40, 1)])
def test_too_few_episodes_give_no_model_and_equal_ones_one_segment(studio, episodes, segments):
    room = studio(PROJECT, raids([0], 0) * episodes)
    candidate = room.finish(room.learner())
    assert (candidate and len(set(segments_of(candidate.version, raids([0, 1, 2], 1))))) == segments


def test_the_report_names_what_sets_a_segment_apart_and_counts_by_period(studio):
    room = studio(PROJECT, raids([0] * 90 + [1] * 60 + [2] * 30, 0))
    version = room.finish(room.learner()).version
    room.add(raids([2] * 50, 1))
    later = datetime.datetime.fromtimestamp(Seams().now(), datetime.UTC).date() + datetime.timedelta(10)
    report = segment_report(room.task(), version, room.catalog, later, 7)
    assert [(each["episodes"], round(each["shares"]["2"], 1)) for each in report["periods"]] == [(180, 0.2), (50, 1)]
    fields = [[trait["field"] for trait in segment["traits"]] for segment in report["segments"]]
    assert (fields[2][0], set(fields[1])) == ("hidden", {"weapon", "range"})
    assert "  share of hidden: 90%, against 10% in the others" in report_text(report)
