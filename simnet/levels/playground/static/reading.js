// How the prompt was read, and what the judge says of the result.

import { el, hash, show } from "/static/dom.js";
import { $ } from "./messages.js";
import { isLevel, onChange } from "./state.js";

const NO_REASON = "the judge gives no reason. It can return one after its phrases";

export const refusal = (result) => (isLevel(result) ? "Unplayable" : "Refused");

const line = (label, words, tone = "", separator = ", ") => words.length > 0 && el("p", { class: tone }, `${label}: ${words.join(separator)}`);

onChange(({ result, generator }) => {
  $("reading").hidden = $("verdict").hidden = !result;
  if (!result) return;
  const { understood, unknown_words: unknown, problems = [], seed, version } = result.document;
  show($("reading"), line("Asked for", understood, "", isLevel(result) ? ", " : "; "), line("Not understood", unknown, "warn"), problems.map((problem) => el("p", { class: "warn" }, problem)));
  const { playable, phrases, numbers, reason } = result.verdict;
  const amounts = Object.entries(numbers).map(([name, value]) => `${name} ${Number(value.toPrecision(4))}`);
  show(
    $("verdict"),
    !playable && el("p", { class: "bad" }, `${refusal(result)}: ${reason || NO_REASON}.`),
    line("The judge sees", [...phrases, ...amounts]),
    version && el("p", { class: "muted" }, `Seed ${seed}, version `, hash(version), version !== generator.version && [". New results come from ", hash(generator.version), "."]),
  );
});
