// Splitting a finished reply into its reasoning and its answer, by the rules of the Python runtime.
// Markers are found in marked text, which has MARK before each added token that a marker names. So do their patterns.

/** No tokenizer decodes to a lone surrogate, so no reply can forge the mark. */
const MARK = "\udfff";
const WHITESPACE = /[\p{White_Space}\x1c-\x1f]/u;

/** Return the text before the whitespace that Python would strip from its end, and that whitespace. */
function splitOffWhitespace(text) {
  let end = text.length;
  while (end > 0 && WHITESPACE.test(text[end - 1])) end--;
  return [text.slice(0, end), text.slice(end)];
}

function withoutLeadingWhitespace(text) {
  let start = 0;
  while (start < text.length && WHITESPACE.test(text[start])) start++;
  return text.slice(start);
}

/** A Part is the answer or the reasoning. Whitespace between its ends and a marker is only layout, and is dropped. */
class Part {
  visible = "";
  #heldWhitespace = "";
  #followsMarker = false;

  noteMarker() {
    this.#followsMarker = true;
    if (!this.visible) this.#heldWhitespace = "";
  }

  write(text) {
    const isLayout = this.#followsMarker && (this.#heldWhitespace || !this.visible);
    const [visible, whitespace] = splitOffWhitespace(isLayout ? withoutLeadingWhitespace(text) : text);
    if (visible) {
      this.visible += this.#heldWhitespace + visible;
      this.#heldWhitespace = "";
      this.#followsMarker = false;
    }
    this.#heldWhitespace += whitespace;
  }

  get text() {
    return this.#followsMarker ? this.visible : this.visible + this.#heldWhitespace;
  }
}

/** Compile a marker's pattern, which is null if it could not be translated from Python's. */
function compiled(name, pattern) {
  try {
    if (pattern !== null) return new RegExp(pattern, "gsu");
  } catch {
    // It has syntax that only Python knows.
  }
  throw new RangeError(
    `JavaScript cannot read the pattern of ${name} in this model's response template; ` +
      "call generate, which gives the text unparsed, or use the build from Python",
  );
}

function firstMatch(marker, text, start) {
  marker.lastIndex = start;
  const match = marker.exec(text);
  marker.lastIndex = 0;
  return match && { marker, start: match.index, end: match.index + match[0].length };
}

export class ReplyParser {
  #tokenizer;
  #markers;
  #spellings;
  #specialTokens;
  #markedHidden;

  constructor({ markers, spellings, special_tokens: specialTokens, marked_hidden: markedHidden }, tokenizer) {
    this.#tokenizer = tokenizer;
    this.#markers = Object.fromEntries(Object.entries(markers).map(([name, source]) => [name, compiled(name, source)]));
    this.#spellings = new Map(spellings);
    this.#specialTokens = new Set(specialTokens);
    this.#markedHidden = new RegExp(markedHidden, "gu");
  }

  /** Return the marked text of the tokens. `decodeRun` gets those between two markers, and the marker before them. */
  #markedText(tokens, decodeRun) {
    let [text, run, before] = ["", [], []];
    for (const token of tokens) {
      if (this.#spellings.has(token)) {
        text += decodeRun(run, before) + MARK + this.#spellings.get(token);
        [run, before] = [[], [token]];
      } else if (!this.#specialTokens.has(token)) {
        run.push(token);
      }
    }
    return text + decodeRun(run, before);
  }

  #plainText(marked) {
    return marked.replace(this.#markedHidden, "");
  }

  /** Return the reasoning that the prompt leaves open, or null. Many chat templates open it, with no text. */
  #openReasoning(prompt) {
    const { anchor, reasoning_open: open, reasoning_close: close } = this.#markers;
    if (!open || !close) return null;
    const text = this.#markedText(prompt, (run) => this.#tokenizer.decode(run, false));
    const lastEnd = (marker) => {
      const match = marker && Array.from(text.matchAll(marker)).at(-1);
      return match ? match.index + match[0].length : -1;
    };
    const [opened, anchored] = [lastEnd(open), lastEnd(anchor)];
    if (opened <= lastEnd(close)) return null;
    // A marker that is no token of its own may also be what a user typed in an earlier turn.
    const isOwn = (anchored >= 0 && anchored < opened) || !withoutLeadingWhitespace(text.slice(opened));
    return isOwn ? withoutLeadingWhitespace(this.#plainText(text.slice(opened))) : null;
  }

  #expectedMarkers(isReasoning, hasAnswerBegun) {
    const markers = this.#markers;
    if (isReasoning) return [markers.reasoning_close];
    if (hasAnswerBegun) return [markers.answer_close]; // The others are then what the answer is talking about.
    // A model with a marker before its answer starts a new turn for each part.
    return [markers.answer_close, markers.reasoning_open, markers.answer_open, markers.answer_open && markers.anchor];
  }

  /** Return the `text` and the `reasoning` of the reply to a prompt. Both are given as tokens. */
  parse(prompt, reply) {
    const decode = (tokens) => this.#tokenizer.decode(tokens, false, false);
    // A run is decoded after its marker, since SentencePiece would drop a space from its start.
    const text = this.#markedText(reply, (run, before) => decode([...before, ...run]).slice(decode(before).length));
    const [answer, reasoning] = [new Part(), new Part()];
    const reasoningSoFar = this.#openReasoning(prompt);
    let isReasoning = reasoningSoFar !== null;
    if (reasoningSoFar === "") reasoning.noteMarker();
    for (let position = 0; position < text.length;) {
      const [first] = this.#expectedMarkers(isReasoning, answer.visible !== "")
        .map((marker) => marker && firstMatch(marker, text, position))
        .filter(Boolean)
        .sort((one, other) => one.start - other.start || other.end - one.end);
      if (first?.start === position && first.end > position) {
        position = first.end;
        isReasoning = first.marker === this.#markers.reasoning_open;
        answer.noteMarker();
        reasoning.noteMarker();
        continue;
      }
      // A marker that matches no text would match here for ever, so at least one character is passed.
      const nextCharacter = position + String.fromCodePoint(text.codePointAt(position)).length;
      const end = Math.max(first?.start ?? text.length, nextCharacter);
      (isReasoning ? reasoning : answer).write(this.#plainText(text.slice(position, end)));
      position = end;
    }
    return { text: answer.text, reasoning: reasoning.text || null };
  }
}
