// The bytes that each token adds to a text, in which stop strings are found. They are those of the Python runtime.

/** A token is decoded after this text, since decoders treat the first token differently. */
const PREFIX = "abcdef";
const ADLER_MODULUS = 65521;

/** Return the byte for each character of byte-level BPE, which moves the unprintable bytes to U+0100 and on. */
function byteLevelAlphabet() {
  const isPrintable = (byte) => (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
  const alphabet = new Map();
  for (let byte = 0, moved = 0x100; byte < 256; byte++)
    alphabet.set(String.fromCharCode(isPrintable(byte) ? byte : moved++), byte);
  return alphabet;
}

const decoderTypes = (decoder) => (decoder ? [decoder.type, ...(decoder.decoders ?? []).flatMap(decoderTypes)] : []);

/** Return a function that gives the bytes of a token that is spelt as bytes, and so may be part of a character. */
function rawBytesReader(description) {
  const types = decoderTypes(description.decoder);
  if (types.includes("ByteFallback"))
    return (token) => (/^<0x[0-9A-Fa-f]{2}>$/.test(token) ? Uint8Array.of(parseInt(token.slice(3, 5), 16)) : null);
  if (!types.includes("ByteLevel")) return () => null;
  const alphabet = byteLevelAlphabet();
  return (token) => {
    const bytes = Array.from(token, (character) => alphabet.get(character));
    return bytes.includes(undefined) ? null : Uint8Array.from(bytes);
  };
}

/** Return zlib's Adler-32 of the texts, with a null byte after each. */
function checksumOf(texts) {
  let [low, high] = [1, 0];
  for (const text of texts) {
    for (const byte of [...text, 0]) {
      low = (low + byte) % ADLER_MODULUS;
      high = (high + low) % ADLER_MODULUS;
    }
  }
  return high * 2 ** 16 + low;
}

/** Return each token's UTF-8 in the middle of a text, by its id. Refuse them unless they have Python's `checksum`. */
export function tokenTexts(backend, checksum) {
  const decode = (tokens) => (backend.decoder ? backend.decoder(tokens) : tokens.join(" "));
  const { ids } = backend.encode(PREFIX, { add_special_tokens: false });
  let prefix = ids.map((id) => backend.id_to_token(id));
  if (!decode(prefix).includes(PREFIX)) prefix = [PREFIX]; // The vocabulary lacks these letters.
  const rawBytes = rawBytesReader(backend.tokenizer);
  const encoder = new TextEncoder();
  const decodedBytes = (token) =>
    encoder.encode(
      decode([...prefix, token])
        .split(PREFIX)
        .slice(1)
        .join(PREFIX),
    );
  const byId = [];
  for (const [token, id] of backend.model.tokens_to_ids) byId[id] = rawBytes(token) ?? decodedBytes(token);
  const texts = Array.from(byId, (text) => text ?? new Uint8Array());
  if (checksumOf(texts) === checksum) return texts;
  throw new RangeError(
    "JavaScript spells this model's tokens otherwise than Python, so it cannot find stop_strings; " +
      "leave them out, or use the build from Python",
  );
}
