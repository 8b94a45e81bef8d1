// The daemon's latest answers. A page asks for them as it is drawn, and is drawn again whenever one arrives.
// An answer that a drawing did not ask for is dropped, so samples stay in the browser only while they are shown.

import { call } from "./api.js";
import { el, note, prose } from "./dom.js";
import { queryOf } from "./route.js";

export const REFRESH_MS = 1500;
const PATIENT_MS = 300_000; // Reading may wait for a backlog of shards. The overview never does.
let [held, asked] = [new Map(), new Map()];

export const redraw = () => dispatchEvent(new Event("redraw"));

/**
 * {value, error}, of which neither is set until the first answer comes. It is fetched again after `everyMs`, and
 * with a `stamp` only if that has changed. Under other parameters, the last answer of its `group` stands in
 * meanwhile, so that the page keeps its place. Under another `scope`, nothing does.
 */
export function fetched(path, params = {}, { everyMs = REFRESH_MS / 2, stamp, scope = "", group } = {}) {
  const url = path + queryOf(params);
  const key = `${scope} ${group === undefined ? url : `${path}?${group}`}`;
  const last = asked.get(key) ?? held.get(key);
  const entry = last?.url === url ? last : { url, at: -Infinity, value: last?.value };
  asked.set(key, entry);
  const isStale = stamp === undefined || stamp !== entry.stamp || entry.error;
  if (isStale && !entry.isLoading && performance.now() - entry.at >= everyMs) {
    Object.assign(entry, { isLoading: true, stamp });
    call(url, null, path === "/overview" ? undefined : PATIENT_MS)
      .then((value) => ({ value, error: null }), (error) => ({ error: error.message }))
      .then((answer) => {
        Object.assign(entry, answer, { isLoading: false, at: entry.isOutdated ? -Infinity : performance.now(), isOutdated: false });
        redraw();
      });
  }
  return entry;
}

/** Fetch this path again now, even if an answer is on its way. */
export function outdate(path) {
  for (const [key, entry] of held) if (key.includes(` ${path}?`)) Object.assign(entry, { at: -Infinity, isOutdated: entry.isLoading });
  redraw();
}

export function dropUnasked() {
  [held, asked] = [asked, new Map()];
}

/** What `draw` makes of an answer, or why there is none. */
export function loaded({ value, error }, draw) {
  if (error) return el("p", { class: "bad" }, prose(error));
  return value === undefined ? note("Loading…") : draw(value);
}

/** For pages that show recorded data: `draw` gets options for `fetched`, under which nothing outlasts an erasure. */
export function withErasures(draw) {
  return loaded(fetched("/data/changes"), ({ seq, last_removal: scope }) => draw({ scope, stamp: seq, everyMs: 5000 }));
}
