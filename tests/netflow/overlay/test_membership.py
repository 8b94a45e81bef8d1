"""Charters and addresses spread, and connections follow them."""

import errno
from dataclasses import replace

import pytest
import trio

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import RefusedError, UnreachableError
from peerloom.netflow.base.wire import encode
from peerloom.netflow.charter import Bundle, Member
from peerloom.netflow.overlay.address_book import AddressRecord
from peerloom.netflow.overlay.sync import SYNC, SyncState, Voucher
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore
from peerloom.simnet.transport import SimSeams
from tests.netflow.services import ECHO, Note, echo, serve_echo
from tests.support.networks import open_network, until

FORGER = SigningKey(b"f" * 32)
MEMBERS_ONLY = replace(ECHO, name="members", access="member")


async def test_edges_find_each_other_from_one_address(tmp_path, autojump_clock):
    async with open_network(tmp_path, edges=1, memory=True, latency_s=0.0125) as net:
        await net.add_edges(5, listed=False)
        with trio.fail_after(5):
            await net.connected()
        serve_echo(net)
        micro = await net.micro()
        await micro.refresh_trust()
        await net.stop(net.edges[0])
        micro = await net.restart(micro)  # It remembers the addresses, so it no longer needs the first edge.
        for edge in net.edges[1:]:
            await micro.call(edge.key, ECHO, Note())


async def test_everyone_learns_that_an_edge_has_moved_even_with_its_disk_wiped_and_its_clock_back(
    net, monkeypatch, autojump_clock
):
    micro = await net.micro()
    for port in (5000, 6000):
        edge = net.edges[0]
        await net.stop(edge)
        net.machine(edge).host = net.internet.new_host()
        (net.folder(edge) / "network.addresses").unlink(missing_ok=True)
        monkeypatch.setattr(SimSeams, "now", lambda _, port=port: 10**9 - port)
        edge = await net.restart(edge, listen=[f"0.0.0.0:{port}"])
        edge.serve(ECHO, echo)
        await trio.sleep(2)
        await micro.refresh_trust()
        await micro.call(edge.key, ECHO, Note())


async def test_an_edge_behind_a_router_keeps_its_lan_address_to_itself(net, autojump_clock):
    net.internet.names["edge.example"] = net.machine(net.edges[0]).host
    members = [
        m if m.key != net.edges[0].key else Member(m.name, m.role, m.key, ("/dns/edge.example/tcp/4001",))
        for m in net.trust.charter.members
    ]
    net.update(members=members)
    await net.restart(net.edges[0])
    await net.connected()
    await trio.sleep(1)
    micro = await net.micro()
    await micro.refresh_trust()
    assert [m["addresses"] for m in micro.status()["members"] if m["name"] == "edge-1"] == [
        ["/dns/edge.example/tcp/4001"]
    ]


async def test_a_charter_written_by_another_process_reaches_everyone(net, autojump_clock):
    micro = await net.micro()
    newer = net.update(sections={"schema": b"2"}, tell=[])
    TrustStore(net.trainer.trust_store.path, Disk()).offer(newer.bundle)
    await until(lambda: all(edge.trust_store.current == newer for edge in net.edges), 3)
    await micro.refresh_trust()
    assert micro.trust_store.current == newer


async def test_a_visitor_pushes_its_charter_and_a_full_disk_does_not_stop_it(net, monkeypatch, autojump_clock):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    newer = net.rotate(tell=[], admission=FORGER)
    visitor = await net.visitor()
    for edge in net.edges:
        monkeypatch.setattr(edge.seams.disk, "write", full)
    await visitor.refresh_trust()
    await until(lambda: all(peer.trust_store.current == newer for peer in [*net.edges, net.trainer]), 2)


async def test_a_revoked_edge_loses_its_rights_and_learns_of_it(net, autojump_clock):
    kept, revoked = net.edges[:2]
    kept.serve(MEMBERS_ONLY, echo)
    await revoked.call(kept.key, MEMBERS_ONLY, Note())
    newer = net.revoke(revoked, tell=[net.trainer])
    await until(lambda: revoked.trust_store.current == newer, 30)
    await trio.sleep(5)
    with pytest.raises(RefusedError, match="forbidden"):
        await revoked.call(kept.key, MEMBERS_ONLY, Note())
    with pytest.raises(UnreachableError):
        await kept.call(revoked.key, ECHO, Note())
    assert revoked.key not in kept.edges()


