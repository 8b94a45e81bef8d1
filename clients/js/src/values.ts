// The plain values that the studio sets or experiments with. A page joins an experiment's count by reading its value.
import { equal } from "./bytes.js";

/** By name: the value as JSON, where "null" leaves it to the game, and the page's pseudonym in its experiment. */
export type AssignedValues = Map<string, { json: string; unit?: Uint8Array }>;

const kindOf = (value: unknown) => (Array.isArray(value) ? "list" : value == null ? undefined : typeof value);

export class GameValues {
  /** Of the experiments whose value the page has read, under their keys in a context's `units`. */
  units: Record<string, Uint8Array> = {};
  readonly #warned = new Set<string>();

  constructor(
    private assigned: AssignedValues,
    private readonly onChange: () => void,
  ) {}

  /** The value, or `fallback` if there is none or it is of another type than `fallback`. */
  get<T>(name: string, fallback: T): T {
    const { json = "null", unit } = this.assigned.get(name) ?? {};
    const value = JSON.parse(json);
    const [given, wanted] = [kindOf(value), kindOf(fallback)];
    if (given && wanted && given !== wanted) {
      if (!this.#warned.has(name))
        console.warn(`peerloom: the value '${name}' is not used: its type is ${given}, and the default's ${wanted}`);
      this.#warned.add(name);
      return fallback;
    }
    if (unit && !this.units[`value:${name}`]) {
      this.units[`value:${name}`] = unit;
      this.onChange();
    }
    return value ?? fallback;
  }

  assign(assigned: AssignedValues): void {
    const isRunning = (unit: Uint8Array) => [...assigned.values()].some((each) => each.unit && equal(each.unit, unit));
    this.assigned = assigned;
    this.units = Object.fromEntries(Object.entries(this.units).filter(([, unit]) => isRunning(unit)));
    this.onChange();
  }
}
