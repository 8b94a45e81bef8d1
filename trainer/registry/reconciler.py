"""Brings the registry level with the network, which is ahead if this home was restored or another copy has signed.

What another copy did is read from the model log in the vault, and stands. A release on the edges that no log explains
comes from a copy that was lost before it sent its log, or from a thief. It is dealt with in one of three ways:

- If it names only versions that are known here and were not rolled back, its plan is adopted.
- If this process was level with the network before, the release is replaced, once its log has had time to arrive.
- Otherwise this home's state may be older than the release. Games keep it, and the registry waits for a person.
"""

import contextlib
import logging
import math

import trio

from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError, UntrustedError
from peerloom.netflow.peer import Peer
from peerloom.node.releases.format import Heartbeat, Release, opened
from peerloom.node.releases.protocol import PULL, Held
from peerloom.node.studio import Studio
from peerloom.node.studio.rotation import saved_releases
from peerloom.trainer.registry import merging
from peerloom.trainer.registry.backup import Backup
from peerloom.trainer.registry.signer import NUMBER_MAX, ReleaseSigner, release_in

log = logging.getLogger(__name__)

LOG_WAIT_S = 20.0  # For the log entry of another copy's release. It usually follows within a second.


class Reconciler:
    def __init__(self, studio: Studio, signer: ReleaseSigner, backup: Backup) -> None:
        self._studio = studio
        self._signer = signer
        self._backup = backup
        self._offload = studio.seams.offload
        self._turn = trio.Lock()
        self._asked_at = -math.inf
        self._epoch = studio.trust_store.current.release_epoch
        self._was_level = False
        self._must_sync = False
        self._unlogged_since: dict[bytes, float] = {}  # By envelope.
        self.informed = False  # Whether enough edges answered when they were last asked.
        self.heard = False  # Whether any did.
        self.other_heartbeats = 0  # How often the edges held a heartbeat that this home did not sign.
        for envelope in saved_releases(studio):
            signer.note_release(opened(envelope, Release, studio.trust_store.current), envelope, retired_too=True)

    async def catch_up(self, peer: Peer, max_age_s: float = 0.0) -> None:
        """Ask the edges, unless they were asked within `max_age_s`, and adopt what they know."""
        async with self._turn:
            epoch = self._studio.trust_store.current.release_epoch
            if epoch != self._epoch:
                self._epoch, max_age_s = epoch, 0.0
                self._signer.forget_retired_releases()
            if trio.current_time() - self._asked_at >= max_age_s or await self._backup.unmerged():
                informed = await self._ask(peer)
                self.informed &= informed and not self._must_sync
                await self._adopt(peer, informed)
                self.informed, self._asked_at = informed, trio.current_time() if self.heard else -math.inf

    async def _ask(self, peer: Peer) -> bool:
        history, quorum = self._signer.history, self._studio.quorum
        heads = await self._offload(history.heads)
        beat = await self._offload(history.counter, "heartbeat")
        orders = {model: release_in(head.pushed).order for model, head in heads.items() if head.pushed}
        held = Held(orders, (self._studio.trust_store.current.release_epoch, beat))
        answers = await quorum.ask(peer, lambda edge: peer.call(edge, PULL, held))
        trust, newest = self._studio.trust_store.current, 0
        for edge, answer in answers.items():
            try:
                for update in answer.news:
                    if update.release:
                        self._signer.note_release(opened(update.release, Release, trust), update.release)
                    if update.heartbeat:
                        theirs = opened(update.heartbeat, Heartbeat, trust)
                        if theirs.epoch == trust.release_epoch and theirs.number < NUMBER_MAX:
                            newest = max(newest, theirs.number)
            except (MalformedError, UntrustedError):
                peer.penalize(edge, "release_untrusted")
        if newest and await self._offload(self._signer.pass_heartbeat, newest):
            self.other_heartbeats += 1
            self._must_sync = True
        self.heard = bool(answers)
        return quorum.is_met(peer, answers)

    async def _adopt(self, peer: Peer, informed: bool) -> None:
        signer = self._signer
        unlogged = await self._offload(signer.find_unlogged)
        if not await self._offload(signer.history.counter, "recovered"):
            await self._studio.vault.sync(peer)  # A new home signs nothing until it has the whole log.
            await self._offload(signer.history.set_counter, "recovered", 1)
            self._must_sync = False
        elif self._must_sync or unlogged:
            self._must_sync = True
            with contextlib.suppress(UnreachableError, RefusedError):  # What did arrive may be enough.
                await self._studio.vault.sync(peer)
                self._must_sync = False
        if entries := await self._backup.fetch(peer):
            await self._offload(merging.merge, signer, entries)
            log.info("adopted %d entries of the model log that were made in another copy of this home", len(entries))
        if unlogged or entries:
            unlogged = await self._offload(signer.find_unlogged)
        now, known = trio.current_time(), self._unlogged_since
        self._unlogged_since = {each.envelope: known.get(each.envelope, now) for each in unlogged}
        for release, envelope in unlogged:
            is_due = not self._was_level or now - self._unlogged_since[envelope] >= LOG_WAIT_S
            if is_due and not self._must_sync:
                await self._offload(merging.settle, signer, release, self._was_level)
            if envelope not in known and not self._was_level and (problem := signer.problem(release.model)):
                log.warning("%s", problem)
        self._was_level |= informed and self.heard and not signer.unlogged and not self._must_sync
