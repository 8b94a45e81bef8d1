// The buttons that change which version players run. Each asks first, naming what goes and what comes.

import { call } from "./api.js";
import { banner, el } from "./dom.js";
import { outdate, redraw } from "./store.js";

const RESULT_SHOWN_MS = 20_000;
const VERBS = { promote: "Promote", promote_all: "Promote", rollback: "Roll back", pin: "Pin", unpin: "Free" };
const HOLDS = {
  pinned: "Nothing else can be released until the model is freed.",
  "rolled back": "The trainer's candidates wait until the model is freed.",
  released: "The trainer replaces it only with a version that wins a rollout, or once the model is freed.",
};
const short = (version) => version.slice(0, 8);
const essence = ({ release, live, hold }) => JSON.stringify([release, live, hold]);
let [isBusy, result] = [false, null];

/** With an `obstacle`, the reason why it cannot be used, it is grey. It keeps the focus, as a disabled one would not. */
export function orderButton(label, { model, kind, version = "", obstacle }) {
  const data = { "data-model": model, "data-kind": kind, "data-version": version, "data-key": `${label} ${version}` };
  return el("button", { type: "button", ...data, "aria-disabled": Boolean(obstacle || isBusy), title: obstacle ? obstacle.replaceAll("`", "") : false }, label);
}

export function promotionObstacle({ hold, experiment }) {
  return (hold === "pinned" && "The model is pinned: free it first.") || (experiment && "An experiment is running: stop it first.");
}

function question(model, kind, { before, after }) {
  const share = (state, version) => state.live[version] ?? 0;
  const versions = [...new Set([...Object.keys(before.live), ...Object.keys(after.live)])];
  const moves = (sign) =>
    versions.filter((version) => sign * (share(after, version) - share(before, version)) > 0).map((version) => `${short(version)}, from ${share(before, version)}% to ${share(after, version)}% of players`);
  const fallback = (from, to) => (from.stable && !to.stable ? ["the game's own fallback"] : []);
  const lines = [...[...moves(-1), ...fallback(after, before)].map((each) => `Goes: ${each}.`), ...[...moves(1), ...fallback(before, after)].map((each) => `Comes: ${each}.`)];
  if (!lines.length) lines.push(after.stable ? `${short(after.stable)} stays, for ${share(after, after.stable)}% of players.` : "No version is live.");
  if (before.experiment && !after.experiment) lines.push("The running experiment ends.");
  if (before.scheduled && !after.scheduled) lines.push(`${short(before.scheduled.version)} is no longer scheduled.`);
  if (after.hold || kind === "unpin") lines.push(HOLDS[after.hold] ?? "The trainer's next candidate may replace it.");
  return `${VERBS[kind]} ${model}?\n\n${lines.join("\n")}`;
}

function outcome(kind, { model, live, hold }) {
  const shares = Object.entries(live).map(([version, percent]) => `${short(version)} on ${percent}%`).join(" and ") || "the game's own fallback";
  return `Done: ${model} runs ${shares}${hold === "pinned" ? ", pinned" : kind === "unpin" ? ", and is free to change" : ""}.`;
}

/** Tell the model's state as it is drawn. The result of an order goes once the model has moved on from it. */
export function noteState(state) {
  if (!result?.after || !state) return;
  const now = essence(state);
  if (now === result.after) result.before = null;
  else if (now !== result.before) result = null;
}

export function orderResult() {
  if (result && (performance.now() > result.until || location.hash !== result.page)) result = null;
  return result && banner(`result ${result.tone}`, result.text);
}

addEventListener("click", async ({ target }) => {
  const { model, kind, version } = target.dataset;
  if (!kind || isBusy || target.getAttribute("aria-disabled") === "true") return;
  const order = { model, kind, version: version || null };
  const shown = (tone, text) => ({ tone, text, page: location.hash, until: performance.now() + RESULT_SHOWN_MS });
  [isBusy, result] = [true, null];
  redraw();
  try {
    const preview = await call("/orders/preview", order);
    if (confirm(question(model, kind, preview))) {
      const entry = await call("/orders", { ...order, release: preview.before.release });
      result = { ...shown("good", outcome(kind, entry)), before: essence(preview.before), after: essence(entry) };
    }
  } catch (error) {
    result = shown("bad", error.message);
  }
  isBusy = false;
  outdate("/model");
});
