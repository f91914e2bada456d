// The class of an npm package that generates text. model.d.ts describes its methods.
// The loop of prefill and decode is here. The library chooses each token, so C, Python and JavaScript give the same.
import { checkedText } from "./text.js";

/** Always recompute the last 8 prompt tokens, even when they are in the KV cache, as the library's own loop does. */
const MIN_PREFILL_TOKENS = 8;
/** Cleaning up spaces may still change this many characters at the end of a text when more tokens follow. */
const UNSETTLED_CHARACTERS = 8;
/** These are finish reasons, as in the library's enum of endings. */
const GOES_ON = 0;
const CONTEXT_FULL = 3;
const SAMPLING_FILTERS = ["top_k", "top_p", "min_p"];

const vector = (data) => ({ data, shape: [data.length] });
const numbers = (array, count) => Array.from(array.subarray(0, count), Number);

/** Merge a caller's options with the defaults. Sampling and the seed are decided here, for a library of any release. */
function resolveOptions(defaults, given) {
  const overrides = Object.fromEntries(Object.entries(given).filter(([, value]) => value != null));
  for (const [name, value] of Object.entries(overrides)) {
    if (value < 0 || value >= 2n ** 64n - 1n)
      throw new RangeError(`${name} is ${value}; give a number from 0 to 2 ** 63`);
  }
  if ("temperature" in overrides) overrides.do_sample ??= true;
  const options = { seed: Math.floor(Math.random() * 2 ** 53), ...defaults, ...overrides };
  const unusedFilter = SAMPLING_FILTERS.find((name) => options[name] !== defaults[name]);
  if (unusedFilter && !options.do_sample && !("do_sample" in overrides))
    throw new TypeError(`${unusedFilter} applies only to sampling; give a temperature or do_sample as well`);
  return options.do_sample === false || options.temperature === 0
    ? { ...options, do_sample: false, temperature: 0 }
    : options;
}

export class Generator {
  #network;
  #settings;
  #tokenizer;
  #takesSource;
  #chat;

  constructor({ network, entries, settings, tokenizer, Chat }) {
    this.#network = network;
    this.#settings = settings;
    this.#tokenizer = tokenizer;
    this.#takesSource = entries.decode.inputs.some(({ name }) => name === "source");
    this.#chat = settings.chat && new Chat(settings.chat, tokenizer);
    const [seeded, text] = settings.decoded;
    if (tokenizer.decode(seeded, false) !== text)
      throw new Error("this tokenizer decodes otherwise than the model's own; use the build from Python");
  }

  tokenize(prompt, templateVariables) {
    if (Array.isArray(prompt)) {
      if (!this.#chat)
        throw new TypeError("the model has no chat template, so it takes no list of messages; give one text");
      return this.#chat.tokenize(prompt, templateVariables ?? {});
    }
    if (Object.keys(templateVariables ?? {}).length)
      throw new TypeError("template_variables go to the chat template, and a text does not; give messages");
    return this.#tokenizer.encode([checkedText(prompt, "the prompt")]).ids;
  }

  /** Return how many tokens the KV cache can supply. It is asked every time, since another reply may have used it. */
  #reusableLength(tokens, source, minRecomputed) {
    const cached = this.#network.cached({});
    const [length, sourceLength] = numbers(cached.lengths.data, 2);
    if (source && String(source) !== String(numbers(cached.source.data, sourceLength))) {
      this.#network.encode({ source: { data: source, shape: [1, source.length] } });
      return 0;
    }
    const isTrimmable = this.#settings.decoder.rewinds;
    const most = Math.min(length, tokens.length - (isTrimmable ? minRecomputed : 1));
    let common = 0;
    while (common < most && Number(cached.tokens.data[common]) === tokens[common]) common++;
    return isTrimmable || common === length ? common : 0;
  }

  /** Feed the tokens that the KV cache lacks, in chunks of equal size, and return the logits after the last. */
  #feedUncached(tokens, source, minRecomputed) {
    let logits;
    for (let position = this.#reusableLength(tokens, source, minRecomputed); position < tokens.length;) {
      const rest = tokens.length - position;
      const count = Math.floor(rest / Math.ceil(rest / this.#settings.decoder.chunk));
      const inputs = {
        tokens: vector(tokens.slice(position, position + count)),
        upto: vector(new Uint8Array(position + 1)),
      };
      if (this.#takesSource) inputs.source = vector(new Uint8Array(source.length));
      logits = this.#network.decode(inputs).logits.data;
      position += count;
    }
    return logits;
  }

  #logitsAfter(tokens, source, minRecomputed) {
    const areFinite = (logits) => logits.every((logit) => logit < Infinity);
    const logits = this.#feedUncached(tokens, source, minRecomputed);
    if (areFinite(logits)) return logits;
    this.#network.reset(); // An overflow spoils its chunk of the KV cache, so this one may be left from another prompt.
    const fresh = this.#feedUncached(tokens, source, minRecomputed);
    if (areFinite(fresh)) return fresh;
    throw new RangeError("the logits are not finite, as when a float16 KV cache overflows; build in float32");
  }

  /** Return an iterator over a reply's tokens. Bad input is refused here, before the first is asked for. */
  generateTokens(prompt, given = {}) {
    const options = resolveOptions(this.#settings.defaults, given);
    this.#network.checkPrompt(prompt, options);
    const start = this.#settings.decoder_start;
    return this.#decodeLoop([...(start ?? prompt)], start && prompt, options);
  }

  *#decodeLoop(tokens, source, options) {
    for (let generated = 0, finishReason = GOES_ON; finishReason === GOES_ON; generated++) {
      const logits = this.#logitsAfter(tokens, source, generated ? 1 : MIN_PREFILL_TOKENS);
      const choice = this.#network.chooseToken(logits, tokens, generated, options);
      tokens.push(choice.token);
      finishReason = choice.ending;
      if (finishReason === CONTEXT_FULL)
        console.warn(`the reply is cut short: with its prompt it fills the context window of ${tokens.length} tokens`);
      yield choice.token;
    }
  }

  generate(prompt, { template_variables: variables, ...options } = {}) {
    return this.#tokenizer.decode(
      [...this.generateTokens(this.tokenize(prompt, variables), options)],
      this.#settings.cleans_spaces,
    );
  }

  stream(prompt, { template_variables: variables, ...options } = {}) {
    return this.#pieces(this.generateTokens(this.tokenize(prompt, variables), options));
  }

  /** Yield pieces of text as the tokens come. They join to the whole text, and none ends inside a character. */
  *#pieces(tokens) {
    const cleans = this.#settings.cleans_spaces;
    const seen = [];
    let sent = 0;
    for (const token of tokens) {
      seen.push(token);
      const text = this.#tokenizer.decode(seen, cleans);
      if (this.#tokenizer.isByte(token) || !this.#tokenizer.decode([token], false) || text.endsWith("\uFFFD")) continue;
      const piece = (cleans ? Array.from(text).slice(0, -UNSETTLED_CHARACTERS).join("") : text).slice(sent);
      sent += piece.length;
      if (piece) yield piece;
    }
    const rest = this.#tokenizer.decode(seen, cleans).slice(sent);
    if (rest) yield rest;
  }

  close() {
    this.#network.close();
  }
}
