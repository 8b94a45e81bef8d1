"""Plays a case of the conformance suite through a client's driver. See clients/conformance/README.md."""

import itertools
import json
import os
import signal
from pathlib import Path

from click.testing import CliRunner

from peerloom.node.cli import cli
from tests.support.processes import wait_for

SUITE = Path(__file__).resolve().parents[2] / "clients" / "conformance"
CASES = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(SUITE.glob("cases/*.json"))}

_ONCE = ("_end", "_outcome", "_final")  # On an episode's last row.
_WEIGHTS = itertools.count(1)


class Runner:
    def __init__(self, network, driver, build):
        self.network, self.driver, self.build = network, driver, build
        self.versions = {}  # By label.
        self.values = {}  # As last read, by name.
        self.code = None
        self.patient = False

    def play(self, steps):
        """Returns the text of the last step."""
        text = None
        for step in steps:
            own = getattr(self, f"do_{step['do']}", None)
            text = own(**{key: value for key, value in step.items() if key != "do"}) if own else self.ask(**step)
        return text

    def ask(self, expect="ok", names="", **step):
        result, text = self.driver.do(step)
        assert result in (expect, "no" if expect in ("withheld", "pending", "not_found") else None), (step, text)
        assert names in text, (step, text)
        return text

    def status(self):
        return json.loads(self.ask(do="status"))

    def command(self, *arguments):
        result = CliRunner().invoke(cli, [*map(str, arguments), "--home", str(self.network.studio.path)])
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    def exported(self, stream):
        """This build's episodes, each as its rows."""
        output = self.network.network_file.with_name("export.jsonl")
        self.command("data", "export", stream, "--output", output)
        rows = [row for row in map(json.loads, output.read_text("utf-8").splitlines()) if row["_build"] == self.build]
        return [list(episode) for _, episode in itertools.groupby(rows, lambda row: row["_episode"])]

    def comparable(self, stream, expected):
        """The export, as a case states it."""
        labels, pseudonyms, episodes = {hash_: label for label, hash_ in self.versions.items()}, {"": ""}, []
        for rows in self.exported(stream):
            assert [row["_offset"] for row in rows] == list(range(len(rows)))
            for row in rows:
                row["_versions"] = {name.split("-")[0]: labels[hash_] for name, hash_ in row["_versions"].items()}
                row["_fallback"] = [name.split("-")[0] for name in row.get("_fallback", ())] or None
                if "who" in row:
                    row["who"] = pseudonyms.setdefault(row["who"], f"#{len(pseudonyms)}")
            columns = {key for episode in expected for key in episode} | {next(k for k in rows[0] if k[0] != "_")}
            episode = {key: [row.get(key) for row in rows] for key in columns.difference(_ONCE)}
            episodes.append(episode | {key: rows[-1].get(key) or None for key in _ONCE})
        return episodes

    def do_export(self, stream, episodes):
        def differences():
            found, wanted = self.comparable(stream, episodes), []
            for episode in (dict.fromkeys(_ONCE) | episode for episode in episodes):
                match = next((each for each in found if all(each[key] == episode[key] for key in episode)), None)
                found.remove(match) if match else wanted.append(episode)
            return {"missing": wanted, "unexpected": found} if wanted or found else None

        if self.patient:
            wait_for(lambda: not differences(), what="an earlier run's erasure")
        self.patient = False
        wrong = differences()
        assert not wrong, wrong

    def do_status(self, samples, dropped):
        status = self.status()
        assert (status["samples"], {why: n for why, n in status["dropped"].items() if n}) == (samples, dropped), status

    def do_kill(self):
        self.driver.kill()

    def do_kill_sidecar(self):
        os.kill(wait_for(lambda: self.status()["sidecar_pid"]), signal.SIGKILL)

    def do_offline(self):
        self.network.stop(*self.network.edges)

    def do_online(self):
        self.network.start(*(edge for edge in self.network.edges if edge.path.name not in self.network.processes))

    def do_forgotten(self):
        self.patient = True

    def do_code(self):
        self.code = self.ask(do="code")

    def do_erase_by_code(self):
        self.command("forget", "--code", self.code)

    def do_publish(self, name, version, **ports):
        self.versions[version] = self.network.publish(self.model_name(name), [1, next(_WEIGHTS)], **ports)

    def do_model(self, name, version):
        return self.ask(do="model", name=self.model_name(name), version=self.versions.get(version))

    def do_experiment(self, name, values=(), versions=()):
        arms = [f"--value={json.dumps(value)}" for value in values]
        arms += [f"--version={self.versions[label]}" for label in versions]
        self.command("experiment", "start", self.model_name(name), *arms, "--metric", "score")

    def do_set(self, name, value):
        self.command("experiment", "set", self.model_name(name), json.dumps(value))

    def do_value(self, name, default, **expected):
        def read():
            text = self.ask(do="value", name=self.model_name(name), default=default)
            return text if isinstance(default, str) else float(text)

        if "becomes" in expected:
            wait_for(lambda: read() == expected["becomes"], what="the value")
        else:
            self.values[name] = read()
            assert self.values[name] in expected["among"]

    def do_counted(self, name, episodes, score):
        report = json.loads(self.command("experiment", "status", self.model_name(name), "--json"))
        [arm] = [arm for arm in report["arms"] if arm["episodes"]]
        assert (arm["episodes"], report["metric"]["arms"][arm["arm"]]["mean"]) == (episodes, score)
        assert arm.get("value") == self.values.get(name)

    def model_name(self, name):
        """Each case has models of its own, so that it starts with no release."""
        return f"{name}-{self.build}"
