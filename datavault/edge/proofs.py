"""Making an edge show that it has its copies: it must hash them with a fresh nonce, so no stored answer will do."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from peerloom.datavault.edge.replicas import ShardCopies
from peerloom.datavault.edge.states import EdgeStates
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.methods import PROVE, Challenge
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.peer import Peer

_CHALLENGE_BYTES = 32 * 2**20
# Rounds in a row with most copies missing. One alone may be rot, or an erasure still on its way here.
_FAILED_ROUNDS_MAX = 2
_SAMPLE_SHARDS = 16
_SAMPLE_BYTES = 8 * 2**20


def prove(store: EdgeStore, challenge: Challenge, edge: bytes) -> list[bytes]:
    """The proofs that `edge` should give, from the copies here."""
    blobs = store.blobs.load_each(store.blobs.find_each(challenge.cids))
    return [hashlib.sha256(challenge.nonce + edge + blob.data).digest() if blob else b"" for blob in blobs]


class ProofVerifier:
    def __init__(self, peer: Peer, store: EdgeStore, edge_states: EdgeStates) -> None:
        self._peer = peer
        self._store = store
        self._edge_states = edge_states
        self._failed_rounds: Counter[bytes] = Counter()
        self._turn = 0

    async def examine(self, edge: bytes, shards: Sequence[ShardCopies]) -> set[bytes]:
        """The CIDs that the edge proves. It stops counting as a holder of the others."""
        seams, proven, failed, wrong = self._peer.seams, set(), [], False
        for batch in batches(shards, lambda shard: shard.size, size=_CHALLENGE_BYTES):
            challenge = Challenge(seams.rng.randbytes(32), tuple(shard.cid for shard in batch))
            answers = (await self._peer.call(edge, PROVE, challenge)).proofs
            if len(answers) != len(batch):
                self._edge_states.suspect(edge)
                raise MalformedError("an edge answered a challenge with the wrong number of proofs")
            expected = await seams.offload(prove, self._store, challenge, edge)
            for cid, ours, theirs in zip(challenge.cids, expected, answers, strict=True):
                if ours and ours == theirs:
                    proven.add(cid)
                elif ours:
                    failed.append(cid)
                    wrong = wrong or bool(theirs)
        self._failed_rounds[edge] = self._failed_rounds[edge] + 1 if len(failed) > len(proven) else 0
        if failed:
            self._peer.counters["spot_check_failed"] += len(failed)
            await seams.offload(self._store.replicas.note_holder, edge, failed, False)
        if wrong or self._failed_rounds[edge] >= _FAILED_ROUNDS_MAX:
            self._edge_states.suspect(edge)
        if wrong:
            self._peer.penalize(edge, "wrong_proof")
        return proven

    async def spot_check(self) -> None:
        """Examine the next edge in turn on a random run of shards, and again at once if it fails."""
        self._turn += 1
        edge = None
        for _ in range(_FAILED_ROUNDS_MAX):
            shards = await self._peer.seams.offload(self._store.replicas.sample, self._peer.seams.rng.random())
            holders = sorted({held for shard in shards for held in shard.holders if not self._peer.down_for_s(held)})
            if not holders:
                return
            edge = edge or holders[self._turn % len(holders)]
            theirs = [shard for shard in shards if edge in shard.holders]
            if sample := next(batches(theirs, lambda shard: shard.size, count=_SAMPLE_SHARDS, size=_SAMPLE_BYTES), []):
                await self.examine(edge, sample)
            if not self._failed_rounds[edge]:
                return
