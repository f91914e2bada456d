// Tokenizing and detokenizing, with the results of opcarve's Python runtime.
import { Characters } from "./characters.js";
import { correctedTokenizer } from "./tokenizer.js";

const MAX_CHARACTERS = 10_000_000;

/** Return the text, or refuse it if it is no Unicode string or is too long. */
export function checkedText(text, label) {
  if (typeof text !== "string") throw new TypeError(`${label} is of type ${typeof text}; give a string`);
  if (text.length > MAX_CHARACTERS)
    throw new RangeError(`${label} is past the limit of ${MAX_CHARACTERS} characters; split it`);
  if (/\p{Surrogate}/u.test(text))
    throw new TypeError(`${label} has a lone surrogate, so it is not Unicode text; decode it again`);
  return text;
}

/** Refuse an option that is not among `names`. */
export function requireKnown(options, names) {
  const unknown = Object.keys(options).find((name) => !names.includes(name));
  if (unknown !== undefined) throw new TypeError(`there is no option ${unknown}; there are ${names.join(", ")}`);
}

/** Return the lengths that a pair keeps. The longer gives way until they are equal, but for an odd one. */
function truncatedLengths([first, second = 0], room) {
  const shorter = Math.min(first, second, Math.floor(room / 2));
  return first > second ? [room - shorter, shorter] : [shorter, room - shorter];
}

/** This tokenizer gives the tokens of the one that the build was verified with, or refuses the text. */
export class TextTokenizer {
  #tokenizer;
  #layouts;
  #characters;
  #strippingTokens;

  constructor(description, { layouts, probes, characters }) {
    this.#tokenizer = correctedTokenizer(description);
    this.#layouts = layouts;
    this.#strippingTokens = description.added_tokens
      .filter((token) => token.lstrip || token.rstrip)
      .map((token) => token.content);
    this.#characters = new Characters((text) => this.#ids(text), characters);
    for (const [text, ids] of probes) {
      if (String(this.#ids(text)) === String(ids)) continue;
      throw new Error(
        `this tokenizer reads ${JSON.stringify(text)} otherwise than the model's own; use the build from Python`,
      );
    }
  }

  /** The corrected tokenizer of @huggingface/tokenizers, for its vocabulary and its decoder. */
  get backend() {
    return this.#tokenizer;
  }

  #ids(text) {
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /** Return a text's tokens, without the special tokens that go around it. */
  encodeBare(text) {
    this.#characters.require(text);
    // A token that swallows the spaces beside it does so by JavaScript's idea of a space.
    if (/[\ufeff\x85]/.test(text) && this.#strippingTokens.some((token) => text.includes(token))) {
      throw new RangeError("JavaScript's tokenizer may misread U+FEFF or U+0085 in this text; take it out");
    }
    return this.#ids(text);
  }

  /** Tokenize as `encodeBare` does, but without recognising even an added token. */
  #encodeAsText(text) {
    this.#characters.require(text);
    const { normalizer, pre_tokenizer: preTokenizer, model } = this.#tokenizer;
    const normalized = normalizer ? normalizer(text) : text;
    const words = preTokenizer ? preTokenizer(normalized, { section_index: 0 }) : [normalized];
    return model(words).map((token) => model.tokens_to_ids.get(token) ?? model.unk_token_id);
  }

  /** Tokenize a piece from the middle of a text, after a newline, since SentencePiece puts a space before a start. */
  encodeWithin(piece, isTypedControlToken) {
    const tokenize = (text) => (isTypedControlToken ? this.#encodeAsText(text) : this.encodeBare(text));
    const newline = this.encodeBare("\n");
    const afterNewline = tokenize(`\n${piece}`);
    const keptNewline = newline.every((id, index) => afterNewline[index] === id);
    const ids = keptNewline ? afterNewline.slice(newline.length) : tokenize(piece);
    if (isTypedControlToken && ids.includes(this.#tokenizer.token_to_id(piece))) {
      throw new RangeError(`this tokenizer cannot spell ${piece} as text; take it out of the conversation`);
    }
    return ids;
  }

  /** Return the ids and the token types of one text or two, with the special tokens, truncated to `limit` in all. */
  encode(texts, { limit = Infinity, keepEnd = false } = {}) {
    const layout = this.#layouts[texts.length - 1];
    const room = limit - layout.filter((part) => "id" in part).length;
    let parts = texts.map((text) => this.encodeBare(text));
    if (parts.flat().length > room) {
      const kept = truncatedLengths(
        parts.map((part) => part.length),
        room,
      );
      parts = parts.map((part, index) =>
        keepEnd ? part.slice(Math.max(part.length - kept[index], 0)) : part.slice(0, kept[index]),
      );
    }
    const pieces = layout.map((part) => ("id" in part ? [part.id] : parts[part.text]));
    return { ids: pieces.flat(), types: pieces.flatMap((piece, index) => piece.map(() => layout[index].type)) };
  }

  /** Return the text of the tokens, without those that only the model has, and by default without special ones. */
  decode(ids, cleansSpaces, skipsSpecialTokens = true) {
    const known = ids.filter((id) => this.#tokenizer.id_to_token(id) !== undefined);
    const options = { skip_special_tokens: skipsSpecialTokens, clean_up_tokenization_spaces: cleansSpaces };
    return known.length ? this.#tokenizer.decode(known, options) : "";
  }

  /** Return whether the token is a byte, or has no text. Neither ends a run of bytes, which is decoded as one. */
  isByte(id) {
    return /^<0x[0-9A-Fa-f]{2}>$/.test(this.#tokenizer.id_to_token(id) ?? "<0x00>");
  }
}
