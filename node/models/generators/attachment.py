"""What a generator's version carries besides its network and legend: the lexicon, and the parts' pictures.

The legend is copied by every pass of the network, so anything large lies here, in a tensor that is read once.
"""

import msgspec

from peerloom.netflow.base.wire import Message, check_format, decode_json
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
        attachment = decode_json("the generator's attachment", data, cls)
        check_format("the generator's attachment", attachment.format, ATTACHMENT_FORMAT)
        return attachment
