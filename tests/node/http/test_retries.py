"""A request that a dying daemon had begun to write."""

import contextlib

import pytest

from peerloom.netflow.base.disk import Disk
from peerloom.node.http.api.messages import Record
from peerloom.node.http.api.recording import NamedEpisodes, pack
from peerloom.node.http.api.retries import RetryLog
from tests.node.rig import Rig


@pytest.mark.parametrize("earlier", [0, 3])
def test_a_request_that_was_half_written_is_stored_once(tmp_path, earlier):
    rig = Rig(tmp_path, spool_bytes=2**20)

    def send(episodes, sequence, serials):
        request = Record("steps", "one", sequence, columns={"serial": list(serials), "pair": [0, 0] * len(serials)})
        layout = episodes.layout(request)
        return episodes.write(request, layout, pack(request, layout))

    with contextlib.closing(RetryLog(tmp_path, Disk())) as log:
        episodes = NamedEpisodes(capture := rig.capture(), log)
        if earlier:
            send(episodes, 1, range(earlier))
        left = {}
        capture.on_turn = lambda: left.update({path: path.read_bytes() for path in (tmp_path / "spool").glob("[0r]*")})
        send(episodes, 2, range(earlier, 20_000))
    for path, data in left.items():  # As it was when the second segment came into use.
        path.write_bytes(data)
    for repeated in (False, True):
        with contextlib.closing(RetryLog(tmp_path, Disk())) as log:
            assert send(NamedEpisodes(rig.capture(), log), 2, range(earlier, 20_000)).repeated == repeated
    assert [serial for episode in rig.episodes() for serial in episode.values] == list(range(20_000))
    assert not rig.counts["spool_damaged"] + rig.counts["spool_orphaned"]


@pytest.mark.parametrize("consent", [False, True])
def test_a_retry_after_a_restart_gets_the_first_answer(tmp_path, consent):
    rig, request = Rig(tmp_path), Record("steps", "one", 1, columns={"serial": [1], "pair": [0, 0]})
    for repeated in (False, True):
        with contextlib.closing(RetryLog(tmp_path, Disk())) as log:
            episodes = NamedEpisodes(rig.capture(consent=consent), log)
            layout = episodes.layout(request)
            answer = episodes.write(request, layout, pack(request, layout))
            assert (answer.kept, answer.repeated) == (consent, repeated)
