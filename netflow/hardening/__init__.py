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
"""
