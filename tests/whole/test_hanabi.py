"""Real gameplay through `peerloom up`, with the project file as it was given."""

import gzip
import json
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

from peerloom.datavault.shard import open_shard
from peerloom.node.studio import Studio
from tests.support.processes import export, up

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "hanabi" / "replay.py"


def test_moves_go_in_and_a_model_comes_back(hanabi, tmp_path):
    dev = tmp_path / "dev"
    with up(hanabi / "peerloom.toml", dev):
        command = [sys.executable, EXAMPLE, hanabi, dev / "network.json", "--home", tmp_path / "game"]
        replay = subprocess.run(command, capture_output=True, text=True)
        assert replay.returncode == 0, replay.stdout + replay.stderr
        exported = export(dev / "studio", "moves")
    assert float(replay.stdout.split()[-1].rstrip("%")) >= 40

    fields = list(tomllib.loads((hanabi / "peerloom.toml").read_text())["streams"]["moves"]["fields"])
    with gzip.open(hanabi / "train.jsonl.gz", "rt") as lines:
        moves = [json.loads(line) for line in lines]

    def tally(rows):
        return Counter(tuple(tuple(v) if isinstance(v := row[name], list) else v for name in fields) for row in rows)

    assert len(exported) == 40_364
    assert tally(exported) == tally(moves)

    with Studio(dev / "studio") as studio:
        shards = [studio.vault.read(event.cid) for event in studio.vault.events()]
        opened = [open_shard(shard, studio.trust_store.current.network, studio.keys.data) for shard in shards]
    assert {name for batch in opened for name in batch.columns} == set(fields)
    everything = repr([(batch.stream, batch.segments) for batch in opened]) + json.dumps(exported)
    assert "player_name" not in everything
    assert not [name for name in {move["player_name"] for move in moves} if name in everything]
