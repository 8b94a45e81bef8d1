// Records the person on the left, and lets a model of all such people play on the right.
import { Court, DOWN, LEFT, RIGHT, STAY, STEPS_PER_S, UP } from "./court.js";
import { MicroNode } from "./vendor/peerloom.js";

const element = (id) => document.getElementById(id);
const [canvas, consent, forget] = ["court", "consent", "forget"].map(element);

const runtime = import("./vendor/ort.wasm.bundle.min.mjs");
export const node = await MicroNode.open("network.json", { runtime, build: "1.0", sealAfterS: 5 });
const rival = node.model("rival", { fallback: () => ({ move: STAY }), outputs: ["move"] });
export const court = new Court();
let episode;

/** One step of play, in which the person makes this move. Each point is an episode. */
export async function step(move) {
  episode ??= node.episode("play");
  episode.record({ ...court.view(LEFT), move });
  const winner = court.step([move, (await rival.act(court.view(RIGHT))).move]);
  if (winner === undefined) return;
  episode.outcome({ won: winner === LEFT });
  episode.end();
  episode = undefined;
  court.serve();
}

// The game runs only while the court has the focus, or the rival would learn to stand still.
const KEYS = { ArrowUp: UP, KeyW: UP, ArrowDown: DOWN, KeyS: DOWN };
let [key, pointer, dueMs] = [undefined, undefined, 0];
canvas.onkeydown = (event) => {
  if (!(event.code in KEYS)) return;
  event.preventDefault();
  [key, pointer] = [event.code, undefined];
};
canvas.onkeyup = (event) => {
  if (event.code === key) key = undefined;
};
canvas.onblur = () => {
  key = undefined;
};
canvas.onpointermove = (event) => {
  pointer = event.offsetY / canvas.clientHeight;
};

function readMove() {
  if (pointer === undefined) return KEYS[key] ?? STAY;
  const gap = pointer - court.paddles[LEFT];
  return Math.abs(gap) < 0.03 ? STAY : gap < 0 ? UP : DOWN;
}

async function frame(nowMs) {
  const isPlaying = document.hasFocus() && document.activeElement === canvas;
  if (isPlaying && nowMs >= dueMs) {
    dueMs = Math.max(dueMs + 1000 / STEPS_PER_S, nowMs);
    await step(readMove());
  }
  element("paused").hidden = isPlaying;
  court.draw(canvas.getContext("2d"));
  requestAnimationFrame(frame);
}

async function showStatus() {
  const { capture, device } = await node.status();
  const sending = device.spoolBytes || device.outboxShards ? "Some wait to be sent." : "All are sent.";
  consent.checked = node.consent; // Another tab may have changed it.
  element("rival").textContent = rival.version ? `Version ${rival.version.slice(0, 8)}` : "Has learned nothing yet";
  element("shared").textContent = `${capture.samples} moves on this visit. ${device.problem ? "Offline." : sending}`;
  setTimeout(showStatus, 500);
}

consent.onchange = () => {
  node.consent = consent.checked;
};
forget.onclick = async () => {
  element("erased").textContent = "Erasing…";
  node.consent = false;
  element("erased").textContent = (await node.forget()) ? "Erased." : "It will finish when you are next online.";
};
element("code").textContent = node.erasureCode() ?? "None, since this browser stores nothing";
element("paused").textContent = "Click to play";
consent.disabled = forget.disabled = false;
requestAnimationFrame(frame);
showStatus();
