"""MicroNode, in a process of its own that runs this file and takes each step as JSON."""

import json
import sys
import warnings

from peerloom.node import MicroNode, UsageError
from tests.clients.lines import LineDriver

TIMEOUT_S = 120


class Driver(LineDriver):
    def command(self):
        return [sys.executable, "-m", __name__]

    def encode(self, step):
        return json.dumps(step)


class Game:
    """Has a method for each step, which returns False for no, or a text."""

    def __init__(self, network_file, home, build, _sidecar):
        self.options = {"network": network_file, "home": home, "build": build}
        self.node, self.episodes = None, {}

    def open(self, **options):
        self.node = MicroNode(**self.options, **options)

    def close(self):
        self.node.close(TIMEOUT_S)

    def consent(self, given):
        self.node.consent = given

    def begin(self, episode, **options):
        self.episodes[episode] = self.node.episode(**options)

    def record(self, episode, values):
        return self.episodes[episode].record(**values)

    def batch(self, episode, values):
        return self.episodes[episode].record_batch(**values)

    def outcome(self, episode, values):
        self.episodes[episode].outcome(**values)

    def bot(self, episode, bot):
        self.episodes[episode].bot = bot

    def end(self, episode, **options):
        self.episodes[episode].end(**options)

    def abandon(self, episode):
        self.episodes[episode].abandon()

    def flush(self):
        return self.node.flush(TIMEOUT_S)

    def forget(self, timeout_s=TIMEOUT_S, player=None):
        return self.node.forget(timeout_s, player=player)

    def remember(self, name, values, player=None):
        return self.node.model(name).for_player(player).remember_batch(**values)

    def recall(self, name, value, player=None):
        column = self.node.model(name).for_player(player).recall().get(value)
        return f"[{' '.join(f'{number:g}' for number in ([] if column is None else column.ravel().tolist()))}]"

    def code(self):
        return self.node.erasure_code()

    def status(self):
        status = self.node.status()
        return json.dumps(status["capture"] | {"sidecar_pid": status["sidecar"]["pid"]})

    def value(self, name, default):
        return str(self.node.value(name, default))

    def model(self, name, version):
        model = self.node.model(name)
        while (running := model.version) != version:
            assert model.wait(TIMEOUT_S, newer_than=running)


def play(game):
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        step = json.loads(line)
        do = step.pop("do")
        try:
            answer = getattr(game, do)(**step)
            result = "ok" if answer is not False else "dropped" if do in ("record", "batch") else "no"
        except UsageError as error:
            result, answer = "refused", str(error)
        print(result, answer if isinstance(answer, str) else "", sep="\t", flush=True)
    if game.node is not None:
        game.node.close(0)


if __name__ == "__main__":
    play(Game(*sys.argv[1:]))
