// One model's page: what players run, whether it is improving, and its versions.

import { bars, brief, card, cards, count, el, hash, note, prose, signed, table, time } from "./dom.js";
import { noteState, orderButton, promotionObstacle } from "./orders.js";
import { adoption } from "./overview.js";
import { href, link, tab } from "./route.js";
import { segments } from "./segments.js";
import { fetched, loaded, withErasures } from "./store.js";
import { buffers, drift, training } from "./training.js";
import { comparison, scoreChart, versionList } from "./versions.js";

function rollout(model, { state, task, no_rollback }) {
  if (!state) return card("Rollout", note("Nothing has been released yet."));
  const { trial, scheduled, hold, stable, experiment } = state;
  const shares = Object.entries(state.live).map(([version, percent]) => {
    const role = version === stable ? "stable" : experiment ? "in the experiment" : "on trial";
    return { label: [hash(version), ` ${role}`], share: percent / 100, text: `${percent}%`, tone: version === stable ? "good" : "second" };
  });
  const verdict = ({ metric, candidate, control, low, high, episodes }) =>
    `${metric}: ${brief(candidate)} against ${brief(control)}; the difference lies from ${signed(low)} to ${signed(high)} (${count(episodes)} episodes).`;
  const button = (label, kind, obstacle, version) => orderButton(label, { model, kind, version, obstacle });
  const noPromotion = promotionObstacle(state) || (!trial && "No version is on trial: promote one from the list of versions.");
  return card(
    `Rollout, release ${state.release}`,
    stable ? bars(shares) : el("p", { class: "warn" }, "No version is live, so the game's own fallback answers."),
    trial && el("p", {}, state.comparison ? verdict(state.comparison) : "Too few outcomes to compare yet."),
    scheduled && el("p", {}, hash(scheduled.version), " takes over at ", time(scheduled.at), "."),
    experiment ? el("p", {}, "New versions wait while ", link("experiments", {}, "an experiment"), " runs.") : hold && (task || hold === "pinned") && el("p", { class: hold === "released" ? "muted" : "warn" }, prose(`Held: ${state.hold_reason}.`)),
    state.last_candidate && note(prose(`Last candidate: ${state.last_candidate}.`)),
    state.playtest.map(({ version, summary, repeat }) => el("p", { class: "bad" }, "In the playtest of ", hash(version), prose(`, ${summary}. \`${repeat}\` repeats it.`))),
    el(
      "p",
      { class: "toolbar" },
      button("Promote", "promote", noPromotion),
      button("Promote to all", "promote_all", noPromotion),
      button("Roll back", "rollback", no_rollback),
      button("Use fallback", "rollback", !stable && "No version is live.", "fallback"),
      button("Free", "unpin", !hold && "Nothing holds this model."),
    ),
    el("h3", {}, "Games that run it now"),
    adoption(state.adoption, "No connected game has loaded this model."),
  );
}

function log(entries) {
  const row = (entry) => [entry.release, time(entry.time), entry.action, entry.version && hash(entry.version)];
  return card("Latest changes", table(["release", "time", "action", "version"], entries.map(row)));
}

function details(name, params, model) {
  const { state, stream, task } = model;
  noteState(state);
  return [
    cards(rollout(name, model), state && scoreChart(model, params.measure), training(model.training)),
    el("div", {}, task === "segments" && state?.stable && withErasures((fresh) => segments(name, state.stable, fresh))),
    state && [versionList(name, model, Number(params.page ?? 0)), comparison(model)],
    cards(buffers(model.training), task && stream && withErasures((fresh) => drift(name, fresh)), state && log(model.log)),
  ];
}

export function modelPage(params) {
  return loaded(fetched("/models", {}, { everyMs: 5000 }), (models) => {
    const name = params.name ?? models[0]?.name;
    if (!name) return note("The project file declares no model, and none has been published.");
    const { page, a, b } = params;
    const tabs = el("nav", { "aria-label": "Models" }, models.map((each) => tab(href("model", { name: each.name }), each.name === name, each.name)));
    const answer = fetched("/model", { name, page, a, b }, { group: name });
    return [el("div", { class: "toolbar" }, el("h2", {}, `Model ${name}`), tabs), loaded(answer, (model) => details(name, params, model))];
  });
}
