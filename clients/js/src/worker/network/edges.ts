// The network as a browser sees it: the newest charter, and connections to its edges over WebSockets.
import { noise } from "@chainsafe/libp2p-noise";
import { yamux } from "@chainsafe/libp2p-yamux";
import { publicKeyFromRaw } from "@libp2p/crypto/keys";
import type { Connection, Libp2p } from "@libp2p/interface";
import { peerIdFromPublicKey } from "@libp2p/peer-id";
import { webSockets } from "@libp2p/websockets";
import { type Multiaddr, multiaddr } from "@multiformats/multiaddr";
import { createLibp2p } from "libp2p";
import { fromHex, hex } from "../../bytes.js";
import { check, messageOf, PeerloomError } from "../../errors.js";
import { steadyTime, within } from "../../waiting.js";
import { type Cache, isNewer } from "../cache.js";
import { exchange, type Method, RefusedError } from "./rpc.js";
import { advanced, type Bundle, type Trust, unverified, verified } from "./trust.js";

const SYNC: Method = { name: "net.sync", replyBytesMax: 2 ** 22, timeoutS: 10 };
const SECOND_EDGE_S = 1; // How long a refresh waits for its second answer.
const DIAL_MS = 10_000;
const SECURE = /\/tls\/ws(\/|$)|^\/(ip4\/127\.|ip6\/::1\/|dns[46]?\/localhost\/)/;

interface State {
  root_number?: number;
  charter_number?: number;
  bundle?: Bundle | null;
  records?: Uint8Array[];
}

interface AddressRecord {
  key: Uint8Array;
  serial: number;
  addresses: string[];
}

/** Edges are named by their keys, in hexadecimal. */
export class Edges {
  readonly counters: Record<string, number> = {};
  #libp2p?: Promise<Libp2p>;
  #records = new Map<string, AddressRecord>();
  /** Lower goes first: a random number at first, and then the time of the edge's last failure. */
  readonly #ranks = new Map<string, number>();

  private constructor(
    public trust: Trust,
    private readonly cache: Cache,
  ) {}

  static async open(shipped: Trust, cache: Cache): Promise<Edges> {
    const edges = new Edges(shipped, cache);
    const stored = await cache.get<{ bundle: Bundle }>("charter");
    if (stored) await edges.#adopt(stored.bundle).catch(() => {}); // A damaged copy is fetched again.
    edges.#records = (await cache.get("addresses")) ?? edges.#records;
    return edges;
  }

  count(counter: string, amount = 1): void {
    this.counters[counter] = (this.counters[counter] ?? 0) + amount;
  }

