import { randomBytes } from "../bytes.js";
import type { Database } from "../database.js";

/** Two numbers, compared first to first: a charter's root and number, or a statement's epoch and number. */
export type Order = readonly [number, number];

export const isNewer = (one: Order, other: Order) => (one[0] - other[0] || one[1] - other[1]) > 0;

/** The stored value, made first if need be. Tabs that open together get the same one. */
export async function getOrMake<T>(db: Database, key: string, make: () => T): Promise<T> {
  const transaction = db.transaction("meta", "readwrite", { durability: "strict" });
  const read = async () => {
    const stored = (await transaction.store.get(key)) as T | undefined;
    const value = stored ?? make();
    if (!stored) await transaction.store.put(value, key);
    return value;
  };
  return (await Promise.all([read(), transaction.done]))[0];
}

/** What the home keeps of the network's state. Where storage is missing or full, the worker goes on from memory. */
export class Cache {
  constructor(private readonly db: Database | undefined) {}

  async get<T>(key: string): Promise<T | undefined> {
    return (await this.#attempt((db) => db.get("meta", key))) as T | undefined;
  }

  async getAll<T>(prefix: string): Promise<T[]> {
    return ((await this.#attempt((db) => db.getAll("meta", IDBKeyRange.bound(prefix, `${prefix}~`)))) ?? []) as T[];
  }

  async put(key: string, value: unknown): Promise<void> {
    await this.#attempt((db) => db.put("meta", value, key));
  }

  /** Stores `value` unless another tab has stored a newer one. */
  async advance<T extends { order: Order }>(key: string, value: T): Promise<void> {
    await this.#attempt(async (db) => {
      const transaction = db.transaction("meta", "readwrite");
      const write = async () => {
        const stored = (await transaction.store.get(key)) as T | undefined;
        if (!stored || !isNewer(stored.order, value.order)) await transaction.store.put(value, key);
      };
      await Promise.all([write(), transaction.done]);
    });
  }

  async cohortSecret(): Promise<Uint8Array> {
    return (await this.#attempt((db) => getOrMake(db, "cohort secret", () => randomBytes(32)))) ?? randomBytes(32);
  }

  async versionsOf(model: string): Promise<string[]> {
    const keys = await this.#attempt((db) => db.getAllKeys("versions", IDBKeyRange.bound([model, ""], [model, "~"])));
    return (keys ?? []).map(([, hash]) => hash);
  }

  async getVersion<T>(model: string, hash: string): Promise<T | undefined> {
    return (await this.#attempt((db) => db.get("versions", [model, hash]))) as T | undefined;
  }

  async putVersion(model: string, hash: string, version: unknown): Promise<void> {
    await this.#attempt((db) => db.put("versions", version, [model, hash]));
  }

  async deleteVersion(model: string, hash: string): Promise<void> {
    await this.#attempt((db) => db.delete("versions", [model, hash]));
  }

  async #attempt<T>(work: (db: Database) => Promise<T>): Promise<T | undefined> {
    try {
      return this.db && (await work(this.db));
    } catch {
      return undefined;
    }
  }
}
