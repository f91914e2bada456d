// Tokenizing a conversation by the rules of the Python runtime. What the chat template would drop is refused.
import { compiledTemplate } from "./template.js";
import { checkedText } from "./text.js";

/** These wrap a control token that a user typed, so that it stays text. */
const [OPEN, CLOSE] = ["\u{f0000}", "\u{f0001}"];
const MARKS = new RegExp(`[${OPEN}${CLOSE}]`, "gu");
const REASONING_FIELDS = ["reasoning_content", "thinking", "reasoning"];

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));
const withoutNulls = (object) => Object.fromEntries(Object.entries(object).filter(([, value]) => value != null));
const isEmpty = (value) => value === "" || (typeof value === "object" && Object.keys(value).length === 0);

/** Return a pattern that matches the longest of the tokens, and that never matches if there are none. */
function anyOf(tokens) {
  const longestFirst = [...tokens].sort((first, second) => second.length - first.length);
  return longestFirst.map((token) => token.replace(/[$()*+./?[\\\]^{|}]/g, "\\$&")).join("|") || "(?!)";
}

/** Return plain data with each control token wrapped. Marks that it had already could forge a wrapping, so they go. */
function markControlTokens(value, controlTokens) {
  if (typeof value === "string") return value.replace(MARKS, "").replace(controlTokens, `${OPEN}$&${CLOSE}`);
  if (typeof value === "function") throw new TypeError("the conversation holds a function; give a tool's JSON schema");
  if (Array.isArray(value)) return value.map((item) => markControlTokens(item, controlTokens));
  if (typeof value !== "object" || value === null) return value;
  const forged = Object.keys(value).find((key) => key.search(controlTokens) >= 0);
  if (forged) throw new TypeError(`the key ${forged} in the conversation has a control token; rename it`);
  return mapValues(value, (item) => markControlTokens(item, controlTokens));
}

/** Return a message as the template is to see it: with text as its content, and its reasoning under both names. */
function checkedMessage(given, index, readsParts) {
  if (typeof given?.role !== "string")
    throw new TypeError('give one text, or a list of messages such as { role: "user", content: "Hello" }');
  const message = withoutNulls(given);
  const reasoning = REASONING_FIELDS.map((field) => message[field]).find((text) => text !== undefined);
  const { content } = message;
  if (Array.isArray(content) && content.every((part) => typeof part?.text === "string")) {
    if (!readsParts) message.content = content.map((part) => part.text).join("");
  } else if (
    typeof content !== "string" &&
    (content !== undefined || (reasoning ?? message.tool_calls) === undefined)
  ) {
    throw new TypeError(`message ${index} has something else than text as its content; give it text alone`);
  }
  return reasoning === undefined ? message : { thinking: reasoning, ...message, reasoning_content: reasoning };
}

/** Refuse a variable, or a field of a message, that the template never reads. */
function requireRead({ variables: readVariables, fields }, messages, variables) {
  const dropped = Object.keys(variables).filter(
    (name) => ![...readVariables, "add_generation_prompt"].includes(name) && !isEmpty(variables[name]),
  );
  const read = new Set(["role", "content", ...fields]);
  if (read.has("reasoning_content") || read.has("thinking")) REASONING_FIELDS.forEach((field) => read.add(field));
  for (const message of messages) {
    const isBookkeeping = (field) => message.role === "tool" && ["tool_call_id", "name"].includes(field);
    dropped.push(
      ...Object.keys(message).filter((field) => !read.has(field) && !isEmpty(message[field]) && !isBookkeeping(field)),
    );
  }
  if (dropped.length)
    throw new TypeError(`the model's chat template does not read ${dropped[0]}, which would be lost; leave that out`);
}

export class Chat {
  #settings;
  #tokenizer;
  #compiled = {};
  #misrendered;

  constructor(settings, tokenizer) {
    this.#settings = settings;
    this.#tokenizer = tokenizer;
  }

  /** Render the template. A trial gives `clock` in place of strftime_now, since its text is from another day. */
  #render(messages, variables, clock) {
    const name = variables.tools ? "tool_use" : "default";
    this.#compiled[name] ??= compiledTemplate(this.#settings.templates[name].source);
    const defaults = { tools: null, documents: null, add_generation_prompt: true, ...this.#settings.special_tokens };
    return this.#compiled[name]({ ...defaults, ...variables, messages }, clock);
  }

  #rendersAsPython({ call, text }) {
    const [messages, variables] = JSON.parse(call);
    try {
      return this.#render(messages, variables, (layout) => layout) === text;
    } catch {
      return false;
    }
  }

  /** Refuse a conversation that uses a feature whose trial JavaScript renders differently. */
  #requireRenderedAsInPython(messages, variables) {
    this.#misrendered ??= this.#settings.trials
      .filter((trial) => !this.#rendersAsPython(trial))
      .map((trial) => trial.feature);
    const used = new Set([
      ...Object.keys(variables),
      ...messages.flatMap((message) => [message.role, ...Object.keys(message)]),
    ]);
    const feature = this.#misrendered.find((name) => used.has(name));
    if (feature)
      throw new RangeError(
        `JavaScript renders this model's chat template otherwise than Python for "${feature}"; ` +
          "use the build from Python",
      );
  }

  tokenize(givenMessages, givenVariables) {
    if (!givenMessages.length) throw new TypeError("the conversation is empty; give at least one message");
    const template = this.#settings.templates[givenVariables.tools ? "tool_use" : "default"];
    const pattern = anyOf(template.control_tokens);
    const checked = givenMessages.map((message, index) =>
      checkedMessage(message, index, template.fields.includes("text")),
    );
    const [messages, variables] = markControlTokens([checked, withoutNulls(givenVariables)], new RegExp(pattern, "gu"));
    requireRead(template, messages, variables);
    this.#requireRenderedAsInPython(messages, variables);
    const text = checkedText(this.#render(messages, variables), "the conversation");
    messages.forEach(({ role, content }, index) => {
      if (role === "assistant" || typeof content !== "string" || text.includes(content.trim())) return;
      if (
        this.#render(
          messages.map((other, at) => (at === index ? { ...other, content: "?" } : other)),
          variables,
        ) !== text
      )
        return;
      throw new TypeError(
        `the model's chat template leaves out message ${index}; put its content in a message of another role`,
      );
    });
    // A template may split a wrapping. A lone mark is dropped, and still keeps the texts beside it apart.
    const [first, ...rest] = text.split(new RegExp(`${OPEN}(${pattern})${CLOSE}|${MARKS.source}`, "u"));
    return [
      this.#tokenizer.encodeBare(first),
      ...rest.map((piece, index) => (piece ? this.#tokenizer.encodeWithin(piece, index % 2 === 0) : [])),
    ].flat();
  }
}
