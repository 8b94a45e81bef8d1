// What `act` adds to a call. Peerloom's own policies draw in their graphs, from a seed and a temperature. A version
// from elsewhere is drawn from here, if it gives `probabilities` or `logits`, or the same after an action's name.
import { cast, isFloat } from "../arrays.js";
import { product } from "../bytes.js";
import { check, UsageError } from "../errors.js";
import type { Tensors } from "./session.js";
import { draws, fits, gameOutputs, type Port, SEED, type Signature, TEMPERATURE } from "./signature.js";

const TEMPERATURE_MAX = 1e6;
const SEEDS = 2 ** 31;
const ROW_STRIDE = 715_827_883; // Between the seeds of a batch's samples.

export interface DrawOptions {
  /** 1, the default, plays as in training, and 0 gives the likeliest action. */
  temperature?: number;
  /** The same seed and inputs give the same draw. A batch takes one, or one for each sample. */
  seed?: number | readonly number[];
}

export interface Draw {
  temperature: number;
  seeds: number[];
  isDefault: boolean;
}

/** An action that can be drawn from another output. */
interface Head {
  action: Port;
  source: Port;
}

export function drawOf({ temperature = 1, seed }: DrawOptions, count: number): Draw {
  const isInRange = typeof temperature === "number" && temperature >= 0 && temperature <= TEMPERATURE_MAX;
  check(isInRange, `temperature must be a number from 0 to ${TEMPERATURE_MAX}, not ${temperature}`, UsageError);
  const given = [seed ?? Math.floor(Math.random() * SEEDS)].flat().map((each) => {
    check(Number.isSafeInteger(each), `seed must be a whole number, not ${each}`, UsageError);
    return ((each % (SEEDS - 1)) + SEEDS - 1) % (SEEDS - 1);
  });
  const seeds = Array.isArray(seed)
    ? given
    : Array.from({ length: count }, (_, n) => (given[0] + ROW_STRIDE * n) % SEEDS);
  check(seeds.length === count, `there are ${seeds.length} seeds for ${count} samples`, UsageError);
  return { temperature, seeds, isDefault: temperature === 1 && seed === undefined };
}

/** Why `act` fails on this version, if it does. `isRandom` is whether its graph has random operators. */
export function whyNoDraw(signature: Signature, isRandom: boolean, draw: Draw): string | undefined {
  if (draws(signature) || headsOf(signature).length || (isRandom ? draw.isDefault : !draw.temperature)) return;
  if (isRandom) return "this version draws with random operators of its own, which take no temperature or seed";
  return "this version gives no `probabilities` or `logits` for `act` to draw from; call `run`";
}

export function feedDraw(inputs: Tensors, temperature: number, seed: number): void {
  inputs.set(TEMPERATURE, { data: Float32Array.of(temperature), shape: [] });
  inputs.set(SEED, { data: Int32Array.of(seed), shape: [] });
}

/** With no output for the action itself, the answer gains one, called `action` or by the name in front. */
export function headsOf(signature: Signature): Head[] {
  const [outputs, heads] = [draws(signature) ? [] : gameOutputs(signature), new Map<string, Head>()];
  for (const kind of [/^(?:(.*)_)?probabilities$/, /^(?:(.*)_)?logits$/]) {
    for (const source of outputs) {
      const [match, shape, classes] = [kind.exec(source.name), source.shape.slice(0, -1), source.shape.at(-1) ?? 0];
      if (!match || !isFloat(source.dtype) || classes === 0 || classes === 1) continue;
      const fitting = outputs.filter(
        (p) => !isFloat(p.dtype) && (fits(shape, p.shape) || fits([...shape, 1], p.shape)),
      );
      const name = match[1] || (fitting.length === 1 ? fitting[0].name : "action");
      const named = outputs.find((port) => port.name === name);
      if (!heads.has(name) && (!named || fitting.includes(named)))
        heads.set(name, { action: named ?? { name, dtype: "int64", shape }, source });
    }
  }
  return [...heads.values()];
}

/** Sets each head's action among one sample's outputs. The same seed draws the same as it does in Python. */
export function drawFrom(heads: readonly Head[], outputs: Tensors, temperature: number, seed: number): void {
  let place = 0;
  for (const { action, source } of heads) {
    const { data, shape } = outputs.get(source.name)!;
    const logOf = source.name.endsWith("logits") ? Number : (share: unknown) => Math.log(Math.max(Number(share), 0));
    const scores = Array.from(data, (value) => logOf(value) + temperature * gumbel(seed, place++));
    const [classes, front] = [shape.at(-1)!, shape.slice(0, -1)];
    const chosen = Array.from({ length: product(front) }, (_, n) =>
      scores.slice(n * classes, (n + 1) * classes).reduce((best, score, at, all) => (score > all[best] ? at : best), 0),
    );
    outputs.set(action.name, { data: cast(chosen, action.dtype), shape: action.shape });
  }
}

/** By SplitMix64. */
function gumbel(seed: number, place: number): number {
  let mixed = BigInt.asUintN(64, ((BigInt(seed) << 32n) + BigInt(place)) * 0x9e3779b97f4a7c15n);
  mixed = BigInt.asUintN(64, (mixed ^ (mixed >> 30n)) * 0xbf58476d1ce4e5b9n);
  mixed = BigInt.asUintN(64, (mixed ^ (mixed >> 27n)) * 0x94d049bb133111ebn);
  return -Math.log(-Math.log((Number(mixed >> 12n) + 0.5) / 2 ** 52));
}
