// A version: a weightless ONNX graph, its signature and its tensors, named by the hash of all three.
import { decode } from "@msgpack/msgpack";
import { isFloat, type NumberDtype, numbersOf } from "../../arrays.js";
import { hex, join, sha256, utf8 } from "../../bytes.js";
import { BadModelError, check } from "../../errors.js";
import type { Range, Signature, VerifiedVersion } from "../../models/signature.js";

// The values of TensorProto.DataType in onnx.proto.
const ELEMENT_TYPES: Record<NumberDtype, number> = {
  float32: 1,
  uint8: 2,
  int8: 3,
  uint16: 4,
  int16: 5,
  int32: 6,
  int64: 7,
  bool: 9,
  float16: 10,
  float64: 11,
  uint32: 12,
  uint64: 13,
};

export type TensorSpec = [name: string, dtype: NumberDtype, shape: number[]];

export interface Layout {
  graph: Uint8Array;
  signature: Signature;
  tensors: TensorSpec[];
}

export interface Version {
  /** An encoded Layout, as the hash covers it. */
  layout: Uint8Array;
  tensors: Uint8Array[];
  probes: (Uint8Array | null)[];
  ranges: (Range | null)[];
}

export const layoutOf = (version: Pick<Version, "layout">) => decode(version.layout) as Layout;

export function hashOf(version: Version): string {
  const digest = sha256.create().update(utf8("peerloom version 1\0")).update(version.layout);
  for (const tensor of version.tensors) digest.update(tensor);
  return hex(digest.digest());
}

/** The version as a page loads it. Throws if its weights are not finite. */
export function verifiedVersion(version: Version): VerifiedVersion {
  const { graph, signature, tensors: specs } = layoutOf(version);
  const initializers = specs.flatMap((spec, place) => {
    const [[name, dtype, shape], data] = [spec, version.tensors[place]];
    checkFinite(spec, data);
    const dims = shape.map((length) => varints(1 << 3, length));
    return nested(5, [
      ...dims,
      varints(2 << 3, ELEMENT_TYPES[dtype]),
      ...nested(8, [utf8(name)]),
      ...nested(9, [data]),
    ]);
  });
  // Protobuf merges a message that comes twice, so a second `graph` adds the weights to the first.
  const onnx = join([graph, ...nested(7, initializers)]);
  const hasNarrowWeights = specs.some(([, dtype]) => ["float16", "int8", "uint8"].includes(dtype));
  const isRandom = /Random|Multinomial|Bernoulli/.test(new TextDecoder("latin1").decode(graph));
  const { probes, ranges } = version;
  return { hash: hashOf(version), onnx, signature, probes, ranges, hasNarrowWeights, isRandom };
}

function checkFinite([name, dtype]: TensorSpec, data: Uint8Array): void {
  const values = (isFloat(dtype) ? numbersOf(dtype, data) : []) as number[];
  if (values.every(Number.isFinite)) return;
  const isMask = values.includes(0) && values.every((value) => value === 0 || value === -Infinity); // As attention uses.
  check(isMask, `the weights are not finite: '${name}' holds NaN or infinity`, BadModelError);
}

function nested(field: number, parts: Uint8Array[]): Uint8Array[] {
  return [
    varints(
      (field << 3) | 2,
      parts.reduce((total, part) => total + part.length, 0),
    ),
    ...parts,
  ];
}

function varints(...values: number[]): Uint8Array {
  const bytes = [];
  for (let value of values) {
    for (; value > 127; value = Math.floor(value / 128)) bytes.push((value % 128) | 128);
    bytes.push(value);
  }
  return Uint8Array.from(bytes);
}
