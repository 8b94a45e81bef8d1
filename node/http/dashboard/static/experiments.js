// Running and stopped experiments, and the plain values that are set.

import { brief, count, el, note, prose, signed, table, time, wideCard } from "./dom.js";
import { link } from "./route.js";
import { fetched, loaded, withErasures } from "./store.js";

const TONES = { winner: "good", guardrail: "bad", sample_ratio: "bad" };

function against({ direction }, { low, high }) {
  if (low === null) return "";
  const tone = low <= 0 && high >= 0 ? "muted" : low > 0 === (direction === "higher") ? "good" : "bad";
  return el("span", { class: `line ${tone}` }, `${signed(low)} to ${signed(high)}`);
}

function experiment(report) {
  const { name, metric, guardrails, stopped } = report;
  const metrics = [metric, ...guardrails];
  const headings = metrics.flatMap((each) => [`${each.name} (${each === metric ? "" : "guardrail, "}${each.direction} is better)`, "against A"]);
  const row = ({ arm, label, percent, players, episodes }) => [
    el("span", { class: "sentence" }, label),
    `${brief(percent)}%`,
    count(players),
    count(episodes),
    ...metrics.flatMap((each) => [brief(each.arms[arm].mean, 4), against(each, each.arms[arm])]),
  ];
  return wideCard(
    [report.kind === "model" ? link("model", { name }, name) : name, stopped ? ": stopped" : ": running"],
    el("p", { class: TONES[report.conclusion] ?? "" }, el("strong", {}, report.summary)),
    table(["arm", "share", "players", "episodes", ...headings], report.arms.map(row)),
    note([`The intervals hold with ${brief(100 * (1 - report.alpha), 6)}% confidence, however often you look. It started at `, time(report.started), "."]),
    note(stopped ? ["It stopped at ", time(stopped.time), ` ${stopped.action === "experiment" ? stopped.reason : `with the model's ${stopped.action}.`}`] : ["To end it: ", prose(report.stop_command)]),
  );
}

export function experimentsPage() {
  return withErasures(({ scope }) =>
    loaded(fetched("/experiments", {}, { scope, everyMs: 2500 }), ({ experiments: running, values }) => {
      const stopped = fetched("/experiments", { stopped: true }, { scope, stamp: running.map(({ id }) => id).join() });
      const rows = Object.entries(values).map(([name, value]) => [name, el("span", { class: "sentence" }, JSON.stringify(value))]);
      return [
        el("h2", {}, "Experiments"),
        running.length ? running.map(experiment) : note(prose("No experiment is running. `peerloom experiment start --help` says how to start one.")),
        rows.length > 0 && wideCard("Values that are set", table(["name", "value"], rows)),
        loaded(stopped, ({ experiments }) => experiments.map(experiment)),
      ];
    }),
  );
}
