// The vault's methods that a device calls. See docs/vault.md.
import { hex } from "../../bytes.js";
import { check, PeerloomError } from "../../errors.js";
import type { Edges } from "../network/edges.js";
import { type Method, RefusedError } from "../network/rpc.js";
import { cidOf, type Trust, unverified, verified } from "../network/trust.js";

export const [SHARD, TOKEN] = [1, 5];
export const BLOBS_MAX = 256; // In one request.
export const TAGS_MAX = 1000; // In one question.
export const [TAG_UNKNOWN, TAG_ERASED] = [0, 2];

const PUT: Method = { name: "vault/put/1", replyBytesMax: 4 * 2 ** 20, timeoutS: 70 };
const TAGS: Method = { name: "vault/tags/1", replyBytesMax: 2 ** 14, timeoutS: 40 };
const ANSWERS_MAX = 4; // Each edge tries all the others, so asking more of them adds load and little hope.

interface Receipt {
  edge: Uint8Array;
  cids: Uint8Array[];
}

export interface TagStates {
  states: Uint8Array;
  /** How many edges the answer speaks for. */
  edges: number;
}

/** Resolves once a quorum of edges has signed for each blob. Sending one twice does no harm. */
export async function deliver(
  edges: Edges,
  kind: number,
  blobs: Uint8Array[],
  ticket: Uint8Array,
  signal: AbortSignal,
) {
  const pending = new Map(blobs.map((blob) => [hex(cidOf(blob)), { blob, holders: new Set<string>() }]));
  const unasked = edges.ranked();
  let answers = 0;
  const put = async (edge: string) => {
    const request = { kind, blobs: [...pending.values()].map(({ blob }) => blob), ticket };
    const answer = await edges.call<{ signed: Uint8Array[]; problem?: string }>(edge, PUT, request, signal);
    if (++answers === ANSWERS_MAX) unasked.length = 0;
    for (const envelope of answer.signed) {
      const receipt = pending.size ? verifiedReceipt(envelope, edges.trust) : { edge: "", cids: [] };
      if (!receipt) {
        edges.demote(edge, "bad_receipt");
        break;
      }
      for (const cid of receipt.cids) {
        if ((pending.get(cid)?.holders.add(receipt.edge).size ?? 0) >= edges.trust.quorum) pending.delete(cid);
      }
    }
    if (pending.size)
      throw new RefusedError(answer.problem || "unavailable", `fewer than ${edges.trust.quorum} edges could store it`);
  };
  await edges.first(put, signal, unasked);
}

function verifiedReceipt(envelope: Uint8Array, trust: Trust): { edge: string; cids: string[] } | undefined {
  try {
    const { edge } = unverified<Receipt>(envelope);
    if (!trust.edges.has(hex(edge))) return { edge: "", cids: [] }; // It has just joined, or was just revoked.
    return { edge: hex(edge), cids: verified<Receipt>(envelope, edge, "receipt", trust.network).cids.map(hex) };
  } catch {
    return undefined;
  }
}

/** What all the edges within one edge's reach know of these erasure tags. */
export function lookUpTags(
  edges: Edges,
  tags: Uint8Array[],
  everywhere: boolean,
  signal: AbortSignal,
): Promise<TagStates> {
  return edges.first(async (edge) => {
    const answer = await edges.call<TagStates>(edge, TAGS, { tags, everywhere }, signal);
    check(answer.states.length === tags.length, "an edge answered about other tags");
    if (!everywhere || answer.edges >= edges.trust.quorum) return answer;
    throw new PeerloomError(`fewer than ${edges.trust.quorum} edges are in reach`);
  }, signal);
}
