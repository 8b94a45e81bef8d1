// Spool, seal, outbox, upload, in rounds: every `sealAfterS`, and whenever it is woken.
//
// Each tab has a worker, and they take turns under one lock. A round deals with every tab's samples, those of closed
// tabs too. Requests to be forgotten come first, and need neither consent nor a network to take effect here.
import { EVERYONE, tabLock } from "../../database.js";
import { isStorageFull, messageOf, PeerloomError } from "../../errors.js";
import { Backoff, Signal, within } from "../../waiting.js";
import type { Edges } from "../network/edges.js";
import { RefusedError } from "../network/rpc.js";
import { Gathering } from "./gathering.js";
import type { Outbox } from "./outbox.js";
import { ERASURE_GAP, searchTags } from "./tags.js";
import { deliver, SHARD, TOKEN } from "./vault.js";

const GATHER_BYTES = 16 * 2 ** 20;
const GATHER_BYTES_MIN = 2 ** 15;
const PAUSE_S = 0.2; // After a failure, however often the game asks for a flush.

async function liveTabs(): Promise<string[]> {
  const names = ((await navigator.locks.query()).held ?? []).map((lock) => lock.name ?? "");
  return names.filter((name) => name.startsWith(tabLock(""))).map((name) => name.slice(tabLock("").length));
}

export class Device {
  ticket: Uint8Array = new Uint8Array();
  #problem?: string;
  #gatherBytes = GATHER_BYTES;
  #round = new AbortController();
  readonly #woken = new Signal();
  readonly #changed = new Signal();
  /** The players whose tags every edge was asked about during this visit. */
  readonly #checked = new Set<string>();
  // The count of wake-ups, and the last one after which each thing happened.
  #asked = 0;
  #erased = -1;
  #sent = -1;
  #withheld = -1;
  #failed = -1;

  constructor(
    private readonly outbox: Outbox,
    private readonly edges: Edges,
    private readonly lock: string,
    private readonly tab: string,
    private readonly reserveBytes: number,
  ) {}

