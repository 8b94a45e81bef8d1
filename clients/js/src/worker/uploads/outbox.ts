// Sealed shards and erasure tokens on their way out, and each player's count of tags.
//
// Sealing is random, so samples sealed twice would be stored twice. Shards are therefore committed together with the
// removal of their samples from the spool. Whoever calls a method that writes must hold the home's lock.
import type { IDBPTransaction, StoreNames } from "idb";
import { fromHex, randomBytes, sum } from "../../bytes.js";
import { type Database, EVERYONE, type Player, type Source, type Stores, spoolBytesOf } from "../../database.js";
import { DEVICE_PLAYER, secretOf } from "../../players.js";
import type { Trust } from "../network/trust.js";
import { anonymize } from "./anonymize.js";
import type { Gathering } from "./gathering.js";
import { seal } from "./shard.js";
import { tagOf, tokenOf } from "./tags.js";
import { BLOBS_MAX } from "./vault.js";

const PSEUDONYM_KEY_LIFE_MS = 30 * 86_400_000;
const UPLOAD_BYTES = 2 ** 20; // A request stops growing here: eight seconds of a slow uplink.
const STORES = ["meta", "spool", "sizes", "episodes", "players", "shards", "tokens"] satisfies StoreNames<Stores>[];

type Transaction = IDBPTransaction<Stores, typeof STORES, "readwrite">;

/** Blobs to deliver, and what removes them from the outbox afterwards. */
export interface Delivery {
  blobs: Uint8Array[];
  remove(): Promise<unknown>;
}

const stranger = (id: string): Player => ({ id, used: 0, erased: 0, hasPlayed: id === DEVICE_PLAYER });

export class Outbox {
  constructor(
    readonly db: Database,
    private readonly erasureKey: Uint8Array,
  ) {}

  secretOf(player: string): Uint8Array {
    return secretOf(this.erasureKey, fromHex(player));
  }

  async player(id: string): Promise<Player> {
    return (await this.db.get("players", id)) ?? stranger(id);
  }

  /** The spool's size, less what one tab has added if that is named. */
  async spoolBytes(but?: string): Promise<number> {
    const { store } = this.db.transaction("sizes");
    const [sizes, left] = await Promise.all([store.getAll(), but ? store.get(but) : 0]);
    return sum(sizes) - (left ?? 0);
  }

  async newestKey(): Promise<number> {
    return (await this.db.transaction("spool").store.openKeyCursor(null, "prev"))?.key ?? 0;
  }

  /** Whether the spool has anything up to the key `newest`, or a tab that is not `live` left an episode open. */
  async hasWork(newest: number, live: ReadonlySet<string>): Promise<boolean> {
    if (await this.db.getKey("spool", IDBKeyRange.upperBound(newest))) return true;
    return (await this.db.getAll("episodes")).some((episode) => !live.has(episode.tab));
  }

  async hasConsent(): Promise<boolean> {
    return (await this.db.get("meta", "consent")) === true;
  }

  async hasRequests(): Promise<boolean> {
    return (await this.db.countFromIndex("spool", "requests")) > 0;
  }

  searches(): Promise<Player[]> {
    return this.db.getAllFromIndex("players", "searching");
  }

  async isErasing(): Promise<boolean> {
    return (await this.hasRequests()) || (await this.searches()).length > 0 || (await this.db.count("tokens")) > 0;
  }

  /** Sets room aside, unless that is done or storage is full. Without it, a full spool could never be sealed. */
  async keepReserve(bytes: number): Promise<void> {
    if (await this.db.getKey("meta", "reserve")) return;
    const noise = Array.from({ length: Math.ceil(bytes / 2 ** 16) }, () => randomBytes(2 ** 16)); // Browsers compress.
    await this.db.put("meta", noise, "reserve").catch(() => {});
  }

  async releaseReserve(): Promise<void> {
    await this.db.delete("meta", "reserve");
  }

