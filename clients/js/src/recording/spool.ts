import { type Database, type ErasureRequest, type Piece, spoolBytesOf } from "../database.js";
import { isStorageFull } from "../errors.js";

type Entry = Piece | ErasureRequest;

/**
 * Appends to the spool. A write starts as soon as the game's task ends, or else when the write before it has ended,
 * so that slow storage gets fewer and larger transactions.
 */
export class SpoolWriter {
  /** Called with entries that could not be stored, and the reason. */
  onLost: (entries: Entry[], reason: string) => void = () => {};
  /** Bytes that this tab has stored so far. */
  writtenBytes = 0;
  /** The spool's size without `writtenBytes`, when the worker last looked. Sealing makes it negative. */
  otherBytes = 0;
  #waiting: Entry[] = [];
  #waitingBytes = 0;
  #next = Promise.withResolvers<boolean>();
  #last = Promise.resolve(true);
  #writes = 0;
  #resumeAtBytes = Infinity;

  /** `onBacklog` is called each time that another `backlogBytes` have been stored. */
  constructor(
    private readonly db: Database,
    private readonly tab: string,
    private readonly backlogBytes: number,
    private readonly onBacklog: () => void,
  ) {}

  get heldBytes(): number {
    return this.otherBytes + this.writtenBytes + this.#waitingBytes;
  }

  /** Once storage has run out, the spool must shrink by half, or new samples would take the room that sealing needs. */
  get isStorageFull(): boolean {
    if (this.heldBytes <= this.#resumeAtBytes) this.#resumeAtBytes = Infinity;
    return this.heldBytes > this.#resumeAtBytes;
  }

  append(entry: Entry): void {
    if (!this.#waiting.length) queueMicrotask(() => this.#writes || this.writeNow());
    this.#waiting.push(entry);
    this.#waitingBytes += spoolBytesOf(entry);
  }

  /** Resolves when all that was appended has been written, to whether the last write succeeded. */
  saved(): Promise<boolean> {
    return this.#waiting.length ? this.#next.promise : this.#last;
  }

  /** Does not wait for an earlier write. For a page that may get no further turn. */
  writeNow(): void {
    if (!this.#waiting.length) return;
    const { entries, bytes, done } = this.#take();
    this.#last = done.promise;
    this.#writes++;
    this.writtenBytes += bytes;
    void this.#write(entries)
      .then(() => {
        done.resolve(true);
        if (this.writtenBytes % this.backlogBytes < bytes) this.onBacklog();
      })
      .catch((error) => {
        this.writtenBytes -= bytes;
        const later = this.#take(); // Stored after a loss, they would leave a gap in their episodes.
        if (isStorageFull(error)) this.#resumeAtBytes = this.heldBytes / 2;
        this.onLost([...entries, ...later.entries], isStorageFull(error) ? "disk_full" : "no_storage");
        for (const each of [done, later.done]) each.resolve(false);
      })
      .finally(() => --this.#writes || this.writeNow());
  }

  #take() {
    const taken = { entries: this.#waiting, bytes: this.#waitingBytes, done: this.#next };
    [this.#waiting, this.#waitingBytes, this.#next] = [[], 0, Promise.withResolvers()];
    return taken;
  }

  async #write(entries: Entry[]): Promise<void> {
    const durability = entries.some((entry) => "forget" in entry) ? "strict" : "relaxed";
    const transaction = this.db.transaction(["spool", "sizes"], "readwrite", { durability });
    const requests: Promise<unknown>[] = entries.map((entry) => transaction.objectStore("spool").add(entry));
    requests.push(transaction.objectStore("sizes").put(this.writtenBytes, this.tab));
    transaction.commit(); // Otherwise the browser waits for this page to see each result, and a closing one never does.
    await Promise.all([...requests, transaction.done]);
  }
}
