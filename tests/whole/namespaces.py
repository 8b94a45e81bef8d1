"""Hosts on a bridge, each in a network namespace of its own. Nothing is added to the machine's namespace.

The namespaces have no names. Each lasts as long as a process that waits for this one's pipe to close, so the kernel
removes them with their links and rules however this process ends.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys

from tests.support.processes import started

_TOOLS = ("ip", "nft", "unshare", "nsenter")
_TRIAL = "ip link add name bridge0 type bridge && ip link add name port0 type veth && nft add table inet trial"


def why_unavailable():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"not installed: {', '.join(missing)}"
    trial = subprocess.run(["unshare", "--net", "sh", "-c", _TRIAL], capture_output=True, text=True)
    return trial.returncode and f"the kernel refuses a namespace with a bridge and nftables: {trial.stderr.strip()}"


class Host:
    def __init__(self, stack, address=None):
        self.address, self._stack = address, stack
        holder = ["unshare", "--net", "sh", "-c", "echo inside; exec cat"]
        holder = stack.enter_context(started(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == "inside\n"  # Until then, its namespace is the machine's.
        self.pid = holder.pid
        self._enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run(self, *command, input=None):
        command = [*self._enter, *map(str, command)]
        return subprocess.run(command, input=input, stdout=subprocess.PIPE, text=True, check=True, timeout=200).stdout

    def start(self, *command):
        """The command must stop when its input ends."""
        process = started([*self._enter, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._stack.enter_context(process)

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")

    def cut_off(self, others):
        """Lose every packet from `others`, without telling the sender."""
        rule = f"ip saddr {{ {', '.join(other.address for other in others)} }} counter name lost drop"
        chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
        self.run("nft", "-f", "-", input=f"table inet partition {{\ncounter lost {{ }}\n{chain}\n}}\n")

    def heal(self):
        """Returns how many packets were lost."""
        listed = json.loads(self.run("nft", "--json", "list", "counter", "inet", "partition", "lost"))
        self.run("nft", "delete", "table", "inet", "partition")
        return listed["nftables"][-1]["counter"]["packets"]


@contextlib.contextmanager
def bridged_hosts(count):
    with contextlib.ExitStack() as stack:
        switch = Host(stack)
        switch.ip("link add bridge0 type bridge", "link set bridge0 up")
        hosts = [Host(stack, f"10.77.0.{number + 1}") for number in range(count)]
        for number, host in enumerate(hosts):
            port = f"port{number}"
            switch.ip(
                f"link add {port} type veth peer name eth0 netns {host.pid}", f"link set {port} master bridge0 up"
            )
            host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        yield hosts
