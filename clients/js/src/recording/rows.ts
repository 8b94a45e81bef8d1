import { join } from "../bytes.js";
import type { PackedValues } from "../database.js";
import { check, FieldError, UsageError } from "../errors.js";
import { type Field, rowBytesMax, type Values } from "../schema.js";
import { isMisspelling } from "./spelling.js";
import { packDefault, packValue } from "./values.js";

const WARNINGS_MAX = 100;

const isGiven = (values: Values, name: string) => Object.hasOwn(values, name) && values[name] !== undefined;

/** Packs the values of a stream's fields, or of its outcome. Whatever does not fit throws a FieldError. */
export class RowCodec {
  readonly rowBytesMax: number;
  readonly #names: Set<string>;
  readonly #warned = new Set<string>();

  /** `undeclared` starts the warning about a name that is not among `fields`. */
  constructor(
    private readonly fields: readonly Field[],
    private readonly undeclared: string,
  ) {
    this.rowBytesMax = rowBytesMax(fields);
    this.#names = new Set(fields.map((field) => field.name));
  }

  /** One row. A field with a default may be left out. */
  pack(values: Values): Uint8Array {
    this.#checkNames(values);
    const packed = this.fields.map((field) => {
      if (isGiven(values, field.name)) return packValue(field, values[field.name]);
      if (field.default !== undefined) return packDefault(field);
      throw new FieldError(field.name, "is missing");
    });
    return join(packed);
  }

  /** Whichever fields are given, each by itself. */
  packSome(values: Values): PackedValues {
    this.#checkNames(values);
    const given = this.fields.filter((field) => isGiven(values, field.name));
    return Object.fromEntries(given.map((field) => [field.name, packValue(field, values[field.name])]));
  }

  /** An undeclared name is dropped with one warning, unless it misspells a field that is left out. */
  #checkNames(values: Values): void {
    check(typeof values === "object" && values !== null, "values go in an object, by name", UsageError);
    for (const key of Object.keys(values)) {
      if (this.#names.has(key)) continue;
      const meant = this.fields.find(({ name }) => !isGiven(values, name) && isMisspelling(key, name));
      if (meant) throw new FieldError(meant.name, `is missing (is '${key}' a misspelling?)`);
      if (!this.#warned.has(key) && this.#warned.size < WARNINGS_MAX) {
        this.#warned.add(key);
        console.warn(`peerloom: ${this.undeclared} '${key.slice(0, 80)}', so it is dropped`);
      }
    }
  }
}
