// Starts the page, and follows the daemon's generators and the browser's history.

import { call } from "/static/api.js";
import { el, show } from "/static/dom.js";
import "./character.js";
import { fill, wish } from "./form.js";
import "./gallery.js";
import { resumed, savedIn } from "./history.js";
import "./keys.js";
import { $, attempt } from "./messages.js";
import "./progress.js";
import { abandon, generate, open } from "./results.js";
import { changed, onChange, recall, saved, state } from "./state.js";

const POLL_MS = 2000;

let waiting = null; // A saved result that is to be shown once its generator has a release.
let needsResult = false;

const named = (name) => state.generators.find((each) => each.name === name);

/** Show the waiting result or, failing that, a new one. */
function begin() {
  if (!needsResult || !state.generator?.version) return;
  const link = waiting;
  [needsResult, waiting] = [false, null];
  if (!link) return generate(wish());
  fill(link);
  return open(link, { isNew: false });
}

function select(generator) {
  if (generator !== state.generator) {
    abandon();
    Object.assign(state, { generator, result: null });
    $("prompt").value = "";
  }
  needsResult = true;
  changed();
  return begin();
}

async function poll() {
  try {
    state.generators = await call("/playground/generators");
    if (!state.generators.length) throw new Error('This project has no model with task = "levels" or "characters".');
    $("connection").replaceChildren();
    state.generator = named(state.generator?.name) ?? named(waiting?.model) ?? state.generators.find((each) => each.version) ?? state.generators[0];
    if (state.result && !state.generator.version) [waiting, state.result, needsResult] = [saved(state.result), null, true]; // It was withdrawn.
    show($("model"), state.generators.map(({ name }) => el("option", {}, name)));
    $("model").hidden = state.generators.length < 2;
    changed();
    begin();
  } catch (error) {
    $("connection").textContent = error.message;
  }
  setTimeout(poll, POLL_MS);
}

$("model").onchange = () => {
  waiting = null;
  select(named($("model").value));
};
addEventListener("popstate", () =>
  attempt("", () => {
    waiting = savedIn(location.href);
    return waiting && select(named(waiting.model) ?? state.generator);
  }),
);
onChange(({ generator }) => ($("model").value = generator?.name));

state.gallery = recall("gallery") ?? [];
await attempt("", () => ([waiting, needsResult] = [resumed(), true]));
poll();
