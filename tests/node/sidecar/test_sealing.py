import random

import numpy as np
import pytest

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.schema import ROW_BYTES_MAX, Field, RowCodec, Stream
from peerloom.datavault.shard import SEGMENTS_MAX, SHARD_BYTES_MAX, open_shard, read_header
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.disk import Disk
from peerloom.node.sidecar.sealing.sealer import PSEUDONYM_KEY_LIFE_S, Sealer
from peerloom.node.spool.players import player_id
from peerloom.node.spool.repeats import RepeatFilter
from tests.support.networks import Keys, make_trust
from tests.support.samples import content, episode_id, random_batch

KEYS = Keys.generate(random.Random(0))
TRUST = make_trust(KEYS)
FIELDS = (Field("rival", "identifier"), Field("at", "timestamp"), Field("minute", "timestamp", resolution_s=60))
CODEC = RowCodec(FIELDS)


def sealer(folder, name="a"):
    return Sealer(Disk().database(folder / f"{name}.db"), random.SystemRandom())


def meeting():
    rows = [{"rival": rival, "at": 7325, "minute": 7325} for rival in ("bob", "eve", "bob", "")]
    values = CODEC.pack_some(rows[0])
    segment = Segment(episode_id(0), 0, 4, end="terminated", final=values, outcome=values)
    return Batch(Stream("s", FIELDS, FIELDS), 1, CODEC.unpack(b"".join(map(CODEC.pack, rows))), [segment])


def opened(shards):
    return [open_shard(shard, TRUST.network, KEYS.data) for shard in shards]


def bob(device, now=0):
    return opened(device.seal(meeting(), player_id(None), TRUST, now))[0].columns["rival"][0]


def test_identifiers_and_times_are_anonymized_in_rows_finals_and_outcomes(tmp_path):
    (batch,) = opened(sealer(tmp_path).seal(meeting(), player_id(None), TRUST, 0))
    first, second, third, nobody = batch.columns["rival"].tolist()
    assert first == third != second
    assert first != meeting().columns["rival"][0]
    assert nobody == b""
    assert (set(batch.columns["at"]), set(batch.columns["minute"])) == ({7200}, {7320})
    for packed in (batch.segments[0].final, batch.segments[0].outcome):
        values = {name: value.tolist() for name, value in CODEC.unpack_some(packed).items()}
        assert values == {"rival": first, "at": 7200, "minute": 7320}


def test_pseudonyms_last_over_a_restart_and_change_with_device_time_and_erasure(tmp_path):
    first = bob(sealer(tmp_path))
    device = sealer(tmp_path)
    assert bob(device, PSEUDONYM_KEY_LIFE_S - 1) == first != bob(sealer(tmp_path, "other"))
    rotated = bob(device, PSEUDONYM_KEY_LIFE_S)
    device.forget(player_id(None))
    assert len({first, rotated, bob(device, PSEUDONYM_KEY_LIFE_S)}) == 3


def test_forget_gives_the_tokens_of_that_players_shards_alone(tmp_path):
    device, ann, bea = sealer(tmp_path), player_id("ann"), player_id("bea")
    tags = [read_header(device.seal(meeting(), player, TRUST, 0)[0]).tag for player in (ann, bea, ann)]
    assert len(set(tags)) == 3
    assert list(map(erasure_tag, device.forget(ann))) == tags[::2]
    assert (device.sequences.players(), device.forget(ann)) == (sorted([ann, bea]), [])
    assert read_header(device.seal(meeting(), ann, TRUST, 0)[0]).tag not in tags


def test_a_name_is_one_player_however_its_accents_are_composed():
    assert player_id("Zo\u00eb") == player_id("Zoe\u0308") != player_id("Zoe")


def test_a_rolled_back_seal_leaves_no_counter(tmp_path):
    db = Disk().database(tmp_path / "a.db")
    device = Sealer(db, random.Random(0))
    with pytest.raises(ZeroDivisionError), db.atomic():
        device.seal(meeting(), player_id(None), TRUST, 0) and 1 / 0
    assert device.sequences.players() == []


def test_the_largest_samples_are_split_to_fit_even_as_noise(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (3, ROW_BYTES_MAX), np.uint8)
    segment = Segment(episode_id(0), 0, 2, end="truncated", final={"v": noise[2].tobytes()})
    batch = Batch(Stream("s", (Field("v", "uint8", (ROW_BYTES_MAX,)),)), 1, {"v": noise[:2]}, [segment])
    shards = sealer(tmp_path).seal(batch, player_id(None), TRUST, 0)
    assert max(map(len, shards)) <= SHARD_BYTES_MAX
    assert content(opened(shards)) == content([batch])


def test_very_many_episodes_are_split_to_fit(tmp_path):
    batch = random_batch(Stream("s", (Field("v", "uint8"),)), [1, 0] * (SEGMENTS_MAX // 2 + 1), 0)
    shards = sealer(tmp_path).seal(batch, player_id(None), TRUST, 0)
    assert (len(shards), content(opened(shards))) == (2, content([batch]))


@pytest.mark.parametrize(("setting", "kept"), [(True, [0, 2, 3, 4]), (("x",), [0, 3, 4])])
def test_idle_repeats_are_rows_equal_to_the_one_before(setting, kept):
    stream = Stream("s", (Field("x", "uint8"), Field("at", "timestamp"), Field("y", "uint8")), drop_repeats=setting)
    codec, repeats = RowCodec(stream.fields), RepeatFilter(stream)
    rows = codec.pack_many({"x": [1, 1, 1, 2, 1, 1], "at": range(6), "y": [0, 0, 1, 1, 1, 1]})
    filtered = repeats.filter(rows[: codec.size]) + repeats.filter(rows[codec.size :])
    assert codec.unpack(filtered)["at"].tolist() == kept
