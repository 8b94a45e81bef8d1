// What is taken out of samples before they are sealed: who they name, and exactly when they happened.
import { hex, hmacOf, utf8, viewOf } from "../../bytes.js";
import type { PackedValues } from "../../database.js";
import { elementsOf, type Field, IDENTIFIER_DIGITS, type Stream, valuesOf } from "../../schema.js";
import type { Part } from "./shard.js";

const RESOLUTION_DEFAULT_S = 3600;

/** In place: identifiers become pseudonyms under `key`, and timestamps are rounded down. */
export function anonymize(stream: Stream, parts: readonly Part[], key: Uint8Array): void {
  const pseudonyms = new Map<string, Uint8Array>();

  function scrub(field: Field, packed: Uint8Array): void {
    const values = elementsOf(field, packed);
    if (field.dtype === "timestamp") {
      const [view, resolution] = [viewOf(values), BigInt(field.resolution_s ?? RESOLUTION_DEFAULT_S)];
      for (let at = 0; at < values.length; at += 8) {
        view.setBigInt64(at, (view.getBigInt64(at, true) / resolution) * resolution, true);
      }
    } else if (field.dtype === "identifier") {
      for (let at = 0; at < values.length; at += IDENTIFIER_DIGITS) {
        if (!values[at]) continue; // No one.
        const name = String.fromCharCode(...values.subarray(at, at + IDENTIFIER_DIGITS));
        if (!pseudonyms.has(name)) pseudonyms.set(name, utf8(hex(hmacOf(key, name)).slice(0, IDENTIFIER_DIGITS)));
        values.set(pseudonyms.get(name)!, at);
      }
    }
  }

  function scrubSome(fields: readonly Field[], packed: PackedValues = {}): void {
    for (const field of fields) if (Object.hasOwn(packed, field.name)) scrub(field, packed[field.name]);
  }

  const isSensitive = stream.fields.some((field) => field.dtype === "timestamp" || field.dtype === "identifier");
  for (const { rows, ending } of parts) {
    for (const values of isSensitive ? valuesOf(stream.fields, rows) : []) {
      for (const [place, field] of stream.fields.entries()) scrub(field, values[place]);
    }
    scrubSome(stream.fields, ending?.final);
    scrubSome(stream.outcome ?? [], ending?.outcome);
  }
}
