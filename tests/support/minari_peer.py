"""The environment in which the real Minari library runs."""

from pathlib import Path

from tests.support.environments import peer_python

MINARI = "Minari 0.6.0"


def minari_python() -> Path:
    return peer_python(["minari[arrow,create,hdf5]==0.6.0", "gymnasium==1.4.0", "ale-py==0.12.1", "minigrid", "pillow"])
