// Each result is an entry of the browser's history, whose address holds all of it.
// So a reload, a bookmark and a link all show it again, and Back is Undo.

import { $ } from "./messages.js";
import { onChange, recall, remember, saved } from "./state.js";

const PREFIX = "#result=";

let shownDepth = -1; // How many results Undo can go back through.

const depth = () => history.state?.depth ?? 0;
const fragment = (result) => PREFIX + encodeURIComponent(JSON.stringify(saved(result)));

export const linkTo = (result) => new URL(fragment(result), location.href).href;

/** The saved result in a link, or null if it has none. */
export function savedIn(link) {
  if (!link.includes(PREFIX)) return null;
  try {
    return JSON.parse(decodeURIComponent(link.slice(link.indexOf(PREFIX) + PREFIX.length)));
  } catch {
    throw new Error("This link is damaged or cut short.");
  }
}

/** What to show as the page opens: its address's result, or else the last that this tab showed. */
export const resumed = () => savedIn(location.href) ?? recall("last");

/** `isNew` is false for a result that was read from the address, which has its entry already. */
export function record(result, isNew) {
  const isAdded = isNew && location.hash.startsWith(PREFIX) && location.hash !== fragment(result);
  if (isAdded || !history.state) remember("depth", ++shownDepth); // A pasted address has an entry, but no depth yet.
  else shownDepth = depth();
  history[isAdded ? "pushState" : "replaceState"]({ depth: shownDepth }, "", fragment(result));
  remember("last", saved(result));
}

export const undo = () => depth() > 0 && history.back();
export const redo = () => depth() < recall("depth") && history.forward();

$("undo").onclick = undo;
$("redo").onclick = redo;
onChange(() => {
  $("undo").ariaDisabled = depth() === 0;
  $("redo").ariaDisabled = depth() >= recall("depth");
});
