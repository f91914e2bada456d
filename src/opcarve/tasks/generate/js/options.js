// The options of a reply, by the rules of the Python runtime. Their types are checked here, and their ranges in C.

const NOT_SET = -1;
const MAX_RETURNED_SEQUENCES = 256;
const MAX_STOP_STRINGS = 1024;
const SAMPLING_FILTERS = ["top_k", "top_p", "min_p"];
/** To the library, the one remaining value means that no seed is set. */
const SEED_COUNT = 2n ** 64n - 1n;
/** An infinite bias becomes this, which float32 can hold. */
const LARGEST_BIAS = 3e38;
/** The library's value for `early_stopping: "never"`. */
const NEVER = 2;
const ONLY_IN_PYTHON = ["json_schema", "regex", "tools", "continue_final_message"];

const isWhole = (value) => Number.isSafeInteger(value) || typeof value === "bigint";
const isList = (value) => Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);

/** Return a caller's token ids as an array of numbers, or undefined if they are something else. */
export function tokenList(value) {
  const tokens = isList(value) ? Array.from(value) : undefined;
  return tokens?.every((token) => isWhole(token) && Number.isSafeInteger(Number(token)))
    ? tokens.map(Number)
    : undefined;
}

// Each of these readers returns a value in the form that the library takes, or undefined if it is not of its kind.

function wholeNumber(value) {
  if (isWhole(value) && value >= 0 && value < 2 ** 63) return Math.min(Number(value), Number.MAX_SAFE_INTEGER);
}

const numberWithin = (low, high) => (value) =>
  Number.isFinite(value) && value >= low && value <= high ? value : undefined;

function tokenIds(value) {
  const tokens = tokenList(isList(value) ? value : [value]);
  if (tokens?.every((token) => token >= 0)) return tokens;
}

/** Read a Map, an object or a list of pairs, from a token or a sequence of them to a bias. A key may be a text. */
function biases(value) {
  if (typeof value !== "object") return undefined;
  const pairs = new Map(); // Of two pairs for the same tokens the later holds, as in transformers.
  for (const pair of Symbol.iterator in value ? value : Object.entries(value)) {
    if (!Array.isArray(pair) || pair.length !== 2) return undefined;
    const [key, bias] = pair;
    const tokens = tokenIds(typeof key === "string" && /^\d+$/.test(key) ? Number(key) : key);
    if (!tokens || typeof bias !== "number" || Number.isNaN(bias)) return undefined;
    pairs.set(tokens.join(), [tokens, Math.min(Math.max(bias, -LARGEST_BIAS), LARGEST_BIAS)]);
  }
  return [...pairs.values()];
}

function stopStrings(value) {
  const texts = Array.isArray(value) ? Array.from(value) : [value];
  const isValid = (text) => typeof text === "string" && /^[^\0\p{Surrogate}]+$/u.test(text);
  if (texts.length <= MAX_STOP_STRINGS && texts.every(isValid)) return texts;
}

function earlyStopping(value) {
  if (value === "never") return NEVER;
  if (typeof value === "boolean") return Number(value);
}

/** Read how many alternatives to list for each token. `true` asks for the chosen tokens' log-probabilities alone. */
function logprobs(value) {
  if (typeof value === "boolean") return value ? 0 : NOT_SET;
  return wholeNumber(value);
}

function seed(value) {
  if (isWhole(value) && value >= 0 && value < SEED_COUNT) return BigInt(value);
}

const WHOLE_NUMBER = [wholeNumber, "a whole number that is not negative"];
const FACTOR = [numberWithin(0, Infinity), "a finite number that is not negative"];
const PROBABILITY = [numberWithin(0, 1), "a finite number from 0 to 1"];
const PENALTY = [numberWithin(-Infinity, Infinity), "a finite number"];
const BIASES = [biases, "token ids, or sequences of them, each with a number"];

