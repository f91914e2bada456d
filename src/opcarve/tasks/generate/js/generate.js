// The class of an npm package that generates text. model.d.ts describes its methods.
// The engine in the library generates the tokens, so C, Python and JavaScript give the same reply.
import { Engine } from "./engine.js";
import { requestOptions, resolveOptions, tokenList } from "./options.js";
import { checkedText } from "./text.js";
import { tokenTexts } from "./token_texts.js";

/** Cleaning up spaces may still change this many characters at the end of a text when more tokens follow. */
const UNSETTLED_CHARACTERS = 8;

/** Return whether a prompt is token ids, and neither a text nor messages. */
const isTokens = (prompt) =>
  ArrayBuffer.isView(prompt) || (Array.isArray(prompt) && ["number", "bigint"].includes(typeof prompt[0]));

function checkedTokens(value) {
  const tokens = tokenList(value);
  if (!tokens) throw new TypeError("the tokens are no flat list of whole numbers; give one, as tokenize does");
  return tokens;
}

/** Return a caller's options, which ask for one reply unless they say otherwise, whatever the model's default. */
const withOneByDefault = (options) => ({ ...options, num_return_sequences: options?.num_return_sequences ?? 1 });

export class Generator {
  #network;
  #engine;
  #settings;
  #tokenizer;
  #chat;
  #ReplyParser;
  #hasTokenTexts = false;

  constructor({ network, settings, options, tokenizer, Chat, ReplyParser }) {
    this.#network = network;
    this.#engine = new Engine(network, options);
    this.#settings = settings;
    this.#tokenizer = tokenizer;
    this.#chat = settings.chat && new Chat(settings.chat, tokenizer);
    this.#ReplyParser = ReplyParser;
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

  #text(tokens) {
    return this.#tokenizer.decode(tokens, this.#settings.cleans_spaces);
  }

  /** Check a prompt and its options, and return its job. Several samples are a job each. */
  #jobs(prompt, { template_variables: variables, ...given }) {
    const resolved = resolveOptions(this.#settings.defaults, given);
    const isTokenized = isTokens(prompt) && !Object.keys(variables ?? {}).length;
    const tokens = isTokenized ? checkedTokens(prompt) : this.tokenize(prompt, variables);
    if (resolved.stop_strings?.length && !this.#hasTokenTexts) {
      this.#network.setTokenTexts(tokenTexts(this.#tokenizer.backend, this.#settings.token_texts_checksum));
      this.#hasTokenTexts = true;
    }
    const jobs = requestOptions(resolved).map((options) => ({ tokens, options, count: resolved.num_return_sequences }));
    this.#network.checkRequest({ tokens }, jobs[0].options);
    return jobs;
  }

  #warnIfCutShort(ending) {
    if (ending !== "context_full") return;
    const length = this.#settings.decoder.context;
    console.warn(`the reply is cut short: with its prompt it fills the context window of ${length} tokens`);
  }

  /** Compute the jobs together, and return each completion that was asked for with its job. */
  #completions(jobs) {
    return this.#engine.complete(jobs).flatMap((completions, index) => {
      this.#warnIfCutShort(completions[0].ending);
      const job = jobs[index];
      // Rules can leave a beam search too few replies. The last is repeated, so a caller can tell whose each is.
      const length = job.options.num_beams > 1 ? job.count : 1;
      return Array.from({ length }, (_, beam) => [job, completions[beam] ?? completions.at(-1)]);
    });
  }

  #replies(jobs) {
    const parser = this.#ReplyParser && new this.#ReplyParser(this.#settings.reply_format, this.#tokenizer);
    return this.#completions(jobs).map(([job, { tokens, ending, cached_tokens: cachedTokens, logprobs, score }]) => ({
      ...(parser ? parser.parse(job.tokens, tokens) : { text: this.#text(tokens), reasoning: null }),
      tokens,
      finish_reason: ending === "end_token" || ending === "stop_string" ? "stop" : "length",
      prompt_tokens: job.tokens.length,
      completion_tokens: tokens.length,
      cached_tokens: cachedTokens,
      logprobs: logprobs && logprobs.map(([[, chosen]]) => chosen),
      top_logprobs: logprobs && logprobs.map(([, ...likeliest]) => new Map(likeliest)),
      score: job.options.num_beams > 1 ? score : null,
    }));
  }

  reply(prompt, given) {
    const options = withOneByDefault(given);
    const replies = this.#replies(this.#jobs(prompt, options));
    return options.num_return_sequences > 1 ? replies : replies[0];
  }

  replies(prompts, options) {
    if (!Array.isArray(prompts))
      throw new TypeError(`the prompts are of type ${typeof prompts}; give an array, or call reply`);
    const jobs = Array.from(prompts, (prompt, index) => {
      try {
        return this.#jobs(prompt, { ...options });
      } catch (error) {
        throw Object.assign(error, { message: `in prompt ${index}, ${error.message}` });
      }
    });
    return this.#replies(jobs.flat());
  }

  generate(prompt, given) {
    const options = withOneByDefault(given);
    const texts = this.#completions(this.#jobs(prompt, options)).map(([, { tokens }]) => this.#text(tokens));
    return options.num_return_sequences > 1 ? texts : texts[0];
  }

  stream(prompt, options) {
    return this.#pieces(this.#tokensOf(this.#streamJob(prompt, options)));
  }

  generateTokens(prompt, options) {
    return this.#tokensOf(this.#streamJob(BigInt64Array.from(checkedTokens(prompt), BigInt), options));
  }

  /** Check a stream's prompt and options before it starts, and return its one job. */
  #streamJob(prompt, options) {
    const jobs = this.#jobs(prompt, withOneByDefault(options));
    if (jobs[0].count > 1)
      throw new RangeError("a stream gives one reply; leave out num_return_sequences, or call replies");
    return jobs[0];
  }

  *#tokensOf(job) {
    this.#warnIfCutShort(yield* this.#engine.stream(job));
  }

  /** Yield pieces of text as the tokens come. They join to the whole text, and none ends inside a character. */
  *#pieces(tokens) {
    const cleans = this.#settings.cleans_spaces;
    const seen = [];
    let sent = 0;
    for (const token of tokens) {
      seen.push(token);
      const text = this.#text(seen);
      if (this.#tokenizer.isByte(token) || !this.#tokenizer.decode([token], false) || text.endsWith("\uFFFD")) continue;
      const piece = (cleans ? Array.from(text).slice(0, -UNSETTLED_CHARACTERS).join("") : text).slice(sent);
      sent += piece.length;
      if (piece) yield piece;
    }
    const rest = this.#text(seen).slice(sent);
    if (rest) yield rest;
  }

  close() {
    this.#engine.close();
  }
}
