// Texts to tokens and back, as opcarve's Python runtime has it.
import { Tokenizer } from "@huggingface/tokenizers";

const MOST_CHARACTERS = 10_000_000;

export function checkedText(text, label) {
  if (typeof text !== "string") throw new TypeError(`${label} is of type ${typeof text}; give a string`);
  if (text.length > MOST_CHARACTERS) throw new RangeError(`${label} is past the limit of ${MOST_CHARACTERS} characters; split it`);
  if (/\p{Surrogate}/u.test(text)) throw new TypeError(`${label} has a lone surrogate, so it is not Unicode text; decode it again`);
  return text;
}

/** How many tokens each text of a pair keeps: the longer gives way until they are equal, and keeps an odd one. */
function shares([first, second = 0], room) {
  const shorter = Math.min(first, second, Math.floor(room / 2));
  return first > second ? [room - shorter, shorter] : [shorter, room - shorter];
}

export class Texts {
  #tokenizer;
  #layouts;

  constructor(description, { layouts, probes }) {
    this.#tokenizer = new Tokenizer(description, {});
    this.#layouts = layouts;
    for (const [text, ids] of probes) {
      if (String(this.plain(text)) === String(ids)) continue;
      throw new Error(`this tokenizer reads ${JSON.stringify(text)} otherwise than the model's own; use the build from Python`);
    }
  }

  /** Without the tokens that the tokenizer puts around a text. */
  plain(text) {
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /** One text or two, with those tokens, and cut to `limit` in all. */
  encode(texts, { limit = Infinity, keepEnd = false } = {}) {
    const layout = this.#layouts[texts.length - 1];
    const room = limit - layout.filter((part) => "id" in part).length;
    let parts = texts.map((text) => this.plain(text));
    if (parts.flat().length > room) {
      const kept = shares(parts.map((part) => part.length), room);
      parts = parts.map((part, place) => (keepEnd ? part.slice(Math.max(part.length - kept[place], 0)) : part.slice(0, kept[place])));
    }
    const pieces = layout.map((part) => ("id" in part ? [part.id] : parts[part.text]));
    return { ids: pieces.flat(), types: pieces.flatMap((piece, place) => piece.map(() => layout[place].type)) };
  }

  /** Without special tokens. A model may have more logits than its tokenizer has tokens. */
  decode(ids, cleansSpaces) {
    const known = ids.filter((id) => this.#tokenizer.id_to_token(id) !== undefined);
    return known.length ? this.#tokenizer.decode(known, { skip_special_tokens: true, clean_up_tokenization_spaces: cleansSpaces }) : "";
  }

  isByte(id) {
    return /^<0x[0-9A-Fa-f]{2}>$/.test(this.#tokenizer.id_to_token(id) ?? "<0x00>");
  }
}
