const TIMER_MS_MAX = 2 ** 31 - 1; // A longer timer would fire at once.

export const sleep = (seconds: number) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** Seconds on a steady clock. */
export const steadyTime = () => performance.now() / 1000;

/** The result of `work`, or undefined if `seconds` pass first. The work goes on. */
export function within<T>(seconds: number, work: Promise<T>): Promise<T | undefined> {
  let timer: ReturnType<typeof setTimeout>;
  const timeout = new Promise<undefined>((resolve) => {
    timer = setTimeout(() => resolve(undefined), Math.min(seconds * 1000, TIMER_MS_MAX));
  });
  return Promise.race([work, timeout]).finally(() => clearTimeout(timer));
}

/** Wakes all who wait for `next`. Take `next` before looking at what it guards, and no change is missed. */
export class Signal {
  #event = Promise.withResolvers<void>();

  get next(): Promise<void> {
    return this.#event.promise;
  }

  fire(): void {
    this.#event.resolve();
    this.#event = Promise.withResolvers();
  }

  async until(condition: () => boolean): Promise<void> {
    while (!condition()) await this.next;
  }
}

/** Exponential backoff with jitter, from a quarter of a second to half a minute. */
export class Backoff {
  #failures = 0;

  delayS(): number {
    return Math.min(30, 0.25 * 2 ** this.#failures++) * (0.5 + Math.random() / 2);
  }

  reset(): void {
    this.#failures = 0;
  }
}
