// Before a swap, a version must give the answers that it gave the trainer on the same made-up inputs.
// The hash vouches for the weights, and this shows that this browser runs them rightly.
import { shake128 } from "@noble/hashes/sha3.js";
import { arrayKind, isFloat, numbersOf } from "../arrays.js";
import { product, utf8 } from "../bytes.js";
import { BadModelError, check } from "../errors.js";
import type { Session, Tensors } from "./session.js";
import type { Port, Range, VerifiedVersion } from "./signature.js";

const PROBES = 4;
const FREE_LENGTH = 32; // For an axis of any length.
// Shares of an output's largest answer. Processors sum in different orders, and narrow types make more of that.
const TOLERANCE = 0.005;
const NARROW_TOLERANCE = 0.1;

export async function checkKnownAnswers(session: Session, version: VerifiedVersion): Promise<void> {
  const outputs = await runProbes(session);
  for (const [place, { name, dtype }] of version.signature.outputs.entries()) {
    const values = outputs[place];
    check(
      !values.length || values.some(Number.isFinite),
      `output '${name}' is never finite on the probes`,
      BadModelError,
    );
    const known = Array.from(numbersOf("float32", version.probes[place] ?? new Uint8Array()), Number);
    const found = (n: number) => values[Math.floor((n * (values.length - 1)) / Math.max(known.length - 1, 1))];
    const pairs = known.map((value, n) => [value, Math.fround(found(n))]).filter(([value]) => Number.isFinite(value));
    const largest = Math.max(0, ...pairs.map(([value]) => Math.abs(value)));
    const slack = isFloat(dtype) ? (version.hasNarrowWeights ? NARROW_TOLERANCE : TOLERANCE) * largest + 1e-4 : 0;
    const agreeing = pairs.filter(([value, ours]) => Math.abs(value - ours) <= slack).length;
    const needed = isFloat(dtype) ? pairs.length : pairs.length / 2; // A near tie may fall the other way here.
    check(agreeing >= needed, `output '${name}' differs from its known answers on the probe inputs`, BadModelError);
  }
}

/** Each output's values on all the probes. The ranges narrow in the trainer's steps, until the model takes them. */
async function runProbes(session: Session): Promise<number[][]> {
  const { inputs, outputs } = session.signature;
  const run = async (rangeOf: (place: number) => Range) => {
    const results = await session.run(probeInputs(inputs, rangeOf));
    return outputs.map(({ name }) => results.flatMap((each) => Array.from(each.get(name)!.data, Number)));
  };
  for (const ranges of [session.ranges, []]) {
    const results = await run((place) => ranges[place] ?? [0, 1]).catch(() => undefined);
    if (results?.every((values) => !values.length || !values.every(Number.isNaN))) return results;
  }
  return run(() => [0, 0]);
}

function probeInputs(ports: readonly Port[], rangeOf: (place: number) => Range): Tensors[] {
  const samples = Array.from({ length: PROBES }, (): Tensors => new Map());
  for (const [place, { name, dtype, shape: stated }] of ports.entries()) {
    const shape = stated.map((length) => (length < 0 ? FREE_LENGTH : length));
    const [size, [low, high]] = [product(shape), rangeOf(place)];
    const shares = shake128(utf8(name), { dkLen: PROBES * size });
    const data = new (arrayKind(dtype))(shares.length);
    for (const [n, byte] of shares.entries()) {
      const share = byte / 256;
      const value = isFloat(dtype) ? low + share * (high - low) : Math.floor(low + share * (high - low + 1));
      data[n] = dtype.endsWith("int64") ? BigInt(value) : value;
    }
    for (const [row, sample] of samples.entries())
      sample.set(name, { data: data.slice(row * size, (row + 1) * size), shape });
  }
  return samples;
}
