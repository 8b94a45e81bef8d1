// Carried state belongs to an episode, and ends with it whether or not the game resets it. A player's state belongs
// to that player's open episode. Any other lasts until all the episodes that were open when it began are over or, if
// none was open, until one begins.
import type { Tensors } from "./session.js";

/** What state can belong to: an episode, or a span of them. */
export interface Owner {
  readonly ended: boolean;
}

/** The episodes of one stream. */
export class OpenEpisodes {
  #open: WeakRef<Owner>[] = [];
  #pruneAt = 64;
  readonly #named = new Map<string, WeakRef<Owner>>();
  #begun = 0;
  #span?: Owner;

  begin(episode: Owner, player?: string): void {
    const reference = new WeakRef(episode);
    if (this.#open.push(reference) > this.#pruneAt) this.#prune();
    if (player !== undefined) this.#named.set(player, reference);
    this.#begun++;
    this.#span = undefined;
  }

  /** What state belongs to now. It is `last` for as long as the state that began under that may be kept. */
  owner(player: string | undefined, last: Owner | undefined): Owner {
    const own = player === undefined ? undefined : this.#named.get(player)?.deref();
    if (own && !own.ended) return own;
    if (last && !last.ended) return last;
    if (!this.#span || this.#span.ended) {
      const [open, begun] = [this.#open.filter(isOpen), this.#begun];
      const isOver = open.length ? () => !open.some(isOpen) : () => this.#begun !== begun;
      this.#span = Object.defineProperty({} as Owner, "ended", { get: isOver });
    }
    return this.#span;
  }

  #prune(): void {
    this.#open = this.#open.filter(isOpen);
    this.#pruneAt = 64 + 2 * this.#open.length;
    for (const [player, reference] of this.#named) if (!isOpen(reference)) this.#named.delete(player);
  }
}

const isOpen = (reference: WeakRef<Owner>) => reference.deref()?.ended === false;

/** The outputs of the last call that feed the next. A reset replaces the holder, so that calls under way miss it. */
export interface Carried {
  state: Tensors;
}

export class CarriedState {
  #carried: Carried = { state: new Map() };
  #owner?: Owner;

  /** `player` is a name, or the one episode that the state is for. */
  constructor(
    private readonly episodes: OpenEpisodes,
    private readonly player?: string | Owner,
  ) {}

  /** For a call that is made now. */
  get current(): Carried {
    const { player } = this;
    const owner = typeof player === "object" ? player : this.episodes.owner(player, this.#owner);
    if (owner !== this.#owner) this.reset();
    this.#owner = owner;
    return this.#carried;
  }

  reset(): void {
    this.#carried = { state: new Map() };
    this.#owner = undefined;
  }
}
