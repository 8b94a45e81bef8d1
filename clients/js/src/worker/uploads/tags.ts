// Erasure tokens and their tags. See docs/erasure.md.
import { hmacOf, join, sha256, viewOf } from "../../bytes.js";
import type { Edges } from "../network/edges.js";
import { lookUpTags, TAG_ERASED, TAG_UNKNOWN, TAGS_MAX } from "./vault.js";

/** An erasure looks this far past the last used tag. */
export const ERASURE_GAP = 64;

export function tokenOf(secret: Uint8Array, counter: number): Uint8Array {
  const number = new Uint8Array(8);
  viewOf(number).setBigUint64(0, BigInt(counter));
  return hmacOf(secret, "peerloom/1/erasure token\0", number);
}

export const tagOf = (secret: Uint8Array, counter: number) =>
  sha256(join(["peerloom/1/erasure tag\0", tokenOf(secret, counter)]));

/**
 * Finds where a secret's used tags end, from `start` on: before `gap` unused ones in a row. The browser's profile may
 * have been restored or copied, so its own count is only a lower bound. Once any tag is used, every edge is asked.
 */
export async function searchTags(
  edges: Edges,
  secret: Uint8Array,
  start: number,
  gap: number,
  everywhere: boolean,
  signal: AbortSignal,
) {
  const found = { end: start, wasErased: false, edges: Infinity };
  for (let seen = start; seen < found.end + gap; ) {
    const count = Math.min(TAGS_MAX, found.end + Math.max(gap, found.end - start) - seen);
    const tags = Array.from({ length: count }, (_, n) => tagOf(secret, seen + n));
    const answer = await lookUpTags(edges, tags, everywhere || seen > start, signal);
    found.edges = Math.min(found.edges, answer.edges);
    for (const state of answer.states) {
      seen++;
      if (state !== TAG_UNKNOWN) found.end = seen;
      if (state === TAG_ERASED) found.wasErased = true;
    }
  }
  return found;
}
