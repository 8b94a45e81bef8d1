// The first page of every node: headline figures, models and the network.

import { bars, bytes, card, cards, count, el, hash, note, own, plural, table, time, wideCard } from "./dom.js";
import { edgeGrid, storage } from "./edges.js";
import { flow, peerMap } from "./network.js";
import { link } from "./route.js";
import { fetched, loaded } from "./store.js";
import { trainingState } from "./training.js";
import { scoreText } from "./versions.js";

const MAPPED_MEMBERS_MAX = 12;

function figures({ status, edges }) {
  const { datasets, vault, device, releases } = status;
  const others = status.peer.members.filter(({ role }) => role === "edge");
  const summaries = edges.map(({ summary }) => summary).filter(Boolean);
  const games = count(summaries.reduce((total, { followers }) => total + followers, 0));
  const rows = [
    ["edges answering", edges.length ? `${summaries.length} of ${edges.length}` : `${others.filter(({ connected }) => connected).length} of ${others.length}`],
    status.role === "trainer" && ["games connected", games],
    status.role === "edge" && ["games on this edge", count(releases.followers), `${games} on all edges`],
    vault && ["shards here", count(vault.shards), `${bytes(vault.used_bytes)} on disk`],
    datasets && ["samples now", count(datasets.samples ?? 0)],
    datasets && ["newest dataset version", datasets.version ?? "none", datasets.version && `made with ${plural(datasets.version_samples, "sample")}`],
    device && ["shards to send", count(device.outbox_shards)],
  ];
  const figure = ([label, value, detail]) => el("div", { class: "card" }, el("span", { class: "muted" }, label), el("b", {}, value), el("span", { class: "muted" }, detail));
  return el("div", { class: "figures" }, rows.filter(Boolean).map(figure));
}

function rolloutText(state) {
  if (!state) return "nothing released";
  if (state.experiment) return link("experiments", {}, "in an experiment");
  if (state.trial) return [hash(state.trial.version), ` on trial at ${state.trial.percent}%`];
  return state.hold ? el("span", { class: state.hold === "released" ? "" : "warn" }, `${state.hold} by hand`) : "automatic";
}

function studioModels({ status }) {
  const row = ({ name, versions, stable, parent }) => [
    link("model", { name }, name),
    stable ? hash(stable.version) : "none",
    stable && time(stable.time),
    stable && scoreText(stable, parent),
    count(versions),
    rolloutText(own(status.models, name)),
    trainingState(own(status.training, name)),
  ];
  const headings = ["model", "stable", "made", "score, and change from its parent", "versions", "rollout", "training"];
  return wideCard("Models", loaded(fetched("/models"), (models) => (models.length ? table(headings, models.map(row)) : note("The project file declares no model."))));
}

/** `counts` has the games that run each version. `nobody` is what to say if there are none. */
export function adoption(counts, nobody) {
  const entries = Object.entries(counts ?? {});
  const total = entries.reduce((sum, [, games]) => sum + games, 0);
  return total ? bars(entries.map(([version, games]) => ({ label: hash(version), share: games / total, text: `${count(games)} of ${plural(total, "game")}` }))) : note(nobody);
}

function edgeModels({ status: { releases } }) {
  const nobody = releases?.followers ? "No game on this edge has loaded this model." : "No game is connected to this edge.";
  const modelCard = ([name, { release, stable }]) =>
    card(`Model ${name}, release ${release}`, el("p", {}, stable ? [hash(stable), " is stable."] : "No version is live."), adoption(own(releases.adoption, name), nobody));
  return cards(Object.entries(releases?.models ?? {}).map(modelCard));
}

export function overviewPage(params, overview) {
  const { status } = overview;
  const network = cards((status.peer.members.length > MAPPED_MEMBERS_MAX ? edgeGrid : peerMap)(overview), flow(overview), storage(overview));
  return [figures(overview), network, (status.role === "trainer" ? studioModels : edgeModels)(overview)];
}
