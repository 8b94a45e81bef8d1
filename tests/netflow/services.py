"""Small methods, feeds and topics for tests."""

from peerloom.netflow.base.wire import Message
from peerloom.netflow.methods import BLOB_BYTES_MAX, Feed, Method, Topic


class Note(Message):
    data: bytes = b""


ECHO = Method("test.echo", Note, Note, request_bytes_max=BLOB_BYTES_MAX, answer_bytes_max=BLOB_BYTES_MAX)
NOTES = Feed("test.notes", Note, Note)
NEWS = Topic("test.news", Note)


async def echo(caller, note):
    return note


async def call_edge(peer, note):
    """Echo from the edge that `peer` likes best."""
    return await peer.call(peer.edges()[0], ECHO, note)


def serve_echo(net):
    for edge in net.edges:
        edge.serve(ECHO, echo)


def listen(peer, topic=NEWS):
    """The list to which each message that `peer` hears is added, with its author."""
    heard = []

    async def hear(author, note):
        heard.append((author, note.data))

    peer.subscribe(topic, hear)
    return heard
