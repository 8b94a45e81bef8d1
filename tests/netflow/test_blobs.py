import random
from pathlib import Path

import pytest
import trio

from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError
from peerloom.netflow.blobs import BLOB, PIECE_BYTES, BlobPiece, fetch_blob, serve_blobs
from peerloom.netflow.methods import BLOB_BYTES_MAX
from tests.netflow import raw
from tests.support.networks import until

DATA = random.Random(0).randbytes(BLOB_BYTES_MAX)
CID = cid_of(DATA)


def hold(edge, blob):
    async def find(caller, cid):
        return blob

    serve_blobs(edge, find)


def keys(net):
    return [edge.key for edge in net.edges]


@pytest.mark.parametrize("size", [0, 1, PIECE_BYTES, PIECE_BYTES + 1, BLOB_BYTES_MAX])
async def test_a_blob_of_any_size_takes_one_round_trip(net, size, autojump_clock):
    hold(net.edges[0], DATA[:size])
    started = trio.current_time()
    for peer in (net.trainer, net.edges[0]):
        assert await fetch_blob(peer, cid_of(DATA[:size]), keys(net)) == DATA[:size]
    assert trio.current_time() - started < 0.11  # The simulated socket buffers 2 MiB, which adds up to another.


@pytest.mark.parametrize("fault", ["reset", "crash"])
async def test_a_broken_transfer_resumes(net, fault, autojump_clock):
    micro = await net.micro(machine={"bytes_per_s": 1e6})
    machine = net.machine(micro)

    async def break_midway():
        await until(lambda: machine.received_bytes > len(DATA) / 4)
        getattr(net.machine(net.edges[0]), fault)()

    for edge in net.edges[: 1 if fault == "reset" else 2]:
        hold(edge, DATA)
    net.machine(net.edges[0]).bytes_per_s = 1e6
    net.nursery.start_soon(break_midway)
    assert await fetch_blob(micro, CID, keys(net)) == DATA
    assert machine.received_bytes < len(DATA) + 2 * PIECE_BYTES


async def test_a_flipped_bit_is_refused_and_counted(net, autojump_clock):
    micro = await net.micro()
    hold(net.edges[0], DATA[:-1] + bytes([DATA[-1] ^ 1]))
    hold(net.edges[1], DATA)
    with pytest.raises(MalformedError, match="do not match"):
        await fetch_blob(micro, CID, keys(net)[:1])
    assert await fetch_blob(micro, CID, keys(net)) == DATA
    assert micro.counters == {"blob_corrupt": 2}
    assert micro.edges()[-1] == net.edges[0].key


@pytest.mark.parametrize("trick", ["wrong start", "endless", "crumbs", "silence"])
async def test_a_bad_source_does_not_spoil_or_blame_a_good_one(net, trick, autojump_clock):
    async def cheat(caller, wanted, send):
        if trick == "wrong start" and not wanted.offset:
            await send(BlobPiece(len(DATA), bytes(PIECE_BYTES)))
        while trick in ("endless", "crumbs"):
            await send(BlobPiece(len(DATA), bytes(PIECE_BYTES if trick == "endless" else 1)))
            await trio.sleep(0.001)
        if trick == "silence":
            await trio.sleep_forever()

    micro = await net.micro()
    net.edges[0].serve_feed(BLOB, cheat)
    hold(net.edges[1], DATA)
    assert await fetch_blob(micro, CID, keys(net)) == DATA
    assert [member["faults"] for member in micro.status()["members"] if member["name"] == "edge-2"] == [0]


async def test_missing_means_that_every_source_said_so(net, autojump_clock):
    for edge in net.edges:
        hold(edge, None)
    with pytest.raises(RefusedError, match="missing"):
        await fetch_blob(net.trainer, CID, keys(net))
    await net.stop(net.edges[1])
    for sources in (keys(net), []):
        with pytest.raises(UnreachableError):
            await fetch_blob(net.trainer, CID, sources)


async def test_the_bytes_in_the_protocol_page_are_what_an_edge_speaks(net, autojump_clock):
    hold(net.edges[0], None)
    client = await raw.connect(net.nursery, net.internet.machine("reader"), net.edges[0])
    stream = await client.open("/peerloom/rpc/1.0.0")
    await stream.write(bytes.fromhex("01 08 0000002b") + b"net.blob\x81\xa3cid\xc4\x24" + CID)
    assert await raw.refusal(stream) == "missing"
    page = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
    assert all(f"{figure:,}" in page for figure in (PIECE_BYTES, BLOB_BYTES_MAX))
