// The device's memory: the newest samples that a page has given one model for one player. Nothing sends it anywhere.
// It holds plain values and no model's state, so it works before the first version and outlasts every release.
import { type Database, EVERYONE } from "../database.js";
import { check, messageOf, UsageError } from "../errors.js";
import type { Values } from "../schema.js";

const SAMPLES_MAX = 1000;
const SAMPLE_VALUES_MAX = 1024;

/** A value that is one number, or else its numbers in row-major order. */
export type Remembered = number | number[];
type Sample = Record<string, Remembered>;

const prefixOf = (player: string) => `memory/${player === EVERYONE ? "" : `${player}/`}`;
const rangeOf = (player: string) => IDBKeyRange.bound(prefixOf(player), `${prefixOf(player)}\uffff`);

/** Deletes one player's memory, or everyone's. Resolves to whether there was any. */
export async function eraseMemory(db: Database, player: string): Promise<boolean> {
  const { store, done } = db.transaction("meta", "readwrite");
  const [count] = await Promise.all([store.count(rangeOf(player)), store.delete(rangeOf(player)), done]);
  return count > 0;
}

export class Memory {
  readonly #key: string;

  constructor(
    private readonly db: Database | undefined,
    player: string,
    model: string,
  ) {
    this.#key = prefixOf(player) + model;
  }

  async remember(samples: readonly Values[]): Promise<boolean> {
    const added = samples.slice(-SAMPLES_MAX).map(sampleOf);
    if (!this.db) return false;
    try {
      const { store, done } = this.db.transaction("meta", "readwrite");
      const append = async (old: unknown) =>
        store.put([...((old as Sample[]) ?? []), ...added].slice(-SAMPLES_MAX), this.#key);
      await Promise.all([store.get(this.#key).then(append), done]);
      return true;
    } catch (error) {
      console.warn(`peerloom: nothing can be remembered: ${messageOf(error)}`);
      return false;
    }
  }

  /** A column for each value of the newest sample. Where an older sample lacks one, the next one's is used. */
  async recall(): Promise<Record<string, Remembered[]>> {
    const samples = ((await this.db?.get("meta", this.#key).catch(() => undefined)) as Sample[] | undefined) ?? [];
    const lengthOf = (value: Remembered) => (typeof value === "number" ? -1 : value?.length);
    const columns = Object.entries(samples.at(-1) ?? {}).map(([name, newest]) => {
      let next = newest;
      const column = samples.toReversed().map((sample) => {
        if (lengthOf(sample[name]) === lengthOf(newest)) next = sample[name];
        return next;
      });
      return [name, column.reverse()];
    });
    return Object.fromEntries(columns);
  }
}

function sampleOf(values: Values): Sample {
  const sample = Object.entries(values ?? {}).map(([name, value]) => [name, numbersOf(name, value)] as const);
  const size = sample.flatMap(([, value]) => value).length;
  check(sample.length, "give at least one value to remember", UsageError);
  check(
    size <= SAMPLE_VALUES_MAX,
    `a remembered sample may hold ${SAMPLE_VALUES_MAX} numbers, not ${size}`,
    UsageError,
  );
  return Object.fromEntries(sample);
}

function numbersOf(name: string, value: unknown): Remembered {
  if (Array.isArray(value) || ArrayBuffer.isView(value))
    return Array.from(value as ArrayLike<unknown>).flatMap((each) => numbersOf(name, each));
  const isExact = typeof value === "bigint" ? Number.isSafeInteger(Number(value)) : Number.isFinite(value);
  check(
    isExact || typeof value === "boolean",
    `only finite numbers can be remembered, and '${name}' is ${value}`,
    UsageError,
  );
  return Number(value);
}
