// Shows a character: its sprite, and its slots, each of which can be marked to be drawn anew.

import { el } from "/static/dom.js";
import { $ } from "./messages.js";
import { pictureOf } from "./sharing.js";
import { changed, isLevel, onChange, state } from "./state.js";

const boxes = () => [...$("character").querySelectorAll("input")];
let drawn;

function draw(result) {
  const row = ([slot, value]) =>
    el("tr", {}, el("th", {}, el("label", {}, el("input", { type: "checkbox", name: slot }), slot)), value === "" ? el("td", { class: "muted" }, "none") : el("td", {}, `${value}`));
  const sprite = result.picture ? [el("img", { src: pictureOf(result), alt: "The character's sprite" })] : [];
  $("character").replaceChildren(...sprite, el("table", {}, Object.entries(result.content).map(row)));
}

$("character").onchange = () => {
  state.result.work.marks = boxes().filter((box) => box.checked).map((box) => box.name);
  changed();
};

onChange(({ result }) => {
  $("character").hidden = !result || isLevel(result);
  if ($("character").hidden) return;
  if (drawn !== result) draw((drawn = result));
  for (const box of boxes()) box.checked = result.work.marks.includes(box.name);
});
