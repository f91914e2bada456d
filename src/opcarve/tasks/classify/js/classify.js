// The class of an npm package that classifies texts and pairs. model.d.ts describes its methods.
import { TextBatcher } from "./batches.js";
import { checkedText, requireKnown } from "./text.js";

function softmax(logits) {
  const largest = logits.reduce((most, logit) => Math.max(most, logit));
  const powers = logits.map((logit) => Math.exp(logit - largest));
  const total = powers.reduce((sum, power) => sum + power);
  return powers.map((power) => power / total);
}

const ACTIVATIONS = {
  none: (logits) => logits,
  sigmoid: (logits) => logits.map((logit) => 1 / (1 + Math.exp(-logit))),
  softmax,
  tanh: (logits) => logits.map(Math.tanh),
};

/** Return an input as a list of one checked text or two. */
function textsOf(item, label) {
  if (item?.constructor === Object) requireKnown(item, ["text", "textPair"]);
  if (Array.isArray(item) && item.length !== 2)
    throw new TypeError(`${label} is an array of ${item.length}; give a string, or a pair`);
  let texts = [item];
  if (Array.isArray(item)) texts = item;
  else if (item?.textPair !== undefined) texts = [item.text, item.textPair];
  return texts.map((text) => checkedText(text, label));
}

export class Classifier {
  #network;
  #settings;
  #batcher;

  constructor(parts) {
    this.#network = parts.network;
    this.#settings = parts.settings;
    this.#batcher = new TextBatcher(parts, "logits");
    this.labels = parts.settings.labels;
  }

  classify(inputs, options = {}) {
    requireKnown(options, ["topK", "truncate"]);
    const { topK } = options;
    if (topK !== undefined && !(Number.isInteger(topK) && topK > 0))
      throw new RangeError(`topK is ${topK}; give 1 or more`);
    const items = (Array.isArray(inputs) ? inputs : [inputs]).map((item, index) => textsOf(item, `text ${index}`));
    const truncate = options.truncate ?? (this.#settings.cuts_single_texts ? true : undefined);
    const answers = this.#batcher.rows(items, { truncate }).map((logits) =>
      ACTIVATIONS[this.#settings.activation](Array.from(logits))
        .map((score, index) => ({ label: this.labels[index], score }))
        .sort((first, second) => second.score - first.score)
        .slice(0, topK),
    );
    return Array.isArray(inputs) ? answers : answers[0];
  }

  close() {
    this.#network.close();
  }
}
