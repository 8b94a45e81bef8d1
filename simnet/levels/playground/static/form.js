// The request: a prompt, the generator's inputs and a seed.

import { el } from "/static/dom.js";
import { $, say } from "./messages.js";
import { generate } from "./results.js";
import { nounOf, onChange, state } from "./state.js";

const GALLERY_SIZE = 8;
const PHRASES_SHOWN_MAX = 16; // A longer list starts folded, as any does on a phone.
const EDIT = {
  level: { label: "Edit this level", unmarked: "An edit fills the cells that you mark. With none marked, it only adds pieces.", marked: "cells" },
  character: { label: "Change this character", unmarked: "A change follows the prompt and draws the ticked slots anew. The rest stays.", marked: "slots" },
};

const sliders = () => [...$("traits").querySelectorAll("input")];
let built = {}; // The generator that the form was made for.

export function wish() {
  const inputs = Object.fromEntries(sliders().map((each) => [each.name, each.valueAsNumber]));
  return { model: state.generator.name, prompt: $("prompt").value, inputs, seed: $("seed").value ? $("seed").valueAsNumber : null };
}

function setSliders(inputs) {
  for (const slider of sliders()) {
    slider.value = inputs[slider.name] ?? slider.value;
    slider.oninput();
  }
}

/** Show what a saved result was asked for. */
export function fill({ prompt = "", inputs = {} }) {
  $("prompt").value = prompt;
  setSliders(inputs);
}

function slider({ name, low, high, default: value, is_whole: isWhole }) {
  const input = el("input", { type: "range", name, min: low, max: high, step: isWhole ? 1 : (high - low) / 100, value });
  const output = el("output", { "aria-hidden": "true" });
  input.oninput = () => (output.value = Number(input.valueAsNumber.toPrecision(6)));
  return el("label", {}, el("span", {}, name), input, output);
}

function chip(phrase) {
  const button = el("button", { type: "button" }, phrase);
  button.onclick = () => ($("prompt").value = [$("prompt").value.trim(), phrase].filter(Boolean).join(", "));
  return button;
}

function build(generator) {
  const isSame = built.name === generator.name;
  const inputs = isSame ? wish().inputs : {};
  if (!isSame) $("known").open = generator.phrases.flat().length <= PHRASES_SHOWN_MAX && matchMedia("(min-width: 800px)").matches;
  $("phrases").replaceChildren(...generator.phrases.map((group) => el("p", { class: "row" }, group.map(chip))));
  $("traits").replaceChildren(...generator.traits.map(slider));
  setSliders(inputs);
  built = generator;
}

// The second click of a double click would otherwise act on a result that nobody has seen.
$("wish").addEventListener("click", (event) => event.detail > 1 && event.target.type === "submit" && event.preventDefault());
$("wish").onsubmit = async (event) => {
  event.preventDefault();
  const isGallery = event.submitter === $("several");
  const isEdit = event.submitter === $("edit") || (isGallery && state.result?.work.marks.length > 0);
  const edited = isEdit ? state.result : null;
  if (!(await generate(wish(), { edited, count: isGallery ? GALLERY_SIZE : 1 }))) return;
  if (!isGallery && JSON.stringify(edited?.content) === JSON.stringify(state.result.content)) say("The edit came out the same as before.");
  $(isGallery ? "gallery" : $("board").hidden ? "character" : "board").scrollIntoView({ block: "nearest" });
};

onChange(({ generator, result }) => {
  if (!generator?.version) return;
  if (built.name !== generator.name || built.version !== generator.version) build(generator);
  const noun = nounOf(generator);
  const marked = result?.work.marks.length ?? 0;
  $("prompt").placeholder = `Describe a ${noun}`;
  $("new").textContent = `New ${noun}`;
  $("edit").textContent = EDIT[noun].label;
  $("several").textContent = `Gallery of ${GALLERY_SIZE}${marked ? " edits" : ""}`;
  $("edit-hint").textContent = marked ? `Marked ${EDIT[noun].marked}: ${marked}. Enter fills them anew.` : EDIT[noun].unmarked;
  $("new").classList.toggle("default", !marked);
  $("edit").classList.toggle("default", marked > 0);
});
