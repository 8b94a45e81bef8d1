// The charter's schema, with the keys that it has on the wire. See docs/formats.md.
import { type NumberDtype, widthOf } from "./arrays.js";
import { product } from "./bytes.js";

export const IDENTIFIER_DIGITS = 16;
const TEXT_BYTES_DEFAULT = 256;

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

/** Where each field lies in a packed row, which holds their values in the order declared, with no gaps. */
export function rowLayout(fields: readonly Field[]) {
  let rowBytes = 0;
  const columns = fields.map((field) => {
    const start = rowBytes;
    rowBytes += itemBytes(field) * product(field.shape ?? []);
    return { field, start, end: rowBytes };
  });
  return { columns, rowBytes };
}
