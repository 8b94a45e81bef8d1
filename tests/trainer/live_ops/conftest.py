import contextlib
import itertools

import pytest

from tests.support.training import OfflineStudio


@pytest.fixture
def studio(tmp_path):
    """Opens a studio with a project file's text and some episodes."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def open_studio(project, episodes):
            room = stack.enter_context(OfflineStudio(tmp_path / str(next(numbers)), project))
            room.tokens = room.add(episodes, shard_rows=1024)
            return room

        yield open_studio
