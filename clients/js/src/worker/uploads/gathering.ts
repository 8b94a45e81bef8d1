import { randomBytes } from "../../bytes.js";
import { type Database, type OpenEpisode, type Piece, spoolBytesOf } from "../../database.js";
import { countRows, type Schema } from "../../schema.js";
import type { Batch, Part } from "./shard.js";

const PIECES_MAX = 8192; // Pages cannot write while they are read.

/**
 * The start of the spool, as batches. Episodes get their ids and offsets here, so that erasing a player's past needs
 * no word to the tabs that are recording: what they record next begins a new episode.
 *
 * It changes nothing. `episodes` and `lastKey` take effect when the outbox commits them with the shards.
 */
export class Gathering {
  /** The last key taken from the spool, or 0. */
  lastKey = 0;
  spoolBytes = 0;
  isExhausted = true;
  /** By slot. Those that have ended are undefined. */
  readonly episodes = new Map<string, OpenEpisode | undefined>();
  readonly #groups = new Map<string, { player: string; batch: Batch; bySlot: Map<string, Part[]> }>();
  readonly #schemas = new Map<string, Schema>();
  #opened = new Map<string, OpenEpisode>();

  /**
   * Takes about `bytesMax` of pieces, up to the key `newest`. After the last, open episodes of tabs that are not
   * `live` end as abandoned.
   */
  static async of(db: Database, newest: number, live: ReadonlySet<string>, bytesMax: number): Promise<Gathering> {
    const gathering = new Gathering();
    gathering.#opened = new Map((await db.getAll("episodes")).map((episode) => [episode.slot, episode]));
    const pieces: Piece[] = [];
    for await (const { key, value } of db.transaction("spool").store.iterate(IDBKeyRange.upperBound(newest))) {
      gathering.isExhausted = gathering.spoolBytes < bytesMax && pieces.length < PIECES_MAX;
      if (!gathering.isExhausted || "forget" in value) break;
      pieces.push(value);
      gathering.lastKey = key;
      gathering.spoolBytes += spoolBytesOf(value);
    }
    for (const piece of pieces) await gathering.#add(db, piece);
    for (const episode of gathering.isExhausted
      ? new Map([...gathering.#opened, ...gathering.episodes]).values()
      : []) {
      const ending = { end: "abandoned", outcome: {}, final: {} } as const;
      if (episode && !live.has(episode.tab)) await gathering.#add(db, { ...episode, rows: new Uint8Array(), ending });
    }
    return gathering;
  }

  get players(): string[] {
    return [...new Set([...this.#groups.values()].map((group) => group.player))];
  }

  batches(): { player: string; batch: Batch }[] {
    return [...this.#groups.values()].map(({ player, batch, bySlot }) => {
      return { player, batch: { ...batch, parts: [...bySlot.values()].flat() } };
    });
  }

  async #add(db: Database, { rows, ending, ...source }: Piece): Promise<void> {
    const { slot, player, schema: schemaId, context } = source;
    const open = this.episodes.has(slot) ? this.episodes.get(slot) : this.#opened.get(slot);
    if (!open && ending?.ifAnyRows) return;
    if (!this.#schemas.has(schemaId))
      this.#schemas.set(schemaId, (await db.get("meta", `schema/${schemaId}`)) as Schema);
    const schema = this.#schemas.get(schemaId)!;
    const stream = schema.streams[source.stream];
    const { id, offset } = open ?? { id: randomBytes(16), offset: 0 };
    const next = offset + countRows(stream.fields, rows);
    this.episodes.set(slot, ending ? undefined : { ...source, id, offset: next });

    const key = `${player}/${schemaId}/${stream.name}`;
    const batch = { stream, schemaVersion: schema.version, parts: [] };
    if (!this.#groups.has(key)) this.#groups.set(key, { player, batch, bySlot: new Map() });
    const { bySlot } = this.#groups.get(key)!;
    if (!bySlot.has(slot)) bySlot.set(slot, []);
    bySlot.get(slot)!.push({ episode: id, offset, context, rows, ending });
  }
}
