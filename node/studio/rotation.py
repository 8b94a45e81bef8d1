"""Replacing keys, from the first look at the edges to signing everything again.

Two roots with one number would split the network for good, so a rotation always waits for the edges' charter.

The root key also regains a network from a home or a backup that lacks some of the current keys. What was sealed to a
lost data key cannot be read, and that includes the model log of that time. So the releases that the edges hold are
saved first: after the rotation no edge serves them, and the registry needs them to tell whether its own log is behind.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from peerloom.netflow.base.errors import UnreachableError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import encode, read_stored
from peerloom.netflow.peer import Peer
from peerloom.node.releases.format import Release, opened
from peerloom.node.releases.protocol import PULL, Held
from peerloom.node.studio.authority import Authority
from peerloom.node.studio.studio import Studio

_RELEASES_FILE = "releases-before-rotation.bin"


class Rotation(NamedTuple):
    purposes: list[str]  # Of the keys that were replaced.
    root_file: Path | None  # The new root key, if there is one.
    lost_files: list[str]  # The names of the data keys that the home lacks.
    edges: int  # How many have the new charter.


async def rotate_keys(
    home: Path,
    purposes: Collection[str],
    root_file: Path | None = None,
    new_root_file: Path | None = None,
    seams: Seams | None = None,
) -> Rotation:
    """Replace the keys for `purposes`, and any current key that the home lacks."""
    authority = Authority(home, seams)
    async with Peer(authority.trust_store, authority.seams).running() as stranger:
        await authority.learn_charter(stranger)
        authority.root_signer(root_file)  # A wrong file fails before the long work.
        if lacking := authority.keyring.lacking(authority.trust_store.current):
            await _save_releases(authority, stranger)
        else:
            with Studio(home, seams) as studio, contextlib.suppress(UnreachableError):
                async with studio.visit() as peer:
                    await studio.vault.sync(peer)  # What the old release key signed is not accepted afterwards.
        purposes = list(dict.fromkeys([*purposes, *lacking]))
        written = authority.rotate_key(purposes, root_file, new_root_file)
        edges = await authority.learn_charter(stranger, ignoring=stranger.edges())
    with Studio(home, seams) as studio, contextlib.suppress(UnreachableError):
        async with studio.visit() as peer:
            if lacking:
                await studio.vault.recover(peer, replaced_keys=True)
            await studio.catch_up(peer)
    lost = authority.keyring.lost_data_keys(authority.trust_store.current)
    return Rotation(purposes, written, [authority.keyring.path("data", key).name for key in lost], edges)


async def _save_releases(authority: Authority, peer: Peer) -> None:
    async def releases_of(edge: bytes) -> list[bytes]:
        envelopes = [update.release for update in (await peer.call(edge, PULL, Held())).news if update.release]
        for envelope in envelopes:
            opened(envelope, Release, authority.trust_store.current)
        return envelopes

    answers = await authority.quorum.ask(peer, releases_of)
    envelopes = {*saved_releases(authority), *(envelope for answer in answers.values() for envelope in answer)}
    authority.seams.disk.write(authority.home / _RELEASES_FILE, encode(sorted(envelopes)))


def saved_releases(authority: Authority) -> list[bytes]:
    """The signed releases that the edges held before this home replaced keys that it lacked."""
    return read_stored(authority.home / _RELEASES_FILE, list[bytes]) or []
