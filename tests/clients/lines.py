"""Drives a client's program, which takes the conformance suite's steps as lines. See clients/conformance/README.md."""

import subprocess
import sys
from pathlib import Path

import numpy as np

SIDECAR = Path(sys.executable).with_name("peerloom")
_KINDS = {bool: "bool", int: "int64", float: "float64", str: "text"}


def _values(values):
    for name, value in values.items():
        elements = np.array(value, object).ravel().tolist()
        kinds = {type(element) for element in elements}
        yield from (name, _KINDS[float if float in kinds or not kinds else kinds.pop()], len(elements), *elements)


def _padded(columns):
    """Lists of uneven length as a C game has them in a batch: with room for the longest, and a count for each."""
    for name, column in columns.items():
        counts = [len(value) for value in column if isinstance(value, list)]
        if len(set(counts)) > 1:
            longest = max(column, key=len)
            column = [value + longest[len(value) :] for value in column]
            yield f"_count_{name}", counts
        yield name, column


def words_of(step):
    do, episode, player = step["do"], step.get("episode"), [step["player"]] if "player" in step else []
    match do:
        case "open":
            return [do, step["consent"], *([step["spool_bytes"]] if "spool_bytes" in step else [])]
        case "consent":
            return [do, step["given"]]
        case "begin":
            return [do, episode, step["stream"], step.get("bot", False), *player]
        case "record" | "outcome":
            return [do, episode, *_values(step["values"])]
        case "batch":
            return [do, episode, len(next(iter(step["values"].values()))), *_values(dict(_padded(step["values"])))]
        case "end" | "abandon":
            return ["end", episode, 2 if do == "abandon" else step.get("truncated", 0), *_values(step.get("final", {}))]
        case "bot":
            return [do, episode, step["bot"]]
        case "remember":
            samples = len(next(iter(step["values"].values())))
            return [do, step["name"], samples, step.get("player", ""), *_values(step["values"])]
        case "recall":
            return [do, step["name"], step["value"], *player]
        case "forget":
            return [do, int(1000 * step.get("timeout_s", 120)), *player]
        case "value":
            return [do, step["name"], "text" if isinstance(step["default"], str) else "number", step["default"]]
        case "model":
            return [do, step["name"], *filter(None, [step["version"]])]
    return [do]


class LineDriver:
    features = frozenset({"players", "code", "sidecar", "models"})

    def __init__(self, network_file, home, build):
        self.arguments = [network_file, home, build, SIDECAR]
        self.process = None

    def command(self):
        raise NotImplementedError

    def encode(self, step):
        return "\t".join(str(int(word) if isinstance(word, bool) else word) for word in words_of(step))

    def do(self, step):
        if self.process is None:
            command = list(map(str, [*self.command(), *self.arguments]))
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")
        print(self.encode(step), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the client has ended with code {self.process.wait()}"
        result, _, text = answer.rstrip("\r\n").partition("\t")
        return result, text

    def kill(self):
        self.process.kill()
        self.process.communicate()
        self.process = None

    def stop(self):
        """The program must end by itself, and well: that is how a sanitizer reports."""
        process, self.process = self.process, None
        if process is not None:
            try:
                process.communicate(timeout=60)
            finally:
                process.kill()
            assert process.returncode == 0
