// A query and a document as one text, by a reranker's chat template, as the Python runtime writes and cuts it.
import { compiledTemplate } from "./template.js";

const ROLES = ["query", "document"];

export class PairTemplate {
  #settings;
  #tokenizer;
  #template;

  constructor(settings, tokenizer) {
    this.#settings = settings;
    this.#tokenizer = tokenizer;
  }

  #render(pair, template) {
    const { has_parts: hasParts, special_tokens: specialTokens } = this.#settings;
    const messages = pair.map((text, index) => ({
      role: ROLES[index],
      content: hasParts ? [{ type: "text", text }] : text,
    }));
    return template({ ...specialTokens, messages, tools: null, documents: null, add_generation_prompt: false });
  }

  /** Compile the template on its first use, so that one which JavaScript misreads refuses only the calls that need it. */
  #checkedTemplate() {
    const template = compiledTemplate(this.#settings.source);
    if (this.#settings.trials.every(([pair, text]) => this.#render(pair, template) === text)) return template;
    throw new Error("JavaScript renders this model's template otherwise than Python; use the build from Python");
  }

  /** Return the tokens of a pair, as `TextTokenizer.encode` does. A truncated one keeps the template's ending. */
  encode(pair, { limit, keepEnd }) {
    if (pair.length !== 2)
      throw new TypeError("this model's template takes a query and a document; give a pair, or call rank");
    this.#template ??= this.#checkedTemplate();
    let ids = this.#tokenizer.encodeBare(this.#render(pair, this.#template));
    if (ids.length >= limit) {
      const ending = this.#settings.ending.slice(-limit);
      ids = [...(keepEnd ? ids.slice(-limit) : ids).slice(0, limit - ending.length), ...ending];
    }
    return { ids, types: ids.map(() => 0) };
  }
}
