"""Times rounds of Flower's push server on loopback: weights go to four clients, which load them and reply with nothing.

Usage: flower_round.py PARAMETERS ROUNDS. Prints each round's seconds, after one for warming up.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLIENTS = 4
BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def started(*command):
    with subprocess.Popen(list(map(str, command)), stdout=sys.stderr, start_new_session=True) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # With the processes that it started for each message.


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("Flower did not get there")
        time.sleep(0.2)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def server(size, rounds):
    import flwr
    import numpy as np

    seconds, address = [], f"127.0.0.1:{free_port()}"

    class Send(flwr.server.strategy.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            clients = client_manager.sample(CLIENTS)
            weights = [np.random.default_rng().standard_normal(size, np.float32)]
            self.began = time.perf_counter()
            order = flwr.common.FitIns(flwr.common.ndarrays_to_parameters(weights), {})
            return [(client, order) for client in clients]

        def aggregate_fit(self, server_round, results, failures):
            assert len(results) == CLIENTS
            seconds.append(time.perf_counter() - self.began)
            return None, {}

    strategy = Send(fraction_evaluate=0, initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(1)]))
    with contextlib.ExitStack() as stack:
        for _ in range(CLIENTS):
            stack.enter_context(started(sys.executable, __file__, "client", address))
        config = flwr.server.ServerConfig(num_rounds=rounds + 1)
        flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    return seconds[1:]


def client(address):
    import flwr

    class Load(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return [], 1, {}

    wait_for(lambda: listens(int(address.rpartition(":")[2])))
    flwr.client.start_client(server_address=address, client=Load().to_client(), insecure=True)


def isolate(home):
    os.environ.update(
        FLWR_HOME=home,
        FLWR_TELEMETRY_ENABLED="0",
        FLWR_DISABLE_UPDATE_CHECK="1",
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
        PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        if sys.argv[1] == "client":
            client(sys.argv[2])
        else:
            print(json.dumps(server(int(sys.argv[1]), int(sys.argv[2]))))
