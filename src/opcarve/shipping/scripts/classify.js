// Texts, or pairs of texts, to labels with scores.
import { Batches } from "./batches.js";
import { checkedText, requireKnown } from "./text.js";

function softmax(logits) {
  const largest = logits.reduce((one, other) => Math.max(one, other));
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

function textsOf(item, label) {
  if (item?.constructor === Object) requireKnown(item, ["text", "textPair"]);
  const texts = Array.isArray(item) ? item : item?.textPair === undefined ? [item] : [item.text, item.textPair];
  if (Array.isArray(item) && item.length !== 2) throw new TypeError(`${label} is an array of ${item.length}; give a string, or a pair`);
  return texts.map((text) => checkedText(text, label));
}

export class Classifier {
  #network;
  #settings;
  #batches;

  constructor(parts) {
    this.#network = parts.network;
    this.#settings = parts.settings;
    this.#batches = new Batches(parts, "logits");
    this.labels = parts.settings.labels;
  }

  classify(inputs, options = {}) {
    requireKnown(options, ["topK", "truncate"]);
    const { topK, truncate } = options;
    if (topK !== undefined && !(Number.isInteger(topK) && topK > 0)) throw new RangeError(`topK is ${topK}; give 1 or more`);
    const items = (Array.isArray(inputs) ? inputs : [inputs]).map((item, place) => textsOf(item, `text ${place}`));
    const cut = truncate ?? (this.#settings.cuts_single_texts ? true : undefined);
    const answers = this.#batches.rows(items, { cut }).map((logits) =>
      ACTIVATIONS[this.#settings.activation](Array.from(logits))
        .map((score, place) => ({ label: this.labels[place], score }))
        .sort((one, other) => other.score - one.score)
        .slice(0, topK),
    );
    return Array.isArray(inputs) ? answers : answers[0];
  }

  close() {
    this.#network.close();
  }
}
