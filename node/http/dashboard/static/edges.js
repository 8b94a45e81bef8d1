// Every edge's health and disk. Of many, a grid shows all at a glance and a table lists the worst off.

import { bars, bytes, card, count, el, note, plural, table } from "./dom.js";

const LISTED_MAX = 8;
const NEARLY_FULL = 0.9;
const room = ({ used_bytes, quota_bytes, free_bytes }) => Math.min(quota_bytes ?? Infinity, used_bytes + free_bytes);
const fill = (use) => use.used_bytes / room(use);
const diskText = (use) => `${bytes(use.used_bytes)} of ${bytes(room(use))}`;

/** The higher its `worry`, the sooner it is listed. */
function health(summary) {
  if (!summary) return { worry: 6, tone: "bad", text: "no answer" };
  if (summary.damaged) return { worry: 5, tone: "bad", text: `${count(summary.damaged)} damaged` };
  if (summary.full) return { worry: 4, tone: "bad", text: "full" };
  if (summary.short) return { worry: 4 - 1 / (1 + summary.short), tone: "warn", text: `${count(summary.short)} lack a copy` };
  if (fill(summary) >= NEARLY_FULL) return { worry: 2, tone: "warn", text: "nearly full" };
  if (summary.unsettled) return { worry: 1, tone: "warn", text: `${count(summary.unsettled)} to be moved` };
  return { worry: fill(summary), tone: "good", text: "all in place" };
}

export function edgeGrid({ status, edges }) {
  const linked = status.peer.members.filter(({ role }) => role === "edge").map(({ name, connected }) => ({ name, tone: connected ? "good" : "muted", text: connected ? "connected" : "not connected" }));
  const states = edges.length ? edges.map(({ name, summary }) => ({ name, ...health(summary) })) : linked;
  const tiles = states.map(({ name, tone, text }) => el("span", { class: tone, title: `${name}: ${text}` }));
  const total = (tone, mark, text) => el("span", { class: tone }, `${mark} ${count(states.filter((each) => each.tone === tone).length)} ${text}`);
  return card(
    plural(states.length, "edge"),
    el("div", { class: "tiles", role: "img", "aria-label": "Each edge's health" }, tiles),
    el("p", { class: "toolbar" }, total("good", "■", "well"), total("warn", "●", "to watch"), total("bad", "▲", "in trouble")),
  );
}

export function storage({ status, edges, copies_target, free_bytes }) {
  const isMany = edges.length > LISTED_MAX;
  const ordered = isMany ? edges.toSorted((a, b) => health(b.summary).worry - health(a.summary).worry) : edges;
  const row = ({ name, summary }) => {
    const { tone, text } = health(summary);
    return [el("span", { class: name.length > 16 ? "sentence" : "line" }, name), summary && count(summary.shards), el("span", { class: tone }, text), summary && el("span", { class: "line" }, diskText(summary))];
  };
  const listed = (some) => table(["edge", "shards", `copies (target ${copies_target})`, "disk"], some.map(row));
  const here = { used_bytes: status.vault?.used_bytes ?? status.device?.spool_bytes ?? 0, quota_bytes: status.vault?.quota_bytes, free_bytes };
  return card(
    "Copy health and disk",
    edges.length > 0 && listed(ordered.slice(0, LISTED_MAX)),
    isMany && el("details", { class: "short" }, el("summary", {}, `The other ${count(edges.length - LISTED_MAX)} edges are no worse off`), listed(ordered.slice(LISTED_MAX))),
    !copies_target && note("The network has no edge yet."),
    bars([{ label: "disk here", share: fill(here), text: diskText(here), tone: status.vault?.full ? "bad" : "accent" }]),
  );
}
