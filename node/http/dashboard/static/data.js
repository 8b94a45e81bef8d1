// The page of recorded data: streams and their growth, episodes, what was left out, and dataset versions.

import { chart } from "./charts.js";
import { brief, card, cards, count, el, hash, note, plural, table, time, wideCard } from "./dom.js";
import { fields, moment } from "./fields.js";
import { changed, choice, link, pager, tab } from "./route.js";
import { fetched, loaded, withErasures } from "./store.js";

const REASONS = {
  duplicate: "The dataset has them already.",
  replayed: "Their episode copies another.",
  non_finite: "A value is NaN or infinite.",
  out_of_range: "A value is outside its field's min, max or classes.",
  invalid_text: "A text is not UTF-8.",
  unfit_ending: "An outcome or final value is unfit. The episode stays.",
  does_not_open: "They are malformed, or no data key opens them.",
  breaks_schema: "The schema lacks their stream or fields.",
  mostly_unfit: "Too many of their samples are unfit.",
};

export function datasetChoice(log, version = "") {
  const names = new Set([version, ...log.filter(({ kind }) => kind === "version").map(({ name }) => name)].filter(Boolean));
  return choice("Dataset", "version", [["", "current"], ...[...names].map((name) => [name, name])], version);
}

export const outcomeText = (outcome) => Object.entries(outcome).map(([name, value]) => `${name} ${value}`).join(", ");

function streamList(streams, chosen) {
  const row = ({ name, samples, shards }) => [tab(changed({ stream: name, page: "" }), name === chosen, name), count(samples), count(shards)];
  return card("Streams", el("div", { class: "short" }, table(["stream", "samples", "shards"], streams.map(row))));
}

function growth({ name, growth: arrived }, version) {
  const points = arrived.length ? [[arrived[0][0], 0], ...arrived] : [];
  if (points.length && !version) points.push([Math.max(arrived.at(-1)[0], 10 * Math.ceil(Date.now() / 10_000)), arrived.at(-1)[1]]);
  return card(`Samples of ${name} over time`, chart([{ label: "samples", tone: "good", points }], { fromZero: true, format: (samples) => (samples < 1e6 ? count(Math.round(samples)) : brief(samples)), formatX: moment }), note("By when they reached the studio."));
}

function quarantine({ dropped_samples, quarantined_shards, latest_quarantined }) {
  const rows = [[dropped_samples, "sample"], [quarantined_shards, "shard"]].flatMap(([counts, unit]) =>
    Object.entries(counts).map(([reason, number]) => [el("span", { class: "line" }, plural(number, unit)), [el("code", {}, reason), " ", REASONS[reason]]]),
  );
  const shards = latest_quarantined.map(({ cid, detail }) => el("p", {}, el("code", {}, cid), `: ${detail}`));
  return card(
    "Quarantined or dropped, in all streams",
    rows.length ? table(["left out", "why"], rows) : note("Nothing has been left out."),
    shards.length > 0 && el("details", {}, el("summary", {}, "The latest quarantined shards"), shards),
  );
}

function episodes(stream, { version, page = 0 }, fresh) {
  const row = ({ id, samples, end, outcome }) => [link("episode", { id, version }, hash(id)), count(samples), end ?? "open", el("span", { class: "sentence" }, outcomeText(outcome))];
  const draw = (found) => [found.episodes.length ? table(["episode", "samples", "ending", "outcome"], found.episodes.map(row)) : note("There are none yet."), pager(Number(page), found.has_more)];
  return card(`Newest episodes of ${stream}`, loaded(fetched("/data/episodes", { stream, version, page }, fresh), draw));
}

function versions(log) {
  const row = (entry) => {
    const models = entry.models.map(({ model, version }) => [` ${model} `, hash(version)]);
    if (entry.kind !== "version") return [el("span", { class: "warn" }, entry.kind), time(entry.at), `−${count(entry.samples)}`, models.length > 0 && ["Had trained on them:", models]];
    const samples = Object.values(entry.counts).reduce((sum, counts) => sum + counts.samples, 0);
    return [el("a", { href: changed({ version: entry.name, page: "" }) }, entry.name), time(entry.at), count(samples), el("span", { class: "sentence" }, entry.message, entry.kept && " (kept)", models.length > 0 && [". Trained:", models])];
  };
  return card("Dataset versions", log.length ? el("div", { class: "short" }, table(["version", "made", "samples then", ""], log.map(row))) : note("There are none yet. Training makes them, and so does a commit."));
}

export function dataPage(params) {
  const { version } = params;
  const draw = (fresh, data) => {
    const stream = data.streams.find(({ name }) => name === params.stream) ?? data.streams.find(({ samples }) => samples) ?? data.streams[0];
    if (!stream) return wideCard("Streams", note("The project file declares no stream."));
    return [
      el("div", { class: "toolbar" }, el("h2", {}, "Data"), datasetChoice(data.log, version)),
      cards(streamList(data.streams, stream.name), growth(stream, version), quarantine(data)),
      cards(episodes(stream.name, params, fresh), versions(data.log)),
      el("div", {}, fields(stream.name, version, fresh)),
    ];
  };
  return withErasures((fresh) => loaded(fetched("/data", { version }, { scope: fresh.scope, everyMs: 4000, group: "data" }), (data) => draw(fresh, data)));
}
