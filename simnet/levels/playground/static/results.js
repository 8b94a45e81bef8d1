// Asks the daemon for results, and puts one in view. Of two requests that overlap, only the later is shown.

import { call } from "/static/api.js";
import { record } from "./history.js";
import { $, attempt } from "./messages.js";
import { replay } from "./play.js";
import { changed, isLevel, remember, saved, state, workOn } from "./state.js";

const HOLE = "?";

let requests = 0;

/** `fetchResults` gives one result or a gallery. Resolves to whether they were shown. */
async function load(label, fetchResults, { isNew = true, marks = null } = {}) {
  const number = ++requests;
  let isShown = false;
  $("result").ariaBusy = true;
  await attempt(label, async () => {
    const results = await fetchResults();
    for (const each of results) {
      each.work = { ...workOn(each), ...(marks && { marks: [...marks] }) };
      remember(each.id, each.work);
    }
    const [result] = results;
    if (result.can_play) result.game = await replay(result, result.work.moves);
    if (number !== requests) return;
    if (results.length > 1) remember("gallery", (state.gallery = results));
    state.generator = state.generators.find(({ name }) => name === result.model);
    state.result = result;
    record(result, isNew);
    changed();
    isShown = true;
  });
  if (number === requests) $("result").ariaBusy = false;
  return isShown;
}

/** Ignore the answers to requests that are still running. */
export function abandon() {
  requests++;
  $("result").ariaBusy = false;
}

/** The result with a hole in each marked place. */
function withHoles(result) {
  const marks = new Set(result.work.marks);
  if (!isLevel(result)) return Object.fromEntries(Object.entries(result.content).map(([slot, value]) => [slot, marks.has(slot) ? HOLE : value]));
  return result.content.map((row, y) => [...row].map((tile, x, tiles) => (marks.has(y * tiles.length + x) ? HOLE : tile)).join(""));
}

/** An edit keeps the marks, so that asking again changes the same places and no others. */
export function generate(wish, { edited = null, count = 1 } = {}) {
  const request = { ...wish, count, keep: edited && withHoles(edited) };
  return load("Generating…", () => call("/playground/generate", request), { marks: [...(edited?.work.marks ?? [])] });
}

export const open = (link, options) => load("Opening…", async () => [await call("/playground/open", link)], options);

export const choose = (result) => open(saved(result));
