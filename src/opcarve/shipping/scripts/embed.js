// Texts to embeddings.
import { Batches } from "./batches.js";
import { checkedText, requireKnown } from "./text.js";

function normalized(row) {
  const length = Math.max(Math.sqrt(row.reduce((sum, value) => sum + value * value, 0)), 1e-12);
  return row.map((value) => value / length);
}

export class Embedder {
  #network;
  #settings;
  #batches;
  #texts;

  constructor(parts) {
    this.#network = parts.network;
    this.#settings = parts.settings;
    this.#batches = new Batches(parts, "embeddings");
    this.#texts = parts.texts;
    this.width = parts.settings.width;
  }

  #prompt({ prompt, promptName }) {
    const { prompts, default_prompt: usual } = this.#settings;
    if (promptName === undefined) return checkedText(prompt ?? usual, "the prompt");
    if (prompt !== undefined) throw new TypeError("both a prompt and a prompt's name were given; give one of the two");
    if (Object.hasOwn(prompts, promptName)) return prompts[promptName];
    throw new RangeError(`the model has no prompt named ${promptName}; choose from ${Object.keys(prompts).join(", ")}`);
  }

  /** In tokens, with those that the tokenizer puts before a text and without the one that it puts after. */
  #lengthOf(prompt) {
    const { ids } = this.#texts.encode([prompt]);
    return this.#settings.special_ids.includes(ids.at(-1)) ? ids.length - 1 : ids.length;
  }

  embed(texts, options = {}) {
    requireKnown(options, ["prompt", "promptName", "normalize"]);
    const prompt = this.#prompt(options);
    const items = (Array.isArray(texts) ? texts : [texts]).map((text, place) => [prompt + checkedText(text, `text ${place}`)]);
    const rows = this.#batches.rows(items, { cut: true, unpooled: prompt ? this.#lengthOf(prompt) : 0 });
    const embeddings = options.normalize ? rows.map(normalized) : rows;
    return Array.isArray(texts) ? embeddings : embeddings[0];
  }

  close() {
    this.#network.close();
  }
}
