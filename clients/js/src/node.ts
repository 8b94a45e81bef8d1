import { proxy, type Remote, wrap } from "comlink";
import { fromHex, hex, randomBytes } from "./bytes.js";
import { Consent, type Notice } from "./consent.js";
import { type Context, type Database, EVERYONE, openDatabase, tabLock } from "./database.js";
import { check, checkOptions, messageOf, UsageError } from "./errors.js";
import { ModelLoader } from "./models/loader.js";
import { eraseMemory, Memory } from "./models/memory.js";
import { Model, type ModelOptions } from "./models/model.js";
import type { Runtime } from "./models/session.js";
import type { ModelStatus } from "./models/signature.js";
import { OpenEpisodes } from "./models/state.js";
import { codeOf, playerId, secretOf } from "./players.js";
import { Episode } from "./recording/episode.js";
import { Recorder, StreamCodecs } from "./recording/recorder.js";
import { SpoolWriter } from "./recording/spool.js";
import { GameValues } from "./values.js";
import { within } from "./waiting.js";
import type { Opened, Service, ServiceStatus } from "./worker/service.js";

declare const WORKER_SOURCE: string;

/** The worker's script, for a site that serves it as a file: see the option `worker`. */
export const workerSource: string = WORKER_SOURCE;

const BUILD_LENGTH_MAX = 128;
const BACKLOG_BYTES = 8 * 2 ** 20; // So much is sealed without waiting for `sealAfterS`.
const DEFAULTS = { build: "", home: "", ticket: "", sealAfterS: 20, spoolBytes: 128 * 2 ** 20 };

export interface NodeOptions {
  /** Left out, the player's last choice in this browser holds, and at first that is no. */
  consent?: boolean;
  /** Up to 128 characters that every sample carries. */
  build?: string;
  /** The `onnxruntime-web` module, or a promise of it. Only a page that runs models needs it. */
  runtime?: Runtime | Promise<Runtime>;
  /** Names a separate home, as for each account of a shared browser. */
  home?: string;
  /** An upload ticket from the studio's login. */
  ticket?: string;
  /** How long samples wait to be sealed. */
  sealAfterS?: number;
  /** Room for samples that are not sealed yet. */
  spoolBytes?: number;
  /** The URL of a file that holds `workerSource`, for a page whose content security policy forbids `blob:` workers. */
  worker?: string | URL;
}

export interface NodeStatus extends ServiceStatus {
  capture: { consent: boolean; samples: number; openEpisodes: number; dropped: Record<string, number> };
  models: Record<string, ModelStatus>;
}

/** Peerloom inside a page. The page copies samples and runs models, and a worker does the rest. */
export class MicroNode {
  readonly #recorder: Recorder;
  readonly #spool?: SpoolWriter;
  readonly #consent: Consent;
  readonly #channel: BroadcastChannel;
  readonly #codecs = new Map<string, StreamCodecs>();
  readonly #loaders = new Map<string, ModelLoader>();
  /** By stream. Those under "" are all of them, for a model that names no stream. */
  readonly #episodes = new Map<string, OpenEpisodes>();
  readonly #closing = new AbortController();
  #isClosed = false;
  #values?: GameValues;
  #modelContext: Omit<Context, "build" | "bot"> = { versions: {}, assigned: {}, fallback: [], units: {} };

