import { check, checkOptions, FieldError, UsageError } from "../errors.js";
import type { Values } from "../schema.js";
import type { EpisodeState, Recorder } from "./recorder.js";

/** One run of play. Each call checks all its values before it writes any, so an error leaves the episode intact. */
export class Episode {
  readonly #recorder: Recorder;
  readonly #state: EpisodeState;

  /** @internal */
  constructor(recorder: Recorder, state: EpisodeState) {
    this.#recorder = recorder;
    this.#state = state;
  }

  get ended(): boolean {
    return this.#state.ended;
  }

  /** Whether a bot plays. Setting it marks the samples recorded from then on. */
  get bot(): boolean {
    return this.#state.bot;
  }

  set bot(bot: boolean) {
    this.#state.bot = Boolean(bot);
  }

  /** Copies one sample. False if it was dropped, for want of consent or room. */
  record(sample: Values): boolean {
    return this.#recorder.write(this.#state, [this.#state.codecs.fields.pack(sample)]);
  }

  /** Copies consecutive samples. False if any was dropped. */
  recordBatch(samples: readonly Values[]): boolean {
    check(Array.isArray(samples), "recordBatch takes an array of samples", UsageError);
    const rows = Array.from(samples, (sample, row) => {
      try {
        return this.#state.codecs.fields.pack(sample);
      } catch (error) {
        throw error instanceof FieldError ? new FieldError(error.field, error.problem, row) : error;
      }
    });
    return this.#recorder.write(this.#state, rows);
  }

  /** Sets episode-level fields, which are stored when the episode ends. A later call overrides an earlier one. */
  outcome(values: Values): void {
    check(!this.ended, "the episode has ended; set its outcome before that", UsageError);
    Object.assign(this.#state.outcome, this.#state.codecs.outcome.packSome(values));
  }

  /** `truncated`: play was stopped, as by a time limit. `final`: what was seen after the last sample. */
  end(options: { truncated?: boolean; final?: Values } = {}): void {
    checkOptions("end", options, ["truncated", "final"]);
    const final = this.#state.codecs.fields.packSome(options.final ?? {});
    this.#recorder.finish(this.#state, options.truncated ? "truncated" : "terminated", final);
  }

  /** Ends an episode that the player walked away from. Closing the tab does this too. */
  abandon(): void {
    this.#recorder.finish(this.#state, "abandoned");
  }
}
