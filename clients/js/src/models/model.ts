// The fallback answers when there is no version, when no version takes these inputs or gives this page's outputs,
// when the inputs have drifted, and when inference fails or gives NaN. With no fallback, drift is only reported, and
// the other cases reject.
import { BadModelError, check, messageOf, NoModelError, UsageError } from "../errors.js";
import type { Values } from "../schema.js";
import { within } from "../waiting.js";
import { inTurn, type ModelLoader } from "./loader.js";
import type { Memory, Remembered } from "./memory.js";
import { type Answer, answerOf, OFFERED, type Session, type Tensors } from "./session.js";
import { fits, type ModelStatus } from "./signature.js";

const STRIKES = 3; // Play has drifted when this many samples in a row are far. One spike is honest play.

// biome-ignore lint/suspicious/noExplicitAny: a fallback states the types of its own inputs.
export type Fallback = (inputs: any) => Answer | Promise<Answer>;

export interface ModelOptions {
  /** Takes the same inputs, and answers whenever no version can. */
  fallback?: Fallback;
  /** Only a version that gives these is used: names, or each name with the shape of one sample. */
  outputs?: readonly string[] | Record<string, number[]>;
  /** Whose memory this handle has, where several share a browser. */
  player?: string;
}

/** A model as a game sees it. Each handle carries its own state, so take one for each character. */
export class Model {
  readonly #loader: ModelLoader;
  readonly #memory: Memory;
  readonly #fallback?: Fallback;
  /** The last call's outputs that feed the next. A reset replaces the holder, so that calls under way miss it. */
  #carried: { state: Tensors } = { state: new Map() };
  #strikes = 0;

  /** @internal */
  constructor(loader: ModelLoader, memory: Memory, fallback?: Fallback) {
    this.#memory = memory;
    this.#loader = loader;
    this.#fallback = fallback;
  }

  /** The hash of the version in use, or null while the fallback answers. */
  get version(): string | null {
    return this.#loader.answering?.hash ?? null;
  }

  /**
   * Answers one sample. Its values are copied at once, and those that the model does not take are ignored.
   * A call with no inputs, or with `offered` alone, gets them from the device's memory: see `remember`.
   */
  async run(inputs: Values = {}): Promise<Answer> {
    const carried = this.#carried;
    const usesMemory = Object.keys(inputs).every((name) => name === OFFERED);
    const sample = usesMemory ? { ...structuredClone(inputs), ...(await this.#history()) } : inputs;
    return (await this.#answer([sample], carried))[0];
  }

  /** Adds one sample, or many, to this player's history, which stays in the browser. False if it was not stored. */
  remember(samples: Values | readonly Values[]): Promise<boolean> {
    return this.#memory.remember(Array.isArray(samples) ? samples : [samples]);
  }

  /** The newest samples that were remembered, in this visit or earlier ones, as columns. The oldest comes first. */
  recall(): Promise<Record<string, Remembered[]>> {
    return this.#memory.recall();
  }

  /** Answers many samples in one call. State is not carried: pass it as an input, or it starts at zero. */
  async batch(samples: readonly Values[]): Promise<Answer[]> {
    check(Array.isArray(samples), "batch takes an array of samples", UsageError);
    return samples.length ? this.#answer(samples, { state: new Map() }) : [];
  }

  /** Sets carried state back to zero, as at the start of an episode. */
  reset(): void {
    this.#carried = { state: new Map() };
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

  async #answer(samples: readonly Values[], carried: { state: Tensors }): Promise<Answer[]> {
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
      const drift = this.#watch(session, inputs);
      if (drift && this.#fallback) return this.#giveWay(samples, new NoModelError(drift));
      try {
        const answers = await inTurn(() => runWithState(session, inputs, carried));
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
async function runWithState(session: Session, inputs: Tensors[], carried: { state: Tensors }): Promise<Answer[]> {
  const { signature } = session;
  for (const { name, shape } of signature.inputs) {
    const last = carried.state.get(name);
    if (last && !inputs[0].has(name) && fits(shape, last.shape)) inputs[0].set(name, last);
  }
  carried.state = new Map();
  const outputs = await session.run(inputs);
  const answers = outputs.map((each) => answerOf(signature, each));
  for (const [name, source] of Object.entries(signature.state)) carried.state.set(name, outputs[0].get(source)!);
  return answers;
}
