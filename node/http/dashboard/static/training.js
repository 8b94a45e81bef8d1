// How a model's training goes: its curves, its buffers, and how its inputs drift.

import { chart } from "./charts.js";
import { bars, brief, card, count, el, note, plural, prose, words } from "./dom.js";
import { fetched, loaded } from "./store.js";

const BARS_MAX = 12;
const SHIFT_LARGE = 0.5; // Standard deviations.
const STATES = { passes: "training on stored samples", idle: "up to date", filling: "filling its buffers", "no data": "waiting for samples" };
const PHASES = {
  filling: "Training waits until these are full, or until that would take too long.",
  full: "New samples arrive as fast as training draws them.",
  short: "Training draws new samples faster than they arrive, so these stay low. Nothing is lost: every sample stays in the dataset.",
};

export function trainingState(report) {
  if (!report) return "not trained here";
  return report.error ? el("span", { class: "bad" }, "failed") : (STATES[report.state] ?? report.state);
}

function reinforcement(figures) {
  const rows = [
    ["return", figures.return, "mean of the latest episodes"],
    ["lag", figures.lag_versions, "versions that players' samples are behind"],
    ["from the clone", figures.clone_kl, "nats of KL divergence"],
    ["rating", figures.rating, "Elo over the first version"],
  ];
  return [
    rows.filter(([, value]) => value !== undefined).map(([name, value, unit]) => el("p", {}, `${name} `, el("strong", {}, brief(value)), ` (${unit})`)),
    figures.refused_samples > 0 && el("p", { class: "warn" }, `${count(figures.refused_samples)} samples were left out for absurd rewards.`),
    figures.actors_problem && el("p", { class: "bad" }, figures.actors_problem),
  ];
}

export function training(report) {
  if (!report) return card("Training", note("The trainer does not train this model."));
  if (report.error) return card("Training", el("p", { class: "bad" }, prose(report.error)));
  const scores = Object.entries(report.scores ?? {});
  const curve = (key, label, tone) =>
    chart([{ label, tone, points: report.curve.map((point) => [point.steps, point[key]]) }], { formatX: (steps) => `step ${count(steps)}`, settled: true });
  const measure = `${report.reinforcement ? "" : "held-out "}${words(scores[0]?.[0] ?? "score")}`;
  return card(
    "Training",
    el("p", {}, `It is ${trainingState(report)}`, report.steps > 0 && `, after ${plural(report.steps, "step")} with ${plural(report.samples, "sample")}`, "."),
    report.state === "waiting" && note(`It starts ${report.start}.`),
    report.erasure && el("p", { class: "warn" }, prose(`Warning: ${report.erasure}.`)),
    report.curve?.length > 1 && [curve("score", measure, "good"), !report.reinforcement && curve("loss", "training loss", "accent")],
    report.reinforcement ? reinforcement(report.reinforcement) : scores.length > 0 && note(`Best so far: ${scores.map(([name, value]) => `${words(name)} ${brief(value)}`).join(", ")}.`),
  );
}

export function buffers(report) {
  if (!report?.buffers?.levels) return null;
  const { levels, capacity, phase } = report.buffers;
  const emptiest = Object.entries(levels).sort(([, a], [, b]) => a - b).slice(0, BARS_MAX).sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
  return card(
    "New samples waiting to be trained on",
    bars(emptiest.map(([label, level]) => ({ label, share: level / capacity, text: count(level) }))),
    note(`${PHASES[phase]} Each buffer holds ${count(capacity)}.${Object.keys(levels).length > BARS_MAX ? " These are the emptiest." : ""}`),
  );
}

export function drift(name, fresh) {
  const draw = (measured) => {
    if (!measured) return note("Too few shards to compare yet.");
    const rows = measured.inputs.toSorted((a, b) => b.shift - a.shift).slice(0, BARS_MAX);
    return [
      bars(rows.map(({ name, shift }) => ({ label: name, share: shift, text: `${brief(shift, 2)} σ`, tone: shift > SHIFT_LARGE ? "warn" : "accent" }))),
      note(`How far the means of the newest ${count(measured.recent_samples)} samples lie from earlier ones. The fallback answered in ${Math.round(100 * measured.fallback_share)}% of them.`),
    ];
  };
  return card("Drift", loaded(fetched("/model/drift", { name }, fresh), draw));
}
