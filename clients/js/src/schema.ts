// The charter's schema, with the keys that it has on the wire. See docs/formats.md.
import { type NumberDtype, widthOf } from "./arrays.js";
import { product, sum, viewOf } from "./bytes.js";

export const IDENTIFIER_DIGITS = 16;
export const COUNT_BYTES = 4;
const TEXT_BYTES_DEFAULT = 256;
const KEYS = ["name", "dtype", "shape", "classes", "min", "max", "default", "max_bytes", "resolution_s", "max_items"];
const DTYPES = /^(bool|u?int(8|16|32|64)|float(16|32|64)|text|identifier|timestamp)$/;

/** Values by field. One with a shape is nested arrays, or a flat typed array. `undefined` counts as left out. */
export type Values = Readonly<Record<string, unknown>>;

export interface Field {
  name: string;
  dtype: NumberDtype | "text" | "identifier" | "timestamp";
  shape?: number[];
  classes?: number | bigint;
  default?: unknown;
  max_bytes?: number;
  resolution_s?: number;
  max_items?: number;
}

export interface Stream {
  name: string;
  fields: Field[];
  outcome?: Field[];
  drop_repeats?: boolean | string[];
}

export interface Schema {
  version: number;
  streams: Record<string, Stream>;
  format: number;
}

/** Bytes in one of the field's values. */
export function itemBytes(field: Field): number {
  if (field.dtype === "text") return field.max_bytes ?? TEXT_BYTES_DEFAULT;
  if (field.dtype === "identifier") return IDENTIFIER_DIGITS;
  return field.dtype === "timestamp" ? 8 : widthOf(field.dtype);
}

/** Bytes in the field's whole value or, for a list, in one of its items. */
export const valueBytes = (field: Field) => itemBytes(field) * product(field.shape ?? []);

/** Bytes in the longest row, in which every list is full. */
export const rowBytesMax = (fields: readonly Field[]) =>
  sum(fields.map((field) => (field.max_items ? COUNT_BYTES + field.max_items * valueBytes(field) : valueBytes(field))));

/**
 * Each packed row, as its fields' values. They lie in the order declared, with no gaps, and a list is its count and
 * then the items that are present.
 */
export function* valuesOf(fields: readonly Field[], rows: Uint8Array): Generator<Uint8Array[]> {
  const [sizes, view] = [fields.map(valueBytes), viewOf(rows)];
  for (let stop = 0; stop < rows.length; ) {
    yield fields.map((field, place) => {
      const start = stop;
      stop += field.max_items ? COUNT_BYTES + view.getUint32(start, true) * sizes[place] : sizes[place];
      return rows.subarray(start, stop);
    });
  }
}

export function countRows(fields: readonly Field[], rows: Uint8Array): number {
  const hasLists = fields.some((field) => field.max_items);
  return hasLists ? [...valuesOf(fields, rows)].length : rows.length / rowBytesMax(fields);
}

/** A packed value without a list's count. */
export const elementsOf = (field: Field, packed: Uint8Array) => packed.subarray(field.max_items ? COUNT_BYTES : 0);

/** The streams without what only a later package can record. See "Schema" in docs/formats.md. */
export function knownStreams(streams: Record<string, Stream>): Record<string, Stream> {
  const isKnown = (field: Field) => DTYPES.test(field.dtype) && Object.keys(field).every((key) => KEYS.includes(key));
  const known: Record<string, Stream> = {};
  for (const [name, stream] of Object.entries(streams)) {
    const fields = stream.fields.filter(isKnown);
    if (!fields.length || stream.fields.some((field) => !isKnown(field) && field.default === undefined)) continue;
    known[name] = { ...stream, fields };
    if (stream.outcome) known[name].outcome = stream.outcome.filter(isKnown);
    const compared = Array.isArray(stream.drop_repeats) ? stream.drop_repeats : [];
    if (!compared.every((each) => fields.some((field) => field.name === each))) known[name].drop_repeats = false;
  }
  return known;
}
