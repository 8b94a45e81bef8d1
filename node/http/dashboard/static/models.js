// The studio's half of the page, for each model: rollout, training, buffers, adoption, drift and the log.

import { bars, brief, bytes, card, chart, count, el, hash, note, table } from "./dom.js";

const BARS_MAX = 12;
const SHIFT_LARGE = 0.5; // Standard deviations.

function rollout(name, model, isTrained) {
  if (!model) return card("Rollout", note("Nothing has been released yet."));
  const { trial, comparison, scheduled, hold, hold_reason: held, release } = model;
  const shares = Object.entries(model.live).map(([version, percent]) => {
    const stable = version === model.stable;
    return { label: [hash(version), stable ? " stable" : " on trial"], share: percent / 100, text: `${percent}%`, tone: stable ? "good" : "second" };
  });
  const button = (order, label, enabled) =>
    el("button", { type: "button", "data-order": order, "data-model": name, "data-release": release, disabled: !enabled }, label);
  const verdict = ({ metric, candidate, control, low, high, episodes }) =>
    `${metric}: ${brief(candidate)} against ${brief(control)}; the difference lies from ${brief(low)} to ${brief(high)} (${count(episodes)} episodes).`;
  return card(
    `Rollout, release ${release}`,
    bars(shares),
    trial && el("p", {}, comparison ? verdict(comparison) : "Too few outcomes to compare yet."),
    scheduled && el("p", {}, hash(scheduled.version), ` takes over at ${scheduled.at}.`),
    hold && (isTrained || hold === "pinned") && el("p", { class: hold === "released" ? "" : "warn" }, `Held: ${held}.`),
    model.last_candidate && note(`Last candidate: ${model.last_candidate}.`),
    model.problems.map((problem) => el("p", { class: "bad" }, problem)),
    el("p", {}, button("promote", "Promote", Boolean(trial)), button("rollback", "Roll back", Boolean(model.stable))),
  );
}

function reinforcement({ state, reinforcement: figures }, curve) {
  const rows = [
    ["return", figures.return, "mean of the latest episodes"],
    ["lag", figures.lag_versions, "versions that players' samples are behind"],
    ["from the clone", figures.clone_kl, "nats of KL divergence"],
    ["rating", figures.rating, "Elo over the first version"],
  ];
  return card(
    `Reinforcement: ${state}`,
    curve,
    rows.filter(([, value]) => value !== undefined).map(([name, value, unit]) => el("p", {}, `${name} `, el("strong", {}, brief(value)), ` (${unit})`)),
    figures.refused_samples > 0 && el("p", { class: "warn" }, `${count(figures.refused_samples)} samples were left out for absurd rewards.`),
    figures.actors_problem && el("p", { class: "bad" }, figures.actors_problem),
  );
}

function training(report) {
  if (!report) return card("Training", note("The trainer does not train this model."));
  if (report.error) return card("Training", el("p", { class: "bad" }, report.error));
  const curve = (key, label, tone) =>
    chart([{ label, tone, points: (report.curve ?? []).map((point) => [point.steps, point[key]]) }], { formatX: (steps) => `step ${count(steps)}` });
  const scores = Object.entries(report.scores ?? {}).map(([name, value]) => `${name.replaceAll("_", " ")} ${brief(value)}`);
  if (report.reinforcement) return reinforcement(report, curve("score", "return", "good"));
  return card(
    `Training: ${report.state}`,
    curve("loss", "loss", "accent"),
    report.curve?.length > 1 && curve("score", "held-out score", "good"),
    scores.length > 0 && note(scores.join(", ")),
  );
}

function buffers(report) {
  if (!report?.buffers?.levels) return null;
  const { levels, capacity, phase } = report.buffers;
  const emptiest = Object.entries(levels).sort(([, a], [, b]) => a - b).slice(0, BARS_MAX).sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
  return card(
    `Buffer fill: ${phase}`,
    bars(emptiest.map(([label, level]) => ({ label, share: level / capacity, text: count(level) }))),
    note(`Each holds ${count(capacity)}.${Object.keys(levels).length > BARS_MAX ? " These are the emptiest." : ""}`),
  );
}

function adoption(counts) {
  const entries = Object.entries(counts ?? {});
  const total = entries.reduce((sum, [, games]) => sum + games, 0);
  const rows = entries.map(([version, games]) => ({ label: hash(version), share: games / total, text: `${count(games)} of ${count(total)}` }));
  return card("Version adoption", total ? bars(rows) : note("No connected game runs this model."));
}

function drift(measured) {
  if (!measured) return card("Drift", note("Too few shards to compare yet."));
  const rows = measured.inputs.toSorted((a, b) => b.shift - a.shift).slice(0, BARS_MAX);
  return card(
    "Drift",
    bars(rows.map(({ name, shift }) => ({ label: name, share: shift, text: `${shift.toFixed(2)} σ`, tone: shift > SHIFT_LARGE ? "warn" : "accent" }))),
    note(`How far the means of the newest ${count(measured.recent_samples)} samples lie from earlier ones. The fallback answered in ${Math.round(100 * measured.fallback_share)}% of them.`),
  );
}

function log(entries) {
  const rows = entries.map(({ release, action, version, added }) =>
    [release, action, version && hash(version), added && `${bytes(added.payload_bytes)} ${added.payload}`]);
  return rows.length > 0 && card("Latest releases", table(["release", "action", "version", "sent as"], rows));
}

const section = (name, ...cards) => el("div", {}, el("h2", {}, `Model ${name}`), el("div", { class: "cards" }, cards));

export function studioModels(status, models) {
  const own = (table, name) => (Object.hasOwn(table, name) ? table[name] : null);
  return models.map(({ name, drift: measured, log: entries }) => {
    const [model, report] = [own(status.models, name), own(status.training, name)];
    return section(name, rollout(name, model, Boolean(report)), training(report), buffers(report), adoption(model?.adoption), drift(measured), log(entries));
  });
}

export function edgeModels({ releases }) {
  return Object.entries(releases?.models ?? {}).map(([name, { release, stable }]) =>
    section(name, card(`Release ${release}`, el("p", {}, stable ? [hash(stable), " is stable."] : "No version is live.")), adoption(releases.adoption[name])),
  );
}
