"""The only code that imports py-libp2p, and every workaround for version 0.8.1.

We use its identities, multistream-select, Noise handshake, yamux dispatcher and GossipSub router, and speak to
any libp2p peer. We do not use its Swarm and Pubsub services, which hold most of its faults: a connection's life
is in `links`, and `pubsub` feeds the router. tests/netflow/hardening shows each fault on the stock library.

| Fault of the stock library                                    | Handled in            |
|---------------------------------------------------------------|-----------------------|
| Inbound slots are never released; no limit for one address    | links/gate            |
| An exception in a stream handler stops the host               | links/link            |
| A failed dial blocks the peer; one address is tried           | links/dialing         |
| Known peers are dialled unasked; loopback addresses dropped   | links/switchboard     |
| Listeners outlive the host; a taken port raises nothing       | links/transport       |
| A silent peer stays connected                                 | links/line, link      |
| Plaintext is accepted                                         | upgrade               |
| A protocol name may be any length                             | negotiation           |
| Small segments break a read; a cancelled write breaks Noise   | links/line, noise     |
| Windows are not enforced; streams are unlimited               | yamux                 |
| Unclosed streams block new ones; a write gives up after 5 s   | yamux, stream         |
| Unread data is lost, and a lost peer looks like a clean end   | stream                |
| Malformed gossip stops the host; publishing drops silently    | pubsub                |
| Sequence numbers repeat after a restart; a thread is left     | pubsub                |
| The wall clock, global randomness, a 120 s heartbeat          | router, noise         |
| Importing it fails on a machine that knows no name server     | here                  |
"""

import functools

import dns.asyncresolver


def _import_libp2p() -> None:
    """libp2p builds a DNS resolver as it is imported, which raises if resolv.conf is empty, as on an offline laptop.

    Peerloom resolves names through the system and never uses that resolver, so it is built with no configuration.
    """
    resolver = dns.asyncresolver.Resolver
    vars(dns.asyncresolver)["Resolver"] = functools.partial(resolver, configure=False)
    try:
        import libp2p  # noqa: F401
    finally:
        vars(dns.asyncresolver)["Resolver"] = resolver


_import_libp2p()
