// A lossy change to one tensor: a core of integers, times a step for each row and one for each column.
// The core is sent whole, or as the product of two thin matrices. Each rounding here is part of the format.
import { type NumberDtype, numbersOf } from "../../arrays.js";
import { bytesOf, product } from "../../bytes.js";
import { LEVELS } from "./rans.js";

type Levels = [base: number, slope: number, rows: Uint8Array, columns: Uint8Array];

export type Delta = [
  scale: number,
  rowSteps: Uint8Array,
  columnSteps: Uint8Array,
  weights: Uint8Array,
  levels: Levels[],
];

/** An empty list stands for zeros. */
const signedAt = (bytes: Uint8Array, place: number) => (bytes.length ? (bytes[place] << 24) >> 24 : 0);

/** Exact, which `**` is not bound to be. */
const powerOfTwo = (exponent: number) =>
  exponent < 0 ? 1 / Number(1n << BigInt(-exponent)) : Number(1n << BigInt(exponent));

/** 1, 1.5, 2, 3, 4... for steps of 0, 1, 2, 3, 4... */
const stepSizes = (steps: Uint8Array, length: number) =>
  Float64Array.from({ length }, (_, n) => (1 + (signedAt(steps, n) & 1) / 2) * powerOfTwo(signedAt(steps, n) >> 1));

/** Rows follow the first axis longer than one. A vector is one row. */
function matrixShape(shape: readonly number[]): [number, number] {
  const long = shape.filter((length) => length !== 1);
  return long.length > 1 ? [long[0], product(long.slice(1))] : [1, product(long)];
}

/** For each factor, the level of each of its numbers, which picks the table that codes it. */
export function levelsOf([, rowSteps, columnSteps, weights, levels]: Delta, shape: readonly number[]): Uint8Array[] {
  const [rows, columns] = matrixShape(shape);
  const axes = [
    { length: rows, steps: rowSteps },
    ...(weights.length ? [{ length: weights.length, steps: weights }] : []),
    { length: columns, steps: columnSteps },
  ];
  return levels.map(([base, slope, rowLevels, columnLevels], factor) => {
    const [down, across] = [axes[factor], axes[factor + 1]];
    const matrix = new Uint8Array(down.length * across.length);
    for (let row = 0, place = 0; row < down.length; row++) {
      const start = base + signedAt(rowLevels, row) - slope * signedAt(down.steps, row);
      for (let column = 0; column < across.length; column++) {
        const level = start + signedAt(columnLevels, column) - slope * signedAt(across.steps, column);
        matrix[place++] = Math.min(Math.max(level, 0), LEVELS - 1);
      }
    }
    return matrix;
  });
}

export function addDelta(old: Uint8Array, dtype: NumberDtype, shape: number[], delta: Delta, factors: Int16Array[]) {
  const [scale, rowSteps, columnSteps, weights] = delta;
  const [[rows, columns], [left, right]] = [matrixShape(shape), factors];
  const scaleSize = (16 + (scale & 15)) * powerOfTwo((scale >> 4) - 4);
  const [rowSizes, rankSizes] = [stepSizes(rowSteps, rows), stepSizes(weights, weights.length)];
  const columnSizes = Float32Array.from(stepSizes(columnSteps, columns), (size) => size * scaleSize);
  const values = numbersOf(dtype, old);
  const core = new Float64Array(columns);
  for (let row = 0, place = 0; row < rows; row++) {
    if (right) core.fill(0);
    else core.set(left.subarray(place, place + columns));
    for (let rank = 0; rank < weights.length; rank++) {
      const weight = left[row * weights.length + rank] * 2 * rankSizes[rank];
      for (let column = 0; column < columns; column++) core[column] += weight * right[rank * columns + column];
    }
    for (let column = 0; column < columns; column++, place++) {
      const change = Math.fround(Math.fround(Math.fround(core[column]) * columnSizes[column]) * rowSizes[row]);
      const sum = (values[place] as number) + change;
      values[place] = dtype === "float64" ? sum : Math.fround(sum);
    }
  }
  return bytesOf(values);
}
