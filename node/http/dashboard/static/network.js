// The network's half of the page: headline figures, the peer map, shard flow, copy health and disk.

import { bars, brief, bytes, card, chart, count, el, note, table } from "./dom.js";

const RATE_SAMPLES = 3; // Shards come in bursts, so a rate is taken over several samples.
const EDGES_LISTED_MAX = 8;
const sum = (values) => values.reduce((total, value) => total + value, 0);

export function figures({ status, edges }) {
  const others = status.peer.members.filter(({ role }) => role === "edge");
  const summaries = edges.map(({ summary }) => summary).filter(Boolean);
  const rows = [
    ["edges answering", edges.length ? `${summaries.length} of ${edges.length}` : `${others.filter(({ connected }) => connected).length} of ${others.length}`],
    status.role !== "micro" && ["games connected", count(sum(summaries.map(({ followers }) => followers)))],
    status.vault && ["shards here", count(status.vault.shards)],
    status.datasets && ["samples", count(status.datasets.samples ?? 0)],
    status.datasets && ["dataset version", status.datasets.version ?? "none"],
    status.device && ["shards to send", count(status.device.outbox_shards)],
    status.vault && ["disk used", bytes(status.vault.used_bytes)],
  ];
  return rows.filter(Boolean).map(([label, value]) => el("div", { class: "card" }, el("span", { class: "muted" }, label), el("b", {}, value)));
}

function peerMap({ status, edges }) {
  const summaries = new Map(edges.map(({ name, summary }) => [name, summary]));
  const me = { name: status.name ?? "this game", connected: true, me: true };
  const members = [me, ...status.peer.members];
  const crowded = members.length > 14;
  const places = new Map(
    members.map(({ name }, index) => {
      const angle = (2 * Math.PI * index) / members.length;
      return [name, [190 + 115 * Math.sin(angle), 125 - 84 * Math.cos(angle)]];
    }),
  );
  const heard = [[me.name, status.peer.members.filter(({ connected }) => connected).map(({ name }) => name)]];
  for (const [name, summary] of summaries) if (summary) heard.push([name, summary.linked]);
  // In a crowd the links would fill the map, so it shows those that are missing between edges that answer.
  const answering = [...summaries.keys()].filter((name) => summaries.get(name));
  const pairs = heard.flatMap(([name, linked]) => {
    const known = new Set([name, ...linked]);
    return (crowded ? answering.filter((other) => !known.has(other)) : linked).map((other) => [name, other]);
  });
  const links = new Map(pairs.filter((pair) => pair.every((name) => places.has(name))).map((pair) => [JSON.stringify(pair.sort()), pair]));
  const lines = [...links.values()].map((pair) => {
    const [[x1, y1], [x2, y2]] = pair.map((name) => places.get(name));
    return el("line", { class: crowded ? "gap" : "link", x1, y1, x2, y2 });
  });
  const dots = members.map(({ name, connected, down_for_s, me }) => {
    const [x, y] = places.get(name);
    const summary = summaries.get(name);
    const state = summary ? `${count(summary.followers)} game${summary.followers === 1 ? "" : "s"}` : me ? "here" : connected ? "connected" : down_for_s ? "down" : "not connected";
    const tone = me ? "accent" : connected ? "good" : down_for_s ? "bad" : "muted";
    const label = (text, line, kind) => el("text", { x, y: y + (y < 124 ? -27 : 24) + 13 * line, "text-anchor": "middle", class: kind }, text);
    const labels = [label(name.length > 20 ? `${name.slice(0, 19)}…` : name, 0, "name"), label(state, 1, false)];
    return el("g", { class: tone }, el("title", {}, `${name}: ${state}`), el("circle", { cx: x, cy: y, r: crowded ? 5 : 9 }), (!crowded || tone !== "good") && labels);
  });
  return card("Peers", el("svg", { viewBox: "0 0 380 252", role: "img", "aria-label": "Map of peers" }, lines, dots), crowded && edges.length > 0 && note(lines.length ? "Each line is a link that is missing." : "The edges that answer are all linked."));
}

function flow({ history }) {
  const rate = (key) =>
    history.slice(1).map((sample, index) => {
      const before = history[Math.max(0, index + 1 - RATE_SAMPLES)];
      return [sample.at - history.at(-1).at, Math.max(0, sample[key] - before[key]) / (sample.at - before.at)];
    });
  const options = { fromZero: true, formatX: (seconds) => (seconds ? `${Math.round(-seconds)} s ago` : "now") };
  const traffic = [
    { label: "received", tone: "accent", points: rate("received") },
    { label: "sent", tone: "second", points: rate("sent") },
  ];
  return card(
    "Shard flow",
    chart([{ label: "new shards", tone: "good", points: rate("shards") }], { ...options, format: (value) => `${brief(value)}/s` }),
    history.length > 2 && chart(traffic, { ...options, format: (value) => `${bytes(value)}/s` }),
  );
}

function copyHealth(summary) {
  if (!summary) return el("span", { class: "bad" }, "no answer");
  if (summary.damaged) return el("span", { class: "bad" }, `${count(summary.damaged)} damaged`);
  if (summary.full) return el("span", { class: "bad" }, "full");
  if (summary.short) return el("span", { class: "bad" }, `${count(summary.short)} short, fewest ${summary.copies_fewest}`);
  if (summary.unsettled) return el("span", { class: "warn" }, `${count(summary.unsettled)} to be moved`);
  return el("span", { class: "good" }, "all in place");
}

const room = ({ used_bytes, quota_bytes, free_bytes }) => Math.min(quota_bytes ?? Infinity, used_bytes + free_bytes);

/** Of many edges, those in trouble and then the fullest. */
function worst(edges) {
  if (edges.length <= EDGES_LISTED_MAX) return edges;
  const worry = ({ summary }) => (summary ? 2 * Boolean(summary.damaged || summary.full || summary.short) + Boolean(summary.unsettled) + summary.used_bytes / room(summary) : 5);
  return edges.toSorted((a, b) => worry(b) - worry(a)).slice(0, EDGES_LISTED_MAX);
}

function storage({ status, edges: all, copies_target, free_bytes }) {
  const edges = worst(all);
  const disk = (label, use) => ({ label, share: use.used_bytes / room(use), text: `${bytes(use.used_bytes)} of ${bytes(room(use))}`, tone: use.full ? "bad" : "accent" });
  const disks = edges.filter(({ summary }) => summary).map(({ name, summary }) => disk(name, summary));
  if (status.role !== "edge") disks.push(disk("here", { used_bytes: status.vault?.used_bytes ?? status.device.spool_bytes, free_bytes }));
  const rows = edges.map(({ name, summary }) => [name, summary ? count(summary.shards) : "", copyHealth(summary)]);
  return card(
    "Copy health and disk",
    rows.length > 0 && [table(["edge", "shards", `copies (target ${copies_target})`], rows)],
    !copies_target && note("The network has no edge yet."),
    bars(disks),
    all.length > edges.length && note(`The other ${count(all.length - edges.length)} edges are no worse off.`),
  );
}

export const networkCards = (overview) => [peerMap(overview), flow(overview), storage(overview)];
