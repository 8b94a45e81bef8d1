"""A hardened systemd unit for one node. Quoting follows systemd.syntax(7) and systemd.service(5)."""

from collections.abc import Sequence
from pathlib import Path

from peerloom.netflow.base.errors import UsageError

ENVIRONMENT_FILE = "/etc/peerloom/trainer.env"  # For an object store's credentials, which a unit must not hold.

_UNIT = """\
[Unit]
Description=Peerloom {role}
Wants=network-online.target
After=network-online.target{after}

[Service]
Type=exec
User={user}
ExecStart={command}
{environment}Restart=on-failure
RestartSec=5
TimeoutStopSec=60
LimitNOFILE=65536
UMask=0077

ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={writable}
PrivateTmp={private_tmp}
PrivateDevices={private_devices}
NoNewPrivileges=yes
CapabilityBoundingSet={capabilities}
AmbientCapabilities={capabilities}
ProtectClock={private_devices}
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
LockPersonality=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM

[Install]
WantedBy=multi-user.target
"""


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise UsageError(f"a unit cannot hold the control character in {word!r}")
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def unit(
    role: str, home: Path, command: Sequence[str], user: str, *, low_port: bool, archives: Sequence[Path] = ()
) -> str:
    """`low_port` lets the daemon listen below 1024, and `archives` are folders that it writes to besides its home.

    A trainer may see devices, for the sake of a GPU. It starts even if an archive's disk is away.
    """
    if not user.replace("-", "").replace("_", "").replace(".", "").isalnum():
        raise UsageError(f"{user!r} is not a user's name")
    used = (home, Path(command[0]), *archives)
    in_tmp = any(path.is_relative_to(top) for path in used for top in ("/tmp", "/var/tmp"))
    return _UNIT.format(
        role=role,
        user=user,
        command=" ".join([_quoted(command[0]), *(_quoted(word).replace("$", "$$") for word in command[1:])]),
        after=" remote-fs.target" if archives else "",
        environment=f"EnvironmentFile=-{ENVIRONMENT_FILE}\n" if role == "trainer" else "",
        writable=" ".join([_quoted(str(home)), *(_quoted(f"-{folder}") for folder in archives)]),
        private_tmp="no" if in_tmp else "yes",
        private_devices="no" if role == "trainer" else "yes",
        capabilities="CAP_NET_BIND_SERVICE" if low_port else "",
    )
