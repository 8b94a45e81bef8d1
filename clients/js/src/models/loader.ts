import { isFloat } from "../arrays.js";
import { Signal } from "../waiting.js";
import { checkKnownAnswers } from "./probes.js";
import { type Runtime, Session } from "./session.js";
import {
  type Assignment,
  fits,
  gameOutputs,
  type ModelHost,
  type ModelStatus,
  type Port,
  type VerifiedVersion,
} from "./signature.js";

export const NOT_ARRIVED = "no version has arrived yet";

/** An output that the page relies on. */
export type Expected = Pick<Port, "name"> & Partial<Port>;

let turn: Promise<unknown> = Promise.resolve();

/** Runs `work` after all that came before. ONNX Runtime takes one job at a time, and state must be carried in order. */
export function inTurn<T>(work: () => Promise<T>): Promise<T> {
  const result = turn.then(work);
  turn = result.catch(() => {});
  return result;
}

/** What all the handles of one model share: its loaded versions, the swap to newer ones, and who answered last. */
export class ModelLoader implements ModelHost {
  readonly changed = new Signal();
  assignment?: Assignment;
  /** A call takes the first whose inputs it has. */
  choices: Session[] = [];
  /** Undefined while the fallback answers. */
  answering?: Session;
  /** Why the assigned version is not answering, or is in doubt. */
  reason?: string = NOT_ARRIVED;
  /** Why the newest release is not in use. */
  problem?: string;
  fallbackCalls = 0;
  holds = 0;
  #expected?: Expected[];
  #misfit?: string;
  #newest: { assignment?: Assignment; keep: string[] } = { keep: [] };
  readonly #loaded = new Map<string, Session>();

  constructor(
    readonly name: string,
    private readonly runtime: Runtime | Promise<Runtime>,
    private readonly onChange: () => void,
  ) {}

  get whyNoChoice(): string {
    return this.#misfit ?? this.problem ?? NOT_ARRIVED;
  }

  async load(version: VerifiedVersion): Promise<void> {
    const runtime = await this.runtime;
    await inTurn(async () => {
      if (!this.#loaded.has(version.hash)) {
        const session = await Session.load(runtime, version);
        await checkKnownAnswers(session, version).catch(async (error) => {
          await session.release();
          throw error;
        });
        this.#loaded.set(version.hash, session);
      }
      this.#newest.keep.push(version.hash);
    });
  }

  assign(assignment: Assignment | undefined, keep: string[], problem: string | undefined): void {
    if (problem && problem !== this.problem && this.assignment)
      console.warn(`peerloom: model '${this.name}': ${problem}`);
    this.problem = problem;
    this.#newest = { assignment, keep };
    this.swap();
  }

  expect(outputs: Expected[]): void {
    this.#expected = outputs;
    this.swap();
  }

  /** Takes up the newest assignment, unless the game holds its version. */
  swap(): void {
    if (!this.holds) {
      this.assignment = this.#newest.assignment;
      const hashes = this.assignment ? [this.assignment.version, ...this.assignment.earlier] : [];
      const sessions = hashes.map((hash) => this.#loaded.get(hash)!);
      const choices = sessions.filter((session) => !this.#lackedOutput(session));
      this.#misfit = sessions[0] && this.#lackedOutput(sessions[0]);
      if (choices[0] !== this.choices[0] || (this.answering && !choices.includes(this.answering))) {
        // A page that lacked the newest inputs still lacks them.
        const isBehind = this.answering !== this.choices[0] && choices.includes(this.answering!);
        this.answering = isBehind ? this.answering : choices[0];
        this.reason = isBehind ? this.reason : undefined;
      }
      this.choices = choices;
      this.#announce();
    }
    for (const [hash, session] of this.#loaded) {
      if (this.#newest.keep.includes(hash) || this.choices.includes(session)) continue;
      this.#loaded.delete(hash);
      void inTurn(() => session.release()); // After the calls that were made on it.
    }
  }

  /** Records who answered a call. From then on, the page keeps to versions that give the same outputs. */
  note(answering: Session | undefined, reason: string | undefined): void {
    if (answering) this.#expected ??= gameOutputs(answering.signature);
    if (answering && !this.choices.includes(answering)) return; // A swap came during the call.
    this.reason = reason;
    if (answering !== this.answering) {
      this.answering = answering;
      this.#announce();
    }
  }

  get status(): ModelStatus {
    return {
      version: this.answering?.hash ?? null,
      assigned: this.assignment?.version ?? null,
      release: this.assignment?.release ?? null,
      held: this.holds > 0,
      fallbackCalls: this.fallbackCalls,
      reason: this.problem ?? this.#misfit ?? this.reason ?? (this.answering ? null : NOT_ARRIVED),
    };
  }

  close(): void {
    this.holds = 0;
    this.assign(undefined, [], undefined);
  }

  #lackedOutput({ hash, signature }: Session): string | undefined {
    const lacked = this.#expected?.find(({ name, shape, dtype }) => {
      const port = signature.outputs.find((each) => each.name === name);
      return !port || (shape && !fits(shape, port.shape)) || (dtype && isFloat(dtype) !== isFloat(port.dtype));
    });
    return lacked && `version ${hash.slice(0, 12)} does not give the output '${lacked.name}' that this page relies on`;
  }

  #announce(): void {
    this.onChange();
    this.changed.fire();
  }
}
