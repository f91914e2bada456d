export type Text = string | { text: string; textPair: string };

export interface Label {
  label: string;
  score: number;
}

export interface ClassifyOptions {
  topK?: number;
  /** By default a pair that is too long is truncated, and a single text is refused. */
  truncate?: boolean;
}

export interface RankOptions {
  topK?: number;
  /** Give the logits, without the model's activation. */
  rawScores?: boolean;
  /** By default a pair that is too long is truncated. */
  truncate?: boolean;
}

export interface Model {
  readonly labels: readonly string[];
  /** The best label is first. A pair in a list may also be an array of two. */
  classify(input: Text, options?: ClassifyOptions): Label[];
  classify(inputs: readonly (Text | readonly [string, string])[], options?: ClassifyOptions): Label[][];
  /** The best document is first, by the scores of sentence-transformers' CrossEncoder. */
  rank(query: string, documents: readonly string[], options?: RankOptions): { index: number; score: number }[];
}
