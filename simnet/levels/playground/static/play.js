// Plays the dungeon. The daemon holds the rules, and replays all the moves on each turn.

import { call } from "/static/api.js";
import { $, attempt } from "./messages.js";
import { changed, onChange, state } from "./state.js";

export const MOVES = { ArrowUp: 0, ArrowDown: 1, ArrowLeft: 2, ArrowRight: 3, " ": 4 };

let queue = Promise.resolve();
const winListeners = [];

export const onWin = (listener) => winListeners.push(listener);

export const replay = (result, moves) => call("/playground/play", { rows: result.content, seed: result.document.seed, moves });

/** Run actions in the order of their keys and clicks, each on the result that was in view at the time. */
export function inTurn(label, action) {
  const { result } = state;
  const earlier = queue;
  queue = attempt(label, () => earlier.then(() => action(result)));
}

export function move(key) {
  if (!state.result?.game) return;
  inTurn("", async (result) => {
    const { work } = result;
    const { moves } = work;
    if (result.game.over) return;
    const game = await replay(result, [...moves, MOVES[key]]);
    if (work.moves !== moves) return; // It was restarted meanwhile.
    result.game = game;
    work.moves = [...moves, MOVES[key]];
    work.startedAt ??= Date.now();
    if (!work.played.finished) work.played = { finished: game.won, time_s: Math.max(Date.now() - work.startedAt, 0) / 1000 };
    changed();
    if (game.won) winListeners.forEach((listener) => listener(result));
  });
}

/** Put the pieces back at once. A win is not forgotten. */
export function restart(result) {
  const { game, work } = result;
  if (!game) return;
  result.game = { rows: result.content, origins: {}, turns: 0, turns_max: game.turns_max };
  Object.assign(work, { moves: [], startedAt: null });
  changed();
}

export function situation({ game }) {
  if (game.over) return game.won ? `Finished in ${game.turns} moves.` : game.caught ? "Caught." : "Out of turns.";
  return `${game.has_key ? "Now reach the door (D)" : "Fetch the key (K)"}. Arrow keys move. ${game.turns_max - game.turns} turns left.`;
}

$("restart").onclick = () => inTurn("", restart);
$("controls").addEventListener("click", ({ target }) => target.dataset.key && move(target.dataset.key));
onChange(({ result, isMarking }) => ($("controls").hidden = !result?.game || isMarking));
