// The episode viewer: a scrubber, the sample under it with its frames, and a plot of each numeric field.

import { chart } from "./charts.js";
import { outcomeText } from "./data.js";
import { card, cards, count, el, hash, note, plural, table } from "./dom.js";
import { link } from "./route.js";
import { fetched, loaded, redraw, withErasures } from "./store.js";

const STEP_MS = 100;
const TONES = ["accent", "second", "good", "warn", "bad", "muted"];
let view = {}; // The episode's key, the sample under the scrubber, and the last one that was drawn.
let timer = null;

function pause() {
  clearInterval(timer);
  timer = null;
}

function advance() {
  if (!document.getElementById("scrubber") || view.at + 1 >= view.samples) pause();
  else if (view.isLoaded) view.at += 1;
  redraw();
}

function sampleCards(sample) {
  const frames = Object.entries(sample.frames).map(([name, src]) => card(name, el("img", { class: "frame", src, alt: `${name} at offset ${sample.offset}` })));
  const models = Object.entries(sample.versions).map(([model, version]) => [` ${model} ran `, hash(version), "."]);
  const rows = Object.entries(sample.values).map(([name, text]) => [name, el("span", { class: "sentence" }, text)]);
  const origin = note([`Played by ${sample.bot ? "a bot" : "a person"}${sample.build && `, in build ${sample.build}`}.`, models]);
  return cards(frames, card(`Sample at offset ${count(sample.offset)}`, el("div", { class: "short" }, table(["field", "value"], rows)), origin));
}

function plot({ name, type, is_list, lines }, places) {
  const series = lines.map((values, line) => ({ tone: TONES[line % TONES.length], points: values.map((value, place) => [places[place], value]) }));
  return card([is_list ? `length of ${name}` : name, el("span", { class: "type" }, ` ${type}`)], chart(series, { name: `Plot of ${name}`, formatX: count, cursor: view.at }));
}

function viewer({ id, version }, fresh, episode) {
  const { stream, samples, window: size, places } = episode;
  const title = el("div", { class: "toolbar" }, el("h2", {}, "Episode ", hash(id), " of ", link("data", { stream, version }, stream)), el("span", {}, [plural(samples, "sample"), episode.end ?? "open", outcomeText(episode.outcome)].filter(Boolean).join(", ")));
  if (!samples) return title;
  if (!view.window?.isLoading) view.start = view.at - (view.at % size); // One at a time, however fast it is dragged.
  const windowAt = (start) => fetched("/data/samples", { id, version, start }, { ...fresh, stamp: samples, everyMs: 2000 });
  const { value: rows, error } = (view.window = windowAt(view.start));
  if (timer && view.start + size < samples) windowAt(view.start + size);
  const sample = rows?.[view.at - view.start];
  Object.assign(view, { samples, isLoaded: Boolean(sample), last: sample ?? view.last });
  return [
    title,
    el(
      "div",
      { class: "toolbar player" },
      el("button", { type: "button", id: "play" }, timer ? "Pause" : "Play"),
      el("input", { type: "range", id: "scrubber", "aria-label": "Sample", min: 0, max: samples - 1, value: view.at }),
      el("span", {}, `${count(view.at + 1)} of ${count(samples)}`),
    ),
    el("div", { class: sample ? "" : "waiting" }, loaded({ value: view.last, error }, sampleCards)),
    el("div", { class: "cards small" }, episode.plots.map((each) => plot(each, places))),
    places.length < samples && note(`The plots show ${count(places.length)} samples, spread over the episode.`),
    episode.unplotted > 0 && note(`${plural(episode.unplotted, "more field")} are not plotted.`),
  ];
}

export function episodePage(params) {
  const { id, version } = params;
  return withErasures((fresh) => {
    const key = `${id} ${version}`;
    if (view.key !== key || view.scope !== fresh.scope) view = { key, scope: fresh.scope, at: view.key === key ? view.at : 0 };
    return loaded(fetched("/data/episode", { id, version }, fresh), (episode) => {
      view.at = Math.max(0, Math.min(view.at, episode.samples - 1));
      return viewer(params, fresh, episode);
    });
  });
}

addEventListener("input", ({ target }) => {
  if (target.id !== "scrubber") return;
  view.at = target.valueAsNumber;
  redraw();
});

addEventListener("click", ({ target }) => {
  if (target.id !== "play") return;
  if (timer) pause();
  else {
    if (view.at + 1 >= view.samples) view.at = 0;
    timer = setInterval(advance, STEP_MS);
  }
  redraw();
});
