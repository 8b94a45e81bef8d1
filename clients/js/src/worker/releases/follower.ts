// Keeps a feed of releases open to one edge, and leaves an edge that lies, replays or withholds.
import { randomBytes } from "../../bytes.js";
import { Backoff, Signal, steadyTime, within } from "../../waiting.js";
import { isNewer, type Order } from "../cache.js";
import type { Edges } from "../network/edges.js";
import type { Method } from "../network/rpc.js";
import { type Ledger, type News, ReplayError } from "./ledger.js";

const FOLLOW: Method = { name: "releases/follow/1", replyBytesMax: 2 * 2 ** 20 };
const REPORT: Method = { name: "releases/report/1", replyBytesMax: 2 ** 14, timeoutS: 15 };
const PATIENCE_S = 75; // For a heartbeat. The trainer may be stopped, so each silent edge doubles it.
const PATIENCE_MAX_S = 8 * PATIENCE_S;
const WITHHOLDING_S = 10; // How long an edge may take to send a release that its heartbeat names.
const REFRESH_EVERY_S = 5; // At most, when an edge claims a newer charter.
const TICK_MS = 1000;

export class Follower {
  /** The version that answers the game, by model. Edges count these. */
  running: Record<string, string> = {};
  /** Set once the edge has answered. */
  edgeName?: string;
  #running?: Promise<never>;
  #patienceS = PATIENCE_S;
  #refreshedAt = -Infinity;
  readonly #woken = new Signal();

  constructor(
    private readonly edges: Edges,
    private readonly ledger: Ledger,
  ) {}

  start(): void {
    this.#running ??= this.#run();
  }

  /** The network may be back. */
  wake(): void {
    this.#woken.fire();
  }

  async #run(): Promise<never> {
    const backoff = new Backoff();
    for (;;) {
      const began = steadyTime();
      try {
        await this.edges.refresh();
        await this.#follow(this.edges.ranked()[0]);
      } catch {} // An edge that fails is asked last, and the ledger reports when releases are stale.
      if (this.edgeName && steadyTime() - began > WITHHOLDING_S) backoff.reset();
      this.edgeName = undefined;
      await within(backoff.delayS(), this.#woken.next);
    }
  }

  async #follow(edge: string): Promise<void> {
    const { edges, ledger } = this;
    const [leaving, session] = [new AbortController(), randomBytes(16)];
    let [deadline, reported] = [steadyTime() + this.#patienceS, this.running];
    const ticks = setInterval(() => {
      if (steadyTime() > deadline) {
        edges.count(ledger.isBehind() ? "release_withheld" : "release_edge_silent");
        this.#patienceS = Math.min(2 * this.#patienceS, PATIENCE_MAX_S);
        leaving.abort();
      } else if (JSON.stringify(reported) !== JSON.stringify(this.running)) {
        reported = this.running;
        edges.call(edge, REPORT, { session, running: reported }).catch(() => {});
      }
    }, TICK_MS);
    try {
      const request = { held: ledger.held(), session, running: reported };
      for await (const news of edges.follow<News>(edge, FOLLOW, request, leaving.signal)) {
        await this.#learnCharter(news.charter);
        const isNews = await ledger.admit(news).catch((error) => {
          edges.count(error instanceof ReplayError ? "release_replayed" : "release_untrusted");
          throw error;
        });
        await this.#learnCharter(ledger.charterOrder);
        if (!edges.trust.edges.has(edge)) return;
        this.edgeName = edges.trust.edges.get(edge)!.name;
        if (ledger.isBehind()) deadline = Math.min(deadline, steadyTime() + WITHHOLDING_S);
        else if (isNews) [this.#patienceS, deadline] = [PATIENCE_S, steadyTime() + PATIENCE_S];
      }
    } finally {
      clearInterval(ticks);
      edges.demote(edge);
    }
  }

  async #learnCharter(order: Order): Promise<void> {
    if (!isNewer(order, this.edges.trust.order) || steadyTime() < this.#refreshedAt + REFRESH_EVERY_S) return;
    await this.edges.refresh();
    if (isNewer(order, this.edges.trust.order)) this.#refreshedAt = steadyTime();
  }
}
