// Turns episodes into pieces of the spool.
//
// What is stored under one episode id has no gaps. When a row cannot be stored, for want of consent or room, the
// episode is cut: what came before ends as truncated, and what comes after goes on as a new episode.
import { equal, join } from "../bytes.js";
import { type Context, type Ending, EVERYONE, type PackedValues, type Piece, type Source } from "../database.js";
import { check, UsageError } from "../errors.js";
import { countRows, type Stream, valuesOf } from "../schema.js";
import { RowCodec } from "./rows.js";
import type { SpoolWriter } from "./spool.js";

const OPEN_EPISODES_MAX = 2 ** 14; // Past it, the oldest is cut, so a game that never ends its episodes leaks nothing.
const PIECE_BYTES = 2 ** 16; // Rows share a piece up to this size.
const NO_ROWS = new Uint8Array();

const cutAs = (end: Ending["end"]): Ending => ({ end, outcome: {}, final: {}, ifAnyRows: true });

/** What all episodes of one stream share. */
export class StreamCodecs {
  readonly fields: RowCodec;
  readonly outcome: RowCodec;
  /** The places of the fields that `drop_repeats` compares. */
  readonly compared: number[];

  constructor(readonly stream: Stream) {
    this.fields = new RowCodec(stream.fields, `stream '${stream.name}' declares no field`);
    this.outcome = new RowCodec(stream.outcome ?? [], `stream '${stream.name}' declares no outcome`);
    const named = stream.drop_repeats;
    this.compared = stream.fields.flatMap((field, place) =>
      (Array.isArray(named) ? named.includes(field.name) : named && field.dtype !== "timestamp") ? [place] : [],
    );
  }
}

export interface EpisodeState {
  readonly codecs: StreamCodecs;
  readonly player: string;
  bot: boolean;
  outcome: PackedValues;
  ended: boolean;
  /** Set while the spool has an episode that later rows continue. */
  source?: Source;
  previous?: Uint8Array;
}

export class Recorder {
  samples = 0;
  readonly dropped: Record<string, number> = {};
  readonly open = new Set<EpisodeState>();
  #consent = false;
  #closed = false;
  #slots = 0;
  /** Endings that could not be stored, by slot. They go before the next write. */
  readonly #owed = new Map<string, Piece>();

  constructor(
    private readonly spool: SpoolWriter | undefined,
    private readonly spoolBytesMax: number,
    private readonly origin: { tab: string; schema: string },
    private readonly contextOf: (bot: boolean) => Context,
    private readonly streamOf: (name: string) => Stream,
  ) {
    if (spool)
      spool.onLost = (entries, reason) =>
        this.#lose(
          entries.filter((entry) => "rows" in entry),
          reason,
        );
  }

  allow(consent: boolean): void {
    this.#consent = consent;
    if (!consent) for (const episode of this.open) this.#cut(episode, cutAs("truncated"));
  }

  write(episode: EpisodeState, rows: readonly Uint8Array[]): boolean {
    check(!episode.ended, "the episode has ended; start a new one", UsageError);
    const step = Math.ceil(PIECE_BYTES / episode.codecs.fields.rowBytesMax);
    for (let start = 0; start < rows.length; start += step) {
      const refusal = this.#refusal();
      if (refusal) {
        this.#cut(episode, cutAs("truncated"));
        this.#drop(refusal, rows.length - start);
        return false;
      }
      const source = this.#sourceOf(episode);
      const kept = rows.slice(start, start + step).filter((row) => !this.#isRepeat(episode, row));
      if (kept.length) this.#append({ ...source, rows: kept.length > 1 ? join(kept) : kept[0] });
      this.samples += kept.length;
    }
    return true;
  }

  finish(episode: EpisodeState, end: Ending["end"], final: PackedValues = {}): void {
    if (episode.ended) return;
    if (episode.source || !this.#refusal()) this.#sourceOf(episode);
    const ifAnyRows = end === "abandoned" && !Object.keys(episode.outcome).length;
    this.#cut(episode, { end, outcome: episode.outcome, final, ifAnyRows });
    episode.ended = true;
  }

  /** Drops what the spool does not hold yet of a player, or of EVERYONE. */
  forget(player: string): void {
    const isTheirs = (each: { player: string }) => player === EVERYONE || each.player === player;
    for (const episode of this.open) if (isTheirs(episode)) episode.outcome = {};
  }

  /** Episodes still open end as abandoned. */
  close(): void {
    for (const episode of this.open) this.#cut(episode, { ...cutAs("abandoned"), outcome: episode.outcome });
    this.#closed = true;
  }

  /** Tries again to store the endings that were lost. */
  catchUp(): void {
    for (const piece of this.#owed.values()) this.spool?.append(piece);
    this.#owed.clear();
  }

  #refusal(): string | undefined {
    if (this.#closed) return "closed";
    if (!this.#consent) return "no_consent";
    if (!this.spool) return "no_storage";
    if (this.spool.isStorageFull) return "disk_full";
    return this.spool.heldBytes >= this.spoolBytesMax ? "spool_full" : undefined;
  }

  #sourceOf(episode: EpisodeState): Source {
    if (!episode.source && this.open.size >= OPEN_EPISODES_MAX) {
      this.#cut(this.open.values().next().value!, cutAs("abandoned"));
    }
    const slot = episode.source?.slot ?? `${this.origin.tab}/${this.#slots++}`;
    const { player, codecs, bot } = episode;
    episode.source = { ...this.origin, slot, player, stream: codecs.stream.name, context: this.contextOf(bot) };
    this.open.add(episode);
    return episode.source;
  }

  #isRepeat(episode: EpisodeState, row: Uint8Array): boolean {
    if (!episode.codecs.compared.length) return false;
    const [values] = valuesOf(episode.codecs.stream.fields, row);
    const compared = join(episode.codecs.compared.map((place) => values[place]));
    const isRepeat = episode.previous !== undefined && equal(compared, episode.previous);
    episode.previous = compared;
    if (isRepeat) this.#drop("idle_repeat", 1);
    return isRepeat;
  }

  #cut(episode: EpisodeState, ending?: Ending): void {
    if (episode.source && ending) this.#append({ ...episode.source, rows: NO_ROWS, ending });
    episode.source = episode.previous = undefined;
    this.open.delete(episode);
  }

  #append(piece: Piece): void {
    this.catchUp();
    this.spool?.append(piece);
  }

  #lose(pieces: Piece[], reason: string): void {
    for (const piece of pieces) {
      const count = countRows(this.streamOf(piece.stream).fields, piece.rows);
      this.samples -= count;
      this.#drop(reason, count);
      if (this.#owed.size < OPEN_EPISODES_MAX) {
        this.#owed.set(piece.slot, { ...piece, rows: NO_ROWS, ending: cutAs("truncated") });
      }
    }
    const slots = new Set(pieces.map((piece) => piece.slot));
    for (const episode of this.open) if (slots.has(episode.source!.slot)) this.#cut(episode);
  }

  #drop(reason: string, count: number): void {
    if (count) this.dropped[reason] = (this.dropped[reason] ?? 0) + count;
  }
}
