"""The Noise handshake lets in only a peer that holds the key that it names."""

import random
import types

import pytest
import trio
import trio.testing

from peerloom.netflow.base import protobuf
from peerloom.netflow.base.errors import PeerloomError, UntrustedError
from peerloom.netflow.links.libp2p.handshake import Handshaker
from peerloom.netflow.links.libp2p.noise import SUITES
from peerloom.netflow.signing import SigningKey

RNG = random.Random(5)
DIALER, LISTENER, OTHER = (SigningKey.generate(RNG) for _ in range(3))


async def shake(dialer, listener, expected=LISTENER.public):
    """For each side that came to an end: the key that it found, or its error."""
    results = {}

    async def side(name, handshaker, stream, expected_key):
        async def read_exactly(size):
            data = b""
            while len(data) < size:
                data += await stream.receive_some(size - len(data))
            return memoryview(data)

        socket = types.SimpleNamespace(write=stream.send_all, read_exactly=read_exactly)
        try:
            results[name] = (await handshaker.secure(socket, SUITES["/noise"], expected_key)).remote_key
        except PeerloomError as error:
            results[name] = error

    ends = trio.testing.memory_stream_pair()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(side, "dialer", dialer, ends[0], expected)
        nursery.start_soon(side, "listener", listener, ends[1], None)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    return results


async def test_each_side_learns_the_other_s_key_whatever_else_the_proof_holds():
    dialer = Handshaker(DIALER, RNG)
    dialer._proof += protobuf.encode((4, protobuf.encode((2, b"/yamux/1.0.0"))))  # Extensions, as js-libp2p sends.
    assert await shake(dialer, Handshaker(LISTENER, RNG)) == {"dialer": LISTENER.public, "listener": DIALER.public}


async def test_a_dialer_that_reaches_another_peer_does_not_say_who_it_is():
    results = await shake(Handshaker(DIALER, RNG), Handshaker(OTHER, RNG))
    assert "another peer" in str(results["dialer"])
    assert "listener" not in results


@pytest.mark.parametrize("liar", ["dialer", "listener"])
@pytest.mark.parametrize("kept", [None, 0, 38, 60])
async def test_a_proof_that_is_copied_from_its_owner_or_cut_short_is_refused(liar, kept):
    sides = {"dialer": Handshaker(DIALER, RNG), "listener": Handshaker(LISTENER, RNG)}
    copied = sides[liar]._proof[:kept]
    sides[liar] = Handshaker(OTHER, RNG)
    sides[liar]._proof = copied
    refusal = (await shake(**sides))["listener" if liar == "dialer" else "dialer"]
    assert isinstance(refusal, UntrustedError if kept != 60 else PeerloomError)
