// Decodes small signed integers from interleaved rANS (Duda, 2013).
import { join, sum, viewOf } from "../../bytes.js";

export const LEVELS = 32;
const TOKENS = 32;
const PRECISION = 12;
const SLOTS = 1 << PRECISION;
const STATE_MIN = 1 << 16;

export type Coded = [lanes: number, words: Uint8Array, raw: Uint8Array];

/** A table has one byte for each token: its weight, as a float with two bits of mantissa. */
function readTable(codes: Uint8Array) {
  const weights = Array.from({ length: TOKENS }, (_, n) =>
    codes[n] ? (4 + ((codes[n] - 1) & 3)) << ((codes[n] - 1) >> 2) : 0,
  );
  const total = Math.max(sum(weights), 1);
  const frequencies = weights.map((weight) => Math.max(Math.floor((weight * SLOTS) / total), Math.sign(weight)));
  frequencies[weights.indexOf(Math.max(...weights))] += SLOTS - sum(frequencies);
  const starts = frequencies.map((_, token) => sum(frequencies.slice(0, token)));
  const tokenAt = new Uint8Array(SLOTS);
  for (const [token, start] of starts.entries()) tokenAt.fill(token, start, start + frequencies[token]);
  return { frequencies, starts, tokenAt };
}

/** The numbers of each factor, given their levels. */
export function decodeNumbers(codes: Uint8Array[], [lanes, words, raw]: Coded, levels: Uint8Array[]): Int16Array[] {
  const [tables, view] = [codes.map(readTable), viewOf(words)];
  const word = (place: number) => view.getUint16(2 * place, true);
  const states = Uint32Array.from({ length: lanes }, (_, lane) => word(lane) * STATE_MIN + word(lanes + lane));
  const allLevels = join(levels);
  const numbers = new Int16Array(allLevels.length);
  for (let n = 0, next = 2 * lanes; n < numbers.length; n++) {
    const [{ frequencies, starts, tokenAt }, lane] = [tables[allLevels[n]], n % lanes];
    const slot = states[lane] & (SLOTS - 1);
    numbers[n] = tokenAt[slot];
    const state = (states[lane] >>> PRECISION) * frequencies[numbers[n]] + slot - starts[numbers[n]];
    states[lane] = state < STATE_MIN ? state * STATE_MIN + word(next++) : state;
  }

  // All signs come first, and then the low bits of large magnitudes. The first of them ride in the lanes' last states.
  const bits = join([new Uint8Array(Uint16Array.from(states).buffer), raw]);
  const bit = (place: number) => (bits[place >> 3] >> (7 - (place & 7))) & 1;
  let [sign, low] = [0, numbers.reduce((count, token) => count + Math.sign(token), 0)];
  for (let n = 0; n < numbers.length; n++) {
    let magnitude = numbers[n];
    if (magnitude >= 8) {
      const width = (magnitude >> 1) - 2; // From 8 on, an octave has two tokens.
      magnitude = (2 + (magnitude & 1)) << width;
      for (let place = 0; place < width; place++) magnitude += bit(low++) << place;
    }
    if (magnitude) numbers[n] = bit(sign++) ? -magnitude : magnitude;
  }
  let start = 0;
  return levels.map(({ length }) => {
    start += length;
    return numbers.subarray(start - length, start);
  });
}
