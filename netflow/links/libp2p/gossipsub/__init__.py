"""Gossip between members, on py-libp2p's GossipSub router. This is the only code that imports that library.

Its Pubsub service is not used: `pubsub` feeds the router. tests/netflow/libp2p shows each fault of version 0.8.1.

| Fault of the stock library                                    | Handled in |
|---------------------------------------------------------------|------------|
| Malformed gossip stops the host; publishing drops silently    | pubsub     |
| Sequence numbers repeat after a restart; a thread is left     | pubsub     |
| The wall clock, global randomness, a 120 s heartbeat          | router     |
| Importing it fails on a machine that knows no name server     | here       |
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
