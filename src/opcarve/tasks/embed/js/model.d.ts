export interface EmbedOptions {
  /** This goes before each text. */
  prompt?: string;
  /** This chooses one of the model's own prompts. */
  promptName?: string;
  /** This gives each embedding a length of 1, whether or not the model sees to that. */
  normalize?: boolean;
}

export interface Model {
  readonly width: number;
  /** A text past the model's length is truncated. */
  embed(text: string, options?: EmbedOptions): Float32Array;
  embed(texts: readonly string[], options?: EmbedOptions): Float32Array[];
}
