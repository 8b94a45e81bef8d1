"""Checks of a node's machine and surroundings. Each finding that is not good says what to do."""

import contextlib
import os
import socket
import statistics
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import asdict

from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.home import Home
from peerloom.netflow.invite import identity
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.methods import Empty
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.daemon.settings import Settings
from peerloom.node.edge.addresses import edge_addresses
from peerloom.node.edge.probes import CLOCK, DIAL_BACK, SUMMARY, Clock, EdgeSummary, ask_each, dial_afresh
from peerloom.node.http.dashboard.health import edge_problems, problems
from peerloom.node.studio.keyring import Keyring, root_keys_beside

_ANSWER_S = 8.0
_SKEW_MAX_S = 60.0  # Well above what the wait for the slowest edge adds.
_FREE_BYTES_LOW = 2 * 10**9
_FREE_BYTES_MIN = 2 * 10**8


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    advice: str = ""


async def examine(home: Home, settings: Settings, seams: Seams) -> list[Finding]:
    running, is_edge, status = home.running(), home.role == "edge", home.read_status()
    trust_store = TrustStore(home.network_file, seams.disk)
    findings = [*check_keys(home), check_disk(seams.disk.free_bytes(home.path), settings, status)]
    if running and status:
        findings += [Finding("daemon", "failed" if serious else "warning", text) for text, serious in problems(status)]
    if is_edge and settings.tls_certificate:
        findings.append(check_certificate(home, settings))
    key = identity(home) if is_edge else None
    voucher = key
    if home.role == "trainer":
        with contextlib.suppress(UsageError):  # Without the current keys, the edges tell it only the time.
            voucher = Keyring(home.keys, seams).online_keys(trust_store.current).member
    async with Peer(trust_store, seams, vouch=voucher).running() as peer:
        clocks = await ask_each(peer, CLOCK, _ANSWER_S)
        me = key and trust_store.current.member(key.public)
        if me:
            del clocks[me.name]
        findings += check_edges(clocks, alone_is_fine=is_edge)
        if voucher:
            findings += check_copies(await ask_each(peer, SUMMARY, _ANSWER_S), me.name if me else None)
        answers = [clock.now for clock in clocks.values() if isinstance(clock, Clock)]
        findings.append(check_clock(seams.now(), answers))
        if key and not me:
            findings.append(Finding("admission", "failed", "this edge was revoked", "Ask the studio for a new invite."))
        elif me and running:
            reported = home.read_status().get("peer", {})  # Read again: the daemon may have been starting.
            findings.append(Finding("port", "ok", ", ".join(reported.get("listening", ()))))
            findings.append(await check_reachable(peer, me.key, by_others=bool(answers)))
            websockets = [at for at in reported.get("addresses", ()) if parse_address(at).scheme != "tcp"]
            findings += [await check_websocket(peer, me.key, at) for at in websockets]
        elif me:
            findings += map(check_port, edge_addresses(me.addresses, settings)[0])
            advice = f"Start it with `peerloom run --home {home.path}`, then check again."
            findings.append(Finding("reachability", "warning", "not tested, since the daemon is not running", advice))
    return findings


def check_keys(home: Home) -> Iterator[Finding]:
    files = sorted(home.keys.glob("*.key"))
    exposed = [path for path in files if path.stat().st_mode & 0o077] if os.name == "posix" else []
    if exposed:
        advice = f"Run `chmod 600 {home.keys}/*.key`. If someone may have copied them, have them replaced."
        yield Finding("keys", "failed", f"other users may open {', '.join(path.name for path in exposed)}", advice)
    elif files:
        yield Finding("keys", "ok", "only their owner can read them")
    if roots := [path.name for path in (*files, *root_keys_beside(home.path)) if "root-" in path.name]:
        advice = "Move it to offline storage. Only `peerloom network rotate-key` needs it."
        yield Finding("root key", "warning", f"{', '.join(roots)} is on this machine", advice)


def check_disk(free_bytes: int, settings: Settings, status: dict[str, Any]) -> Finding:
    detail = f"{free_bytes / 1e9:,.1f} GB free"
    if free_bytes < _FREE_BYTES_LOW:
        result: Literal["warning", "failed"] = "failed" if free_bytes < _FREE_BYTES_MIN else "warning"
        return Finding("disk", result, detail, "Free some space, or move the home to a larger disk.")
    if (settings.quota_bytes or 0) > free_bytes + status.get("vault", {}).get("used_bytes", 0):
        return Finding("disk", "warning", f"{detail}, which is less than the quota", "Lower quota_gb, or add disk.")
    return Finding("disk", "ok", detail)


