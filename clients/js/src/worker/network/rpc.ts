// One request and its replies, on a stream of its own. See "Requests" in docs/protocol.md.
import type { Connection } from "@libp2p/interface";
import { decode, encode } from "@msgpack/msgpack";
import { join, sum, utf8, viewOf } from "../../bytes.js";
import { check, PeerloomError } from "../../errors.js";

const [REQUEST, ANSWER, EVENT, REFUSAL] = [1, 2, 3, 4];
const HEADER_BYTES = 6;
const SLOWEST_BYTES_PER_S = 2048;

/** A method or a feed. */
export interface Method {
  name: string;
  replyBytesMax: number;
  /** For each reply. The time that bytes take to travel is allowed on top. */
  timeoutS?: number;
}

export class RefusedError extends PeerloomError {
  constructor(
    readonly reason: string,
    detail = "",
    readonly retryAfterS = 0,
  ) {
    super(`the edge refused (${reason})${detail && `: ${detail}`}`);
  }
}

/** Yields a feed's events, and returns the answer. Nothing in them is checked yet. */
export async function* exchange<T>(connection: Connection, method: Method, request: object, signal?: AbortSignal) {
  const opening = AbortSignal.any([AbortSignal.timeout(30_000), ...(signal ? [signal] : [])]);
  const stream = await connection.newStream("/peerloom/rpc/1.0.0", { signal: opening });
  const stop = () => stream.abort(new Error("the request was given up"));
  let timer: ReturnType<typeof setTimeout> | undefined;
  const allow = (bytes: number) => {
    clearTimeout(timer);
    const timeOut = () => stream.abort(new Error(`${method.name} got no answer in time`));
    if (method.timeoutS) timer = setTimeout(timeOut, 1000 * (method.timeoutS + bytes / SLOWEST_BYTES_PER_S));
  };
  const chunks = stream[Symbol.asyncIterator]();
  let buffered: Uint8Array[] = [];
  const read = async (count: number) => {
    for (let held = sum(buffered.map((part) => part.length)); held < count; held += buffered.at(-1)!.length) {
      const { done, value } = await chunks.next();
      check(!done, `the edge left ${method.name} unanswered`);
      buffered.push(value.subarray());
    }
    const all = join(buffered);
    buffered = [all.subarray(count)];
    return all.subarray(0, count);
  };
  try {
    signal?.addEventListener("abort", stop);
    signal?.throwIfAborted();
    const [name, body] = [utf8(method.name), encode(request)];
    const header = Uint8Array.of(REQUEST, name.length, 0, 0, 0, 0);
    viewOf(header).setUint32(2, body.length);
    stream.send(join([header, name, body]));
    allow(body.length);
    for (;;) {
      const head = await read(HEADER_BYTES);
      const [kind, size] = [head[0], viewOf(head).getUint32(2)];
      check(kind >= ANSWER && kind <= REFUSAL && size <= method.replyBytesMax, `${method.name} got a bad frame`);
      allow(size);
      const message = decode(await read(size));
      if (kind === ANSWER) return message as T;
      if (kind === EVENT) {
        yield message as T;
        allow(0);
        continue;
      }
      const refusal = message as { reason: string; detail?: string; retry_after_s?: number };
      throw new RefusedError(refusal.reason, refusal.detail, Number(refusal.retry_after_s) || 0);
    }
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", stop);
    stop();
  }
}
