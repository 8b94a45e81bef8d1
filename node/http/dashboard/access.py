"""How a command on this machine finds a running daemon's dashboard, and calls it."""

import http.client
import json
from typing import Any

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import PeerloomError, UnreachableError, UsageError
from peerloom.netflow.home import Home

ACCESS_FORMAT = 1


def write_access(home: Home, disk: Disk, url: str, token: str) -> None:
    document = {"format": ACCESS_FORMAT, "url": url, "token": token}
    disk.write(home.dashboard_file, json.dumps(document).encode() + b"\n", durable=False)


def _access(home: Home) -> dict[str, Any]:
    role = home.role
    if not home.running():
        raise UsageError(f"no daemon runs in {home.path}; start it with `peerloom run --home {home.path}`")
    if not home.dashboard_file.exists():
        raise UsageError(f"this {role} node serves no dashboard; start it with --dashboard-port 0")
    return dict(json.loads(home.dashboard_file.read_bytes()))


def dashboard_link(home: Home) -> str:
    """The token is in the fragment, which a browser neither sends nor puts in a Referer."""
    return "{url}/#token={token}".format_map(_access(home))


def post(home: Home, path: str) -> Any:
    """Ask the daemon to do something, and wait for as long as that takes."""
    access = _access(home)
    connection = http.client.HTTPConnection(access["url"].removeprefix("http://"))
    try:
        connection.request("POST", path, headers={"Authorization": f"Bearer {access['token']}"})
        response = connection.getresponse()
        answer = json.load(response)
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise UnreachableError(f"the daemon in {home.path} went away: {error}") from error
    finally:
        connection.close()
    if response.status != 200:
        raise PeerloomError(answer["message"])
    return answer
