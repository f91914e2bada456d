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

export interface Model {
  readonly labels: readonly string[];
  /** The best label is first. A pair in a list may also be an array of two. */
  classify(input: Text, options?: ClassifyOptions): Label[];
  classify(inputs: readonly (Text | readonly [string, string])[], options?: ClassifyOptions): Label[][];
}
