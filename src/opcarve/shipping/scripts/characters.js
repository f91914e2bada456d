// Checking that JavaScript's tokenizer reads each character as the verified one does.
// Their tables of Unicode differ, and so may that of the JavaScript engine.

const HASH_MULTIPLIER = 251;
const HASH_MODULUS = 65521;

export class Characters {
  #tokenize;
  #ranges;
  #hashes;
  #agreed = new Set();

  /** `hashes` has 16 bits for each group of code points in `ranges`, made from the verified tokenizer's tokens. */
  constructor(tokenize, { ranges, hashes }) {
    this.#tokenize = tokenize;
    this.#ranges = ranges;
    this.#hashes = atob(hashes);
  }

  /** Hash the tokens of `count` characters as npm_task.py does. Return null if the tokenizer fails on them. */
  #hash(first, count) {
    const characters = Array.from({ length: count }, (_, offset) => String.fromCodePoint(first + offset));
    const text = characters.map((character) => `a${character}a ${character}${character}1!${character}`).join(" ");
    try {
      return this.#tokenize(text).reduce((value, token) => (value * HASH_MULTIPLIER + token + 1) % HASH_MODULUS, 0);
    } catch {
      return null;
    }
  }

  #agrees(point) {
    let hashIndex = 0;
    for (const [start, end, step] of this.#ranges) {
      if (point >= start && point < end) {
        const group = Math.floor((point - start) / step);
        hashIndex += group;
        if (this.#agreed.has(hashIndex)) return true;
        const expected = this.#hashes.charCodeAt(2 * hashIndex) + 256 * this.#hashes.charCodeAt(2 * hashIndex + 1);
        if (this.#hash(start + group * step, step) !== expected) return false;
        this.#agreed.add(hashIndex);
        return true;
      }
      hashIndex += (end - start) / step;
    }
    return false;
  }

  /** Refuse a text that has a character on which the two tokenizers differ. */
  require(text) {
    for (const character of new Set(text)) {
      const point = character.codePointAt(0);
      if (this.#agrees(point)) continue;
      const name = `U+${point.toString(16).toUpperCase().padStart(4, "0")}`;
      throw new RangeError(
        `JavaScript's tokenizer may misread ${name}; take it out of the text, or use the build from Python`,
      );
    }
  }
}
