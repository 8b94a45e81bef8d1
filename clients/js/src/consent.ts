import type { Database } from "./database.js";

/** What the tabs of one home tell each other, and their workers, once it is stored. */
export interface Notice {
  /** A player who is to be forgotten. Without one, consent has changed. */
  forget?: string;
}

/** The player's choice. It is kept in the home, so it holds in every tab and on the next visit. */
export class Consent {
  given = false;
  #changes = 0;
  #isStored = true;
  #storing = Promise.resolve();

  constructor(
    private readonly db: Database | undefined,
    private readonly channel: BroadcastChannel,
    private readonly onChange: (given: boolean) => void,
  ) {}

  set(given: boolean): void {
    this.#changes++;
    this.#adopt(given);
    this.#storing = this.#store();
  }

  /** Takes up what the home says, unless this tab has chosen since. */
  async reload(): Promise<void> {
    const changes = this.#changes;
    const stored = await this.db?.get("meta", "consent").catch(() => false);
    if (changes === this.#changes && (this.#isStored || !stored)) this.#adopt(stored === true);
  }

  /** Resolves once the choice is stored. It tries again if storage was full. */
  stored(): Promise<void> {
    if (!this.#isStored) this.#storing = this.#store();
    return this.#storing;
  }

  #adopt(given: boolean): void {
    this.given = given;
    this.onChange(given);
  }

  async #store(): Promise<void> {
    try {
      const transaction = this.db!.transaction("meta", "readwrite", { durability: "strict" });
      // A withdrawal deletes, which works when storage is full.
      const request = this.given ? transaction.store.put(true, "consent") : transaction.store.delete("consent");
      transaction.commit();
      await Promise.all([request, transaction.done]);
      this.#isStored = true;
      this.channel.postMessage({} satisfies Notice);
    } catch {
      this.#isStored = false;
    }
  }
}
