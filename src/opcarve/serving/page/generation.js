// The panels of language models: a chat, or for a model without a chat template, a prompt to continue.
import { eventsOf } from "./api.js";
import { Panel, counted, formatNumber, formatSeconds, fromTemplate } from "./panel.js";

/** A base model seldom ends a text by itself. */
const COMPLETION_TOKENS = 128;
/** The log follows a reply unless the user has scrolled further than this from its end. */
const FOLLOWING_PIXELS = 48;

class GenerationPanel extends Panel {
  constructor(model, template) {
    super(model, template, [`a context window of ${formatNumber(model.context_length)} tokens`]);
    this.form.append(fromTemplate("options"));
    // A browser cannot point at a wrong value that is folded away.
    this.find(".options").addEventListener("invalid", () => (this.find(".options").open = true), true);
  }

  options() {
    const number = (field) => (field.value === "" ? undefined : field.valueAsNumber);
    return {
      temperature: number(this.fields.temperature),
      max_tokens: number(this.fields.maxTokens),
      stream: true,
      stream_options: { include_usage: true },
    };
  }

  /** Give each choice of a stream to `onChoice`, and then show the speed. */
  async readStream(response, onChoice) {
    let firstTokenSeconds, finishReason, usage;
    for await (const event of eventsOf(response)) {
      firstTokenSeconds ??= this.seconds;
      usage = event.usage ?? usage;
      for (const choice of event.choices) {
        finishReason = choice.finish_reason ?? finishReason;
        onChoice(choice);
      }
    }
    const { completion_tokens: tokens, prompt_tokens: promptTokens } = usage;
    const { seconds } = this;
    const [count, noun] = counted(tokens, "token");
    this.showSpeed(
      // The whole time is the divisor, since a short reply may arrive in one piece.
      [formatNumber(tokens / seconds), "tokens a second"],
      [formatSeconds(firstTokenSeconds), "to the first token"],
      [count, `${noun} after a prompt of ${formatNumber(promptTokens)}`],
      ...(finishReason === "length" ? [["Cut short", "at the limit of tokens"]] : []),
    );
  }
}

export class CompletionPanel extends GenerationPanel {
  static purpose = "Continues a text";

  constructor(model) {
    super(model, "completion");
    this.find(".system").remove();
    this.fields.maxTokens.value = COMPLETION_TOKENS;
  }

  request() {
    const options = this.options();
    // This route has a short limit of its own, unless it is given null.
    const json = { model: this.model.id, prompt: this.fields.text.value, ...options };
    return { route: "/completions", json: { ...json, max_tokens: options.max_tokens ?? null } };
  }

  async showAnswer(response) {
    const result = this.find(".result");
    result.ariaBusy = "true";
    try {
      await this.readStream(response, ({ text }) => result.append(text));
    } finally {
      result.ariaBusy = "false";
    }
  }
}

export class ChatPanel extends GenerationPanel {
  static purpose = "Chats";
  #messages = [];

  constructor(model) {
    super(model, "chat");
    this.fields.text.addEventListener("keydown", (event) => {
      // A phone's keyboard has no Shift Enter, and its user has the button at hand.
      const isTouch = matchMedia("(pointer: coarse)").matches;
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
    this.find(".restart").addEventListener("click", () => this.#restart());
  }

  request() {
    const { system, text } = this.fields;
    const messages = [...this.#messages, { role: "user", content: text.value || "Hello" }];
    if (system.value) messages.unshift({ role: "system", content: system.value });
    return { route: "/chat/completions", json: { model: this.model.id, messages, ...this.options() } };
  }

  #restart() {
    this.stop();
    this.#messages = [];
    this.find(".log").replaceChildren();
    this.clearReport();
    this.showCommand();
    this.fields.text.focus();
  }

  #addTurn(role, text) {
    const turn = fromTemplate("turn").firstElementChild;
    turn.classList.add(role);
    turn.querySelector(".speaker").textContent = role === "user" ? "You" : this.model.id;
    turn.querySelector(".text").textContent = text;
    const log = this.find(".log");
    log.append(turn);
    log.scrollTop = log.scrollHeight;
    return turn;
  }

  #showDelta(turn, { content, reasoning_content: reasoning }) {
    const log = this.find(".log");
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOWING_PIXELS;
    if (content) turn.querySelector(".text").append(content);
    if (reasoning) {
      turn.querySelector(".reasoning").hidden = false;
      turn.querySelector(".reasoning p").append(reasoning);
    }
    if (isFollowing) log.scrollTop = log.scrollHeight;
  }

  /** A reply that was stopped stays in the conversation. A message that got no reply goes back into its field. */
  async exchange(respond) {
    // `#restart` replaces the list, so a reply that it stops is added to the old one.
    const [messages, field] = [this.#messages, this.fields.text];
    const content = field.value;
    const turns = [this.#addTurn("user", content), this.#addTurn("assistant", "")];
    const reply = turns[1].querySelector(".text");
    let response;
    field.value = "";
    reply.ariaBusy = "true";
    try {
      response = await respond();
      await this.readStream(response, ({ delta }) => this.#showDelta(turns[1], delta));
    } finally {
      reply.ariaBusy = "false";
      if (response) {
        messages.push({ role: "user", content }, { role: "assistant", content: reply.textContent });
      } else {
        for (const turn of turns) turn.remove();
        field.value = [content, field.value].filter(Boolean).join("\n");
      }
    }
  }
}
