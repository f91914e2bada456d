// Drives the generation engine, which is C in the WebAssembly module and makes every decision.
// A job is `{ tokens, options }`. Its completions are the library's views of its beams, the best first.

const DEFAULT_MAX_SEQUENCES = 16;
const MOST_SEQUENCES = 256;
/** Of a long list of jobs, only this many for each sequence are in the engine at a time. */
const JOBS_AHEAD_PER_SEQUENCE = 4;
const LARGEST_SIZE = 2 ** 32 - 1;

export class Engine {
  #network;
  #maxSequences;
  /** The paused request of each unfinished stream, by its job, from the least to the most recently read. */
  #paused = new Map();

  constructor(network, { maxSequences, cacheBytes }) {
    maxSequences ??= DEFAULT_MAX_SEQUENCES;
    if (!Number.isInteger(maxSequences) || maxSequences < 1 || maxSequences > MOST_SEQUENCES)
      throw new RangeError(`maxSequences is ${maxSequences}; give a whole number from 1 to ${MOST_SEQUENCES}`);
    if (cacheBytes != null && !(Number.isInteger(cacheBytes) && cacheBytes > 0))
      throw new RangeError(`cacheBytes is ${cacheBytes}; give a whole number of bytes above 0, or leave it out`);
    network.setLimits({ max_sequences: maxSequences, cache_bytes: Math.min(cacheBytes ?? 0, LARGEST_SIZE) });
    this.#network = network;
    this.#maxSequences = maxSequences;
  }

  #submit({ tokens, options }) {
    return this.#network.submit({ tokens }, options);
  }

  /** Compute jobs together, and return the completions of each. */
  complete(jobs) {
    const completions = [];
    const running = new Map();
    try {
      for (let next = 0; next < jobs.length || running.size;) {
        for (; next < jobs.length && running.size < JOBS_AHEAD_PER_SEQUENCE * this.#maxSequences; next++)
          running.set(next, this.#submit(jobs[next]));
        this.#network.step();
        for (const [index, request] of running) {
          const { ending, beams } = request.read({ start: Infinity });
          if (!ending) continue;
          completions[index] = Array.from({ length: beams }, (_, beam) => request.read({ beam }));
          running.delete(index);
          request.release();
        }
      }
    } finally {
      for (const request of running.values()) request.release();
    }
    return completions;
  }

  /** Yield the tokens of a job's reply as they are asked for, and return its ending. Beams give theirs at the end. */
  *stream(job) {
    try {
      for (let sent = 0; ;) {
        const { tokens, ending } = this.#advance(job, sent);
        sent += tokens.length;
        yield* tokens;
        if (ending) return ending;
      }
    } finally {
      this.#release(job);
    }
  }

  /** Compute a stream until it has more tokens than those that were sent, and return the view of the new ones. */
  #advance(job, sent) {
    // A stream that lost its request starts again, and gets the same tokens. It then runs as far again ahead of its
    // reader, so that however often this happens, the work stays in proportion to the reply's length.
    const wanted = this.#paused.has(job) ? 1 : Math.max(sent, 1);
    const request = this.#paused.get(job) ?? this.#submit(job);
    this.#paused.delete(job);
    try {
      request.pause(false);
      let view;
      do {
        this.#network.step();
        view = request.read({ start: sent });
      } while (!view.ending && (job.options.num_beams > 1 || view.tokens.length < wanted));
      if (!view.ending) this.#pause(job, request);
      return view;
    } finally {
      if (!this.#paused.has(job)) request.release();
    }
  }

  /** Keep a stream's request for its next turn. Nothing says when a stream is dropped, so only the latest are kept. */
  #pause(job, request) {
    request.pause(true);
    this.#paused.set(job, request);
    if (this.#paused.size > this.#maxSequences) this.#release(this.#paused.keys().next().value);
  }

  #release(job) {
    this.#paused.get(job)?.release();
    this.#paused.delete(job);
  }

  close() {
    this.#paused.clear();
    this.#network.close();
  }
}
