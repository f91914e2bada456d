// Running texts through an entry that gives one row for each. Texts of one length run together, so nothing is padded.

/** More rows than this no longer speed a matmul up. */
const MAX_BATCH_TOKENS = 384;

export class TextBatcher {
  #run;
  #inputNames;
  #tokenizer;
  #settings;

  constructor({ network, entries, tokenizer, settings }, entry) {
    this.#run = (inputs) => Object.values(network[entry](inputs))[0];
    this.#inputNames = entries[entry].inputs.map(({ name }) => name);
    this.#tokenizer = tokenizer;
    this.#settings = settings.text;
  }

  /** Tokenize items of one text or two. With `truncate` left out, pairs are truncated and single texts are not. */
  tokenize(items, truncate) {
    const { cut_at: truncationLength, keep_end: keepEnd, longest } = this.#settings;
    return items.map((item, index) => {
      const limit = (truncate ?? item.length > 1) && truncationLength !== null ? truncationLength : Infinity;
      const isSingle = this.#settings.drops_empty_second && item[1] === "";
      const tokens = this.#tokenizer.encode(isSingle ? [item[0]] : item, { limit, keepEnd });
      const { length } = tokens.ids;
      if (length === 0)
        throw new RangeError(`text ${index} is empty, and this model's tokenizer adds no token to it; leave it out`);
      if (length > longest)
        throw new RangeError(`text ${index} has ${length} tokens, and the build takes ${longest}; shorten it`);
      return tokens;
    });
  }

  /** Return the entry's row for each item. The first `unpooled` tokens of each text are left out of a pooling mask. */
  rows(items, { truncate, unpooled = 0 }) {
    const tokens = this.tokenize(items, truncate);
    const byLength = new Map(tokens.map(({ ids }) => [ids.length, []]));
    tokens.forEach(({ ids }, index) => byLength.get(ids.length).push(index));
    const rows = new Array(items.length);
    for (const [length, indices] of byLength) {
      const maxRows = Math.max(1, Math.min(this.#settings.most_rows, Math.floor(MAX_BATCH_TOKENS / length)));
      for (let start = 0; start < indices.length; start += maxRows) {
        const batch = indices.slice(start, start + maxRows);
        const { data } = this.#run(
          this.#tensors(
            batch.map((index) => tokens[index]),
            length,
            unpooled,
          ),
        );
        const width = data.length / batch.length;
        batch.forEach((index, row) => (rows[index] = data.slice(row * width, (row + 1) * width)));
      }
    }
    return rows;
  }

  #tensors(batch, length, unpooled) {
    const values = {
      input_ids: ({ ids }) => ids,
      token_type_ids: ({ types }) => types,
      attention_mask: ({ ids }) => ids.map(() => 1),
      pooling_mask: ({ ids }) => ids.map((_, index) => Number(index >= unpooled)),
    };
    return Object.fromEntries(
      this.#inputNames.map((name) => [name, { data: batch.flatMap(values[name]), shape: [batch.length, length] }]),
    );
  }
}
