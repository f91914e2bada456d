// Which characters this tokenizer reads as the verified one does. Their tables of Unicode differ, and so may the engine's.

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

  #hash(first, count) {
    const characters = Array.from({ length: count }, (_, offset) => String.fromCodePoint(first + offset));
    const text = characters.map((character) => `a${character}a ${character}${character}1!${character}`).join(" ");
    try {
      return this.#tokenize(text).reduce((value, token) => (value * 251 + token + 1) % HASH_MODULUS, 0);
    } catch {
      return null;
    }
  }

  #agrees(point) {
    let place = 0;
    for (const [start, end, step] of this.#ranges) {
      if (point >= start && point < end) {
        const group = Math.floor((point - start) / step);
        place += group;
        if (this.#agreed.has(place)) return true;
        const expected = this.#hashes.charCodeAt(2 * place) + 256 * this.#hashes.charCodeAt(2 * place + 1);
        return this.#hash(start + group * step, step) === expected && Boolean(this.#agreed.add(place));
      }
      place += (end - start) / step;
    }
    return false;
  }

  require(text) {
    for (const character of new Set(text)) {
      const point = character.codePointAt(0);
      if (this.#agrees(point)) continue;
      const name = `U+${point.toString(16).toUpperCase().padStart(4, "0")}`;
      throw new RangeError(`JavaScript's tokenizer may misread ${name}; take it out of the text, or use the build from Python`);
    }
  }
}
