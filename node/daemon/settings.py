"""A daemon's settings. Flags override the environment, which overrides `node.toml` in the home.

Each field is a key of that file, a flag and a variable: `quota_gb`, `--quota-gb` and `PEERLOOM_QUOTA_GB`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from peerloom.datavault.settings import convert, read_toml
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home
from peerloom.netflow.links.sockets.address import parse_network, parse_tcp_address
from peerloom.node.edge.addresses import dialable
from peerloom.node.edge.settings import EdgeSettings, about
from peerloom.node.spool.options import DeviceOptions

_DEVICE = DeviceOptions()
_Port = Annotated[int, Meta(ge=0, le=65535)]


class Settings(EdgeSettings):
    dashboard_port: Annotated[_Port | None, about("On loopback. Default: any, and none for a micro node.")] = None
    metrics: Annotated[str | None, about("HOST:PORT at which to serve /metrics and the health checks alone.")] = None
    log_format: Annotated[Literal["auto", "json", "text"], about("auto is text on a terminal, else JSON.")] = "auto"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], about("The least that is logged.")] = "info"
    api_port: Annotated[_Port, about("Of the games' HTTP API, on loopback. Default: any.")] = 0
    build: Annotated[str, about("The game build that samples recorded through the API carry.")] = ""
    spool_bytes: Annotated[int, about("The cap on samples that wait to be sealed.")] = _DEVICE.spool_bytes
    outbox_bytes: Annotated[int, about("The cap on shards that wait to be sent.")] = _DEVICE.outbox_bytes
    seal_after_s: Annotated[float, about("How long samples gather before they are sealed.")] = _DEVICE.seal_after_s

    def __post_init__(self) -> None:
        metrics = [self.metrics] if self.metrics else []
        for key, check, addresses in [
            ("listen", parse_tcp_address, self.listen),
            ("announce", dialable, self.announce),
            ("metrics", parse_tcp_address, metrics),
            ("trusted_proxy", parse_network, self.trusted_proxy),
        ]:
            try:
                for address in addresses:
                    check(address)
            except UsageError as error:
                raise UsageError(f"{key}: {error}") from None
        if self.tls_key and not self.tls_certificate:
            raise UsageError("tls_key needs tls_certificate")


def load_settings(home: Home, overrides: Mapping[str, Any] = {}) -> Settings:
    table = read_toml(home.settings_file) if home.settings_file.exists() else {}
    try:
        stored = convert(table, Settings, "")
    except UsageError as error:
        raise UsageError(f"{home.settings_file}: {error}") from None
    return convert(msgspec.structs.asdict(stored) | dict(overrides), Settings, "")
