// A prompt or a conversation to its reply. The library chooses each token, so C, Python and JavaScript give the same.
import { checkedText } from "./text.js";

/** Of a prompt, so many are computed even if the cache holds them, as in the library's own loop. */
const FEWEST_TOKENS = 8;
/** So many characters at the end of a text may still change when spaces are cleaned. */
const REACH_OF_CLEANING = 8;

const vector = (data) => ({ data, shape: [data.length] });
const numbers = (array, count) => Array.from(array.subarray(0, count), Number);

export class Generator {
  #network;
  #settings;
  #texts;
  #takesSource;
  #template;

  constructor({ network, entries, settings, texts, Template }) {
    this.#network = network;
    this.#settings = settings;
    this.#texts = texts;
    this.#takesSource = entries.decode.inputs.some(({ name }) => name === "source");
    this.#template = settings.chat && new Template(settings.chat.default);
  }

  tokenize(prompt) {
    if (!Array.isArray(prompt)) return this.#texts.encode([checkedText(prompt, "the prompt")]).ids;
    if (!this.#template) throw new TypeError("the model has no chat template, so it takes no list of messages; give one text");
    if (!prompt.length || !prompt.every((message) => typeof message?.role === "string" && message.content != null)) {
      throw new TypeError('give one text, or a list of messages such as { role: "user", content: "Hello" }');
    }
    const usual = { tools: null, documents: null, add_generation_prompt: true, ...this.#settings.chat.special_tokens };
    return this.#texts.plain(checkedText(this.#template.render({ ...usual, messages: prompt }), "the conversation"));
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

  #logitsAfter(tokens, source, fewest) {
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

  /** Bad options and prompts are refused here, before the first token is asked for. */
  generateTokens(prompt, given = {}) {
    const own = Object.fromEntries(Object.entries(given).filter(([, value]) => value != null));
    const options = { seed: Math.floor(Math.random() * 2 ** 53), ...this.#settings.defaults, ...own };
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
      yield choice.token;
    }
  }

  generate(prompt, options) {
    return this.#texts.decode([...this.generateTokens(this.tokenize(prompt), options)], this.#settings.cleans_spaces);
  }

  stream(prompt, options) {
    return this.#pieces(this.generateTokens(this.tokenize(prompt), options));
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
