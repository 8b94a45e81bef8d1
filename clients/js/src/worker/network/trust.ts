// Signed envelopes, CIDs, and the chain of roots that leads to the charter. See docs/protocol.md.
import { decode } from "@msgpack/msgpack";
import { ed25519 } from "@noble/curves/ed25519.js";
import { equal, hex, join, sha256 } from "../../bytes.js";
import { check, messageOf, PeerloomError } from "../../errors.js";
import { isNewer, type Order } from "../cache.js";

const PAYLOAD_START = 65;

export interface Bundle {
  roots: Uint8Array[];
  charter: Uint8Array;
}

interface Root {
  number: number;
  root_key: Uint8Array;
  admission_key: Uint8Array;
  release_key: Uint8Array;
  data_key: Uint8Array;
}

export interface Member {
  name: string;
  role: string;
  key: Uint8Array;
  addresses?: string[];
}

interface Charter {
  root_number: number;
  number: number;
  members: Member[];
  sections: Record<string, Uint8Array | undefined>;
}

/** A verified bundle. */
export interface Trust {
  bundle: Bundle;
  network: Uint8Array;
  root: Root;
  charter: Charter;
  order: Order;
  /** The number of the root that brought in the current release key. */
  releaseEpoch: number;
  /** By key, in hexadecimal. */
  edges: Map<string, Member>;
  /** How many edges must hold a blob before it is acknowledged. */
  quorum: number;
}

export const cidOf = (data: Uint8Array) => join([Uint8Array.of(0x01, 0x55, 0x12, 0x20), sha256(data)]);

/** The message, for finding out which key should have signed it. */
export const unverified = <T>(envelope: Uint8Array) => decode(envelope.subarray(PAYLOAD_START)) as T;

/** The message, if `key` signed it for this purpose and network. */
export function verified<T>(envelope: Uint8Array, key: Uint8Array, purpose: string, network: Uint8Array): T {
  check(envelope.length >= PAYLOAD_START && envelope[0] === 1, `the ${purpose} is not a signed envelope of format 1`);
  const signed = join([`peerloom/1/${purpose}\0`, network, envelope.subarray(PAYLOAD_START)]);
  const isGenuine = ed25519.verify(envelope.subarray(1, PAYLOAD_START), signed, key, { zip215: false });
  check(isGenuine, `the ${purpose} is not signed by the expected key`);
  const message = unverified<T & { format?: number }>(envelope);
  check((message.format ?? 1) === 1, `the ${purpose} has format ${message.format}, which needs a newer package`);
  return message;
}

function verifyBundle(bundle: Bundle): Trust {
  const network = sha256(bundle.roots[0].subarray(PAYLOAD_START));
  const roots: Root[] = [];
  for (const envelope of bundle.roots) {
    const next = verified<Root>(envelope, (roots.at(-1) ?? unverified<Root>(envelope)).root_key, "root", network);
    check(roots.push(next) === next.number, "the roots are out of order");
  }
  const root = roots.at(-1)!;
  const charter = verified<Charter>(bundle.charter, root.admission_key, "charter", network);
  check(charter.root_number === root.number, "the charter is for another root");
  const releaseEpoch = roots.findLastIndex((each) => !equal(each.release_key, root.release_key)) + 2;
  const edges = new Map(charter.members.filter(({ role }) => role === "edge").map((edge) => [hex(edge.key), edge]));
  const order = [root.number, charter.number] as const;
  return { bundle, network, root, charter, order, releaseEpoch, edges, quorum: edges.size <= 1 ? 1 : 2 };
}

/** The newer of `trust` and `bundle`. Throws if `bundle` is forged, or of another network or chain. */
export function advanced(trust: Trust, bundle: Bundle): Trust {
  const shared = trust.bundle.roots.slice(0, bundle.roots.length);
  const payload = (envelope: Uint8Array) => envelope.subarray(PAYLOAD_START);
  const agrees = shared.every((root, place) => equal(payload(root), payload(bundle.roots[place])));
  check(agrees, "the chain of roots contradicts the one already trusted");
  const other = verifyBundle(bundle);
  return isNewer(other.order, trust.order) ? other : trust;
}

export function readNetworkFile(content: unknown): Trust {
  try {
    const { format, bundle } = content as { format: number; bundle: { roots: string[]; charter: string } };
    check(format === 1, format ? `it has format ${format}, which needs a newer package` : "it states no format");
    const bytes = (base64: string) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    return verifyBundle({ roots: bundle.roots.map(bytes), charter: bytes(bundle.charter) });
  } catch (error) {
    throw new PeerloomError(`that is not a valid network.json: ${messageOf(error)}`);
  }
}
