"""The browser package, in Chromium."""

import contextlib
import json
from typing import ClassVar

from tests.clients.browser.site import Site

_STEP = """async step => {
    const episodes = (window.episodes ??= {}), episode = episodes[step.episode];
    const answer = (yes, no) => [yes ? "ok" : no, ""];
    const samples = () => {
        const columns = Object.entries(step.values);
        return columns[0][1].map((_, row) => Object.fromEntries(columns.map(([name, column]) => [name, column[row]])));
    };
    const steps = {
        close: () => node.close({timeoutS: 60}),
        consent() { node.consent = step.given; },
        begin() { episodes[step.episode] = node.episode(step.stream, {player: step.player, bot: step.bot}); },
        record: () => answer(episode.record(step.values), "dropped"),
        batch: () => answer(episode.recordBatch(samples()), "dropped"),
        remember: async () => answer(await node.model(step.name, {player: step.player}).remember(samples()), "dropped"),
        async recall() {
            const columns = await node.model(step.name, {player: step.player}).recall();
            return ["ok", `[${(columns[step.value] ?? []).flat().join(" ")}]`];
        },
        outcome: () => episode.outcome(step.values),
        bot() { episode.bot = step.bot; },
        end: () => episode.end({truncated: step.truncated, final: step.final}),
        abandon: () => episode.abandon(),
        flush: async () => answer(await node.flush({timeoutS: 120}), "no"),
        async forget() {
            const whom = step.player ? {player: step.player} : {};
            return answer(await node.forget({...whom, timeoutS: step.timeout_s ?? 120}), "no");
        },
        code: () => ["ok", node.erasureCode()],
        status: async () => ["ok", JSON.stringify((await node.status()).capture)],
        value: () => ["ok", String(node.value(step.name, step.default))],
        async model() {
            const model = node.model(step.name, {fallback: () => ({})});
            while (model.version !== step.version) await model.wait({newerThan: model.version});
            await model.run({pair: [1, 2]});
            return answer(model.version === step.version, "no");
        },
    };
    try {
        return (await steps[step.do]()) ?? ["ok", ""];
    } catch (error) {
        if (error instanceof peerloom.UsageError) return ["refused", error.message];
        throw error;
    }
}"""


class Driver:
    features: ClassVar = {"players", "code", "models"}

    def __init__(self, network_file, home, build):
        self._stack = contextlib.ExitStack()
        self._site = self._stack.enter_context(Site(home, network_file))
        self._build, self._page = build, None

    def do(self, step):
        if step["do"] == "open":
            self._page = self._site.open(consent=step["consent"], build=self._build, models=True)
            return "ok", ""
        return tuple(self._page.evaluate(f"text => ({_STEP})(JSON.parse(text))", json.dumps(step)))

    def kill(self):
        assert self._page.evaluate("node.saved()")  # IndexedDB has no write that ends before `record` returns.
        self._site.kill()

    def stop(self):
        self._stack.close()
