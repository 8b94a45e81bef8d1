// The network's cards: the map of a few peers, and the flow of shards.

import { chart } from "./charts.js";
import { brief, bytes, card, el, plural } from "./dom.js";

const RATE_SAMPLES = 3; // Shards come in bursts, so a rate is taken over several samples.

export function peerMap({ status, edges }) {
  const summaries = new Map(edges.map(({ name, summary }) => [name, summary]));
  const me = { name: status.name ?? "this game", connected: true, me: true };
  const members = [me, ...status.peer.members];
  const places = new Map(
    members.map(({ name }, index) => {
      const angle = (2 * Math.PI * index) / members.length;
      return [name, [190 + 115 * Math.sin(angle), 125 - 84 * Math.cos(angle)]];
    }),
  );
  const heard = [[me.name, status.peer.members.filter(({ connected }) => connected).map(({ name }) => name)]];
  for (const [name, summary] of summaries) if (summary) heard.push([name, summary.linked ?? []]);
  const pairs = heard.flatMap(([name, linked]) => linked.map((other) => [name, other]));
  const links = new Map(pairs.filter((pair) => pair.every((name) => places.has(name))).map((pair) => [JSON.stringify(pair.sort()), pair]));
  const lines = [...links.values()].map((pair) => {
    const [[x1, y1], [x2, y2]] = pair.map((name) => places.get(name));
    return el("line", { class: "link", x1, y1, x2, y2 });
  });
  const dots = members.map(({ name, connected, down_for_s, me }) => {
    const [x, y] = places.get(name);
    const summary = summaries.get(name);
    const state = summary ? plural(summary.followers, "game") : me ? "here" : connected ? "connected" : down_for_s ? "down" : "not connected";
    const tone = me ? "accent" : connected || summary ? "good" : down_for_s ? "bad" : "muted";
    const label = (text, line, kind) => el("text", { x, y: y + (y < 124 ? -27 : 24) + 13 * line, "text-anchor": "middle", class: kind }, text);
    const labels = [label(name.length > 20 ? `${name.slice(0, 19)}…` : name, 0, "name"), label(state, 1, false)];
    return el("g", { class: tone }, el("title", {}, `${name}: ${state}`), el("circle", { cx: x, cy: y, r: 9 }), labels);
  });
  return card("Peers", el("svg", { viewBox: "0 0 380 252", role: "img", "aria-label": "Map of peers" }, lines, dots));
}

export function flow({ history }) {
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
