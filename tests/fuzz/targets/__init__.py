"""Every parser. Where a signature, a checksum, encryption or compression guards one, its target applies that itself."""

from tests.fuzz.targets import connections, files, models, network, samples, vault, websockets

__all__ = ["connections", "files", "models", "network", "samples", "vault", "websockets"]
