// The fallback answers when there is no version, when no version takes these inputs or gives this page's outputs,
// when the inputs have drifted, when inference fails or gives NaN, and when `act` finds nothing to draw from. With no
// fallback, drift is only reported, and the other cases reject.
import { BadModelError, check, checkOptions, messageOf, NoModelError, UsageError } from "../errors.js";
import type { Values } from "../schema.js";
import { within } from "../waiting.js";
import { type Draw, type DrawOptions, drawFrom, drawOf, feedDraw, headsOf, whyNoDraw } from "./drawing.js";
import { inTurn, type ModelLoader } from "./loader.js";
import type { Memory, Remembered } from "./memory.js";
import { type Answer, answerOf, OFFERED, type Session, type Tensors } from "./session.js";
import { answerOutputs, draws, episodeState, fits, type ModelStatus } from "./signature.js";
import { type Carried, CarriedState, type OpenEpisodes, type Owner } from "./state.js";

const STRIKES = 3; // Play has drifted when this many samples in a row are far. One spike is honest play.

// biome-ignore lint/suspicious/noExplicitAny: a fallback states the types of its own inputs.
export type Fallback = (inputs: any) => Answer | Promise<Answer>;

export interface ModelOptions {
  /** Takes the same inputs, and answers whenever no version can. */
  fallback?: Fallback;
  /** Only a version that gives these is used: names, or each name with the shape of one sample. */
  outputs?: readonly string[] | Record<string, number[]>;
  /** Whose memory this handle has, where several share a browser. Its state then ends with their episode. */
  player?: string;
  /** The episode that this handle's state is for, where several are open at once. */
  episode?: Owner;
}

export interface BatchOptions {
  /** A name or an episode for each sample, whose state is carried from one batch to the next. */
  players?: readonly (string | Owner)[];
}

/** A model as a game sees it. Each handle carries its own state, so take one for each character. */
export class Model {
  readonly #loader: ModelLoader;
  readonly #memory: Memory;
  readonly #fallback?: Fallback;
  readonly #episodes: OpenEpisodes;
  readonly #state: CarriedState;
  readonly #byName = new Map<string, CarriedState>();
  readonly #byEpisode = new WeakMap<Owner, CarriedState>();
  #strikes = 0;

  /** @internal */
  constructor(loader: ModelLoader, memory: Memory, episodes: OpenEpisodes, options: ModelOptions) {
    this.#memory = memory;
    this.#loader = loader;
    this.#fallback = options.fallback;
    this.#episodes = episodes;
    this.#state = new CarriedState(episodes, options.episode ?? options.player);
  }

  /** The hash of the version in use, or null while the fallback answers. */
  get version(): string | null {
    return this.#loader.answering?.hash ?? null;
  }

  /**
   * Answers one sample. Its values are copied at once, and those that the model does not take are ignored.
   * A call with no inputs, or with `offered` alone, gets them from the device's memory: see `remember`.
   */
  run(inputs: Values = {}): Promise<Answer> {
    return this.#answerOne(inputs);
  }

  /** As `run`, with the action drawn from the policy. */
  async act(inputs: Values = {}, options: DrawOptions = {}): Promise<Answer> {
    checkOptions("act", options, ["temperature", "seed"]);
    return this.#answerOne(inputs, drawOf(options, 1));
  }

  /** Adds one sample, or many, to this player's history, which stays in the browser. False if it was not stored. */
  remember(samples: Values | readonly Values[]): Promise<boolean> {
    return this.#memory.remember(Array.isArray(samples) ? samples : [samples]);
  }

  /** The newest samples that were remembered, in this visit or earlier ones, as columns. The oldest comes first. */
  recall(): Promise<Record<string, Remembered[]>> {
    return this.#memory.recall();
  }

  /** Answers many samples in one call. Without `players`, state is passed as an input, or starts at zero. */
  async batch(samples: readonly Values[], options: BatchOptions = {}): Promise<Answer[]> {
    checkOptions("batch", options, ["players"]);
    return this.#answer(samples, this.#statesOf(samples, options));
  }

  /** As `batch`, with each action drawn as by `act`. */
  async actBatch(samples: readonly Values[], options: BatchOptions & DrawOptions = {}): Promise<Answer[]> {
    checkOptions("actBatch", options, ["players", "temperature", "seed"]);
    return this.#answer(samples, this.#statesOf(samples, options), drawOf(options, samples.length));
  }

  /** Sets this handle's carried state back to zero, or that of a batch's player. The end of an episode does so too. */
  reset(player?: string): void {
    if (player === undefined) this.#state.reset();
    else this.#byName.delete(player);
  }

  /** Keeps the present version until the returned function is called. */
  hold(): () => void {
    let isHeld = true;
    this.#loader.holds++;
    return () => {
      if (isHeld) this.#loader.holds--;
      isHeld = false;
      this.#loader.swap();
    };
  }

