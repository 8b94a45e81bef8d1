// Makes a page run what one model's release says. The assignment changes only to a version that the page has loaded
// and checked. Until then the last good one stays.
import { messageOf } from "../../errors.js";
import type { Assignment, ModelHost } from "../../models/signature.js";
import { Backoff, steadyTime, within } from "../../waiting.js";
import type { Cache } from "../cache.js";
import type { Edges } from "../network/edges.js";
import { Builder, FetchError } from "./builder.js";
import { type Choice, choicesOf } from "./cohorts.js";
import type { Ledger, Release } from "./ledger.js";
import { verifiedVersion } from "./version.js";

const FORMER_KEPT = 2; // Versions kept after they stop running, so that a rollback needs no download.
const OFFLINE_AFTER_S = 10; // Until then, a page waits for an edge to tell the time rather than trust its own clock.

const versionsOf = (assignment?: Assignment) => (assignment ? [assignment.version, ...assignment.earlier] : []);

export class Assigner {
  readonly #builder: Builder;
  readonly #startedAt = steadyTime();
  #secret: Uint8Array = new Uint8Array();
  #assignment?: Assignment;
  #former: string[] = [];
  /** The versions that the page has loaded. */
  #ready = new Set<string>();
  /** Why each version is not ready. One that `isRefused` gets a new try only with a new release. */
  #problems = new Map<string, { why: string; isRefused: boolean }>();

  constructor(
    private readonly model: string,
    private readonly host: ModelHost,
    private readonly edges: Edges,
    private readonly ledger: Ledger,
    private readonly cache: Cache,
  ) {
    this.#builder = new Builder(model, edges, ledger, cache);
  }

  async run(): Promise<never> {
    this.#secret = await this.cache.cohortSecret();
    await this.#restore();
    const backoff = new Backoff();
    for (let last: Release | undefined; ; ) {
      const [changed, release] = [this.ledger.changed.next, this.ledger.release(this.model)];
      if (release !== last) this.#problems.clear();
      last = release;
      const untilDueS = release ? this.#untilDueS(release) || Infinity : Infinity;
      const dueAt = steadyTime() + untilDueS;
      if (release) await this.#pursue(release);
      const isDelayed = [...this.#problems.values()].some((problem) => !problem.isRefused);
      if (!isDelayed) backoff.reset();
      await within(Math.min(isDelayed ? backoff.delayS() : Infinity, dueAt - steadyTime() + 0.001), changed);
    }
  }

  /** Gives the page its last good version, which needs no network. */
  async #restore(): Promise<void> {
    const saved = await this.cache.get<{ assignment?: Assignment; former: string[] }>(`assignment/${this.model}`);
    this.#former = saved?.former ?? [];
    for (const hash of versionsOf(saved?.assignment)) await this.#prepare(hash);
    if (!saved?.assignment || !this.#ready.has(saved.assignment.version)) return;
    this.#assignment = {
      ...saved.assignment,
      earlier: saved.assignment.earlier.filter((hash) => this.#ready.has(hash)),
    };
    // With a release at hand, that decides. It may have withdrawn this version since.
    if (!this.ledger.release(this.model)) await this.host.assign(this.#assignment, [...this.#ready], undefined);
  }

  async #pursue(release: Release): Promise<void> {
    await this.#assign(release);
    for (const hash of this.#wanted(release)) {
      if (this.#ready.has(hash) || this.#problems.get(hash)?.isRefused) continue;
      await this.#prepare(hash, release);
      if (release !== this.ledger.release(this.model)) return;
      await this.#assign(release);
    }
  }

  async #prepare(hash: string, release?: Release): Promise<void> {
    try {
      await this.host.load(verifiedVersion(await this.#builder.build(hash, release)));
      this.#ready.add(hash);
      this.#problems.delete(hash);
    } catch (error) {
      const isRefused = !(error instanceof FetchError);
      if (release) this.#problems.set(hash, { why: messageOf(error), isRefused });
      if (release && isRefused) this.edges.count("release_bad_model");
    }
  }

  async #assign(release: Release): Promise<void> {
    const [before, choices, wanted] = [this.#assignment, this.#choices(release), this.#wanted(release)];
    const choice = choices.find(({ version }) => this.#ready.has(version));
    if (choice) {
      const others = [release.plan.stable ?? "", ...(release.plan.earlier ?? [])];
      const earlier = others.filter((hash) => hash !== choice.version && this.#ready.has(hash));
      this.#assignment = { ...choice, release: release.number, earlier };
    } else if (!choices.length)
      this.#assignment = undefined; // The studio has handed over to the game's fallback.
    else if (before && before.release !== release.number) this.#assignment = { ...before, unit: undefined };

    const keep = [...wanted, ...versionsOf(this.#assignment)];
    this.#ready = new Set(keep.filter((hash) => this.#ready.has(hash)));
    const problem = this.#problems.get(wanted[0]);
    const why =
      problem && `version ${wanted[0].slice(0, 12)} is ${problem.isRefused ? "refused" : "delayed"}: ${problem.why}`;
    if (JSON.stringify(before) !== JSON.stringify(this.#assignment)) {
      const former = new Set([...(before ? [before.version] : []), ...this.#former]);
      this.#former = [...former].filter((hash) => hash !== this.#assignment?.version).slice(0, FORMER_KEPT);
      await this.cache.put(`assignment/${this.model}`, { assignment: this.#assignment, former: this.#former });
      await this.#builder.prune([...keep, ...this.#former]);
    }
    await this.host.assign(this.#assignment, [...this.#ready], why);
  }

  /** The first choice, and then all that the page may need later. */
  #wanted(release: Release): string[] {
    const { scheduled, earlier = [] } = release.plan;
    return [...this.#choices(release), ...(scheduled ? [scheduled] : [])].map(({ version }) => version).concat(earlier);
  }

  #choices(release: Release): Choice[] {
    return choicesOf(release.plan, this.#secret, this.#untilDueS(release) === 0);
  }

  #untilDueS({ plan: { scheduled }, number }: Release): number {
    const now = this.ledger.studioTime();
    const isRunning =
      scheduled && this.#assignment?.version === scheduled.version && this.#assignment.release === number;
    if (isRunning) return 0; // A correction of the clock does not switch it back.
    if (!scheduled || now === undefined) return Infinity;
    const doubtS = this.ledger.isConfirmed ? 0 : this.#startedAt + OFFLINE_AFTER_S - steadyTime();
    return Math.max(0, scheduled.at - now, doubtS);
  }
}
