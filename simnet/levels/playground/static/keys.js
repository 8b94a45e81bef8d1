// The keyboard. Arrow keys reach the level from anywhere but a field that needs them, and letters only from the level.

import { cursorKey, setMarking, usesCursor } from "./board.js";
import { redo, undo } from "./history.js";
import { $ } from "./messages.js";
import { move } from "./play.js";
import { state } from "./state.js";

const ON_BOARD = { w: "ArrowUp", s: "ArrowDown", a: "ArrowLeft", d: "ArrowRight", " ": " " };

// After Enter, the next key decides: an arrow goes to the level, and anything else goes on with the prompt.
let hasJustAsked = false;

function levelKey({ key, target }) {
  if (target === $("board") && key.toLowerCase() in ON_BOARD) return ON_BOARD[key.toLowerCase()];
  if (!key.startsWith("Arrow")) return null;
  if (target === $("prompt")) return hasJustAsked || key === "ArrowUp" || key === "ArrowDown" ? key : null;
  return isField(target) ? null : key;
}

export const isField = (node) => node.matches("select, input:not([type=checkbox])");

addEventListener("keydown", (event) => {
  const { key, target, shiftKey } = event;
  if (!key || event.isComposing || event.altKey) return; // Autofill sends events with no key.
  const isCommand = event.ctrlKey || event.metaKey;
  const isSelecting = shiftKey && target === $("prompt");
  const forLevel = !isCommand && !isSelecting && !$("board").hidden && levelKey(event);
  hasJustAsked = key === "Enter";
  if (forLevel) {
    $("board").focus({ preventScroll: true });
    $("board").scrollIntoView({ block: "nearest" });
    if (usesCursor()) cursorKey(forLevel, shiftKey);
    else move(forLevel);
  } else if (key === "Enter" && (target === $("board") || (target.form && target.matches("input")))) {
    if (!event.repeat) $("wish").requestSubmit(isCommand ? $("edit") : $("wish").querySelector(".default"));
  } else if (isField(target)) {
    return;
  } else if (isCommand && key.toLowerCase() === "z") {
    (shiftKey ? redo : undo)();
  } else if (!isCommand && key.toLowerCase() === "m" && !$("board").hidden) {
    setMarking(!state.isMarking);
  } else {
    return;
  }
  event.preventDefault();
});
addEventListener("pointerdown", () => (hasJustAsked = false));
