// What the worker and the page tell each other about models.
import type { NumberDtype } from "../arrays.js";

/** An input or an output. `shape` is that of one sample, where -1 stands for any length. */
export interface Port {
  name: string;
  dtype: NumberDtype;
  shape: number[];
}

export interface Signature {
  inputs: Port[];
  outputs: Port[];
  /** An input, and the output of the last call that feeds it. */
  state: Record<string, string>;
  /** False where the graph takes one sample at a time. */
  batched: boolean;
}

export type Range = [low: number, high: number];

/** A version whose weights match the hash that the studio signed. */
export interface VerifiedVersion {
  hash: string;
  onnx: Uint8Array;
  signature: Signature;
  /** Known answers, in the order of the outputs. */
  probes: (Uint8Array | null)[];
  /** The least and greatest value in training, in the order of the inputs. */
  ranges: (Range | null)[];
  hasNarrowWeights: boolean;
  isRandom: boolean;
}

export interface Assignment {
  version: string;
  release: number;
  /** The player's pseudonym in a trial. */
  unit?: Uint8Array;
  /** For a page whose inputs or outputs `version` does not fit, best first. */
  earlier: string[];
}

export interface ModelStatus {
  /** The version that answers, or null for the fallback. */
  version: string | null;
  assigned: string | null;
  release: number | null;
  held: boolean;
  fallbackCalls: number;
  /** Why the newest release is not answering, or is in doubt. */
  reason: string | null;
}

/** The page's side of one model, which the worker calls. */
export interface ModelHost {
  /** Rejects if the version fails its checks in this browser. */
  load(version: VerifiedVersion): Promise<void>;
  /** Swaps to loaded versions, and unloads all that are not in `keep`. `problem` says why a better one is not here. */
  assign(assignment: Assignment | undefined, keep: string[], problem: string | undefined): void;
}

export const fits = (wanted: readonly number[], shape: readonly number[]) =>
  wanted.length === shape.length && wanted.every((length, axis) => length < 0 || length === shape[axis]);

/** A graph that draws its actions takes these as carried state. At zero, they give the likeliest action. */
export const [SEED, TEMPERATURE] = ["_seed", "_temperature"];

export const draws = ({ state }: Signature) => Object.hasOwn(state, SEED) && Object.hasOwn(state, TEMPERATURE);

/** The carried state that remembers an episode, as pairs of an input and its source. */
export const episodeState = (signature: Signature) =>
  Object.entries(signature.state).filter(([name]) => !(draws(signature) && (name === SEED || name === TEMPERATURE)));

/** The outputs that a call returns: all but those that only serve drawing. */
export function answerOutputs(signature: Signature): Port[] {
  const unseen = draws(signature) ? [signature.state[SEED], signature.state[TEMPERATURE]] : [];
  return signature.outputs.filter(({ name }) => !unseen.includes(name) && !name.startsWith("_modes_"));
}

/** The outputs that a game may rely on, which carried state is not. */
export const gameOutputs = (signature: Signature) =>
  answerOutputs(signature).filter(({ name }) => !Object.values(signature.state).includes(name));
