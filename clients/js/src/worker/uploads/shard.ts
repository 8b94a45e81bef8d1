// A shard's bytes: a clear header, then the padded body under HPKE. See "Shard" in docs/formats.md.
import { encode } from "@msgpack/msgpack";
import { AEAD_ChaCha20Poly1305, KDF_HKDF_SHA256, KEM_DHKEM_X25519_HKDF_SHA256 } from "@panva/hpke-noble";
import { CipherSuite } from "hpke";
import { bytesOf, hex, join, sum } from "../../bytes.js";
import type { Context, Ending } from "../../database.js";
import { check } from "../../errors.js";
import { countRows, rowBytesMax, type Stream, valuesOf } from "../../schema.js";
import type { Trust } from "../network/trust.js";
import { columnsOf, gzip } from "./columns.js";

const SHARD_BYTES_MIN = 512;
const SHARD_BYTES_MAX = 4 * 2 ** 20;
const CONTENTS_BYTES_MAX = 8 * 2 ** 20;
const COLUMN_BYTES_MAX = 64 * 2 ** 20; // With every list counted as full.
const ROWS_MAX = 2 ** 20;
const SEGMENTS_MAX = 2 ** 14;
const FRAMING_BYTES = 36 + 32 + 16 + 4; // The header, HPKE's key and tag, and the body's length.

const suite = new CipherSuite(KEM_DHKEM_X25519_HKDF_SHA256, KDF_HKDF_SHA256, AEAD_ChaCha20Poly1305);

/** Consecutive packed rows of one episode, perhaps none, and where they lie in it. */
export interface Part {
  episode: Uint8Array;
  offset: number;
  context: Context;
  rows: Uint8Array;
  ending?: Ending;
}

/** One player's parts of one stream. Those of an episode come together, in order. */
export interface Batch {
  stream: Stream;
  schemaVersion: number;
  parts: Part[];
}

const littleEndian = (length: number) => bytesOf(Uint32Array.of(length));

/** As many shards as the batch needs, in order. Each takes the next tag. */
export async function seal(batch: Batch, trust: Trust, nextTag: () => Uint8Array): Promise<Uint8Array[]> {
  const body = await bodyOf(batch);
  const size = body && paddedSize(FRAMING_BYTES + body.length);
  if (!body || !size || size > SHARD_BYTES_MAX) {
    check(batch.parts.length > 1, "a sample does not fit one shard");
    const middle = batch.parts.length >> 1;
    const first = await seal({ ...batch, parts: batch.parts.slice(0, middle) }, trust, nextTag);
    return [...first, ...(await seal({ ...batch, parts: batch.parts.slice(middle) }, trust, nextTag))];
  }
  const header = join(["PLS\x01", nextTag()]);
  const plaintext = join([littleEndian(body.length), body, new Uint8Array(size - FRAMING_BYTES - body.length)]);
  const info = join(["peerloom/shard\0", trust.network, header]);
  const sealed = await suite.Seal(await suite.DeserializePublicKey(trust.root.data_key), plaintext, { info });
  return [join([header, sealed.encapsulatedSecret, sealed.ciphertext])];
}

/** Padmé (Nikitin et al., 2019). */
function paddedSize(size: number): number {
  const bits = (value: number) => 32 - Math.clz32(value);
  const exponent = bits(Math.max(size, SHARD_BYTES_MIN)) - 1;
  const step = 2 ** (exponent - bits(exponent));
  return Math.ceil(Math.max(size, SHARD_BYTES_MIN) / step) * step;
}

/** Undefined if the batch is past one of a shard's limits. */
async function bodyOf({ stream, schemaVersion, parts }: Batch): Promise<Uint8Array | undefined> {
  const contexts = new Map<string, { number: number; context: Context }>();
  const segments: (Part & { number: number; count: number })[] = [];
  for (const part of parts) {
    const key = hex(encode(part.context));
    if (!contexts.has(key)) contexts.set(key, { number: contexts.size, context: part.context });
    const [{ number }, count, last] = [contexts.get(key)!, countRows(stream.fields, part.rows), segments.at(-1)];
    if (last?.episode !== part.episode || last.number !== number) segments.push({ ...part, number, count });
    else Object.assign(last, { count: last.count + count, ending: part.ending });
  }
  const rowsMax = Math.min(ROWS_MAX, COLUMN_BYTES_MAX / rowBytesMax(stream.fields));
  if (sum(segments.map((segment) => segment.count)) > rowsMax || segments.length > SEGMENTS_MAX) return undefined;
  const rows = parts.flatMap((part) => [...valuesOf(stream.fields, part.rows)]);
  const columns = [];
  for (const [place, field] of stream.fields.entries()) {
    const values = rows.map((row) => row[place]);
    columns.push(...(await columnsOf(field, values)));
  }
  const table = [
    stream,
    schemaVersion,
    Uint8Array.from(columns, (column) => column.transform),
    [...contexts.values()].map((each) => each.context),
    segments.map((segment) => segment.number),
    segments.map((segment) => BigInt(segment.offset)),
    segments.map((segment) => segment.count),
    segments.map((segment) => segment.ending?.end ?? null),
    segments.map((segment) => segment.ending?.outcome ?? {}),
    segments.map((segment) => segment.ending?.final ?? {}),
    join(segments.map((segment) => segment.episode)),
  ];
  const contents = encode(table, { useBigInt64: true });
  if (contents.length > CONTENTS_BYTES_MAX) return undefined;
  return gzip([littleEndian(contents.length), contents, ...columns.map((column) => column.data)]);
}
