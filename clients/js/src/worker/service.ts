// What a page asks of its worker. The worker does for a page what the sidecar does for other games.
import { decode } from "@msgpack/msgpack";
import { hex, randomBytes, sha256, utf8 } from "../bytes.js";
import type { Notice } from "../consent.js";
import { type Database, openDatabase } from "../database.js";
import { check, messageOf } from "../errors.js";
import type { ModelHost } from "../models/signature.js";
import { knownStreams, rowBytesMax, type Schema } from "../schema.js";
import type { AssignedValues } from "../values.js";
import { Cache, getOrMake } from "./cache.js";
import { Edges } from "./network/edges.js";
import { readNetworkFile, type Trust } from "./network/trust.js";
import { Assigner } from "./releases/assigner.js";
import { valuesOf } from "./releases/cohorts.js";
import { Follower } from "./releases/follower.js";
import { Ledger } from "./releases/ledger.js";
import { Device } from "./uploads/device.js";
import { Outbox } from "./uploads/outbox.js";

const SCHEMA_FORMAT = 1;
const VALUES_RELEASE = "peerloom-values";
const RESERVE_BYTES = 2 ** 18; // Room to seal in when storage is full, besides that for the largest sample.

export interface Opened {
  /** Names the database and the broadcast channel. */
  home: string;
  /** That of the shipped `network.json`, which the game's code was written for. */
  schema: Schema;
  schemaId: string;
  /** The stream that each model plays, or "" if it names none. */
  modelStreams: Map<string, string>;
  /** Missing where the page has no storage, and `problem` then says why. */
  erasureKey?: Uint8Array;
  problem?: string;
  spoolBytes: number;
  /** As of the last visit. */
  values: AssignedValues;
}

export interface ServiceStatus {
  /** `problem` says why the last attempt to seal or send failed. */
  device: { spoolBytes: number; outboxShards: number; erasing: boolean; problem: string | null };
  releases: { edge: string | null; stale: boolean; staleReason: string | null };
  counters: Record<string, number>;
}

export class Service {
  #cache!: Cache;
  #edges!: Edges;
  #ledger!: Ledger;
  #follower!: Follower;
  #device?: Device;
  #opened!: Opened;
  #cohortSecret?: Uint8Array;

  async open(networkFile: unknown, homeName: string, tab: string): Promise<Opened> {
    const shipped = readNetworkFile(networkFile);
    const home = `peerloom/${hex(shipped.network).slice(0, 16)}/${homeName}`;
    const opened: Opened = {
      home,
      ...schemaOf(shipped),
      modelStreams: modelStreamsOf(shipped),
      spoolBytes: 0,
      values: new Map(),
    };
    let outbox: Outbox | undefined;
    let db: Database | undefined;
    try {
      check(navigator.locks, "it is served neither over HTTPS nor from localhost");
      db = await openDatabase(home);
      await getOrMake(db, `schema/${opened.schemaId}`, () => opened.schema);
      opened.erasureKey = await getOrMake(db, "erasure key", () => randomBytes(32));
      outbox = new Outbox(db, opened.erasureKey);
      opened.spoolBytes = await outbox.spoolBytes();
    } catch (error) {
      opened.problem = messageOf(error);
    }
    this.#cache = new Cache(db);
    this.#edges = await Edges.open(shipped, this.#cache);
    this.#ledger = await Ledger.open(this.#edges, this.#cache);
    this.#follower = new Follower(this.#edges, this.#ledger);
    const rowBytes = Object.values(opened.schema.streams).map((stream) => rowBytesMax(stream.fields));
    this.#device = outbox && new Device(outbox, this.#edges, home, tab, RESERVE_BYTES + 2 * Math.max(0, ...rowBytes));
    opened.values = (await this.#values()) ?? opened.values;
    this.#opened = opened;
    return opened;
  }

  /** After each round of sealing, `onRound` gets the spool's size less what this tab has added to it. */
  start(sealAfterS: number, onRound: (otherBytes: number) => void): void {
    new BroadcastChannel(this.#opened.home).onmessage = (_: MessageEvent<Notice>) => this.#device?.interrupt();
    void this.#device?.run(sealAfterS, onRound);
  }

  wake(): void {
    this.#device?.wake();
    this.#follower.wake();
  }

  setTicket(ticket: string): void {
    if (this.#device) this.#device.ticket = utf8(ticket);
    this.#device?.wake();
  }

  async flush(): Promise<boolean> {
    return (await this.#device?.flush()) ?? false;
  }

  async forgotten(player: string): Promise<boolean> {
    return (await this.#device?.forgotten(player)) ?? false;
  }

  async lastTry(): Promise<void> {
    await this.#device?.lastTry();
  }

  follow(model: string, host: ModelHost): void {
    this.#follower.start();
    void new Assigner(model, host, this.#edges, this.#ledger, this.#cache).run();
  }

  /** Never ends. `assign` gets the values whenever they may have changed. */
  async followValues(assign: (values: AssignedValues) => void): Promise<never> {
    this.#follower.start();
    for (;;) {
      const [changed, values] = [this.#ledger.changed.next, await this.#values()];
      if (values) await assign(values);
      await changed;
    }
  }

  async #values(): Promise<AssignedValues | undefined> {
    const release = this.#ledger.release(VALUES_RELEASE);
    if (!release) return undefined;
    this.#cohortSecret ??= await this.#cache.cohortSecret();
    return valuesOf(release.plan, this.#cohortSecret);
  }

  report(running: Record<string, string>): void {
    this.#follower.running = running;
  }

  async status(): Promise<ServiceStatus> {
    const unusable = (problem?: string) => ({
      spoolBytes: 0,
      outboxShards: 0,
      erasing: false,
      problem: problem ?? null,
    });
    const device = await this.#device?.status().catch((error) => unusable(messageOf(error)));
    const staleReason = this.#ledger.whyStale() ?? null;
    return {
      device: device ?? unusable(this.#opened.problem),
      releases: { edge: this.#follower.edgeName ?? null, stale: staleReason !== null, staleReason },
      counters: this.#edges.counters,
    };
  }
}

function modelStreamsOf({ charter: { sections } }: Trust): Map<string, string> {
  const section = sections["models/full"] ?? sections.models;
  const models = (section ? decode(section) : {}) as Record<string, { stream?: string }>;
  return new Map(Object.entries(models).map(([name, { stream }]) => [name, stream ?? ""]));
}

function schemaOf(trust: Trust): { schema: Schema; schemaId: string } {
  const section = trust.charter.sections["schema/full"] ?? trust.charter.sections.schema;
  check(section, "the network file has no schema");
  const schema = decode(section, { useBigInt64: true }) as Schema; // A default or a bound may need all 64 bits.
  check(schema.format === SCHEMA_FORMAT, `the schema has format ${schema.format}, which needs a newer package`);
  schema.streams = knownStreams(schema.streams);
  return { schema, schemaId: hex(sha256(section)).slice(0, 16) };
}
