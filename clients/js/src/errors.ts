/** The base of every error that Peerloom raises. */
export class PeerloomError extends Error {
  override name = "PeerloomError";
}

/** The game called the package wrongly. */
export class UsageError extends PeerloomError {
  override name = "UsageError";
}

/** A value does not fit its field. `row` is its place in a batch. */
export class FieldError extends UsageError {
  override name = "FieldError";

  constructor(
    readonly field: string,
    readonly problem: string,
    readonly row?: number,
  ) {
    super(`field '${field}'${row === undefined ? "" : ` of row ${row}`} ${problem}`);
  }
}

/** A model was called with no version that could answer, and no fallback. */
export class NoModelError extends PeerloomError {
  override name = "NoModelError";
}

/** A version fails a check, or ONNX Runtime cannot load or run it. */
export class BadModelError extends PeerloomError {
  override name = "BadModelError";
}

export function check(condition: unknown, problem: string, kind = PeerloomError): asserts condition {
  if (!condition) throw new kind(problem);
}

export function messageOf(error: unknown): string {
  return String((error as Error | undefined)?.message || error);
}

export const isStorageFull = (error: unknown) => (error as Error | undefined)?.name === "QuotaExceededError";

/** Refuses anything but an object with known keys, so that `forget("ada")` cannot erase everyone. */
export function checkOptions(call: string, options: unknown, known: readonly string[]): void {
  const usage = `${call} takes its options as { ${known.join(", ")} }`;
  check(typeof options === "object" && options !== null, usage, UsageError);
  for (const key of Object.keys(options)) check(known.includes(key), `${usage}, and no '${key}'`, UsageError);
}
