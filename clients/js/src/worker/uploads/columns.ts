// A shard's body. See "Body" and "Transforms" in docs/formats.md. Browsers have gzip built in, and not zstd.
import { join } from "../../bytes.js";
import { COUNT_BYTES, elementsOf, type Field, itemBytes, valueBytes } from "../../schema.js";

const [PLAIN, XOR, SUBTRACT] = [0, 1, 2];
const [ROWS, PLANES, SERIES] = [0, 4, 8];
const COUNTS: Field = { name: "count", dtype: "uint32" };
const TRIAL_BYTES = 2 ** 15;
const TRIAL_ROWS_MIN = 4;
const TRIAL_BYTES_MIN = 256; // A smaller column has nothing to gain.

export async function gzip(parts: Uint8Array[]): Promise<Uint8Array> {
  const stream = new Response(join(parts)).body!.pipeThrough(new CompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** A field's packed values as a column. A list gives two: its counts, and every first item, every second and so on. */
export async function columnsOf(field: Field, values: readonly Uint8Array[]) {
  const size = valueBytes(field);
  if (!field.max_items) return [await columnOf(field, join(values), size)];
  const byPlace: Uint8Array[][] = [];
  for (const items of values.map((value) => elementsOf(field, value))) {
    for (let place = 0; place * size < items.length; place++) {
      byPlace[place] ??= [];
      byPlace[place].push(items.subarray(place * size, (place + 1) * size));
    }
  }
  const counts = join(values.map((value) => value.subarray(0, COUNT_BYTES)));
  return [await columnOf(COUNTS, counts, COUNT_BYTES), await columnOf(field, join(byPlace.flat()), size)];
}

/** A column with rows of `size` bytes, under the transform with which a sample of it compresses best. */
export async function columnOf(field: Field, column: Uint8Array, size: number) {
  const width = field.dtype === "text" || field.dtype === "identifier" ? 1 : itemBytes(field);
  const layouts = [ROWS, ...(width > 1 ? [PLANES] : []), ...(size > width ? [SERIES] : [])];
  const candidates = layouts.flatMap((layout) => [PLAIN, XOR, SUBTRACT].map((prediction) => prediction | layout));
  const sample = column.subarray(0, size * Math.max(TRIAL_ROWS_MIN, Math.floor(TRIAL_BYTES / size)));
  let [transform, smallest] = [PLAIN, Infinity];
  for (const candidate of column.length < TRIAL_BYTES_MIN ? [] : candidates) {
    const { length } = await gzip([transformed(candidate, sample, size, width)]);
    if (length < smallest) [transform, smallest] = [candidate, length];
  }
  return { transform, data: transformed(transform, column, size, width) };
}

/** `column` has rows of `size` bytes, which hold little-endian values of `width` bytes. */
function transformed(transform: number, column: Uint8Array, size: number, width: number): Uint8Array {
  const [prediction, layout] = [transform & 3, transform & 12];
  const [rows, values] = [column.length / size, size / width];
  const [rowStride, valueStride, byteStride] =
    layout === ROWS ? [size, width, 1] : layout === PLANES ? [values, 1, rows * values] : [1, rows, rows * values];
  const output = new Uint8Array(column.length);
  for (let row = 0, place = 0; row < rows; row++) {
    for (let value = 0; value < values; value++) {
      for (let byte = 0, borrow = 0; byte < width; byte++, place++) {
        const before = prediction !== PLAIN && row ? column[place - size] : 0;
        const residual = prediction === XOR ? column[place] ^ before : column[place] - before - borrow;
        borrow = residual < 0 ? 1 : 0;
        output[row * rowStride + value * valueStride + byte * byteStride] = residual;
      }
    }
  }
  return output;
}
