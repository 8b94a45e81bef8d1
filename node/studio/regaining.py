"""Regaining a network with its root key, from a home or a backup that lacks some of the current keys.

What was sealed to a data key that is lost cannot be read, and that includes the model log of that time. So the
releases that the edges hold are saved first: after the rotation no edge serves them, and the registry needs them to
tell whether its own log is behind.
"""

from typing import TYPE_CHECKING

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.releases.format import Release, opened
from peerloom.node.releases.protocol import PULL, Held
from peerloom.node.studio.authority import Authority

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

_FILE = "releases-before-rotation.bin"


async def save_releases(authority: Authority, peer: "Peer") -> None:
    async def releases_of(edge: bytes) -> list[bytes]:
        envelopes = [update.release for update in (await peer.call(edge, PULL, Held())).news if update.release]
        for envelope in envelopes:
            opened(envelope, Release, authority.trust_store.current)
        return envelopes

    answers = await authority.quorum.ask(peer, releases_of)
    envelopes = {*saved_releases(authority), *(envelope for answer in answers.values() for envelope in answer)}
    authority.seams.disk.write(authority.home / _FILE, encode(sorted(envelopes)))


def saved_releases(authority: Authority) -> list[bytes]:
    try:
        return decode((authority.home / _FILE).read_bytes(), list[bytes])
    except (FileNotFoundError, PeerloomError):
        return []
