// A prompt or a conversation to its reply. The library chooses each token, so C, Python and JavaScript give the same.
import { checkedText } from "./text.js";

/** Of a prompt, so many are computed even if the cache holds them, as in the library's own loop. */
const FEWEST_TOKENS = 8;
/** So many characters at the end of a text may still change when spaces are cleaned. */
const REACH_OF_CLEANING = 8;
/** Of the library's endings. */
const CONTEXT_FULL = 3;
const FILTERS = ["top_k", "top_p", "min_p"];

const vector = (data) => ({ data, shape: [data.length] });
const numbers = (array, count) => Array.from(array.subarray(0, count), Number);

/** Whether to sample and the seed are settled here, so that a library from any release does the same. */
function optionsOf(defaults, given) {
  const own = Object.fromEntries(Object.entries(given).filter(([, value]) => value != null));
  for (const [name, value] of Object.entries(own)) {
    if (value < 0 || value >= 2n ** 64n - 1n) throw new RangeError(`${name} is ${value}; give a number from 0 to 2 ** 63`);
  }
  if ("temperature" in own) own.do_sample ??= true;
  const options = { seed: Math.floor(Math.random() * 2 ** 53), ...defaults, ...own };
  const idle = FILTERS.find((name) => options[name] !== defaults[name]);
  if (idle && !options.do_sample && !("do_sample" in own)) throw new TypeError(`${idle} applies only to sampling; give a temperature or do_sample as well`);
  return options.do_sample === false || options.temperature === 0 ? { ...options, do_sample: false, temperature: 0 } : options;
}

export class Generator {
  #network;
  #settings;
  #texts;
  #takesSource;
  #chat;

  constructor({ network, entries, settings, texts, Chat }) {
    this.#network = network;
    this.#settings = settings;
    this.#texts = texts;
    this.#takesSource = entries.decode.inputs.some(({ name }) => name === "source");
    this.#chat = settings.chat && new Chat(settings.chat, texts);
    const [seeded, text] = settings.decoded;
    if (texts.decode(seeded, false) !== text) throw new Error("this tokenizer decodes otherwise than the model's own; use the build from Python");
  }

  tokenize(prompt, templateVariables) {
    if (Array.isArray(prompt)) {
      if (!this.#chat) throw new TypeError("the model has no chat template, so it takes no list of messages; give one text");
      return this.#chat.tokenize(prompt, templateVariables ?? {});
    }
    if (Object.keys(templateVariables ?? {}).length) throw new TypeError("template_variables go to the chat template, and a text does not; give messages");
    return this.#texts.encode([checkedText(prompt, "the prompt")]).ids;
  }

  /** Where feeding must start. The cache is asked each time, since another reply may have used it meanwhile. */
  #resume(tokens, source, fewest) {
    const held = this.#network.cached({});
    const [length, sourceLength] = numbers(held.lengths.data, 2);
    if (source && String(source) !== String(numbers(held.source.data, sourceLength))) {
      this.#network.encode({ source: { data: source, shape: [1, source.length] } });
      return 0;
    }
    const { rewinds } = this.#settings.decoder;
    const most = Math.min(length, tokens.length - (rewinds ? fewest : 1));
    let common = 0;
    while (common < most && Number(held.tokens.data[common]) === tokens[common]) common++;
    return rewinds || common === length ? common : 0;
  }

  #feedRest(tokens, source, fewest) {
    let logits;
    for (let position = this.#resume(tokens, source, fewest); position < tokens.length; ) {
      const rest = tokens.length - position;
      const count = Math.floor(rest / Math.ceil(rest / this.#settings.decoder.chunk));
      const inputs = { tokens: vector(tokens.slice(position, position + count)), upto: vector(new Uint8Array(position + 1)) };
      if (this.#takesSource) inputs.source = vector(new Uint8Array(source.length));
      logits = this.#network.decode(inputs).logits.data;
      position += count;
    }
    return logits;
  }

  #logitsAfter(tokens, source, fewest) {
    const isSound = (logits) => logits.every((logit) => logit < Infinity);
    const logits = this.#feedRest(tokens, source, fewest);
    if (isSound(logits)) return logits;
    this.#network.reset(); // An overflow spoils its whole chunk, so this one may be left from another prompt.
    const fresh = this.#feedRest(tokens, source, fewest);
    if (isSound(fresh)) return fresh;
    throw new RangeError("the logits are not finite, as when a float16 KV cache overflows; build in float32");
  }

  /** Bad options and prompts are refused here, before the first token is asked for. */
  generateTokens(prompt, given = {}) {
    const options = optionsOf(this.#settings.defaults, given);
    this.#network.checkPrompt(prompt, options);
    const start = this.#settings.decoder_start;
    return this.#reply([...(start ?? prompt)], start && prompt, options);
  }

  *#reply(tokens, source, options) {
    for (let written = 0, ending = 0; !ending; written++) {
      const logits = this.#logitsAfter(tokens, source, written ? 1 : FEWEST_TOKENS);
      const choice = this.#network.chooseToken(logits, tokens, written, options);
      tokens.push(choice.token);
      ending = choice.ending;
      if (ending === CONTEXT_FULL) console.warn(`the reply is cut short: with its prompt it fills the context of ${tokens.length} tokens`);
      yield choice.token;
    }
  }

  generate(prompt, { template_variables: variables, ...options } = {}) {
    return this.#texts.decode([...this.generateTokens(this.tokenize(prompt, variables), options)], this.#settings.cleans_spaces);
  }

  stream(prompt, { template_variables: variables, ...options } = {}) {
    return this.#pieces(this.generateTokens(this.tokenize(prompt, variables), options));
  }

  /** They join to the whole text, and none ends inside a character. */
  *#pieces(tokens) {
    const cleans = this.#settings.cleans_spaces;
    const seen = [];
    let sent = 0;
    for (const token of tokens) {
      seen.push(token);
      const text = this.#texts.decode(seen, cleans);
      if (this.#texts.isByte(token) || !this.#texts.decode([token], false) || text.endsWith("\uFFFD")) continue;
      const piece = (cleans ? Array.from(text).slice(0, -REACH_OF_CLEANING).join("") : text).slice(sent);
      sent += piece.length;
      if (piece) yield piece;
    }
    const rest = this.#texts.decode(seen, cleans).slice(sent);
    if (rest) yield rest;
  }

  close() {
    this.#network.close();
  }
}
