// The stars. A rating is about the result that was in view when it was clicked.

import { call } from "/static/api.js";
import { el, show } from "/static/dom.js";
import { $, say } from "./messages.js";
import { inTurn, onWin } from "./play.js";
import { changed, onChange, remember, saved, state } from "./state.js";

const UNRATABLE = "To rate results, give the generator a feedback field of whole numbers with a min and a max.";

const starsOf = (result) => state.generators.find(({ name }) => name === result.model)?.stars;
export const ratingOf = (result) => result.outcome[starsOf(result)?.field];

async function rate(result, value) {
  const outcome = { ...result.work.played, [starsOf(result).field]: value };
  const { status, prompt } = await call("/playground/rate", { ...saved(result), outcome });
  for (const each of [result, state.result, ...state.gallery]) if (each?.id === result.id) each.outcome = outcome;
  remember("gallery", state.gallery);
  changed();
  const done = { stored: `Rated ${value}.`, corrected: `The stored rating is now ${value}.`, unchanged: `Already rated ${value}. Nothing new was stored.` };
  const shortened = prompt !== result.document.prompt && `The prompt is too long for the stream, so what was understood of it is stored: “${prompt}”.`;
  say([done[status], result.id !== state.result?.id && "It is for the result that you saw before this one.", shortened].filter(Boolean).join(" "));
}

$("stars").onclick = ({ target, detail }) => {
  if (target.matches("button") && detail < 2) inTurn("Storing the rating…", (result) => rate(result, Number(target.value)));
};

// A level that was rated first and won later is stored as finished.
onWin((won) => inTurn("", () => ratingOf(won) !== undefined && !won.outcome.finished && rate(won, ratingOf(won))));

onChange(({ result }) => {
  const stars = result && starsOf(result);
  const rating = stars && ratingOf(result);
  const values = stars ? Array.from({ length: stars.max - stars.min + 1 }, (_, step) => stars.min + step) : [];
  const label = !stars ? result && UNRATABLE : rating === undefined ? "Rate it:" : `Rated ${rating}:`;
  show($("stars"), el("span", {}, label), values.map((value) => el("button", { value, "aria-pressed": `${value === rating}` }, `${value} ★`)));
});
