"""The settings that an edge reads. A daemon's `Settings` extends them, and loads and checks all."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.wire import Message

if TYPE_CHECKING:
    from peerloom.netflow.links.sockets.tls import Certificate

_Cap = Annotated[float, Meta(gt=0, le=1e9)]


def about(text: str) -> Meta:
    return Meta(description=text)


class EdgeSettings(Message):
    listen: Annotated[tuple[str, ...], about("HOST:PORT where an edge listens. Default: its announced ports.")] = ()
    announce: Annotated[
        tuple[str, ...], about("HOST:PORT or wss://HOST where others reach an edge. Default: as invited.")
    ] = ()
    tls_certificate: Annotated[str | None, about("An edge's certificate chain for wss://, as a PEM file.")] = None
    tls_key: Annotated[str | None, about("The certificate's key, as a PEM file. Default: the same file.")] = None
    trusted_proxy: Annotated[tuple[str, ...], about("IP or range of a proxy whose X-Forwarded-For counts.")] = ()
    quota_gb: Annotated[_Cap | None, about("The most that an edge stores.")] = None
    upload_mbit: Annotated[_Cap | None, about("The most that the node sends, in megabits a second.")] = None
    download_mbit: Annotated[_Cap | None, about("The most that it receives.")] = None

    @property
    def quota_bytes(self) -> int | None:
        return None if self.quota_gb is None else round(self.quota_gb * 10**9)

    @property
    def limits(self) -> Limits:
        up, down = (mbit and mbit * 10**6 / 8 for mbit in (self.upload_mbit, self.download_mbit))
        return Limits(upload_bytes_per_s=up, download_bytes_per_s=down)

    def certificate(self, home: Path) -> "Certificate | None":
        """Relative paths start in the home."""
        from peerloom.netflow.links.sockets.tls import Certificate  # It needs trio, which `--help` does without.

        if not self.tls_certificate:
            return None
        chain, key = self.tls_certificate, self.tls_key or self.tls_certificate
        return Certificate(home / Path(chain).expanduser(), home / Path(key).expanduser())
