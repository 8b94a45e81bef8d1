// Reads a snapshot or a diff. See "Payload format 1" in docs/diffs.md.
//
// The studio has signed each payload's CID, and the caller compares the result's hash. So nothing is checked here:
// a payload that does not fit gives an error, or weights with another hash.
import { decode, encode } from "@msgpack/msgpack";
import { decompress } from "fzstd";
import { widthOf } from "../../arrays.js";
import { product } from "../../bytes.js";
import { BadModelError, check } from "../../errors.js";
import type { Range } from "../../models/signature.js";
import { addDelta, type Delta, levelsOf } from "./deltas.js";
import { type Coded, decodeNumbers } from "./rans.js";
import { type Layout, layoutOf, type Version } from "./version.js";

const [UNCHANGED, EXACT] = [0, 1];

type Body = [version: Uint8Array, head: Uint8Array, exact: Uint8Array, numbers?: Coded | null];
type Head = [
  base: Uint8Array,
  layout: Layout | null,
  probes: (Uint8Array | null)[],
  ranges: (Range | null)[],
  codecs: (number | Delta)[],
  tables: Uint8Array[],
];

/** `base` is undefined for a snapshot. */
export function applyUpdate(base: Version | undefined, payload: Uint8Array): Version {
  check(payload[0] === 1, `the update has format ${payload[0]}, which needs a newer package`, BadModelError);
  const [, packedHead, exact, coded] = decode(payload.subarray(1)) as Body;
  const head = decompress(packedHead);
  const [baseHash, ownLayout, probes, ranges, codecs, tables] = decode(head) as Head;
  // The hash covers the layout's own bytes. Encoding it again gives their length, but may reorder a map's keys.
  const start = 1 + encode(baseHash).length;
  const layout = ownLayout ? head.slice(start, start + encode(ownLayout).length) : base!.layout;
  const specs = layoutOf({ layout }).tensors;

  const levels = codecs.flatMap((codec, place) => (typeof codec === "number" ? [] : levelsOf(codec, specs[place][2])));
  const factors = levels.length ? decodeNumbers(tables, coded!, levels) : [];
  let planes = exact.length ? decompress(exact) : exact;
  const tensors = specs.map(([, dtype, shape], place) => {
    const [codec, old] = [codecs[place], ownLayout ? undefined : base!.tensors[place]];
    if (codec === UNCHANGED) return old!;
    if (codec !== EXACT)
      return addDelta(old!, dtype, shape, codec as Delta, factors.splice(0, (codec as Delta)[4].length));
    const own = planes.subarray(0, product(shape) * widthOf(dtype));
    planes = planes.subarray(own.length);
    return fromPlanes(own, widthOf(dtype), old);
  });
  return { layout, tensors, probes: probes.map((probe) => probe?.slice() ?? null), ranges };
}

/** Joins byte planes into values. Against `old`, each value is the zigzag-coded difference of the bit patterns. */
function fromPlanes(planes: Uint8Array, width: number, old?: Uint8Array): Uint8Array {
  const [bytes, count] = [new Uint8Array(planes.length), planes.length / width];
  for (let value = 0; value < count; value++) {
    const sign = planes[value] & 1 ? 255 : 0;
    for (let byte = 0, carry = 0; byte < width; byte++) {
      let result = planes[byte * count + value];
      if (old) {
        const above = byte + 1 < width ? planes[(byte + 1) * count + value] : 0;
        result = old[value * width + byte] + ((((result >> 1) | (above << 7)) & 255) ^ sign) + carry;
        carry = result >> 8;
      }
      bytes[value * width + byte] = result;
    }
  }
  return bytes;
}
