// Asks for levels, plays them and rates them. The daemon holds the rules, and replays the moves on each turn.

import { call } from "/static/api.js";
import { el, hash, note } from "/static/dom.js";

const MOVES = { ArrowUp: 0, ArrowDown: 1, ArrowLeft: 2, ArrowRight: 3, " ": 4, w: 0, s: 1, a: 2, d: 3 };
const $ = (id) => document.getElementById(id);

let level, asked, game, moves, startedAt, outcome;
let holes = new Set();
let queue = Promise.resolve();

/** Run actions in the order of the clicks and keys that caused them, and show a failure. */
function act(action) {
  queue = queue.then(action).then(
    () => $("notice").replaceChildren(),
    (error) => $("notice").replaceChildren(el("p", { class: "banner bad" }, error.message)),
  );
}

function button(label, onClick) {
  const node = el("button", { type: "button" }, label);
  node.onclick = onClick;
  return node;
}

async function generate(editing) {
  const inputs = Object.fromEntries([...$("traits").querySelectorAll("input")].map((each) => [each.name, each.valueAsNumber]));
  const keep = editing ? level.rows.map((row, y) => [...row].map((tile, x) => (holes.has(`${y},${x}`) ? "?" : tile)).join("")) : null;
  const wish = { model: $("model").value, prompt: $("prompt").value, inputs };
  level = await call("/playground/generate", { ...wish, keep, seed: $("seed").value ? $("seed").valueAsNumber : null });
  [asked, outcome, holes] = [wish, {}, new Set()];
  $("edit").disabled = false;
  $("controls").hidden = !level.playable;
  describe();
  await restart();
}

function describe() {
  const append = (phrase) => ($("prompt").value = [$("prompt").value.trim(), phrase].filter(Boolean).join(", "));
  $("phrases").replaceChildren(...level.phrases.map((phrase) => button(phrase, () => append(phrase))));
  if (!$("traits").children.length) {
    const slider = ({ name, low, high, default: value }) => el("input", { type: "range", name, min: low, max: high, step: "any", value });
    $("traits").append(...level.traits.map((trait) => el("label", {}, trait.name, slider(trait))));
  }
  const line = (label, words, tone = "") => words.length > 0 && el("p", { class: tone }, `${label}: ${words.join(", ")}`);
  const lines = [
    line("Asked for", level.understood),
    line("Not understood", level.unknown_words, "warn"),
    line("The judge sees", level.description),
    el("p", { class: "muted" }, `Seed ${level.seed}, version `, hash(level.version)),
  ];
  $("reading").replaceChildren(el("div", {}, lines));
  if (!level.stars) return $("stars").replaceChildren(note("To rate levels, give the generator a feedback field of whole numbers with a min and a max."));
  const values = Array.from({ length: level.stars.max - level.stars.min + 1 }, (_, step) => level.stars.min + step);
  $("stars").replaceChildren("Rate it: ", ...values.map((value) => button(`${value} ★`, () => act(() => rate(value)))));
}

async function restart() {
  [moves, startedAt] = [[], null];
  game = level.playable ? await call("/playground/play", { rows: level.rows, seed: level.seed, moves }) : null;
  draw();
}

async function move(direction) {
  if (!game || game.over) return;
  game = await call("/playground/play", { rows: level.rows, seed: level.seed, moves: [...moves, direction] });
  moves.push(direction);
  startedAt ??= performance.now();
  outcome = { finished: game.won, time_s: (performance.now() - startedAt) / 1000 };
  draw();
}

async function rate(value) {
  if (!$("stars").querySelector("button")) return; // A second click, queued behind the first.
  await call("/playground/rate", { ...asked, grid: level.grid, outcome: { ...outcome, [level.stars.field]: value } });
  $("stars").replaceChildren(el("span", { class: "good" }, `Rated ${value}. The trainer will learn from it.`));
}

function draw() {
  const colour = (tile) => `rgb(${level.colours[tile]})`;
  const cell = (tile, place) => {
    const piece = level.pieces.includes(tile) && el("b", {}, tile);
    const node = el("div", { "data-tile": tile, class: holes.has(place) && "hole" }, piece);
    node.style.background = colour(piece ? level.ground : tile);
    if (piece) piece.style.background = colour(tile);
    node.onclick = () => (node.classList.toggle("hole") ? holes.add(place) : holes.delete(place));
    return node;
  };
  $("board").style.gridTemplateColumns = `repeat(${level.grid[0].length}, 1fr)`;
  $("board").replaceChildren(...(game ?? level).rows.flatMap((row, y) => [...row].map((tile, x) => cell(tile, `${y},${x}`))));
  $("state").textContent = situation();
}

function situation() {
  if (!game) return level.playable === false ? "The judge finds this level unplayable." : "Only the built-in dungeon can be played here.";
  if (game.over) return game.won ? `Finished in ${moves.length} moves.` : game.caught ? "Caught." : "Out of turns.";
  return `${game.has_key ? "Now reach the door (D)" : "Fetch the key (K)"}. Arrow keys move. ${game.turns_left} turns left.`;
}

$("wish").onsubmit = (event) => {
  event.preventDefault();
  act(() => generate(event.submitter === $("edit")).then(() => $("board").focus()));
};
$("model").onchange = () => {
  $("traits").replaceChildren();
  act(() => generate(false));
};
$("board").onkeydown = (event) => {
  if (!(event.key in MOVES) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  act(() => move(MOVES[event.key]));
};
$("controls").onclick = ({ target }) => {
  if (target.matches("button")) act(() => (target === $("restart") ? restart() : move(Number(target.dataset.move))));
  $("board").focus();
};

act(async () => {
  const names = await call("/playground/generators");
  if (!names.length) throw new Error('This project has no model with task = "levels".');
  $("model").append(...names.map((name) => el("option", {}, name)));
  $("model").hidden = names.length < 2;
  await generate(false);
});
