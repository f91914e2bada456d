// The class of an npm package that classifies texts and pairs, and ranks. model.d.ts describes its methods.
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

function checkTopK(topK) {
  if (topK !== undefined && !(Number.isInteger(topK) && topK > 0))
    throw new RangeError(`topK is ${topK}; give 1 or more`);
}

export class Classifier {
  #network;
  #settings;
  #batcher;
  #rankBatcher;

  constructor(parts) {
    this.#network = parts.network;
    this.#settings = parts.settings;
    const { text, ranking, pair_template: template } = parts.settings;
    const batcher = (text) => {
      const tokenizer = text.template ? new parts.PairTemplate(template, parts.tokenizer) : parts.tokenizer;
      return new TextBatcher({ ...parts, tokenizer, settings: { text } }, "logits");
    };
    this.#batcher = batcher(text);
    if (!ranking.refusal) this.#rankBatcher = batcher(ranking.text);
    this.labels = parts.settings.labels;
  }

  classify(inputs, options = {}) {
    requireKnown(options, ["topK", "truncate"]);
    const { topK } = options;
    checkTopK(topK);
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

  rank(query, documents, options = {}) {
    requireKnown(options, ["topK", "rawScores", "truncate"]);
    const { topK, rawScores = false, truncate = true } = options;
    const { refusal, activation } = this.#settings.ranking;
    if (refusal) throw new Error(`this build cannot rank: ${refusal}`);
    checkTopK(topK);
    checkedText(query, "the query");
    const texts = Array.isArray(documents) ? documents : [documents];
    const pairs = texts.map((text, index) => [query, checkedText(text, `document ${index}`)]);
    return this.#rankBatcher
      .rows(pairs, { truncate })
      .map((logits, index) => ({ index, score: ACTIVATIONS[rawScores ? "none" : activation](Array.from(logits))[0] }))
      .sort((first, second) => second.score - first.score)
      .slice(0, topK);
  }

  close() {
    this.#network.close();
  }
}
