// Each field's distribution.

import { histogram } from "./charts.js";
import { bars, brief, card, count, el, note } from "./dom.js";
import { fetched, loaded } from "./store.js";

export const moment = (seconds) => new Date(1000 * seconds).toLocaleString("sv").slice(0, 16);
const FORMATS = { bool: (value) => String(Boolean(value)), timestamp: moment };

function distribution(field) {
  const { name, dtype, values, commonest, bins, mean, std } = field;
  const title = [name, el("span", { class: "type" }, ` ${field.type}`)];
  if (!values) return card(title, note("No value has been recorded."));
  if (commonest) {
    const rows = commonest.map(([text, times]) => ({ label: text || "(empty)", share: times / values, text: `${brief((100 * times) / values)}%` }));
    return card(title, bars(rows), note(`${count(field.distinct)} different among ${count(values)}.`));
  }
  const summary = dtype === "bool" ? `${brief(100 * mean)}% true` : `${brief(field.min, 4)} to ${brief(field.max, 4)}, mean ${brief(mean, 4)}, standard deviation ${brief(std)}`;
  return card(title, histogram(name, bins, FORMATS[dtype]), dtype !== "timestamp" && note(summary));
}

export function fields(stream, version, fresh) {
  const grid = (some) => el("div", { class: "cards small" }, some.map(distribution));
  return loaded(fetched("/data/fields", { stream, version }, { ...fresh, everyMs: 15_000 }), ({ samples, samples_read, fields: found, outcome }) => [
    el("h2", {}, `Fields of ${stream}`),
    samples_read < samples && note(`From ${count(samples_read)} of ${count(samples)} samples, in shards spread over the stream. A query gives exact figures.`),
    grid(found),
    outcome.length > 0 && [el("h2", {}, "Outcomes"), grid(outcome)],
  ]);
}
