// Players' ids, erasure secrets and erasure codes, as in docs/formats.md. None of them leaves the browser.
import { hex, hmacOf, join, sha256 } from "./bytes.js";
import { check, UsageError } from "./errors.js";

export const DEVICE_PLAYER = "00".repeat(16);
const SECRET_BYTES = 13;
const CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ";

/** The id of a named player, or of whoever plays in this browser. */
export function playerId(name?: string): string {
  if (name === undefined) return DEVICE_PLAYER;
  check(typeof name === "string", `a player's name is text, not ${name}`, UsageError);
  return hex(sha256(join(["peerloom/1/player\0", name.normalize("NFC")])).subarray(0, 16));
}

export const secretOf = (key: Uint8Array, player: Uint8Array) =>
  hmacOf(key, "peerloom/1/erasure secret\0", player).subarray(0, SECRET_BYTES);

/** The secret and its CRC-16/CCITT-FALSE, in groups of four characters of base 32. */
export function codeOf(secret: Uint8Array): string {
  let crc = 0xffff;
  for (const byte of secret) {
    crc ^= byte << 8;
    for (let bit = 0; bit < 8; bit++) crc = ((crc << 1) ^ (crc & 0x8000 ? 0x1021 : 0)) & 0xffff;
  }
  const bits = [...secret, crc >> 8, crc & 255].map((byte) => byte.toString(2).padStart(8, "0")).join("");
  return bits.replace(/.{5}/g, (five) => CROCKFORD[Number.parseInt(five, 2)]).replace(/.{4}(?!$)/g, "$&-");
}
