// One field's value as bytes. These are the rules of docs/project-file.md.
import { cast, flatten, flattenList, refusal } from "../arrays.js";
import { bytesOf, hex, join, product, sha256, utf8 } from "../bytes.js";
import { FieldError, UsageError } from "../errors.js";
import { type Field, IDENTIFIER_DIGITS, itemBytes } from "../schema.js";

const TIMESTAMP_MAX_S = 253_402_300_799; // The end of the year 9999. More than that is milliseconds, by mistake.
const ISO_8601 = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?)(Z|[+-]\d\d:\d\d)?)?$/;

export function packValue(field: Field, value: unknown): Uint8Array {
  try {
    if (field.max_items) {
      const { items, count } = flattenList(value, field.shape ?? [], field.max_items);
      return join([bytesOf(Uint32Array.of(count)), packItems(field, items)]);
    }
    const isOneIdentifier = field.dtype === "identifier" && !field.shape && value instanceof Uint8Array;
    return packItems(field, isOneIdentifier ? [value] : flatten(value, field.shape ?? []).items);
  } catch (error) {
    throw error instanceof UsageError ? new FieldError(field.name, error.message) : error;
  }
}

export function packDefault(field: Field): Uint8Array {
  if (Array.isArray(field.default)) return packValue(field, field.default);
  return packItems(field, new Array(product(field.shape ?? [])).fill(field.default));
}

function packItems(field: Field, items: ArrayLike<unknown>): Uint8Array {
  if (field.dtype === "timestamp") return bytesOf(cast(Array.from(items, secondsOf), "int64"));
  if (field.dtype !== "text" && field.dtype !== "identifier") return bytesOf(cast(items, field.dtype, field.classes));
  const size = itemBytes(field);
  const packed = new Uint8Array(size * items.length);
  for (let place = 0; place < items.length; place++) {
    packed.set(field.dtype === "text" ? textBytes(items[place], size) : identifierBytes(items[place]), place * size);
  }
  return packed;
}

function textBytes(item: unknown, bytesMax: number): Uint8Array {
  if (typeof item !== "string") throw refusal(item, "it takes text");
  if (!item.isWellFormed() || item.includes("\0")) {
    throw refusal(item, "text must be valid Unicode with no NUL character");
  }
  const bytes = utf8(item);
  if (bytes.length > bytesMax)
    throw refusal(item, `it is ${bytes.length} bytes of UTF-8, and max_bytes is ${bytesMax}`);
  return bytes;
}

/** A hash of fixed size, which sealing replaces by a keyed pseudonym. Empty text means no one, and stays empty. */
function identifierBytes(item: unknown): Uint8Array {
  const isText = typeof item === "string" || typeof item === "bigint" || Number.isSafeInteger(item);
  const bytes = isText ? utf8(`${item}`) : item;
  if (!(bytes instanceof Uint8Array)) throw refusal(item, "an identifier is text, bytes or an integer");
  return bytes.length ? utf8(hex(sha256(bytes)).slice(0, IDENTIFIER_DIGITS)) : bytes;
}

function secondsOf(item: unknown): number {
  let seconds = typeof item === "number" || typeof item === "bigint" ? Number(item) : Number.NaN;
  if (item instanceof Date) seconds = item.getTime() / 1000;
  const [, day, clock = "00:00", zone = "Z"] = (typeof item === "string" && ISO_8601.exec(item.trim())) || [];
  // Date would read 30 February as a day in March, and a time with no zone as local.
  if (day && new Date(day).toJSON()?.startsWith(day)) seconds = Date.parse(`${day}T${clock}${zone}`) / 1000;
  if (Number.isNaN(seconds)) {
    throw refusal(item, "a timestamp is seconds since 1970, a Date, or text such as 2024-03-31T18:30:00Z");
  }
  if (seconds < 0 || seconds > TIMESTAMP_MAX_S) {
    throw refusal(item, "a timestamp is in seconds since 1970, not milliseconds");
  }
  return Math.floor(seconds);
}
