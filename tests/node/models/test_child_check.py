"""A version is checked in a child process, with the same verdicts."""

import dataclasses
import sys

import pytest

from peerloom.netflow.base.errors import MalformedError, PeerloomError
from peerloom.node.models import BadModelError, child_check
from peerloom.node.models.child_check import check_in_child
from tests.support.releasing import linear


def test_a_sound_version_passes_and_a_wrong_answer_is_refused_with_its_reason():
    version = linear(1, size=300)  # More than a pipe holds.
    check_in_child(version)
    wrong = dataclasses.replace(version, probes=linear(2, size=300, changed_rows=300).probes)
    with pytest.raises(BadModelError, match="differs from its known answers"):
        check_in_child(wrong)


@pytest.mark.parametrize(
    "child", ["import os; os._exit(9)", "import sys, time; sys.stdin.buffer.read(8); time.sleep(99)"]
)
def test_a_child_that_dies_or_hangs_passes_nothing_and_condemns_nothing(child, monkeypatch):
    monkeypatch.setattr(child_check, "python_command", lambda _: [sys.executable, "-c", child])
    monkeypatch.setattr(child_check, "_TIMEOUT_S", 0.2)
    with pytest.raises(PeerloomError, match="ended with code") as raised:
        check_in_child(linear(1, size=300))
    assert not isinstance(raised.value, MalformedError)
