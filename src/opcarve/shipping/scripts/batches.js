// Texts through an entry that gives one row for each. Texts of one length run together, so nothing is padded.

const BATCH_TOKENS = 384;

export class Batches {
  #run;
  #inputs;
  #texts;
  #settings;

  constructor({ network, entries, texts, settings }, entry) {
    this.#run = (inputs) => Object.values(network[entry](inputs))[0];
    this.#inputs = entries[entry].inputs.map(({ name }) => name);
    this.#texts = texts;
    this.#settings = settings.text;
  }

  /** Each item is one text or two. With `cut` left out, pairs are cut and single texts are not. */
  tokenize(items, cut) {
    const { cut_at: cutAt, keep_end: keepEnd, longest } = this.#settings;
    return items.map((item, place) => {
      const limit = (cut ?? item.length > 1) && cutAt !== null ? cutAt : Infinity;
      const isSingle = this.#settings.drops_empty_second && item[1] === "";
      const tokens = this.#texts.encode(isSingle ? [item[0]] : item, { limit, keepEnd });
      const { length } = tokens.ids;
      if (length === 0) throw new RangeError(`text ${place} is empty, and this model's tokenizer adds no token to it; leave it out`);
      if (length > longest) throw new RangeError(`text ${place} has ${length} tokens, and the build takes ${longest}; shorten it`);
      return tokens;
    });
  }

  /** The first `unpooled` tokens of each text are left out of a pooling mask. */
  rows(items, { cut, unpooled = 0 }) {
    const tokens = this.tokenize(items, cut);
    const byLength = new Map(tokens.map(({ ids }) => [ids.length, []]));
    tokens.forEach(({ ids }, place) => byLength.get(ids.length).push(place));
    const rows = new Array(items.length);
    for (const [length, places] of byLength) {
      const most = Math.max(1, Math.min(this.#settings.most_rows, Math.floor(BATCH_TOKENS / length)));
      for (let start = 0; start < places.length; start += most) {
        const batch = places.slice(start, start + most);
        const { data } = this.#run(this.#tensors(batch.map((place) => tokens[place]), length, unpooled));
        const width = data.length / batch.length;
        batch.forEach((place, row) => (rows[place] = data.slice(row * width, (row + 1) * width)));
      }
    }
    return rows;
  }

  #tensors(batch, length, unpooled) {
    const values = {
      input_ids: ({ ids }) => ids,
      token_type_ids: ({ types }) => types,
      attention_mask: ({ ids }) => ids.map(() => 1),
      pooling_mask: ({ ids }) => ids.map((_, place) => Number(place >= unpooled)),
    };
    return Object.fromEntries(this.#inputs.map((name) => [name, { data: batch.flatMap(values[name]), shape: [batch.length, length] }]));
  }
}
