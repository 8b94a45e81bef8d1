// The home: one IndexedDB database for each network, shared by every tab of the site and by their workers.
//
// Pages only append to the spool, with no read before it, so that a write can commit while the tab closes.
// A worker changes the spool and the outbox only while it holds the home's lock.
import { type DBSchema, type IDBPDatabase, openDB } from "idb";

const PIECE_OVERHEAD_BYTES = 400; // About what a piece takes besides its rows.

/** What was true of the game while some samples were recorded. */
export interface Context {
  build: string;
  bot: boolean;
  versions: Record<string, string>;
  assigned: Record<string, string>;
  fallback: string[];
  units: Record<string, Uint8Array>;
}

export type PackedValues = Record<string, Uint8Array>;

export interface Ending {
  end: "terminated" | "truncated" | "abandoned";
  outcome: PackedValues;
  final: PackedValues;
  /** It says nothing of its own, and is dropped if none of the episode's samples was kept. */
  ifAnyRows?: boolean;
}

/** Whose play it is, and of what. `slot` names an episode within the home, and never leaves it. */
export interface Source {
  tab: string;
  slot: string;
  player: string;
  schema: string;
  stream: string;
  context: Context;
}

/** Consecutive packed rows of one episode, or its ending. */
export interface Piece extends Source {
  rows: Uint8Array;
  ending?: Ending;
}

/** Asks to erase what came before it in the spool, and all that was sent. `forget` is a player's id or EVERYONE. */
export interface ErasureRequest {
  forget: string;
}

export const EVERYONE = "*";

/** An episode of which some rows are sealed. */
export interface OpenEpisode extends Source {
  id: Uint8Array;
  offset: number;
}

export interface Player {
  id: string;
  /** The counter of the next erasure tag. Another copy of the home may have counted further. */
  used: number;
  /** The tokens below this counter have been shown, or are queued. */
  erased: number;
  /** False for a name that only a request to be forgotten has brought here. */
  hasPlayed: boolean;
  /** Set while an erasure has yet to ask the network for shards that this home does not know of. */
  searching?: 1;
}

export interface Stores extends DBSchema {
  /** Keys, consent, schemas, the charter, releases and assignments. */
  meta: { key: string; value: unknown };
  spool: { key: number; value: Piece | ErasureRequest; indexes: { requests: string } };
  /** They add up to the spool's size. Each tab keeps what it has added, and workers keep the rest under "". */
  sizes: { key: string; value: number };
  episodes: { key: string; value: OpenEpisode };
  players: { key: string; value: Player; indexes: { searching: number } };
  shards: { key: number; value: { player: string; data: Uint8Array } };
  tokens: { key: number; value: { player: string; start: number; stop: number } };
  /** By model and hash. */
  versions: { key: [string, string]; value: unknown };
}

export type Database = IDBPDatabase<Stores>;

export const spoolBytesOf = (entry: Piece | ErasureRequest) =>
  PIECE_OVERHEAD_BYTES + ("rows" in entry ? entry.rows.length : 0);

/** A page holds this lock for as long as its node is open, so others can tell when its episodes were abandoned. */
export const tabLock = (tab: string) => `peerloom/tab/${tab}`;

/** Fails where the browser gives the page no storage, or a later release of the package has changed the database. */
export async function openDatabase(name: string): Promise<Database> {
  const db: Database = await openDB<Stores>(name, 1, {
    upgrade(fresh) {
      for (const store of ["meta", "sizes", "versions"] as const) fresh.createObjectStore(store);
      for (const store of ["shards", "tokens"] as const) fresh.createObjectStore(store, { autoIncrement: true });
      fresh.createObjectStore("spool", { autoIncrement: true }).createIndex("requests", "forget");
      fresh.createObjectStore("episodes", { keyPath: "slot" });
      fresh.createObjectStore("players", { keyPath: "id" }).createIndex("searching", "searching");
    },
    blocking: () => db.close(),
  });
  return db;
}
