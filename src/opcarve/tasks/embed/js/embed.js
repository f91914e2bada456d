// The class of an npm package that embeds texts. model.d.ts describes its methods.
import { TextBatcher } from "./batches.js";
import { checkedText, requireKnown } from "./text.js";

function normalized(row) {
  const length = Math.max(Math.sqrt(row.reduce((sum, value) => sum + value * value, 0)), 1e-12);
  return row.map((value) => value / length);
}

export class Embedder {
  #network;
  #settings;
  #batcher;
  #tokenizer;

  constructor(parts) {
    this.#network = parts.network;
    this.#settings = parts.settings;
    this.#batcher = new TextBatcher(parts, "embeddings");
    this.#tokenizer = parts.tokenizer;
    this.width = parts.settings.width;
  }

  #choosePrompt({ prompt, promptName }) {
    const { prompts, default_prompt: defaultPrompt } = this.#settings;
    if (promptName === undefined) return checkedText(prompt ?? defaultPrompt, "the prompt");
    if (prompt !== undefined) throw new TypeError("both a prompt and a prompt's name were given; give one of the two");
    if (Object.hasOwn(prompts, promptName)) return prompts[promptName];
    throw new RangeError(`the model has no prompt named ${promptName}; choose from ${Object.keys(prompts).join(", ")}`);
  }

  /** Return the prompt's tokens, counting those that the tokenizer puts before a text but not the one after. */
  #promptLength(prompt) {
    const { ids } = this.#tokenizer.encode([prompt]);
    return this.#settings.special_ids.includes(ids.at(-1)) ? ids.length - 1 : ids.length;
  }

  embed(texts, options = {}) {
    requireKnown(options, ["prompt", "promptName", "normalize"]);
    const prompt = this.#choosePrompt(options);
    const items = (Array.isArray(texts) ? texts : [texts]).map((text, index) => [
      prompt + checkedText(text, `text ${index}`),
    ]);
    const rows = this.#batcher.rows(items, { truncate: true, unpooled: prompt ? this.#promptLength(prompt) : 0 });
    const embeddings = options.normalize ? rows.map(normalized) : rows;
    return Array.isArray(texts) ? embeddings : embeddings[0];
  }

  close() {
    this.#network.close();
  }
}