  async run(sealAfterS: number, onRound: (otherBytes: number) => void): Promise<never> {
    const backoff = new Backoff();
    for (;;) {
      const [woken, asked] = [this.#woken.next, this.#asked];
      this.#round = new AbortController();
      const { signal } = this.#round;
      let [delayS, pauseS] = [sealAfterS, 0];
      try {
        await navigator.locks.request(this.lock, () => this.#runRound(asked, signal));
        this.#problem = undefined;
        backoff.reset();
      } catch (error) {
        if (isStorageFull(error)) {
          this.#gatherBytes = Math.max(GATHER_BYTES_MIN, this.#gatherBytes / 64);
          await this.outbox.releaseReserve().catch(() => {});
        }
        if (!signal.aborted) {
          [this.#problem, this.#failed, delayS] = [messageOf(error), asked, backoff.delayS()];
          pauseS = Math.max(PAUSE_S, error instanceof RefusedError ? Math.min(60, error.retryAfterS) : 0);
          this.edges.count("sending_deferred");
        }
      }
      await this.outbox.spoolBytes(this.tab).then(onRound, () => {});
      this.#changed.fire();
      await within(
        pauseS,
        this.#changed.until(() => signal.aborted),
      );
      await within(delayS, woken);
    }
  }

  wake(): number {
    this.#woken.fire();
    return ++this.#asked;
  }

  /** Consent has changed, or a player is to be forgotten: cancels any upload, and starts over. */
  interrupt(): void {
    this.#round.abort();
    this.#changed.fire();
    this.wake();
  }

  /** Resolves once all that was spooled is acknowledged. False if some of it is held back for want of consent. */
  async flush(): Promise<boolean> {
    const asked = this.wake();
    await this.#changed.until(() => Math.max(this.#sent, this.#withheld) >= asked);
    return this.#sent >= asked;
  }

  /** Resolves once the network has accepted every erasure asked for so far, to whether `player` ever played. */
  async forgotten(player: string): Promise<boolean> {
    const asked = this.wake();
    await this.#changed.until(() => this.#erased >= asked);
    return player === EVERYONE || (await this.outbox.player(player)).hasPlayed;
  }

  /** Unlike `flush`, it gives up at the first failure. */
  async lastTry(): Promise<void> {
    const asked = this.wake();
    await this.#changed.until(() => Math.max(this.#sent, this.#withheld, this.#failed) >= asked);
  }

  async status() {
    const { outbox } = this;
    const [spoolBytes, outboxShards] = [await outbox.spoolBytes(), await outbox.db.count("shards")];
    return { spoolBytes, outboxShards, erasing: await outbox.isErasing(), problem: this.#problem ?? null };
  }

  async #runRound(asked: number, signal: AbortSignal): Promise<void> {
    // A tab that neither list names has written its last, and all of that is at or before `newest`.
    const before = await liveTabs();
    const newest = await this.outbox.newestKey();
    const live = new Set([...before, ...(await liveTabs())]);
    await this.outbox.eraseHere();
    const needsReserve = this.#gatherBytes === GATHER_BYTES && (await this.outbox.hasConsent());
    if (needsReserve) await this.outbox.keepReserve(this.reserveBytes);
    let unfinished: unknown;
    try {
      await this.#eraseOnNetwork(signal);
      this.#erased = asked;
      this.#changed.fire();
    } catch (error) {
      unfinished = error; // Uploads go on during an erasure.
    }
    if (await this.#sealAndSend(newest, live, signal)) [this.#sent, this.#gatherBytes] = [asked, GATHER_BYTES];
    else this.#withheld = asked;
    if (unfinished) throw unfinished;
  }

  async #eraseOnNetwork(signal: AbortSignal): Promise<void> {
    const { outbox, edges } = this;
    if (!(await outbox.isErasing())) return;
    await edges.refresh(signal);
    let isComplete = true;
    for (const player of await outbox.searches()) {
      const found = await searchTags(edges, outbox.secretOf(player.id), player.used, ERASURE_GAP, true, signal);
      const isFinal = edges.trust.edges.size - found.edges < edges.trust.quorum; // The silent ones can hide no shard.
      await outbox.advance(player, found.end, isFinal);
      isComplete &&= isFinal;
    }
    for (let next = await outbox.nextTokens(); next; next = await outbox.nextTokens()) {
      await deliver(edges, TOKEN, next.blobs, new Uint8Array(), signal);
      await next.remove();
    }
    if (!isComplete) throw new PeerloomError("too few edges answer to be sure that an erasure has found every shard");
  }

  /** Sends the spool up to the key `newest`. False if something is held back for want of consent. */
  async #sealAndSend(newest: number, live: ReadonlySet<string>, signal: AbortSignal): Promise<boolean> {
    const { outbox, edges } = this;
    for (let isRefreshed = false; ; ) {
      if (await outbox.hasRequests()) this.interrupt();
      signal.throwIfAborted();
      const shards = await outbox.nextShards();
      if (!shards && !(await outbox.hasWork(newest, live))) return true;
      if (!(await outbox.hasConsent())) return false;
      if (!isRefreshed) {
        await edges.refresh(signal); // An old charter may name a revoked key.
        isRefreshed = true;
      } else if (shards) {
        await deliver(edges, SHARD, shards.blobs, this.ticket, signal);
        await shards.remove();
        edges.count("shards_acknowledged", shards.blobs.length);
      } else {
        const gathering = await Gathering.of(outbox.db, newest, live, this.#gatherBytes);
        if (await this.#checkTags(gathering.players, live, signal)) await outbox.seal(gathering, edges.trust, live);
      }
    }
  }

  /** Makes sure that each player's next tag is unused. False if play was erased, and must be gathered again. */
  async #checkTags(players: string[], live: ReadonlySet<string>, signal: AbortSignal): Promise<boolean> {
    const { outbox, edges } = this;
    for (const id of players) {
      const player = await outbox.player(id);
      const found = await searchTags(edges, outbox.secretOf(id), player.used, 1, !this.#checked.has(id), signal);
      this.#checked.add(id);
      if (found.wasErased) await outbox.dropEarlierPlay(id, live);
      if (found.end > player.used) await outbox.advance(player, found.end);
      if (found.end > player.used)
        edges.count(found.wasErased ? "erased_by_another_copy" : "tags_used_by_another_copy");
      if (found.wasErased) return false;
    }
    return true;
  }
}