  /** Waits until a version other than `newerThan` is in use. False if `timeoutS` seconds pass first. */
  async wait({ timeoutS = Infinity, newerThan }: { timeoutS?: number; newerThan?: string | null } = {}) {
    const hasArrived = () => this.version !== null && this.version !== newerThan;
    await within(timeoutS, this.#loader.changed.until(hasArrived));
    return hasArrived();
  }

  status(): ModelStatus {
    return this.#loader.status;
  }

  #statesOf(samples: readonly Values[], { players }: BatchOptions): Carried[] {
    check(Array.isArray(samples), "a batch is an array of samples", UsageError);
    if (players === undefined) return samples.map(() => ({ state: new Map() }));
    const isOneEach = Array.isArray(players) && players.length === samples.length;
    check(isOneEach && new Set(players).size === players.length, "each sample needs a player of its own", UsageError);
    return players.map((player) => {
      const isName = typeof player === "string";
      check(isName || player?.ended !== undefined, `a player is a name or an episode, not ${player}`, UsageError);
      const states = (isName ? this.#byName : this.#byEpisode) as Map<string | Owner, CarriedState>;
      if (!states.has(player)) states.set(player, new CarriedState(this.#episodes, player));
      return states.get(player)!.current;
    });
  }

  async #answerOne(inputs: Values, draw?: Draw): Promise<Answer> {
    const carried = this.#state.current;
    const usesMemory = Object.keys(inputs).every((name) => name === OFFERED);
    const sample = usesMemory ? { ...structuredClone(inputs), ...(await this.#history()) } : inputs;
    return (await this.#answer([sample], [carried], draw))[0];
  }

  async #answer(samples: readonly Values[], carried: Carried[], draw?: Draw): Promise<Answer[]> {
    if (!samples.length) return [];
    const loader = this.#loader;
    let misfit: Error | undefined;
    for (const session of loader.choices) {
      let inputs: Tensors[];
      try {
        inputs = samples.map((sample) => session.convert(sample));
      } catch (error) {
        misfit ??= error as Error;
        continue;
      }
      const problem = draw && whyNoDraw(session.signature, session.isRandom, draw);
      if (problem) return this.#giveWay(samples, new UsageError(problem));
      const drift = this.#watch(session, inputs);
      if (drift && this.#fallback) return this.#giveWay(samples, new NoModelError(drift));
      try {
        const answers = await inTurn(() => runWithState(session, inputs, carried, draw));
        loader.note(session, drift ?? (misfit && `an earlier version answers, since for the newest ${misfit.message}`));
        return answers;
      } catch (error) {
        return this.#giveWay(samples, new BadModelError(`inference failed: ${messageOf(error)}`));
      }
    }
    return this.#giveWay(samples, misfit ?? new NoModelError(loader.whyNoChoice));
  }

  /** The player's memory, flat where the graph takes more axes. A new player has an empty column for each input. */
  async #history(): Promise<Values> {
    const columns = await this.recall();
    const history: Record<string, unknown> = { ...columns };
    for (const { name, shape } of this.#loader.choices.flatMap((session) => session.signature.inputs)) {
      if (name === OFFERED || shape[0] !== -1 || (Object.keys(columns).length && !columns[name])) continue;
      const column = columns[name] ?? [];
      history[name] = shape.length > 1 ? Float64Array.from(column.flat()) : column;
    }
    return history as Values;
  }

  /** The reason that play has drifted, if it has. A batch counts as far when most of it is. */
  #watch(session: Session, inputs: Tensors[]): string | undefined {
    const far = inputs.flatMap((sample) => session.whyFar(sample) ?? []);
    this.#strikes = 2 * far.length > inputs.length ? this.#strikes + inputs.length : 0;
    return this.#strikes >= STRIKES ? far[0] : undefined;
  }

  #giveWay(samples: readonly Values[], error: Error): Promise<Answer[]> {
    this.#loader.note(undefined, error.message);
    const fallback = this.#fallback;
    if (!fallback)
      throw Object.assign(error, { message: `model '${this.#loader.name}' cannot answer: ${error.message}` });
    this.#loader.fallbackCalls++;
    return Promise.all(samples.map((sample) => fallback(sample)));
  }
}

/** State outlives a swap unless its shape changed, and does not outlive a failure. */
async function runWithState(session: Session, inputs: Tensors[], carried: Carried[], draw?: Draw): Promise<Answer[]> {
  const { signature } = session;
  for (const [row, sample] of inputs.entries()) {
    for (const { name, shape } of signature.inputs) {
      const last = carried[row].state.get(name);
      if (last && !sample.has(name) && fits(shape, last.shape)) sample.set(name, last);
    }
    carried[row].state = new Map();
    if (draw && draws(signature)) feedDraw(sample, draw.temperature, draw.seeds[row]);
  }
  const outputs = await session.run(inputs);
  const [heads, state] = [draw ? headsOf(signature) : [], episodeState(signature)];
  const ports = [...answerOutputs(signature), ...heads.map((head) => head.action)];
  const answers = outputs.map((each, row) => {
    if (draw) drawFrom(heads, each, draw.temperature, draw.seeds[row]);
    return answerOf(ports, each);
  });
  for (const [row, each] of outputs.entries())
    carried[row].state = new Map(state.map(([name, source]) => [name, each.get(source)!]));
  return answers;
}
