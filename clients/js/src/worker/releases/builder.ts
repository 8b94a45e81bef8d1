// Turns a release's steps into a version, by the cheapest path from those that the home holds.
import { equal, hex, join, sum } from "../../bytes.js";
import { BadModelError, check, messageOf } from "../../errors.js";
import type { Cache } from "../cache.js";
import type { Edges } from "../network/edges.js";
import type { Method } from "../network/rpc.js";
import { cidOf } from "../network/trust.js";
import type { Ledger, Release, Step } from "./ledger.js";
import { applyUpdate } from "./payload.js";
import { hashOf, layoutOf, type Version } from "./version.js";

const PAYLOAD: Method = { name: "releases/payload/1", replyBytesMax: 2 ** 18 + 64, timeoutS: 15 };
const BLOB: Method = { name: "net.blob", replyBytesMax: 2 ** 18 + 64, timeoutS: 30 };
const CHUNK_HEADER_BYTES = 21;
const CHUNK_BYTES_MAX = 2 ** 20 + CHUNK_HEADER_BYTES;
const STEP_COST_BYTES = 2048; // A step also costs a request and a rebuild.

/** The edges did not give a payload. Unlike any other failure to build, trying again may work. */
export class FetchError extends Error {}

/** Dijkstra's algorithm, backwards from the target. The steps start from a held version or a snapshot. */
function cheapestPath(steps: readonly Step[], held: ReadonlySet<string>, target: string): Step[] | undefined {
  const cost = (path: Step[]) => sum(path.map((step) => step.size + STEP_COST_BYTES));
  const settled = new Set<string>();
  for (const frontier: Step[][] = [[]]; frontier.length; frontier.sort((one, other) => cost(other) - cost(one))) {
    const path = frontier.pop()!;
    const start = path.length ? path[0].base : target;
    if (start === null || held.has(start)) return path;
    if (!settled.has(start))
      frontier.push(...steps.filter((step) => step.target === start).map((step) => [step, ...path]));
    settled.add(start);
  }
}

export class Builder {
  /** Verified payloads and chunks that are not used yet, so that a retry goes on where it stopped. */
  readonly #fetched = new Map<string, Uint8Array>();
  /** The last version built, for when storage has no room for it. */
  #last?: { hash: string; version: Version };

  constructor(
    private readonly model: string,
    private readonly edges: Edges,
    private readonly ledger: Ledger,
    private readonly cache: Cache,
  ) {}

  /** The version with this hash. Without a release, only the home is looked in. */
  async build(target: string, release?: Release): Promise<Version> {
    const held = new Set([...(await this.cache.versionsOf(this.model)), ...(this.#last ? [this.#last.hash] : [])]);
    for (;;) {
      const path = cheapestPath(release?.steps ?? [], held, target);
      check(path, "the release has no steps that lead to it", BadModelError);
      const start = path.length ? path[0].base : target;
      let version = start === null ? undefined : await this.#stored(start);
      if (start !== null && !version) {
        held.delete(start); // It is damaged, or another tab has pruned it.
        continue;
      }
      for (const step of path) {
        version = applyUpdate(version, await this.#payload(step, target));
        check(hashOf(version) === step.target, "the rebuilt weights do not match their hash", BadModelError);
      }
      const isAsStated =
        !release || JSON.stringify(layoutOf(version!).signature) === JSON.stringify(release.signatures[target]);
      check(isAsStated, "its inputs and outputs are not those that the release states", BadModelError);
      if (path.length) {
        this.#fetched.clear();
        this.#last = { hash: target, version: version! };
        await this.cache.putVersion(this.model, target, version);
      }
      return version!;
    }
  }

  async prune(keep: readonly string[]): Promise<void> {
    for (const hash of await this.cache.versionsOf(this.model)) {
      if (!keep.includes(hash)) await this.cache.deleteVersion(this.model, hash);
    }
  }

  async #stored(hash: string): Promise<Version | undefined> {
    if (this.#last?.hash === hash) return this.#last.version;
    const version = await this.cache.getVersion<Version>(this.model, hash);
    return version && hashOf(version) === hash ? version : undefined;
  }

  async #payload(step: Step, target: string): Promise<Uint8Array> {
    const pushed = this.ledger.payloads.get(this.model)?.get(hex(step.cid));
    if (pushed) return pushed;
    if (!step.artifact) {
      const read = async (edge: string) =>
        (await this.edges.call<{ data: Uint8Array }>(edge, PAYLOAD, { cid: step.cid })).data;
      return this.#fetch(step.cid, read);
    }
    const parts = [];
    for (const cid of step.artifact.chunks) {
      const steps = this.ledger.release(this.model)?.steps ?? [];
      // A long download must not hold up a rollback.
      if (!steps.some((each) => each.target === target || each.base === target))
        throw new FetchError("it was withdrawn");
      parts.push((await this.#fetch(cid, (edge) => this.#readBlob(edge, cid))).subarray(CHUNK_HEADER_BYTES));
    }
    const payload = join(parts);
    check(equal(cidOf(payload), step.cid), "a payload does not match its CID", BadModelError);
    return payload;
  }

  async #readBlob(edge: string, cid: Uint8Array): Promise<Uint8Array> {
    const parts = [];
    let size = 0;
    for await (const { data } of this.edges.follow<{ data: Uint8Array }>(edge, BLOB, { cid })) {
      parts.push(data);
      size += data.length;
      check(data.length && size <= CHUNK_BYTES_MAX, "a chunk has the wrong size");
    }
    return join(parts);
  }

  async #fetch(cid: Uint8Array, read: (edge: string) => Promise<Uint8Array>): Promise<Uint8Array> {
    const verify = async (edge: string) => {
      const data = await read(edge);
      if (equal(cidOf(data), cid)) return data;
      this.edges.demote(edge, "release_payload_corrupt");
      throw new Error("the bytes do not match their CID");
    };
    try {
      if (!this.#fetched.has(hex(cid))) this.#fetched.set(hex(cid), await this.edges.first(verify));
      return this.#fetched.get(hex(cid))!;
    } catch (error) {
      throw new FetchError(messageOf(error));
    }
  }
}