  /** `network` is the URL of the `network.json` that ships with the game, or its parsed content. */
  static async open(network: string | URL | object, options: NodeOptions = {}): Promise<MicroNode> {
    checkOptions("open", options, [...Object.keys(DEFAULTS), "consent", "runtime", "worker"]);
    const given = Object.entries(options).filter(([, value]) => value !== undefined);
    const settings: NodeOptions & typeof DEFAULTS = { ...DEFAULTS, ...Object.fromEntries(given) };
    const { build, consent, home, sealAfterS, spoolBytes, ticket } = settings;
    const isShortText = typeof build === "string" && build.isWellFormed() && [...build].length <= BUILD_LENGTH_MAX;
    check(isShortText, `build must be text of at most ${BUILD_LENGTH_MAX} characters`, UsageError);
    check(sealAfterS > 0 && spoolBytes > 0, "sealAfterS and spoolBytes must be numbers above zero", UsageError);
    if (consent !== undefined) checkConsent(consent);

    const tab = hex(randomBytes(8));
    const { worker, failure } = startWorker(settings.worker);
    const service = wrap<Service>(worker);
    let opened: Opened;
    try {
      opened = await Promise.race([failure, readNetwork(network).then((file) => service.open(file, home, tab))]);
    } catch (error) {
      worker.terminate();
      throw new UsageError(messageOf(error));
    }
    const db = opened.erasureKey && (await openDatabase(opened.home).catch(() => undefined));
    if (!db) console.warn(`peerloom: nothing is recorded, since this page has no storage: ${opened.problem}`);

    const node = new MicroNode(worker, service, opened, db, tab, settings);
    if (db) await holdLock(tabLock(tab), node.#closing.signal);
    if (consent === undefined) await node.#consent.reload();
    else node.consent = consent;
    await node.#consent.stored(); // Before the worker can send anything.
    node.setTicket(ticket);
    await service.start(sealAfterS, proxy(node.#onRound.bind(node)));
    return node;
  }

  private constructor(
    private readonly worker: Worker,
    private readonly service: Remote<Service>,
    private readonly opened: Opened,
    private readonly db: Database | undefined,
    tab: string,
    private readonly settings: NodeOptions & typeof DEFAULTS,
  ) {
    this.#spool =
      db && new SpoolWriter(db, tab, Math.min(BACKLOG_BYTES, settings.spoolBytes / 4), () => service.wake());
    if (this.#spool) this.#spool.otherBytes = opened.spoolBytes;
    for (const [name, stream] of Object.entries(opened.schema.streams))
      this.#codecs.set(name, new StreamCodecs(stream));
    this.#recorder = new Recorder(
      this.#spool,
      settings.spoolBytes,
      { tab, schema: opened.schemaId },
      (bot) => ({ build: settings.build, bot, ...this.#modelContext }),
      (name) => this.#codecs.get(name)!.stream,
    );
    this.#channel = new BroadcastChannel(opened.home);
    this.#consent = new Consent(db, this.#channel, (consent) => this.#recorder.allow(consent));
    this.#channel.onmessage = ({ data }: MessageEvent<Notice>) =>
      data.forget ? this.#recorder.forget(data.forget) : this.#consent.reload();

    // A hidden page may be closed with no further event, and its player may never come back.
    const onLeaving = () => {
      this.#spool?.writeNow();
      void this.#spool?.saved().then(() => service.wake());
    };
    const { signal } = this.#closing;
    addEventListener("pagehide", onLeaving, { signal });
    addEventListener("visibilitychange", () => document.hidden && onLeaving(), { signal });
    addEventListener("online", () => service.wake(), { signal });
  }

  /** Without it nothing is recorded, and nothing recorded earlier is sent. It holds in every tab. */
  get consent(): boolean {
    return this.#consent.given;
  }

  set consent(given: boolean) {
    this.#checkOpen();
    this.#consent.set(checkConsent(given));
  }

  /** Uploads under this ticket from the studio's login, from now on. */
  setTicket(ticket: string | null): void {
    void this.service.setTicket(String(ticket ?? ""));
  }

  /** Starts a run of play. Name the `player` where several share a browser. The name stays here. */
  episode(stream: string, options: { player?: string; bot?: boolean } = {}): Episode {
    this.#checkOpen();
    checkOptions("episode", options, ["player", "bot"]);
    const codecs = this.#codecs.get(stream);
    check(
      codecs,
      `there is no stream '${stream}'; network.json has: ${[...this.#codecs.keys()].join(", ")}`,
      UsageError,
    );
    const state = { codecs, player: playerId(options.player), bot: Boolean(options.bot), outcome: {}, ended: false };
    const episode = new Episode(this.#recorder, state);
    for (const key of [stream, ""]) this.#episodesOf(key).begin(episode, options.player);
    return episode;
  }

  /** A handle on the newest verified version of a model. Only the models that a page asks for are downloaded. */
  model(name: string, options: ModelOptions = {}): Model {
    this.#checkOpen();
    checkOptions("model", options, ["fallback", "outputs", "player", "episode"]);
    const { runtime } = this.settings;
    check(runtime, "to run a model, pass onnxruntime-web to MicroNode.open as `runtime`", UsageError);
    let loader = this.#loaders.get(name);
    if (!loader) {
      check(/^[A-Za-z0-9][\w-]{0,63}$/.test(name), `'${name}' is not a model's name`, UsageError);
      loader = new ModelLoader(name, runtime, () => this.#onModels());
      this.#loaders.set(name, loader);
      this.#onModels();
      void this.service.follow(name, proxy(loader));
    }
    const { outputs } = options;
    if (Array.isArray(outputs)) loader.expect(outputs.map((name) => ({ name })));
    else if (outputs) loader.expect(Object.entries(outputs).map(([name, shape]) => ({ name, shape })));
    const memory = new Memory(this.db, playerId(options.player), name);
    return new Model(loader, memory, this.#episodesOf(this.opened.modelStreams.get(name) ?? ""), options);
  }

  /**
   * What the studio has set under this name, or what this browser's arm of an experiment gets. `fallback` answers while
   * there is nothing, or only a value of another type. Episodes count for an experiment once the page has read its value.
   */
  value<T>(name: string, fallback: T): T {
    if (!this.#values) {
      const values = new GameValues(this.opened.values, () => this.#onModels());
      this.#values = values;
      if (!this.#isClosed) void this.service.followValues(proxy(values.assign.bind(values)));
    }
    return this.#values.get(name, fallback);
  }

  /** Resolves once the browser has stored all that was recorded, which takes milliseconds. False if it could not. */
  async saved(): Promise<boolean> {
    this.#recorder.catchUp();
    await this.#consent.stored();
    return (await this.#spool?.saved()) ?? false;
  }

  /** True once edges have acknowledged all that was recorded, in open episodes too. Sending goes on after a timeout. */
  async flush(options: { timeoutS?: number } = {}): Promise<boolean> {
    this.#checkOpen();
    checkOptions("flush", options, ["timeoutS"]);
    const flushed = this.saved().then(() => this.service.flush());
    return (await within(options.timeoutS ?? 30, flushed)) ?? false;
  }

  /**
   * Erases all that this home, or one named player in it, has contributed. True once the network has accepted that.
   * After a timeout the request stands, through later visits too. False if nobody played under that name.
   */
  async forget(options: { player?: string; timeoutS?: number } = {}): Promise<boolean> {
    this.#checkOpen();
    checkOptions("forget", options, ["player", "timeoutS"]);
    check(
      !("player" in options) || options.player !== undefined,
      "player is undefined; leave it out to erase everyone",
      UsageError,
    );
    const player = "player" in options ? playerId(options.player) : EVERYONE;
    this.#recorder.forget(player);
    this.#spool?.append({ forget: player });
    this.#spool?.writeNow();
    const hadMemory = this.db && (await eraseMemory(this.db, player).catch(() => undefined));
    if (!(await this.#spool?.saved()) || hadMemory === undefined) {
      console.warn("peerloom: the request to be forgotten could not be stored, and must be made again");
      return false;
    }
    this.#channel.postMessage({ forget: player } satisfies Notice);
    const wasKnown = await within(
      options.timeoutS ?? 30,
      this.service.forgotten(player).then((played) => played || hadMemory),
    );
    if (wasKnown === false) console.warn("peerloom: nobody has played under that name, so nothing was erased");
    return wasKnown ?? false;
  }

  /** The code with which the studio can erase this player's play if the browser loses its storage. Null with none. */
  erasureCode(player?: string): string | null {
    const key = this.opened.erasureKey;
    return key ? codeOf(secretOf(key, fromHex(playerId(player)))) : null;
  }

  async status(): Promise<NodeStatus> {
    this.#checkOpen();
    const { samples, open, dropped } = this.#recorder;
    return {
      capture: { consent: this.consent, samples, openEpisodes: open.size, dropped: { ...dropped } },
      models: Object.fromEntries([...this.#loaders].map(([name, loader]) => [name, loader.status])),
      ...(await this.service.status()),
    };
  }

  /** Gives what was recorded `timeoutS` seconds to go out, and stops. A page that is simply closed needs no call. */
  async close({ timeoutS = 5 }: { timeoutS?: number } = {}): Promise<void> {
    if (this.#isClosed) return;
    this.#isClosed = true;
    this.#recorder.close();
    await this.saved();
    await within(timeoutS, this.service.lastTry());
    this.worker.terminate();
    this.#closing.abort();
    this.#channel.close();
    this.db?.close();
    for (const loader of this.#loaders.values()) loader.close();
  }

  #checkOpen(): void {
    check(!this.#isClosed, "the node is closed", UsageError);
  }

  #onRound(otherBytes: number): void {
    if (this.#spool) this.#spool.otherBytes = otherBytes;
    void this.saved();
  }

  #episodesOf(stream: string): OpenEpisodes {
    if (!this.#episodes.has(stream)) this.#episodes.set(stream, new OpenEpisodes());
    return this.#episodes.get(stream)!;
  }

  #onModels(): void {
    const units = { ...this.#values?.units };
    const context: Omit<Context, "build" | "bot"> = { versions: {}, assigned: {}, fallback: [], units };
    for (const name of [...this.#loaders.keys()].sort()) {
      const { answering, assignment } = this.#loaders.get(name)!;
      if (answering) context.versions[name] = answering.hash;
      else context.fallback.push(name);
      if (assignment) context.assigned[name] = assignment.version;
      if (assignment?.unit) context.units[name] = assignment.unit;
    }
    this.#modelContext = context;
    void this.service.report(context.versions);
  }
}

function checkConsent(given: unknown): boolean {
  // The text "false", from localStorage, must not count as a yes.
  check(typeof given === "boolean", `consent must be true or false, not ${JSON.stringify(given)}`, UsageError);
  return given;
}

async function readNetwork(network: string | URL | object): Promise<unknown> {
  if (typeof network !== "string" && !(network instanceof URL)) return network;
  try {
    const response = await fetch(network);
    check(response.ok, `the server answers ${response.status}`);
    return await response.json();
  } catch (error) {
    throw new UsageError(`cannot read the network file ${network}: ${messageOf(error)}`);
  }
}

function startWorker(url?: string | URL): { worker: Worker; failure: Promise<never> } {
  const source = url ?? URL.createObjectURL(new Blob([workerSource], { type: "text/javascript" }));
  const worker = new Worker(source, { name: "peerloom" });
  if (!url) URL.revokeObjectURL(source as string);
  const hint = "allow `worker-src blob:` in the content security policy, or see the option `worker`";
  const failure = new Promise<never>((_, reject) => {
    worker.onerror = (event) => reject(new Error(`the worker did not start: ${event.message ?? hint}`));
  });
  return { worker, failure };
}

/** Resolves once the lock is held. It is released when `until` is aborted, or the tab is gone. */
function holdLock(name: string, until: AbortSignal): Promise<void> {
  return new Promise((held) => {
    void navigator.locks.request(name, () => {
      held();
      return new Promise((release) => until.addEventListener("abort", release));
    });
  });
}
