// A `segments` model: what sets each segment apart, and their sizes over time.

import { bars, brief, card, cards, count, el, note, table } from "./dom.js";
import { fetched, loaded } from "./store.js";

const percent = (share) => `${Math.round(100 * share)}%`;

function segment({ id, share, traits }) {
  const row = ({ name, value, others }) => [name, ...[value, others].map((each) => (name.startsWith("share of") ? percent(each) : brief(each)))];
  return card(
    `Segment ${id}`,
    bars([{ label: "episodes", share, text: percent(share) }]),
    traits.length ? table(["what sets it apart", "here", "others"], traits.map(row)) : note("It is near the average in every input."),
  );
}

/** The report reads the whole stream, so it is made again only for a new stable version, or after an erasure. */
export function segments(name, stable, { scope }) {
  const draw = ({ segments: found, periods }) => {
    const rows = periods.map(({ until, episodes, shares }) => [el("time", {}, until), count(episodes), ...found.map(({ id }) => percent(shares[id]))]);
    return cards(found.map(segment), card("Sizes by week", table(["until", "episodes", ...found.map(({ id }) => id)], rows)));
  };
  return [el("h2", {}, "Segments"), loaded(fetched("/model/segments", { name }, { scope, stamp: stable, everyMs: 10_000 }), draw)];
}
