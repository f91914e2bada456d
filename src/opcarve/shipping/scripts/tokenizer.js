// Hugging Face's JavaScript tokenizer, corrected where it departs from the Rust one that the build was verified with.
import { Tokenizer } from "@huggingface/tokenizers";

/** Yield every stage of a normalizer, a pre-tokenizer or a decoder, each with its description in tokenizer.json. */
function* stagesOf(stage, description) {
  if (!stage) return;
  yield [stage, description];
  const parts = description.normalizers ?? description.pretokenizers ?? description.decoders ?? [];
  const built = stage.normalizers ?? stage.tokenizers ?? stage.decoders;
  for (const [position, part] of parts.entries()) yield* stagesOf(built[position], part);
}

/** Split at the matches of a pattern, and do with each match what Rust's `behavior` of that name does. */
function split(text, pattern, behavior, invert = false) {
  const parts = [];
  let end = 0;
  for (const { 0: match, index } of text.matchAll(pattern)) {
    if (index > end) parts.push([text.slice(end, index), invert]);
    parts.push([match, !invert]);
    end = index + match.length;
  }
  if (end < text.length) parts.push([text.slice(end), invert]);
  const pieces = [];
  parts.forEach(([part, isMatch], position) => {
    const followsMatch = parts[position - 1]?.[1];
    const joins = {
      MergedWithPrevious: isMatch && followsMatch === false,
      MergedWithNext: !isMatch && followsMatch,
      Contiguous: isMatch === followsMatch,
    }[behavior];
    if (joins) pieces[pieces.length - 1] += part;
    else if (!(isMatch && behavior === "Removed")) pieces.push(part);
  });
  return pieces.filter(Boolean);
}

function correctNormalizer(stage, { type, lowercase }) {
  const normalize = stage.normalize.bind(stage);
  // JavaScript lowers a sigma at a word's end to the final form. Rust goes character by character.
  if (type === "Lowercase" || lowercase) stage.normalize = (text) => normalize(text.replaceAll("Σ", "σ"));
  if (type !== "Precompiled") return;
  // SentencePiece's table maps short clusters of characters as a whole, which the library only approximates.
  stage.normalize = (text) => {
    for (const [cluster, first] of text.matchAll(
      /([^\p{Cc}])[\p{M}\p{Emoji_Modifier}\u200c\u200d\u0e33\u0eb3\u1160-\u11ff\uff9e\uff9f]+/gu,
    )) {
      if (normalize(first) !== first || normalize(cluster) !== Array.from(cluster, normalize).join("")) {
        throw new RangeError(
          `JavaScript's tokenizer may misread the decomposed ${cluster}; pass text.normalize("NFKC")`,
        );
      }
    }
    return Array.from(text.replaceAll("\r\n", "\r"), (character) =>
      /[ -~]/.test(character) ? character : normalize(character),
    ).join("");
  };
}

function correctPreTokenizer(stage, description) {
  const { type, behavior } = description;
  if (type === "ByteLevel") {
    // JavaScript's \s has U+FEFF and lacks U+0085.
    stage.pattern = new RegExp(
      stage.pattern.source.replaceAll("\\s", "\\p{White_Space}").replaceAll("\\S", "\\P{White_Space}"),
      "gu",
    );
  }
  const original = stage.pre_tokenize_text.bind(stage);
  const corrected = {
    Digits: (text) => split(text, /\p{N}/gu, description.individual_digits ? "Isolated" : "Contiguous"),
    Punctuation: (text) => split(text, /[\p{P}!-/:-@[-`{-~]/gu, behavior),
    Split: (text) => split(text, stage.pattern, behavior, description.invert),
    Whitespace: (text) => text.match(/[\p{Alpha}\p{M}\p{Nd}\p{Pc}]+|[^\p{Alpha}\p{M}\p{Nd}\p{Pc}\s]+/gu) ?? [],
    Metaspace: (text, options) => {
      const [whole] = original(text, options);
      return description.split ? split(whole, new RegExp(description.replacement, "gu"), "MergedWithNext") : [whole];
    },
  }[type];
  if (corrected) stage.pre_tokenize_text = corrected;
}

/** Decode a run of bytes. Rust gives a replacement character for each one, if the run is not UTF-8 as a whole. */
function decodedBytes(run) {
  try {
    return [new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(run))];
  } catch {
    return run.map(() => "\uFFFD");
  }
}

function correctDecoder(stage, description) {
  if (description.type === "Metaspace") {
    const first = description.prepend_scheme === "never" ? " " : "";
    stage.decode_chain = (tokens) =>
      tokens.map((token, position) => token.replaceAll(description.replacement, position ? " " : first));
  }
  if (description.type !== "ByteFallback") return;
  stage.decode_chain = (tokens) => {
    const parts = [];
    for (const token of tokens) {
      const byte = /^<0x([0-9A-Fa-f]{2})>$/.exec(token);
      if (byte && !Array.isArray(parts.at(-1))) parts.push([]);
      if (byte) parts.at(-1).push(parseInt(byte[1], 16));
      else parts.push(token);
    }
    return parts.flatMap((part) => (Array.isArray(part) ? decodedBytes(part) : part));
  };
}

function correctModel(model, description) {
  const encodeWords = model._call.bind(model);
  const byteTokens = (token) =>
    Array.from(new TextEncoder().encode(token), (byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
  const fallBack = (token) =>
    model.tokens_to_ids.has(token) || !byteTokens(token).every((byte) => model.tokens_to_ids.has(byte))
      ? token
      : byteTokens(token);
  // With nothing to stand for an unknown character, Rust's BPE drops it before it merges, and not after.
  const dropsUnknown = description.type === "BPE" && description.unk_token == null && !description.byte_fallback;
  const known = (word) =>
    dropsUnknown
      ? Array.from(word)
          .filter((character) => model.tokens_to_ids.has(character))
          .join("")
      : word;
  // Unknown characters fuse into one token only within a word, and Unigram can fall back on bytes too.
  model._call = (words) => {
    const tokens = words.flatMap((word) => encodeWords([known(word)]));
    return description.byte_fallback ? tokens.flatMap(fallBack) : tokens;
  };
}

/** Return the tokenizer that the content of tokenizer.json describes. */
export function correctedTokenizer(description) {
  const tokenizer = new Tokenizer(description, {});
  for (const stage of stagesOf(tokenizer.normalizer, description.normalizer)) correctNormalizer(...stage);
  for (const stage of stagesOf(tokenizer.pre_tokenizer, description.pre_tokenizer)) correctPreTokenizer(...stage);
  for (const stage of stagesOf(tokenizer.decoder, description.decoder)) correctDecoder(...stage);
  correctModel(tokenizer.model, description.model);
  return tokenizer;
}
