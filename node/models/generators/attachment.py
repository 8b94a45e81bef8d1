"""What a generator's version carries besides its network and legend: the lexicon, and the parts' pictures.

The legend is copied by every pass of the network, so anything large lies here, in a tensor that is read once.
"""

import msgspec

from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import Message, check_format
from peerloom.node.models.generators.prompts import Lexicon
from peerloom.node.models.generators.sprites import SpriteSheet

ATTACHMENT_FORMAT = 1
_PAGE_BYTES = 16 * 1024  # It is padded to whole pages, so that a small change seldom changes the graph.


class Attachment(Message):
    lexicon: Lexicon = msgspec.field(default_factory=Lexicon)
    sprites: SpriteSheet | None = None
    format: int = ATTACHMENT_FORMAT

    def encode(self) -> bytes:
        """It always ends in a space."""
        data = msgspec.json.encode(self)
        return data + b" " * (_PAGE_BYTES - len(data) % _PAGE_BYTES)

    @classmethod
    def parse(cls, data: bytes) -> "Attachment":
        try:
            attachment = msgspec.json.decode(data, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise MalformedError(f"the generator's attachment is not valid: {error}") from error
        check_format("the generator's attachment", attachment.format, ATTACHMENT_FORMAT)
        return attachment
