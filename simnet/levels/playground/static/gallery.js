// Several results for one prompt. Choosing one puts it in view, to be edited, played and rated.

import { el, show } from "/static/dom.js";
import { $ } from "./messages.js";
import { ratingOf } from "./rating.js";
import { refusal } from "./reading.js";
import { choose } from "./results.js";
import { pictureOf } from "./sharing.js";
import { isLevel, onChange, state } from "./state.js";

function item(result, place) {
  const { playable, phrases } = result.verdict;
  const rating = ratingOf(result);
  const face = result.picture ? el("img", { src: pictureOf(result), alt: phrases.join(", ") }) : Object.values(result.content).filter(Boolean).join(", ");
  const caption = [playable ? `No. ${place + 1}` : refusal(result), rating !== undefined && `${rating} ★`].filter(Boolean).join(", ");
  const current = `${result.id === state.result?.id}`;
  return el("li", {}, el("button", { value: place, "aria-current": current }, face, el("span", { class: playable ? "muted" : "bad" }, caption)));
}

$("gallery").onclick = async ({ target }) => {
  const button = target.closest("button");
  if (button && (await choose(state.gallery[button.value]))) $("result").scrollIntoView({ block: "nearest" });
};

onChange(({ gallery, generator }) => {
  const [first] = gallery;
  $("gallery").hidden = !first || first.model !== generator?.name;
  if ($("gallery").hidden) return;
  $("gallery").classList.toggle("levels", isLevel(first));
  $("gallery").classList.toggle("wide", isLevel(first) && first.content[0].length > 2 * first.content.length);
  const { prompt } = first.document;
  show($("gallery"), el("h3", {}, prompt ? `Gallery for “${prompt}”` : "Gallery"), el("ul", {}, gallery.map(item)));
});
