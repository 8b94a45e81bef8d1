import type * as Ort from "onnxruntime-web";
import { arrayKind, cast, flatten, flattenList, isFloat, type TypedArray } from "../arrays.js";
import { product } from "../bytes.js";
import { BadModelError, check, messageOf, UsageError } from "../errors.js";
import type { Values } from "../schema.js";
import { fits, type Port, type Range, type Signature, type VerifiedVersion } from "./signature.js";

/** The `onnxruntime-web` module, or one of its smaller builds such as `onnxruntime-web/wasm`. */
export type Runtime = Pick<typeof Ort, "InferenceSession" | "Tensor">;

/** Outputs by name. A single value is a number or a boolean, and any other a flat typed array. */
export type Answer = Record<string, unknown>;

/** One sample's value of an input or an output. */
export interface Tensor {
  data: TypedArray;
  shape: readonly number[];
}

export type Tensors = Map<string, Tensor>;

/** The items that a recommendation ranks. Left out, it is [-1], which stands for all. */
export const OFFERED = "offered";

const COUNT_PREFIX = "_count_"; // A graph takes a list as its padded items, and their count under this and its name.
const DRIFT_MARGIN = 4; // An input is far when it lies more than this many of its training ranges outside that range.

/** A version, loaded in ONNX Runtime. */
export class Session {
  readonly hash: string;
  readonly signature: Signature;
  readonly ranges: (Range | null)[];
  /** Whether the graph has random operators, so that it draws by itself. */
  readonly isRandom: boolean;

  private constructor(
    private readonly runtime: Runtime,
    private readonly loaded: Ort.InferenceSession,
    version: VerifiedVersion,
  ) {
    ({ hash: this.hash, signature: this.signature, ranges: this.ranges } = version);
    this.isRandom = version.isRandom;
  }

  static async load(runtime: Runtime, version: VerifiedVersion): Promise<Session> {
    try {
      return new Session(runtime, await runtime.InferenceSession.create(version.onnx), version);
    } catch (error) {
      throw new BadModelError(`ONNX Runtime cannot load the model: ${messageOf(error)}`);
    }
  }

  /** A copy of the inputs that the graph takes, without carried state unless the sample gives it. */
  convert(sample: Values): Tensors {
    const inputs: Tensors = new Map();
    for (const { name, dtype, shape: wanted } of this.signature.inputs) {
      if (sample[name] === undefined && Object.hasOwn(this.signature.state, name)) continue;
      if (sample[name] === undefined && name.startsWith(COUNT_PREFIX)) continue; // It is set with its list.
      try {
        const isOffer = name === OFFERED && dtype === "int64" && `${wanted}` === "-1";
        const value = isOffer && sample[name] === undefined ? [-1] : sample[name];
        check(value !== undefined, "is missing");
        const counter = this.signature.inputs.find((port) => port.name === COUNT_PREFIX + name);
        if (counter && sample[counter.name] === undefined) {
          const { items, count } = flattenList(value, wanted.slice(1), wanted[0]);
          const data = new (arrayKind(dtype))(product(wanted));
          data.set(cast(items, dtype));
          inputs.set(name, { data, shape: wanted });
          inputs.set(counter.name, { data: cast([count], counter.dtype), shape: [] });
          continue;
        }
        const { items, shape } = flatten(value, wanted);
        inputs.set(name, { data: cast(items, dtype), shape });
      } catch (error) {
        throw new UsageError(`input '${name}' ${messageOf(error)}`);
      }
    }
    return inputs;
  }

  /** The reason that a sample is far from those of training, if it is. */
  whyFar(inputs: Tensors): string | undefined {
    for (const [place, { name }] of this.signature.inputs.entries()) {
      if (!this.ranges[place]) continue;
      const [low, high] = this.ranges[place];
      const margin = DRIFT_MARGIN * (high - low || Math.max(Math.abs(high), 1));
      for (const value of inputs.get(name)?.data ?? []) {
        if (value >= low - margin && value <= high + margin) continue;
        return `inputs have drifted: '${name}' holds ${value}, and lay between ${low} and ${high} in training`;
      }
    }
  }

  /** Each sample's outputs. Carried state that a sample lacks is zero. */
  async run(samples: readonly Tensors[]): Promise<Tensors[]> {
    const isUniform = this.signature.inputs.every(({ name, shape }) => {
      return !shape.includes(-1) || samples.every((each) => fits(samples[0].get(name)!.shape, each.get(name)!.shape));
    });
    if (samples.length === 1 || (samples.length && this.signature.batched && isUniform)) return this.#run(samples);
    const outputs = [];
    for (const sample of samples) outputs.push(...(await this.#run([sample])));
    return outputs;
  }

  release(): Promise<void> {
    return this.loaded.release();
  }

  async #run(samples: readonly Tensors[]): Promise<Tensors[]> {
    const feeds = this.signature.inputs.map((port) => [port.name, this.#stacked(port, samples)]);
    const results = await this.loaded.run(Object.fromEntries(feeds));
    const outputs = samples.map((): Tensors => new Map());
    for (const { name, dtype, shape: wanted } of this.signature.outputs) {
      const [data, [count, ...shape]] = [results[name].data as TypedArray, results[name].dims];
      const isAsStated = results[name].type === dtype && count === samples.length && fits(wanted, shape);
      check(isAsStated, `output '${name}' is not the ${dtype} [${wanted}] that the signature states`, BadModelError);
      const size = data.length / count;
      for (const [row, each] of outputs.entries())
        each.set(name, { data: data.slice(row * size, (row + 1) * size), shape });
    }
    return outputs;
  }

  #stacked(port: Port, samples: readonly Tensors[]): Ort.Tensor {
    const shape = port.shape.includes(-1) ? samples[0].get(port.name)!.shape : port.shape;
    const size = product(shape);
    const data = new (arrayKind(port.dtype))(size * samples.length);
    for (const [row, sample] of samples.entries()) data.set(sample.get(port.name)?.data ?? [], row * size);
    return new this.runtime.Tensor(port.dtype, data as Ort.Tensor.DataType, [samples.length, ...shape]);
  }
}

/** Outputs as a game wants them. 64-bit integers become plain numbers, which can index an array. */
export function answerOf(ports: readonly Port[], outputs: Tensors): Answer {
  const answer: Answer = {};
  for (const { name, dtype, shape } of ports) {
    const { data } = outputs.get(name)!;
    for (const value of isFloat(dtype) ? data : []) {
      // Minus infinity is a number: it is the logit of a masked action.
      if (!(value < Infinity)) throw new BadModelError(`output '${name}' holds NaN or infinity`);
    }
    if (!shape.length) answer[name] = dtype === "bool" ? Boolean(data[0]) : Number(data[0]);
    else answer[name] = dtype.endsWith("int64") ? Float64Array.from(data, Number) : data.slice();
  }
  return answer;
}
