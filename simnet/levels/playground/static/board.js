// Draws a level, and marks its cells by pointer or by keyboard. A cell's number counts along the rows.

import { el } from "/static/dom.js";
import { $ } from "./messages.js";
import { restart, situation } from "./play.js";
import { changed, isLevel, onChange, state } from "./state.js";

const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const HEIGHT_PIXELS_MAX = 405;

const board = $("board");
let [height, width, cursor] = [1, 1, 0];
let drawn; // What the cells show, so that marking does not build them again.
let drag;

const clamp = (value, size) => Math.min(Math.max(Math.floor(value), 0), size - 1);
const cellAt = (y, x) => clamp(y, height) * width + clamp(x, width);

export const usesCursor = () => state.isMarking || !state.result.game;

function mark(cells, isOn) {
  const { work } = state.result;
  work.marks = isOn ? [...new Set([...work.marks, ...cells])] : work.marks.filter((cell) => !cells.includes(cell));
  changed();
}

/** An edit works on the level as it starts. So the game is put back, and a piece is marked where it started. */
function toggle(cell) {
  const { result } = state;
  cursor = result.game?.origins[cell] ?? cell;
  const isOn = !result.work.marks.includes(cursor);
  restart(result);
  mark([cursor], isOn);
  return isOn;
}

/** Space marks the cursor's cell, and an arrow moves the cursor. With Shift, it marks as it goes. */
export function cursorKey(key, isExtending) {
  if (!(key in STEPS)) return toggle(cursor);
  const [from, [down, right]] = [cursor, STEPS[key]];
  cursor = cellAt(Math.floor(from / width) + down, (from % width) + right);
  mark(isExtending ? [from, cursor] : [], true);
}

export function setMarking(isMarking) {
  state.isMarking = isMarking;
  if (isMarking) restart(state.result);
  changed();
  board.focus({ preventScroll: true });
}

function pointed({ clientX, clientY }) {
  const box = board.getBoundingClientRect();
  return [((clientY - box.top) / box.height) * height, ((clientX - box.left) / box.width) * width];
}

board.onpointerdown = (event) => {
  if (event.button !== 0 || !event.isPrimary) return;
  const [result, point] = [state.result, pointed(event)];
  const before = { game: result.game, work: { ...result.work } };
  drag = { result, before, point, first: cellAt(...point), isOn: toggle(cellAt(...point)) };
  board.setPointerCapture(event.pointerId);
};
board.onpointermove = (event) => {
  if (drag?.result !== state.result) return;
  const [[y0, x0], [y1, x1]] = [drag.point, (drag.point = pointed(event))];
  const count = Math.ceil(2 * Math.hypot(y1 - y0, x1 - x0)) || 1; // A quick pointer skips cells between its events.
  const passed = Array.from({ length: count + 1 }, (_, step) => cellAt(y0 + ((y1 - y0) * step) / count, x0 + ((x1 - x0) * step) / count));
  mark(passed.filter((cell) => cell !== drag.first), drag.isOn);
};
board.onpointerup = () => (drag = null);
board.onpointercancel = () => {
  if (drag) Object.assign(drag.result, drag.before); // The finger was scrolling the page.
  drag = null;
  changed();
};
$("marking").onclick = () => setMarking(!state.isMarking);
$("clear").onclick = () => mark(state.result?.work.marks ?? [], false);

function drawCells(rows, { colours, pieces, ground }) {
  const cell = (tile) => {
    const piece = pieces.includes(tile) && el("b", {}, tile);
    const node = el("div", { "data-tile": tile, title: tile }, piece);
    node.style.background = `rgb(${colours[piece ? ground : tile]})`;
    if (piece) piece.style.background = `rgb(${colours[tile]})`;
    return node;
  };
  [height, width] = [rows.length, [...rows[0]].length];
  cursor = Math.min(cursor, height * width - 1);
  board.style.gridTemplateColumns = `repeat(${width}, 1fr)`;
  board.style.maxWidth = `${(HEIGHT_PIXELS_MAX * width) / height}px`;
  board.replaceChildren(...rows.flatMap((row) => [...row].map(cell)));
}

function instructions(result) {
  if (!usesCursor()) return situation(result);
  const place = `Row ${Math.floor(cursor / width) + 1}, column ${(cursor % width) + 1}`;
  return `Click or drag to mark cells, or use the arrow keys and Space. ${place}${result.work.marks.includes(cursor) ? ", marked" : ""}.`;
}

onChange(({ result, generator, isMarking }) => {
  board.hidden = $("state").hidden = $("marking").hidden = !(result && isLevel(result));
  $("clear").ariaDisabled = !result?.work.marks.length;
  if (board.hidden) return;
  const { rows } = result.game ?? { rows: result.content };
  if (drawn !== rows) drawCells((drawn = rows), generator);
  const marks = new Set(result.work.marks);
  [...board.children].forEach((node, cell) => {
    node.classList.toggle("marked", marks.has(cell));
    node.classList.toggle("cursor", usesCursor() && cell === cursor);
  });
  board.classList.toggle("marking", isMarking);
  $("marking").ariaPressed = isMarking;
  $("state").textContent = instructions(result);
});
