import { hmac } from "@noble/hashes/hmac.js";
import { sha256 } from "@noble/hashes/sha2.js";

export { bytesToHex as hex, hexToBytes as fromHex, randomBytes } from "@noble/hashes/utils.js";
export { sha256 };

const encoder = new TextEncoder();

export const utf8 = (text: string) => encoder.encode(text);

export function join(parts: readonly (Uint8Array | string)[]): Uint8Array<ArrayBuffer> {
  const arrays = parts.map((part) => (typeof part === "string" ? utf8(part) : part));
  const joined = new Uint8Array(sum(arrays.map((array) => array.length)));
  let place = 0;
  for (const array of arrays) {
    joined.set(array, place);
    place += array.length;
  }
  return joined;
}

export const hmacOf = (key: Uint8Array, ...parts: (Uint8Array | string)[]) => hmac(sha256, key, join(parts));

export const equal = (one: Uint8Array, other: Uint8Array) =>
  one.length === other.length && one.every((byte, place) => byte === other[place]);

export const bytesOf = (view: ArrayBufferView) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);

export const viewOf = (bytes: Uint8Array) => new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);

export const sum = (numbers: readonly number[]) => numbers.reduce((total, each) => total + each, 0);

export const product = (numbers: readonly number[]) => numbers.reduce((total, each) => total * each, 1);
