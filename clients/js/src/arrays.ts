// Turns what a game passes into typed arrays, for fields and for models' inputs. A value is stored exactly or
// refused, except that floats round to their dtype. Errors finish a sentence that starts with the value's name.
import { product } from "./bytes.js";
import { check, UsageError } from "./errors.js";

const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float16: globalThis.Float16Array,
  float32: Float32Array,
  float64: Float64Array,
};

export type NumberDtype = "bool" | `${"int" | "uint"}${8 | 16 | 32 | 64}` | `float${16 | 32 | 64}`;

export interface TypedArray extends ArrayBufferView, Iterable<number | bigint> {
  readonly length: number;
  [place: number]: number | bigint;
  set(source: ArrayLike<number | bigint>, offset?: number): void;
  slice(start?: number, end?: number): TypedArray;
}

interface ArrayKind {
  new (source: number | ArrayBufferLike): TypedArray;
  readonly BYTES_PER_ELEMENT: number;
}

export function arrayKind(dtype: NumberDtype): ArrayKind {
  check(ARRAYS[dtype], `is of ${dtype}, which this browser lacks`, UsageError);
  return ARRAYS[dtype] as ArrayKind;
}

export const widthOf = (dtype: NumberDtype) => (dtype === "bool" ? 1 : Number(dtype.replace(/\D+/, "")) / 8);

export const isFloat = (dtype: string) => dtype.startsWith("float");

/** A copy of `bytes` as numbers. Every platform that has a browser is little-endian. */
export const numbersOf = (dtype: NumberDtype, bytes: Uint8Array) => new (arrayKind(dtype))(bytes.slice().buffer);

export function refusal(value: unknown, why: string): UsageError {
  if (value === null || value === undefined) return new UsageError(`is blank: ${why}`);
  const shown = typeof value === "string" ? JSON.stringify(value.slice(0, 40)) : `${value}`.slice(0, 40);
  return new UsageError(`cannot hold ${shown}: ${why}`);
}

const isTyped = (value: unknown): value is TypedArray => ArrayBuffer.isView(value) && !(value instanceof DataView);

const isList = (value: unknown): value is ArrayLike<unknown> => Array.isArray(value) || isTyped(value);

const describe = (shape: readonly number[]) =>
  shape.length ? `have shape [${shape.join(", ").replaceAll("-1", "any")}]` : "be a single value";

/**
 * The items of nested arrays, or of one flat typed array, in row-major order, and their shape.
 * A length of -1 in `wanted` stands for any.
 */
export function flatten(value: unknown, wanted: readonly number[]): { items: ArrayLike<unknown>; shape: number[] } {
  let shape: number[] = [];
  for (let inner = value; isList(inner) && shape.length <= wanted.length; inner = inner[0]) shape.push(inner.length);
  if (isTyped(value) && wanted.length > 1) {
    const whole = wanted.map((length) => (length < 0 ? Math.floor(value.length / -product(wanted)) : length));
    if (product(whole) === value.length) shape = whole;
  }
  const fits = shape.length === wanted.length && wanted.every((length, axis) => length < 0 || length === shape[axis]);
  if (!fits) throw new UsageError(`must ${describe(wanted)}, not ${describe(shape)}`);
  if (isTyped(value)) return { items: value, shape };
  const items: unknown[] = [];
  const walk = (part: unknown, axis: number): void => {
    if (axis === shape.length) items.push(part);
    else if (isList(part) && part.length === shape[axis]) for (let n = 0; n < part.length; n++) walk(part[n], axis + 1);
    else throw new UsageError(`must ${describe(wanted)}, not be lists of uneven length`);
  };
  walk(value, 0);
  return { items, shape };
}

/** As `flatten`, for a list of up to `most` items of some shape. */
export function flattenList(value: unknown, shape: readonly number[], most: number) {
  const isEmpty = isList(value) && !value.length;
  const flat = isEmpty ? { items: [], shape: [0] } : flatten(value, [-1, ...shape]);
  check(flat.shape[0] <= most, `has ${flat.shape[0]} items, and max_items is ${most}`, UsageError);
  return { items: flat.items, count: flat.shape[0] };
}

function integerRange(dtype: NumberDtype, classes?: number | bigint): [number | bigint, number | bigint] {
  if (dtype === "bool") return [0, 1];
  const bits = BigInt(8 * widthOf(dtype));
  const low = dtype.startsWith("int") ? -(1n << (bits - 1n)) : 0n;
  const [least, greatest] = classes ? [0n, BigInt(classes) - 1n] : [low, low + (1n << bits) - 1n];
  return bits < 64n ? [Number(least), Number(greatest)] : [least, greatest];
}

/** The items in a new array of `dtype`. */
export function cast(items: ArrayLike<unknown>, dtype: NumberDtype, classes?: number | bigint): TypedArray {
  const kind = arrayKind(dtype);
  const array = new kind(items.length);
  const isSame = items instanceof kind || (dtype === "uint8" && items instanceof Uint8ClampedArray);
  if (isSame && !classes && dtype !== "bool") {
    array.set(items as TypedArray);
    return array;
  }
  const range = isFloat(dtype) ? undefined : integerRange(dtype, classes);
  for (let place = 0; place < items.length; place++) {
    const given = items[place];
    const item = typeof given === "boolean" ? Number(given) : given;
    if (typeof item !== "number" && typeof item !== "bigint") {
      throw refusal(given, `it takes ${dtype === "bool" ? "true or false" : "numbers"}`);
    }
    if (!range) {
      array[place] = Number(item);
      const overflowed = !Number.isFinite(array[place]) && (typeof item === "bigint" || Number.isFinite(item));
      if (overflowed) throw refusal(item, `it is too large for ${dtype}`);
    } else if (typeof item === "number" && !Number.isInteger(item)) {
      throw refusal(item, `${dtype} takes whole numbers`);
    } else if (item < range[0] || item > range[1]) {
      throw refusal(item, `${classes ? `its ${classes} classes are` : `${dtype} is`} from ${range[0]} to ${range[1]}`);
    } else if (typeof item === "number" && !Number.isSafeInteger(item)) {
      throw refusal(item, "a number this large may have been rounded; pass a bigint");
    } else {
      array[place] = typeof range[0] === "bigint" ? BigInt(item) : Number(item);
    }
  }
  return array;
}
