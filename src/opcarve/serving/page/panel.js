// What the panels of all models share: one request at a time that can be stopped, its speed, its error and its command.
// Whatever comes from a model or from the server goes into the page as text, and never as HTML.
import { ApiError, curlCommand, send } from "./api.js";

const COPIED_MILLISECONDS = 1500;

/** Return a copy of one of index.html's templates. */
export function fromTemplate(id) {
  return document.getElementById(id).content.cloneNode(true);
}

export function formatNumber(value) {
  return value.toLocaleString("en-GB", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export function formatSeconds(seconds) {
  return seconds < 1 ? `${formatNumber(1000 * seconds)} ms` : `${formatNumber(seconds)} s`;
}

/** Return a figure for `showSpeed`, such as ["3", "tokens"]. */
export function counted(count, noun) {
  return [formatNumber(count), count === 1 ? noun : `${noun}s`];
}

/** Return a sentence for the user. Anything but a refusal is the browser's report of a lost connection. */
export function messageOf(error) {
  const message = error instanceof ApiError ? error.message : `the server did not answer (${error.message})`;
  return `${message[0].toUpperCase()}${message.slice(1)}.`;
}

/** A subclass has `request()`, which describes what its form would send, and `showAnswer(response, request)`. */
export class Panel {
  #controller = null;
  #sentAt = 0;

  constructor(model, template, facts = []) {
    this.model = model;
    this.element = fromTemplate("panel").firstElementChild;
    this.element.setAttribute("aria-label", model.id);
    this.find("h2").textContent = model.id;
    this.find(".facts").textContent = [this.constructor.purpose, ...facts].join(" · ");
    this.find(".content").append(fromTemplate(template));
    this.form = this.find("form");
    this.fields = this.form.elements;
    this.form.addEventListener("input", () => this.showCommand());
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.isBusy) this.run();
    });
    this.find(".primary").addEventListener("click", (event) => {
      if (!this.isBusy) return;
      event.preventDefault();
      this.stop();
    });
    this.find(".copy").addEventListener("click", (event) => this.#copyCommand(event.target));
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  get isBusy() {
    return this.#controller !== null;
  }

  /** The seconds since the request was sent. */
  get seconds() {
    return (performance.now() - this.#sentAt) / 1000;
  }

  stop() {
    this.#controller?.abort();
  }

  /** Send the form's request. Its button stops the request meanwhile, and so keeps the keyboard's focus. */
  async run() {
    const [button, request] = [this.find(".primary"), this.request()];
    const label = button.textContent;
    const { signal } = (this.#controller = new AbortController());
    this.showCommand(request);
    this.clearReport();
    button.textContent = "Stop";
    this.element.classList.add("busy");
    this.#sentAt = performance.now();
    try {
      await this.exchange(() => send(request, signal), request);
    } catch (error) {
      if (signal.aborted) this.showSpeed([formatSeconds(this.seconds), "until it was stopped"]);
      else this.find(".error").textContent = messageOf(error);
    } finally {
      this.#controller = null;
      button.textContent = label;
      this.element.classList.remove("busy");
    }
  }

  /** Get the response from `respond`, and show it in place of the last one. */
  async exchange(respond, request) {
    this.find(".scores, .result").replaceChildren();
    await this.showAnswer(await respond(), request);
  }

  clearReport() {
    this.find(".error").textContent = "";
    this.showSpeed();
  }

  /** Show figures, each of which is a value and the words after it. */
  showSpeed(...figures) {
    const items = figures.map(([value, words]) => {
      const [item, bold] = [document.createElement("span"), document.createElement("b")];
      bold.textContent = value;
      item.append(bold, ` ${words} `);
      return item;
    });
    this.find(".speed").replaceChildren(...items);
  }

  /** Show each text with its score. The bars run from 0 to 1, or over the scores' own range where that is wider. */
  showScores(results) {
    const scores = results.map(({ score }) => score);
    const [lowest, highest] = [Math.min(0, ...scores), Math.max(1, ...scores)];
    const rows = results.map(({ text, score }) => {
      const row = fromTemplate("score");
      row.querySelector(".text").textContent = text;
      row.querySelector(".value").textContent = score?.toFixed(4) ?? "NaN";
      row.querySelector(".bar").style.setProperty("--share", `${(100 * (score - lowest)) / (highest - lowest)}%`);
      return row;
    });
    this.find(".scores").replaceChildren(...rows);
  }

  showCommand(request = this.request()) {
    this.find("pre code").textContent = curlCommand(request);
  }

  /** A page on plain HTTP at any address but loopback has no clipboard, so the command is selected there. */
  async #copyCommand(button) {
    const command = this.find("pre code");
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(command);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
  }
}
