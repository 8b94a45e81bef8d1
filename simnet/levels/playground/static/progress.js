// What the page shows in place of a generator that has no release yet.

import { bars, count, el, note, show } from "/static/dom.js";
import { $ } from "./messages.js";
import { nounOf, onChange } from "./state.js";

function stage({ state, steps, candidate_at: due, import_command: command }) {
  if (state === "no data") return el("p", {}, "It has no examples to learn from. Import some: ", el("code", {}, command));
  if (state === "starting" || state === "filling") return el("p", {}, "The trainer is starting, and reading the examples.");
  return due > 0 && bars([{ label: "Training", share: steps / due, text: `step ${count(steps)} of ${count(due)}` }]);
}

onChange(({ generator }) => {
  const progress = generator?.progress;
  $("progress").hidden = !progress;
  $("workspace").hidden = !generator?.version;
  if (!progress) return;
  show(
    $("progress"),
    el("h3", {}, `Waiting for the first release of ${generator.name}`),
    stage(progress),
    progress.problem && el("p", { class: "bad" }, progress.problem),
    progress.last_candidate && el("p", {}, `Last candidate: ${progress.last_candidate}.`),
    note(`A ${nounOf(generator)} will appear here as soon as a version is released.`),
  );
});
