// Texts to tokens and back, as opcarve's Python runtime has it.
import { Characters } from "./characters.js";
import { correctedTokenizer } from "./tokenizer.js";

const MOST_CHARACTERS = 10_000_000;

export function checkedText(text, label) {
  if (typeof text !== "string") throw new TypeError(`${label} is of type ${typeof text}; give a string`);
  if (text.length > MOST_CHARACTERS) throw new RangeError(`${label} is past the limit of ${MOST_CHARACTERS} characters; split it`);
  if (/\p{Surrogate}/u.test(text)) throw new TypeError(`${label} has a lone surrogate, so it is not Unicode text; decode it again`);
  return text;
}

export function requireKnown(options, names) {
  const unknown = Object.keys(options).find((name) => !names.includes(name));
  if (unknown !== undefined) throw new TypeError(`there is no option ${unknown}; there are ${names.join(", ")}`);
}

/** How many tokens each text of a pair keeps: the longer gives way until they are equal, and keeps an odd one. */
function shares([first, second = 0], room) {
  const shorter = Math.min(first, second, Math.floor(room / 2));
  return first > second ? [room - shorter, shorter] : [shorter, room - shorter];
}

export class Texts {
  #tokenizer;
  #layouts;
  #characters;
  #strippingTokens;

  constructor(description, { layouts, probes, characters }) {
    this.#tokenizer = correctedTokenizer(description);
    this.#layouts = layouts;
    this.#strippingTokens = description.added_tokens.filter((token) => token.lstrip || token.rstrip).map((token) => token.content);
    this.#characters = new Characters((text) => this.#ids(text), characters);
    for (const [text, ids] of probes) {
      if (String(this.#ids(text)) === String(ids)) continue;
      throw new Error(`this tokenizer reads ${JSON.stringify(text)} otherwise than the model's own; use the build from Python`);
    }
  }

  #ids(text) {
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /** Without the tokens that the tokenizer puts around a text. */
  plain(text) {
    this.#characters.require(text);
    // A token that swallows the spaces beside it does so by JavaScript's idea of a space.
    if (/[\ufeff\x85]/.test(text) && this.#strippingTokens.some((token) => text.includes(token))) {
      throw new RangeError("JavaScript's tokenizer may misread U+FEFF or U+0085 in this text; take it out");
    }
    return this.#ids(text);
  }

  /** As `plain`, but not even an added token is recognised. */
  #spelled(text) {
    this.#characters.require(text);
    const { normalizer, pre_tokenizer: preTokenizer, model } = this.#tokenizer;
    const normalized = normalizer ? normalizer(text) : text;
    const words = preTokenizer ? preTokenizer(normalized, { section_index: 0 }) : [normalized];
    return model(words).map((token) => model.tokens_to_ids.get(token) ?? model.unk_token_id);
  }

  /** A piece from the middle of a text. It goes after a newline, since SentencePiece puts a space before a start. */
  within(piece, isTypedControlToken) {
    const tokenize = (text) => (isTypedControlToken ? this.#spelled(text) : this.plain(text));
    const [newline, afterNewline] = [this.plain("\n"), tokenize(`\n${piece}`)];
    const ids = newline.every((id, place) => afterNewline[place] === id) ? afterNewline.slice(newline.length) : tokenize(piece);
    if (isTypedControlToken && ids.includes(this.#tokenizer.token_to_id(piece))) {
      throw new RangeError(`this tokenizer cannot spell ${piece} as text; take it out of the conversation`);
    }
    return ids;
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