  /** The edges that a browser can dial, best first. */
  ranked(): string[] {
    const keys = [...this.trust.edges.keys()].filter((edge) => this.#addresses(edge).length);
    check(keys.length, "no edge has an address that this page may dial: on HTTPS it needs one with wss://");
    for (const edge of keys) if (!this.#ranks.has(edge)) this.#ranks.set(edge, -Math.random());
    return keys.sort((one, other) => this.#ranks.get(one)! - this.#ranks.get(other)!);
  }

  /** Asks this edge last from now on, and counts its fault if one is named. */
  demote(edge: string, fault?: string): void {
    this.#ranks.set(edge, steadyTime());
    if (fault) this.count(fault);
  }

  async call<T>(edge: string, method: Method, request: object, signal?: AbortSignal): Promise<T> {
    const replies = this.follow<T>(edge, method, request, signal);
    const { done, value } = await replies.next();
    await replies.return(value);
    check(done, `${method.name} got an event in place of an answer`);
    return value;
  }

  async *follow<T>(edge: string, feed: Method, request: object, signal?: AbortSignal): AsyncGenerator<T, T> {
    try {
      return yield* exchange<T>(await this.#connect(edge, signal), feed, request, signal);
    } catch (error) {
      if (!signal?.aborted && !(error instanceof RefusedError)) this.demote(edge);
      throw error;
    }
  }

  /** The result of `attempt` on the first edge where it succeeds. */
  async first<T>(attempt: (edge: string) => Promise<T>, signal?: AbortSignal, edges = this.ranked()): Promise<T> {
    let failure: unknown = "there is none left to ask";
    for (let edge = edges.shift(); edge; edge = edges.shift()) {
      try {
        return await attempt(edge);
      } catch (error) {
        signal?.throwIfAborted();
        if (!(failure instanceof RefusedError)) failure = error;
      }
    }
    throw failure instanceof RefusedError ? failure : new PeerloomError(`no edge answered: ${messageOf(failure)}`);
  }

  /** Exchanges charters with two edges, if two answer promptly: one alone could be hiding its own revocation. */
  async refresh(signal?: AbortSignal): Promise<void> {
    const unasked = this.ranked();
    const answers = [1, 2].map(() => this.first((edge) => this.#sync(edge, signal), signal, unasked));
    await Promise.any(answers).catch(() => answers[0]);
    await within(SECOND_EDGE_S, Promise.allSettled(answers));
  }

  async #sync(edge: string, signal?: AbortSignal): Promise<void> {
    const { network, order, bundle } = this.trust;
    const ours = { network, root_number: order[0], charter_number: order[1] };
    const theirs = await this.call<State>(edge, SYNC, ours, signal);
    try {
      if (theirs.bundle) await this.#adopt(theirs.bundle);
      for (const envelope of theirs.records ?? []) await this.#adoptRecord(envelope);
    } catch (error) {
      this.demote(edge, "sync_forged");
      throw error;
    }
    const isBehind = isNewer(order, [theirs.root_number ?? 0, theirs.charter_number ?? 0]);
    if (isBehind) await this.call(edge, SYNC, { ...ours, bundle }, signal);
  }

  async #adopt(bundle: Bundle): Promise<void> {
    this.trust = advanced(this.trust, bundle);
    await this.cache.advance("charter", { order: this.trust.order, bundle: this.trust.bundle });
  }

  async #adoptRecord(envelope: Uint8Array): Promise<void> {
    const { key, serial } = unverified<AddressRecord>(envelope);
    if (!this.trust.edges.has(hex(key)) || serial <= (this.#records.get(hex(key))?.serial ?? -1)) return;
    const record = verified<AddressRecord>(envelope, key, "addresses", this.trust.network);
    check(
      record.addresses.every((address) => typeof address === "string"),
      "an address record is malformed",
    );
    await this.cache.put("addresses", this.#records.set(hex(key), record));
  }

  #addresses(edge: string): string[] {
    const all = [...(this.#records.get(edge)?.addresses ?? []), ...(this.trust.edges.get(edge)?.addresses ?? [])];
    // An edge answers WebSockets on its TCP port too. A page on HTTPS may use only TLS, or its own machine.
    const sockets = all.map((address) => address.replace(/\/tcp\/\d+$/, "$&/ws"));
    const isAllowed = (address: string) => !origin.startsWith("https:") || SECURE.test(address);
    return [...new Set(sockets)].filter(isAllowed);
  }

  /** libp2p reuses an open connection, and refuses a new one unless the other end holds the edge's key. */
  async #connect(edge: string, signal?: AbortSignal): Promise<Connection> {
    this.#libp2p ??= createLibp2p({
      // Its own filter refuses an address that has a path.
      transports: [(parts) => Object.assign(webSockets()(parts), { dialFilter: (all: Multiaddr[]) => all })],
      connectionEncrypters: [noise()],
      streamMuxers: [yamux()],
      connectionGater: { denyDialMultiaddr: () => false }, // By default it refuses loopback, and the charter decides.
      connectionMonitor: { pingInterval: 25_000, pingTimeout: { minTimeout: 60_000 } }, // A ping waits behind uploads.
    });
    const peer = peerIdFromPublicKey(publicKeyFromRaw(fromHex(edge)));
    const withSlash = (address: string) => address.replace("/http-path/", "$&%2F"); // libp2p adds none to the URL.
    const addresses = this.#addresses(edge).map((address) => multiaddr(`${withSlash(address)}/p2p/${peer}`));
    const signals = [AbortSignal.timeout(DIAL_MS), ...(signal ? [signal] : [])];
    try {
      return await (await this.#libp2p).dial(addresses, { signal: AbortSignal.any(signals) });
    } catch (error) {
      const why = error instanceof Error ? ` (${error.message})` : ""; // A browser does not say why a socket failed.
      throw new PeerloomError(`cannot connect to ${this.#addresses(edge).join(" or ")}${why}`);
    }
  }
}
