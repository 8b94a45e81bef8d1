"""Which copy of the studio's home may run the trainer. The charter names it, so every copy that connects is told.

A home has an id, which its backups and plain copies share: so a restored home goes on where it left off. A recovered
home, and one that takes over, draws a new id and puts it in the charter. Two running copies with one id notice each
other's heartbeats. The first to notice signs a claim, and the other gives the id up.
"""

from peerloom.netflow.base.wire import Message, decode, encode, read_stored
from peerloom.node.studio.authority import TRAINER_SECTION, Authority

_ID_BYTES = 16


class TrainerClaim(Message):
    """The charter's section. A network whose studio has never moved has none."""

    home: bytes = b""
    nonce: bytes = b""  # New each time that a running trainer claims the id against a copy.


class _Identity(Message):
    home: bytes = b""
    takes_over: bool = False  # The id is yet to be put in the charter.


class Leadership:
    """Call `Authority.learn_charter` before any method that signs."""

    def __init__(self, authority: Authority) -> None:
        self._authority = authority
        self._path = authority.home / "trainer-id.bin"
        self._accepted: set[bytes] | None = None  # The nonce that this run found in the charter, and its own.

    def request(self) -> None:
        """Have this home take over when its trainer next starts."""
        self._save(_Identity(self._fresh_id(), takes_over=True))

    def take_over(self) -> None:
        """Make this home the one that trains. Any other trainer stops when the charter reaches it."""
        self.request()
        self.fulfil_request()

    def fulfil_request(self) -> None:
        if (identity := self._identity()).takes_over:
            self._authority.name_trainer(encode(TrainerClaim(identity.home)))
            self._save(_Identity(identity.home))

    def start_run(self) -> None:
        """From now on, a new claim to this home's id comes from a copy that is running too."""
        if self._accepted is None:
            self._accepted = {b"", self._claim().nonce}

    def claim(self) -> None:
        """Stop any copy of this home that is running."""
        if self._accepted is not None and not self.is_superseded():
            self._accepted.add(nonce := self._fresh_id())
            self._authority.name_trainer(encode(TrainerClaim(self._identity().home, nonce)))

    def is_superseded(self) -> bool:
        identity, claim = self._identity(), self._claim()
        if identity.takes_over:
            return False
        if claim.home != identity.home:
            self._authority.trust_store.reload()  # `network take-over` may have just changed both.
            return self._claim().home != identity.home
        return self._accepted is not None and claim.nonce not in self._accepted

    def step_down(self) -> None:
        """Give up an id that a copy has claimed, so that a restart does not take it back."""
        if self._claim().home == self._identity().home:
            self._save(_Identity(self._fresh_id()))
        self._accepted = None

    def _claim(self) -> TrainerClaim:
        section = self._authority.trust_store.current.charter.sections.get(TRAINER_SECTION)
        return decode(section, TrainerClaim) if section else TrainerClaim()

    def _identity(self) -> _Identity:
        return read_stored(self._path, _Identity) or _Identity()

    def _fresh_id(self) -> bytes:
        return self._authority.seams.rng.randbytes(_ID_BYTES)

    def _save(self, identity: _Identity) -> None:
        self._authority.seams.disk.write(self._path, encode(identity))
