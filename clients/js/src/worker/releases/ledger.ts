// The newest releases and heartbeat that this browser has verified. `admit` is the only way in.
// See "Formats" in docs/releases.md.
import { equal, hex } from "../../bytes.js";
import { check } from "../../errors.js";
import type { Signature } from "../../models/signature.js";
import { Signal, steadyTime } from "../../waiting.js";
import { type Cache, isNewer, type Order } from "../cache.js";
import type { Edges } from "../network/edges.js";
import { cidOf, verified } from "../network/trust.js";

export interface Experiment {
  id: Uint8Array;
  /** A choice is a version's hash, or a value as JSON. */
  arms: { choice: string; percent: number }[];
}

export interface Plan {
  stable?: string | null;
  trial?: { version: string; percent: number; salt: Uint8Array; stage_id: Uint8Array } | null;
  scheduled?: { version: string; at: number } | null;
  earlier?: string[];
  experiment?: Experiment | null;
  values?: { name: string; json: string; experiment?: Experiment | null }[];
}

/** A payload that makes `target`: a diff from `base`, or a snapshot if there is none. */
export interface Step {
  base: string | null;
  target: string;
  size: number;
  cid: Uint8Array;
  artifact?: { chunks: Uint8Array[] } | null;
}

interface Statement {
  epoch: number;
  number: number;
  issued_at: number;
}

export interface Release extends Statement {
  model: string;
  plan: Plan;
  signatures: Record<string, Signature>;
  steps: Step[];
  /** In place of `plan` and `signatures`, for a reader that checks outputs. */
  full?: Pick<Release, "plan" | "signatures"> | null;
}

interface Heartbeat extends Statement {
  newest: Record<string, number>;
  charter: Order;
  lifetime_s: number;
}

/** Nothing here is believed until it is verified, except `age_s`. */
export interface News {
  charter: Order;
  release?: Uint8Array | null;
  heartbeat?: Uint8Array | null;
  payloads?: Uint8Array[];
  age_s?: number;
}

interface Signed<T> {
  statement: T;
  order: Order;
  envelope: Uint8Array;
}

export class Ledger {
  readonly changed = new Signal();
  /** Whether the heartbeat's age comes from an edge, and not from this browser's clock. */
  isConfirmed = false;
  /** The payloads that came with each model's release, by CID in hexadecimal. */
  readonly payloads = new Map<string, Map<string, Uint8Array>>();
  readonly #releases = new Map<string, Signed<Release>>();
  #heartbeat?: Signed<Heartbeat>;
  /** When the heartbeat was issued, on the steady clock. */
  #issuedAt = 0;

  private constructor(
    private readonly edges: Edges,
    private readonly cache: Cache,
  ) {}

  /** What was stored is verified again, and left out if its key has been replaced. */
  static async open(edges: Edges, cache: Cache): Promise<Ledger> {
    const ledger = new Ledger(edges, cache);
    for (const { envelope, issuedAtMs } of await cache.getAll<{ envelope: Uint8Array; issuedAtMs?: number }>(
      "ledger/",
    )) {
      try {
        if (issuedAtMs === undefined) {
          const release = ledger.#verify<Release>(envelope, "release");
          ledger.#releases.set(release.statement.model, release);
        } else {
          ledger.#heartbeat = ledger.#verify(envelope, "heartbeat");
          ledger.#issuedAt = steadyTime() - Math.max(0, Date.now() - issuedAtMs) / 1000;
        }
      } catch {}
    }
    return ledger;
  }

  /** Takes what is newer, and says whether anything was. Throws if `news` is forged, or older than what is held. */
  async admit(news: News): Promise<boolean> {
    const release = news.release ? this.#verify<Release>(news.release, "release") : undefined;
    const beat = news.heartbeat ? this.#verify<Heartbeat>(news.heartbeat, "heartbeat") : undefined;
    const isNewRelease = release && isNew(release, this.#releases.get(release.statement.model));
    const isNewBeat = beat && isNew(beat, this.#heartbeat);
    if (release && isNewRelease) {
      const { statement, order, envelope } = release;
      // Saved before it takes effect, so that a reload cannot bring an older release back.
      await this.cache.advance(`ledger/release/${statement.model}`, { order, envelope });
      this.#releases.set(statement.model, release);
      this.payloads.set(statement.model, new Map((news.payloads ?? []).map((data) => [hex(cidOf(data)), data])));
    }
    if (beat && (isNewBeat || !this.isConfirmed)) {
      const ageS = Number.isFinite(news.age_s) ? Math.max(0, news.age_s!) : 0;
      [this.#heartbeat, this.#issuedAt, this.isConfirmed] = [beat, steadyTime() - ageS, true];
      const { order, envelope } = beat;
      await this.cache.advance("ledger/heartbeat", { order, envelope, issuedAtMs: Date.now() - 1000 * ageS });
    }
    this.changed.fire();
    return Boolean(isNewRelease || isNewBeat);
  }

  release(model: string): Release | undefined {
    const statement = this.#releases.get(model)?.statement;
    return statement?.epoch === this.edges.trust.releaseEpoch ? statement : undefined;
  }

  /** The newest charter that the studio has named. */
  get charterOrder(): Order {
    return this.#heartbeat?.statement.charter ?? [0, 0];
  }

  /** What to tell an edge. After a start it asks for the held heartbeat too, to learn its true age. */
  held() {
    const [epoch, number] = this.#heartbeat?.order ?? [0, 0];
    return {
      releases: Object.fromEntries([...this.#releases].map(([model, { order }]) => [model, order])),
      heartbeat: [epoch, this.isConfirmed ? number : Math.max(0, number - 1)],
    };
  }

  /** Whether the heartbeat names a release that is not here. */
  isBehind(): boolean {
    const newest = Object.entries(this.#currentBeat()?.newest ?? {});
    return newest.some(([model, number]) => (this.release(model)?.number ?? 0) < number);
  }

  studioTime(): number | undefined {
    return this.#heartbeat && this.#heartbeat.statement.issued_at + steadyTime() - this.#issuedAt;
  }

  whyStale(): string | undefined {
    const [beat, ageS] = [this.#currentBeat(), steadyTime() - this.#issuedAt];
    if (!beat) return "no heartbeat from the studio has arrived";
    if (ageS > beat.lifetime_s) return `the studio's last heartbeat is ${Math.round(ageS)} s old`;
    return this.isBehind() ? "the studio has a newer release, which has not arrived" : undefined;
  }

  #currentBeat(): Heartbeat | undefined {
    const statement = this.#heartbeat?.statement;
    return statement?.epoch === this.edges.trust.releaseEpoch ? statement : undefined;
  }

  #verify<T extends Statement>(envelope: Uint8Array, purpose: string): Signed<T> {
    const { root, network, releaseEpoch } = this.edges.trust;
    const copy = envelope.slice(); // Or it would keep, and store, the whole message that it came in.
    const statement = verified<T & Pick<Release, "full">>(copy, root.release_key, purpose, network);
    check(statement.epoch === releaseEpoch, `the ${purpose} is of key epoch ${statement.epoch}, not ${releaseEpoch}`);
    return {
      statement: { ...statement, ...statement.full },
      order: [statement.epoch, statement.number],
      envelope: copy,
    };
  }
}

export class ReplayError extends Error {}

/** The request said what is held here, so an honest edge sends nothing older. */
function isNew(offered: Signed<unknown>, held?: Signed<unknown>): boolean {
  if (held && equal(offered.envelope, held.envelope)) return false;
  if (held && !isNewer(offered.order, held.order)) throw new ReplayError("an edge sent an older statement");
  return true;
}
