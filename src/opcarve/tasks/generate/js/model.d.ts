export interface Message {
  role: string;
  content?: string | readonly { type: "text"; text: string }[] | null;
  /** Any other field that the model's chat template reads, such as `tool_calls`. */
  [field: string]: unknown;
}

export type Prompt = string | readonly Message[];

/** These are the options of transformers' `generate`. The model's generation config sets the defaults. */
export interface GenerateOptions {
  /** Without it, a reply runs to its end token or to the end of the context window. */
  max_new_tokens?: number;
  min_new_tokens?: number;
  no_repeat_ngram_size?: number;
  repetition_penalty?: number;
  do_sample?: boolean;
  /** Alone it samples, and 0 is greedy. */
  temperature?: number;
  top_k?: number;
  top_p?: number;
  min_p?: number;
  seed?: number | bigint;
  /** More variables for the chat template, such as `tools`. */
  template_variables?: Record<string, unknown>;
}

export interface Model {
  /** Return the reply. Messages go through the chat template. */
  generate(prompt: Prompt, options?: GenerateOptions): string;
  /** Return the same text, piece by piece. Each piece is computed when it is asked for. */
  stream(prompt: Prompt, options?: GenerateOptions): Iterable<string>;
}
