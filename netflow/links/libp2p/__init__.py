"""libp2p's wire protocols: multistream-select, Noise, yamux, identify and ping. Any libp2p peer can connect.

Only `gossipsub`, which members alone load, imports py-libp2p. Importing any part of that library loads all of it,
with QUIC, mDNS and GMP, which would nearly double a device's memory and start-up time and put LGPL code in every
game. tests/netflow/libp2p checks these protocols against the stock library, and against that library's known faults.
"""