async def test_one_edge_cannot_hide_its_revocation(net, autojump_clock):
    micro = await net.micro()
    [hider] = [edge for edge in net.edges if edge.key == micro.edges()[0]]
    hider.serve(SYNC, lambda caller, state: echo(caller, SyncState(net.trust.network)))
    newer = net.revoke(hider, tell=[edge for edge in net.edges if edge is not hider])
    await micro.refresh_trust()
    assert micro.trust_store.current == newer


async def test_refreshing_needs_one_edge_that_answers(net, autojump_clock):
    micro = await net.micro()
    for edge in net.edges:
        with trio.fail_after(4):
            await micro.refresh_trust()
        net.machine(edge).crash()
    with pytest.raises(UnreachableError, match="no edge answered"):
        await micro.refresh_trust()


async def test_forged_vouchers_records_and_charters_are_refused(net, autojump_clock):
    micro, edge, network = await net.micro(), net.edges[0], net.trust.network
    studio = net.keys.member
    record = FORGER.sign("addresses", network, encode(AddressRecord(net.edges[1].key, 2**40, ("/dns/evil/tcp/1",))))
    bundle = Bundle(net.trust.bundle.roots, FORGER.sign("charter", network, encode(net.trust.charter)))
    for sender, state in [
        (micro, SyncState(network, voucher=FORGER.sign("voucher", network, encode(Voucher(studio.public, micro.key))))),
        (micro, SyncState(network, voucher=studio.sign("voucher", network, encode(Voucher(studio.public, bytes(32)))))),
        (micro, SyncState(network, bundle=bundle)),
        (net.edges[2], SyncState(network, records=(record,))),
    ]:
        with pytest.raises(RefusedError, match="untrusted"):
            await sender.call(edge.key, SYNC, state)
    assert (edge.counters["voucher_forged"], edge.counters["sync_forged"], edge.status()["strangers"]) == (2, 2, 1)
    with pytest.raises(RefusedError, match="wrong_network"):
        await micro.call(edge.key, SYNC, SyncState(bytes(32)))


async def test_a_lost_edge_is_noticed_redialled_with_backoff_and_announced(net, autojump_clock):
    watcher, edge, returned = net.edges[0], net.edges[1], []
    watcher.on_connect.append(returned.append)
    net.internet.partition([net.machine(watcher)], [net.machine(edge)])
    await until(lambda: watcher.down_for_s(edge.key), 25)
    await trio.sleep(300)
    assert watcher.down_for_s(edge.key) >= 300
    assert watcher.counters["dial_failed"] < 30
    assert watcher.edges()[-1] == edge.key
    net.internet.heal()
    await until(lambda: returned, 20)
    assert (set(returned), watcher.down_for_s(edge.key)) == ({edge.key}, 0)


async def test_an_edge_back_from_a_power_cut_is_used_at_once(net, autojump_clock):
    net.machine(net.edges[0]).crash()
    await net.stop(net.edges[0])
    net.machine(net.edges[0]).boot()
    edge = await net.restart(net.edges[0])
    edge.serve(ECHO, echo)
    await trio.sleep(1)
    for other in net.edges[1:]:
        await other.call(edge.key, ECHO, Note())


async def test_a_member_that_misbehaves_is_shut_out_for_a_while(net, autojump_clock):
    judge, culprit = net.edges[:2]
    for _ in range(10):
        judge.penalize(culprit.key, "lied")
    await trio.sleep(50)
    assert not judge.is_connected(culprit.key)
    assert (judge.counters["lied"], judge.counters["peer_dropped"]) == (10, 1)
    await until(lambda: judge.is_connected(culprit.key), 30)


async def test_members_that_sync_now_and_then_leave_no_streams_behind(tmp_path, autojump_clock):
    async with open_network(tmp_path, edges=2, memory=True) as net:
        await trio.sleep(10)
        before = [peer.status()["tasks"] for peer in (net.trainer, *net.edges)]
        await trio.sleep(600)
        await until(lambda: [peer.status()["tasks"] for peer in (net.trainer, *net.edges)] == before, 1)
