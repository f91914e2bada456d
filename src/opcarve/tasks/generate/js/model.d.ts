export interface Message {
  role: string;
  content?: string | readonly { type: "text"; text: string }[] | null;
  /** Any other field that the model's chat template reads, such as `tool_calls`. */
  [field: string]: unknown;
}

export type Tokens = readonly (number | bigint)[] | Int32Array | Uint32Array | BigInt64Array;

/** A text to continue, the messages of a conversation, or token ids. */
export type Prompt = string | readonly Message[] | Tokens;

/** What to add to the logit of a token, or of a sequence's last token whenever the reply ends in the others. */
export type Biases = Iterable<readonly [tokens: number | Tokens, bias: number]> | Readonly<Record<number, number>>;

/** These have the names of transformers' `generate` where it has them. The model's generation config sets defaults. */
export interface GenerateOptions {
  /** Without it, a reply runs to its end token or to the end of the context window. */
  max_new_tokens?: number;
  min_new_tokens?: number;
  eos_token_id?: number | Tokens;
  forced_bos_token_id?: number;
  /** The reply ends with the token that completes any of these. */
  stop_strings?: string | readonly string[];
  no_repeat_ngram_size?: number;
  repetition_penalty?: number;
  presence_penalty?: number;
  frequency_penalty?: number;
  sequence_bias?: Biases;
  logit_bias?: Biases;
  do_sample?: boolean;
  /** Alone it samples, and 0 is greedy. */
  temperature?: number;
  top_k?: number;
  top_p?: number;
  min_p?: number;
  seed?: number | bigint;
  num_beams?: number;
  length_penalty?: number;
  early_stopping?: boolean | "never";
  /** `true` gives each token's log-probability, and a number also that many of the likeliest tokens in its place. */
  logprobs?: boolean | number;
  /** The most tokens to guess from the context in a step. It changes no token, and 0 turns it off. */
  prompt_lookup_num_tokens?: number;
  /** More variables for the chat template, such as `tools`. */
  template_variables?: Record<string, unknown>;
}

export interface OptionsForOne extends GenerateOptions {
  num_return_sequences?: 1;
}

export interface OptionsForSeveral extends GenerateOptions {
  /** How many samples, or how many of the best beams, to give for a prompt. */
  num_return_sequences?: number;
}

export interface Reply {
  /** The answer, without the reasoning. */
  text: string;
  /** The reasoning, where the model marks it. */
  reasoning: string | null;
  /** The tokens that were generated, the end token included. */
  tokens: number[];
  finish_reason: "stop" | "length";
  prompt_tokens: number;
  completion_tokens: number;
  /** How many of the prompt's tokens were not computed again. This alone depends on what else the model has done. */
  cached_tokens: number;
  /** If asked for, the logarithm of the probability that the model gave each token, before any filter. */
  logprobs: number[] | null;
  /** If asked for, the likeliest tokens in the place of each, the likeliest first. */
  top_logprobs: Map<number, number>[] | null;
  /** With beams, the score by which the reply was ranked. */
  score: number | null;
}

export interface Model {
  /** Return the reply, or an array if `num_return_sequences` is above 1. Messages go through the chat template. */
  reply(prompt: Prompt, options?: OptionsForOne): Reply;
  reply(prompt: Prompt, options: OptionsForSeveral): Reply | Reply[];
  /** Return what `reply` would for each prompt, in one flat array. They are computed together. */
  replies(prompts: readonly Prompt[], options?: OptionsForSeveral): Reply[];
  /** Return the whole text of the reply, its reasoning included. */
  generate(prompt: Prompt, options?: OptionsForOne): string;
  generate(prompt: Prompt, options: OptionsForSeveral): string | string[];
  /** Return the same text, piece by piece as it is asked for. Streams may take turns, and may be left unfinished. */
  stream(prompt: Prompt, options?: OptionsForOne): IterableIterator<string>;
  /** Return the tokens of the reply to a prompt of token ids, as a stream. */
  generateTokens(prompt: Tokens, options?: OptionsForOne): IterableIterator<number>;
  tokenize(prompt: string | readonly Message[], templateVariables?: Record<string, unknown>): number[];
}

export interface LoadOptions {
  /** The most sequences that are computed together, from 1 to 256. Each beam is one. It is 16 by default. */
  maxSequences?: number;
  /** Past this size of the KV cache, sequences wait or are computed again. No limit changes a reply. */
  cacheBytes?: number;
}