  /** Moves what was gathered from the spool to the outbox. */
  async seal(gathering: Gathering, trust: Trust, live: ReadonlySet<string>): Promise<void> {
    const stored = (await this.db.get("meta", "pseudonyms")) as { key: Uint8Array; madeAt: number } | undefined;
    // A clock that jumps back must not keep a key for ever.
    const isFresh = stored && Math.abs(Date.now() - stored.madeAt) < PSEUDONYM_KEY_LIFE_MS;
    const pseudonyms = isFresh ? stored : { key: randomBytes(32), madeAt: Date.now() };
    const players = new Map<string, Player>();
    const shards: { player: string; data: Uint8Array }[] = [];
    for (const { player: id, batch } of gathering.batches()) {
      const player = players.get(id) ?? { ...(await this.player(id)), hasPlayed: true };
      players.set(id, player);
      anonymize(batch.stream, batch.parts, pseudonyms.key);
      const sealed = await seal(batch, trust, () => tagOf(this.secretOf(id), player.used++));
      shards.push(...sealed.map((data) => ({ player: id, data })));
    }
    await this.#write(async (transaction) => {
      await transaction.objectStore("spool").delete(IDBKeyRange.upperBound(gathering.lastKey));
      await shrink(transaction, gathering.spoolBytes, live);
      await transaction.objectStore("meta").put(pseudonyms, "pseudonyms");
      for (const player of players.values()) await transaction.objectStore("players").put(player);
      for (const shard of shards) await transaction.objectStore("shards").add(shard);
      const episodes = transaction.objectStore("episodes");
      await Promise.all(
        [...gathering.episodes].map(([slot, open]) => (open ? episodes.put(open) : episodes.delete(slot))),
      );
    });
  }

  /** The part of each waiting erasure that needs no network. It queues the tokens that this home knows of. */
  async eraseHere(): Promise<void> {
    for (const key of await this.db.getAllKeysFromIndex("spool", "requests")) {
      await this.#write(async (transaction) => {
        const [spool, players] = [transaction.objectStore("spool"), transaction.objectStore("players")];
        const request = (await spool.get(key)) as { forget: string };
        const isTheirs = ({ player }: { player: string }) => request.forget === EVERYONE || player === request.forget;
        const spooled = await dropPlay(transaction, key, isTheirs);
        await spool.delete(key);
        await shrink(transaction, spoolBytesOf(request));
        for await (const cursor of transaction.objectStore("shards")) if (isTheirs(cursor.value)) await cursor.delete();
        const named = request.forget === EVERYONE ? [DEVICE_PLAYER, ...(await players.getAllKeys())] : [request.forget];
        for (const id of new Set([...named, ...spooled])) {
          const player = (await players.get(id)) ?? stranger(id);
          await queueTokens(transaction, id, player.erased, player.used);
          await players.put({
            ...player,
            erased: player.used,
            hasPlayed: player.hasPlayed || spooled.has(id),
            searching: 1,
          });
        }
        if (request.forget === EVERYONE) await transaction.objectStore("meta").delete("pseudonyms");
      });
    }
  }

  /** Another copy of this home, or the studio, has erased the player. Drops what earlier visits left unsent. */
  dropEarlierPlay(player: string, live: ReadonlySet<string>): Promise<unknown> {
    const isEarlier = (source: Source) => source.player === player && !live.has(source.tab);
    return this.#write((transaction) => dropPlay(transaction, Infinity, isEarlier));
  }

  /** Passes the tags before `end`, and queues their tokens if the player is being erased. `isFinal` ends that search. */
  advance(player: Player, end: number, isFinal = false): Promise<unknown> {
    return this.#write(async (transaction) => {
      const players = transaction.objectStore("players");
      if (!end && !player.hasPlayed) return isFinal && players.delete(player.id);
      // The token of one unused tag tells each other copy of the home of the erasure, when it next seals.
      const used = isFinal ? end + 1 : end;
      if (player.searching) await queueTokens(transaction, player.id, player.used, used);
      const erased = player.searching && player.erased === player.used ? used : player.erased;
      return players.put({
        id: player.id,
        used,
        erased,
        hasPlayed: true,
        searching: isFinal ? undefined : player.searching,
      });
    });
  }

  async nextShards(): Promise<Delivery | undefined> {
    const blobs: Uint8Array[] = [];
    let [last, bytes] = [0, 0];
    for await (const { key, value } of this.db.transaction("shards").store) {
      bytes += value.data.length;
      if (blobs.length === BLOBS_MAX || (blobs.length && bytes > UPLOAD_BYTES)) break;
      blobs.push(value.data);
      last = key;
    }
    return blobs.length ? { blobs, remove: () => this.db.delete("shards", IDBKeyRange.upperBound(last)) } : undefined;
  }

  async nextTokens(): Promise<Delivery | undefined> {
    const cursor = await this.db.transaction("tokens").store.openCursor();
    if (!cursor) return undefined;
    const { key, value } = cursor;
    const [secret, stop] = [this.secretOf(value.player), Math.min(value.stop, value.start + BLOBS_MAX)];
    return {
      blobs: Array.from({ length: stop - value.start }, (_, n) => tokenOf(secret, value.start + n)),
      remove: () =>
        stop < value.stop ? this.db.put("tokens", { ...value, start: stop }, key) : this.db.delete("tokens", key),
    };
  }

  /** All of `work` is committed and on disk, or none of it. */
  async #write(work: (transaction: Transaction) => Promise<unknown>): Promise<void> {
    const transaction = this.db.transaction(STORES, "readwrite", { durability: "strict" });
    const aborting = (error: unknown) => {
      if (!transaction.error) transaction.abort();
      throw error;
    };
    await Promise.all([work(transaction).catch(aborting), transaction.done]);
  }
}

async function queueTokens(transaction: Transaction, player: string, start: number, stop: number): Promise<void> {
  if (start < stop) await transaction.objectStore("tokens").add({ player, start, stop });
}

/** Deletes matching episodes, and matching pieces before the key `until`. Returns whose they were. */
async function dropPlay(transaction: Transaction, until: number, matches: (source: Source) => boolean) {
  const players = new Set<string>();
  let bytes = 0;
  for await (const cursor of transaction.objectStore("spool").iterate(IDBKeyRange.upperBound(until))) {
    if ("forget" in cursor.value || !matches(cursor.value)) continue;
    players.add(cursor.value.player);
    bytes += spoolBytesOf(cursor.value);
    await cursor.delete();
  }
  for await (const cursor of transaction.objectStore("episodes")) if (matches(cursor.value)) await cursor.delete();
  await shrink(transaction, bytes);
  return players;
}

/** Counts bytes that left the spool. Given the tabs that are `live`, it also folds in the counts of all others. */
async function shrink(transaction: Transaction, bytes: number, live?: ReadonlySet<string>): Promise<void> {
  const sizes = transaction.objectStore("sizes");
  let rest = -bytes;
  for await (const cursor of sizes) {
    if (cursor.key && (!live || live.has(cursor.key))) continue;
    rest += cursor.value;
    await cursor.delete();
  }
  await sizes.put(rest, "");
}