/** Each option has its reader, and what to give in place of a value that the reader does not take. */
const READERS = {
  max_new_tokens: WHOLE_NUMBER,
  min_new_tokens: WHOLE_NUMBER,
  no_repeat_ngram_size: WHOLE_NUMBER,
  top_k: WHOLE_NUMBER,
  repetition_penalty: FACTOR,
  temperature: FACTOR,
  top_p: PROBABILITY,
  min_p: PROBABILITY,
  do_sample: [(value) => (typeof value === "boolean" ? value : undefined), "true or false"],
  num_beams: WHOLE_NUMBER,
  num_return_sequences: WHOLE_NUMBER,
  early_stopping: [earlyStopping, 'true, false or "never"'],
  length_penalty: PENALTY,
  forced_bos_token_id: WHOLE_NUMBER,
  eos_token_id: [tokenIds, "a token id, or a list of them"],
  sequence_bias: BIASES,
  stop_strings: [stopStrings, `a text or a list of at most ${MAX_STOP_STRINGS}, none empty or with a null character`],
  logit_bias: BIASES,
  logprobs: [logprobs, "true, or a whole number that is not negative"],
  presence_penalty: PENALTY,
  frequency_penalty: PENALTY,
  prompt_lookup_num_tokens: WHOLE_NUMBER,
  seed: [seed, "a whole number from 0 to 2 ** 53 - 1, or a bigint below 2 ** 64 - 1"],
};

function refusal(name, value, wanted) {
  const Refusal = typeof value === "number" || typeof value === "bigint" ? RangeError : TypeError;
  const shown = typeof value === "object" ? "not valid" : String(value).slice(0, 40);
  return new Refusal(`${name} is ${typeof value === "string" ? JSON.stringify(shown) : shown}; give ${wanted}`);
}

function checkedOption(name, value) {
  if (ONLY_IN_PYTHON.includes(name))
    throw new TypeError(`${name} is an option of Python alone; leave it out, or use the build from Python`);
  if (!Object.hasOwn(READERS, name))
    throw new TypeError(`generation has no option ${name}; it has ${Object.keys(READERS).join(", ")}`);
  const [read, wanted] = READERS[name];
  const checked = read(value);
  if (checked === undefined) throw refusal(name, value, wanted);
  return checked;
}

/** Refuse more replies to one prompt than the search can find. */
function checkReturnedSequences({ num_return_sequences: count, num_beams: beams, do_sample: samples }) {
  const most = samples && beams === 1 ? MAX_RETURNED_SEQUENCES : Math.max(beams, 1);
  if (count < 1 || count > most)
    throw new RangeError(`num_return_sequences is ${count}; give 1 to ${most}, or for more raise num_beams or sample`);
}

/** Return a build's defaults, overridden by those of the caller's options that are neither null nor undefined. */
export function resolveOptions(defaults, given) {
  const stated = Object.entries(given).filter(([, value]) => value != null);
  const overrides = Object.fromEntries(stated.map(([name, value]) => [name, checkedOption(name, value)]));
  if ("temperature" in overrides) overrides.do_sample ??= true;
  const options = { seed: BigInt(Math.floor(Math.random() * 2 ** 53)), ...defaults, ...overrides };
  const unusedFilter = SAMPLING_FILTERS.find((name) => options[name] !== defaults[name]);
  if (unusedFilter && !options.do_sample && !("do_sample" in overrides))
    throw new TypeError(`${unusedFilter} applies only to sampling; give a temperature or do_sample as well`);
  if (!options.do_sample || options.temperature === 0) Object.assign(options, { do_sample: false, temperature: 0 });
  if (!("num_return_sequences" in overrides) && !options.do_sample)
    options.num_return_sequences = Math.min(options.num_return_sequences, Math.max(options.num_beams, 1));
  checkReturnedSequences(options);
  // The library has the model's own stop strings, with the few tokens' texts that they need.
  if (!("stop_strings" in overrides)) delete options.stop_strings;
  return options;
}

/** Return the library's options for each request that one prompt takes. Several samples are a request each. */
export function requestOptions({ num_return_sequences: count, logit_bias: logitBias, ...options }) {
  const allBiases = [...options.sequence_bias, ...logitBias];
  return Array.from({ length: options.num_beams > 1 ? 1 : count }, (_, sample) => ({
    ...options,
    sequence_bias: allBiases,
    seed: (options.seed + BigInt(sample)) % SEED_COUNT,
  }));
}