def check_edges(answers: dict[str, Clock | PeerloomError], *, alone_is_fine: bool) -> Iterator[Finding]:
    silent = {name: error for name, error in answers.items() if isinstance(error, PeerloomError)}
    if not answers and not alone_is_fine:
        yield Finding("peers", "failed", "the network has no edge", "Admit one with `peerloom network invite`.")
    elif answers and len(silent) == len(answers):
        advice = "Check that this machine may open outgoing TCP connections, and that its network.json is current."
        yield Finding("peers", "failed", f"none of the {len(answers)} edges to ask answered", advice)
    else:
        yield Finding("peers", "ok", f"{len(answers) - len(silent)} of {len(answers)} other edges answered")
    for name, error in silent.items():
        yield Finding("peers", "warning", f"{name}: {error}", "Ask its operator to run `peerloom doctor --home DIR`.")


def check_copies(answers: dict[str, EdgeSummary | PeerloomError], me: str | None) -> list[Finding]:
    """The edges' own account of their shards. One that gives no answer is reported by `check_edges`."""
    summaries = {name: asdict(answer) for name, answer in answers.items() if isinstance(answer, EdgeSummary)}
    if edge_problems(summaries):
        summaries.pop(me or "", None)  # This edge's own problems are listed with its daemon's.
        return [Finding("copies", "warning", problem.text) for problem in edge_problems(summaries)]
    target = max((summary["copies_target"] for summary in summaries.values()), default=0)
    return [Finding("copies", "ok", f"no edge that answered has a shard with fewer than {target}")] if target else []


def check_clock(now: float, others: list[float]) -> Finding:
    if not others:
        return Finding("clock", "warning", "no other edge's clock to compare with", "Keep time with NTP.")
    skew_s = now - statistics.median(others)
    if abs(skew_s) <= _SKEW_MAX_S:
        return Finding("clock", "ok", f"within {_SKEW_MAX_S:.0f} s of the edges")
    detail = f"{abs(skew_s):,.0f} s {'ahead of' if skew_s > 0 else 'behind'} the edges"
    return Finding("clock", "failed", detail, "Turn on NTP: `timedatectl set-ntp true`. Tickets expire by this clock.")


def check_port(listen: str) -> Finding:
    address = parse_address(listen)
    family = socket.AF_INET6 if address.kind.endswith("6") else socket.AF_INET
    try:
        socket.create_server((address.host, address.port), family=family).close()
    except OSError as error:
        advice = "Stop the program that holds the port, or give --listen another one and forward the port to it."
        return Finding("port", "failed", f"cannot listen on {listen}: {error.strerror}", advice)
    return Finding("port", "ok", f"{listen} is free")


async def check_reachable(peer: Peer, me: bytes, *, by_others: bool) -> Finding:
    advice = "Open the port in the firewall, forward it on the router, and check --announce."
    try:
        if not by_others:
            await dial_afresh(peer, me)
            detail = "its address answers from this machine, and there is no other edge to try from outside"
            return Finding(
                "reachability", "warning", detail, "Run `peerloom doctor --home DIR` on a micro node elsewhere."
            )
        await peer.call(next(edge for edge in peer.edges() if edge != me), DIAL_BACK, Empty())
    except (RefusedError, UnreachableError) as error:
        return Finding("reachability", "failed", f"this edge could not be dialled: {error}", advice)
    return Finding("reachability", "ok", "another edge dialled this one")


def check_certificate(home: Home, settings: Settings) -> Finding:
    try:
        settings.certificate(home.path)
    except UsageError as error:
        return Finding("certificate", "failed", str(error), "Check tls_certificate and tls_key, and who may read them.")
    return Finding("certificate", "ok", "it can be read, and matches its key")


async def check_websocket(peer: Peer, me: bytes, address: str) -> Finding:
    """Other edges try TCP first, so they would not notice an expired certificate or a broken proxy."""
    try:
        await peer.try_address(me, address)
    except UnreachableError as error:
        advice = "Check the certificate, and that the reverse proxy, if any, passes WebSockets to this edge."
        return Finding("websocket", "failed", str(error), advice)
    return Finding("websocket", "ok", f"{address} answers from this machine")
