"""Replacing keys, from the first look at the edges to signing everything again.

Two roots with one number would split the network for good, so a rotation always waits for the edges' charter.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from peerloom.netflow.base.errors import UnreachableError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.peer import Peer
from peerloom.node.studio.authority import Authority
from peerloom.node.studio.regaining import save_releases
from peerloom.node.studio.studio import Studio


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
            await save_releases(authority, stranger)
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
