"""OpenStack Swift with its S3 API, on loopback, in one process: `python3 s3_server.py FOLDER`.

It runs under the system's Python, which has Debian's python3-swift, and prints its port once it listens.
"""

import logging
import sys
from pathlib import Path

import eventlet
import eventlet.wsgi
from swift.common import utils

utils.HASH_PATH_SUFFIX = b"peerloom-test"
utils.ThreadSafeSysLogHandler = lambda **_: logging.NullHandler()  # Or it would write to the machine's syslog.
utils.eventlet_monkey_patch()

from swift.account import server as account  # noqa: E402
from swift.common import memcached, ring, wsgi  # noqa: E402
from swift.container import server as container  # noqa: E402
from swift.obj import server as objects  # noqa: E402

PROXY = """
[DEFAULT]
swift_dir = {folder}
[pipeline:main]
pipeline = s3api tempauth versioned_writes symlink proxy-server
[filter:versioned_writes]
use = egg:swift#versioned_writes
allow_object_versioning = true
[filter:symlink]
use = egg:swift#symlink
[filter:s3api]
use = egg:swift#s3api
[filter:tempauth]
use = egg:swift#tempauth
user_studio_archivist = test-secret .admin
[app:proxy-server]
use = egg:swift#proxy
account_autocreate = true
"""


def serve(app):
    listener = eventlet.listen(("127.0.0.1", 0))
    options = {"log_output": False, "protocol": wsgi.SwiftHttpProtocol, "capitalize_response_headers": False}
    return listener.getsockname()[1], eventlet.spawn(eventlet.wsgi.server, listener, app, **options)


def main(folder):
    logging.disable()  # Every request would report that there is no cache.
    (folder / "disk").mkdir(parents=True)
    settings = {"devices": str(folder), "mount_check": "false", "swift_dir": str(folder), "fallocate_reserve": "0"}
    for name, module in (("account", account), ("container", container), ("object", objects)):
        port, _ = serve(module.app_factory(settings))
        builder = ring.RingBuilder(2, 1, 1)
        builder.add_dev({"region": 1, "zone": 1, "ip": "127.0.0.1", "port": port, "device": "disk", "weight": 1})
        builder.rebalance()
        builder.get_ring().save(str(folder / f"{name}.ring.gz"))
    (folder / "proxy.conf").write_text(PROXY.format(folder=folder))
    proxy, no_cache = wsgi.loadapp(str(folder / "proxy.conf")), memcached.MemcacheRing([])

    def front(request, respond):
        body = list(proxy(request | {"swift.cache": no_cache}, respond))
        return [] if request["REQUEST_METHOD"] == "HEAD" else body  # This release gives an error a body even then.

    port, server = serve(front)
    print(port, flush=True)
    server.wait()


main(Path(sys.argv[1]))
