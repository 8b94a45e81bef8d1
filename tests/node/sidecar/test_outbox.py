"""The outbox's totals, and what is left of it after damage."""

import tarfile
from pathlib import Path

import pytest

from peerloom.datavault.tokens import erasure_token
from peerloom.node.sidecar import outbox
from peerloom.node.spool.erasure_key import read_sequences
from peerloom.node.spool.privacy import ErasureRequest
from peerloom.node.spool.records import secrets_lost
from tests.node.rig import Rig, damage, steps


def test_its_totals_follow_sealing_sending_and_erasing(tmp_path):
    rig = Rig(tmp_path)
    capture, box = rig.capture(), rig.outbox

    def check(shards, tokens):
        held = box.next_shards(99, 2**30)
        assert (box.shards, box.bytes, box.tokens) == (shards, sum(map(len, held.values())), tokens)
        assert (len(held), len(box.next_tokens(99))) == (shards, tokens)

    for players in ("abc", "ab"):
        for player in players:
            steps(capture.episode("steps", player), range(3 * ord(player)))
        rig.seal()
    check(5, 0)
    box.remove_shards(box.oldest_id)
    check(4, 0)
    for player, shards, tokens in (("a", 3, 2), (None, 0, 5)):
        capture.ask_erasure(player)
        rig.seal()
        check(shards, tokens)
    box.remove_tokens(2)
    check(0, 3)


@pytest.mark.parametrize("start", [0, 512])
@pytest.mark.parametrize(
    ("table", "sent", "erasable"),
    [
        ("progress", [0, 2], True),
        ("open_episodes", [0, 2], True),
        ("shards", [1, 2], True),
        ("tokens", [0, 1, 2], False),
        ("sealing_players", [1, 2], False),
    ],
)
def test_damage_costs_only_what_it_hit_and_lost_secrets_are_reported(tmp_path, table, sent, erasable, start):
    rig = Rig(tmp_path)
    capture = rig.capture()
    steps(capture.episode("steps", "ada"), [9])
    rig.seal()
    capture.ask_erasure("ada")  # So that every table has a row.
    steps(episode := capture.episode("steps"), [0])
    rig.seal()
    steps(episode, [1])
    steps(capture.episode("steps"), [2])
    rig.outbox.close()
    damage(tmp_path, table, start)
    rig.restart()
    assert [serial for batch in rig.batches() for serial in batch.columns["serial"].tolist()] == sent
    assert rig.counts["spool_orphaned"] == (1 not in sent)
    assert (secrets_lost(tmp_path) is None) == erasable


@pytest.mark.parametrize("mishap", ["crash", "damage"])
def test_the_secrets_of_0_2_0_come_through_a_migration_that_goes_wrong(tmp_path, monkeypatch, mishap):
    def crash(db):
        raise KeyboardInterrupt

    with tarfile.open(Path(__file__).parents[2] / "fixtures/0.2.0/micro.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    home = tmp_path / "micro"
    [old] = read_sequences(home)
    if mishap == "damage":
        damage(home, "open_episodes")
    else:
        with monkeypatch.context() as patch:
            patch.setattr(outbox, "MIGRATIONS", (*outbox.MIGRATIONS, crash))
            with pytest.raises(KeyboardInterrupt):
                Rig(home)
    rig = Rig(home)
    rig.outbox.erase(ErasureRequest(None, None))
    tokens = [erasure_token(old.secret, counter) for counter in range(old.used)]
    assert tokens
    assert list(rig.outbox.next_tokens(999).values()) == tokens
    assert (rig.outbox.rebuilt, secrets_lost(home)) == (mishap == "damage", None)
