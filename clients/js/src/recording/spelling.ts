const SIMILARITY_MIN = 0.75; // One wrong letter in four.
const NAME_LENGTH_MAX = 200;

/** Whether they differ by no more than a slip. `pos_z` is no misspelling of `pos_x`, nor `slot2` of `slot1`. */
export function isMisspelling(typed: string, name: string): boolean {
  const words = [typed.slice(0, NAME_LENGTH_MAX), name];
  const stems = words.map((word) => word.replace(/(\d+|(?<=[_.])[a-z]|(?<=[a-z])[A-Z])$/, "#"));
  const [one, other] = words.map((word) => word.replace(/[^\p{L}\p{N}]/gu, "").toUpperCase());
  if (one === other) return true;
  if (stems[0] === stems[1] || Math.abs(one.length - other.length) > 2 || other.length < 3) return false;
  const isShuffle = [...one].sort().join("") === [...other].sort().join("");
  return isShuffle || (2 * matching(one, other)) / (one.length + other.length) >= SIMILARITY_MIN;
}

/** Ratcliff and Obershelp's count: the longest common run, and the same again on each side of it. */
function matching(one: string, other: string): number {
  for (let length = Math.min(one.length, other.length); length > 0; length--) {
    for (let start = 0; start + length <= one.length; start++) {
      const found = other.indexOf(one.slice(start, start + length));
      if (found < 0) continue;
      const before = matching(one.slice(0, start), other.slice(0, found));
      return before + length + matching(one.slice(start + length), other.slice(found + length));
    }
  }
  return 0;
}
