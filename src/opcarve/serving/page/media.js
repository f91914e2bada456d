// The panels that take a file, which is sent as soon as it is chosen or dropped.
import { eventsOf } from "./api.js";
import { Panel, counted, formatNumber, formatSeconds } from "./panel.js";
import { SHOWN_LABELS } from "./texts.js";

class FilePanel extends Panel {
  #running;

  constructor(model, template, facts) {
    super(model, template, facts);
    this.fields.file.addEventListener("change", () => this.#takeFile());
    // The browser may not know a format that the server reads.
    this.find(".preview").addEventListener("error", (event) => (event.target.hidden = true));
    this.element.addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      this.element.classList.add("dragging");
    });
    this.element.addEventListener("dragleave", () => this.element.classList.remove("dragging"));
    this.element.addEventListener("drop", (event) => {
      this.element.classList.remove("dragging");
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.fields.file.files = event.dataTransfer.files;
      this.#takeFile();
    });
  }

  get file() {
    return this.fields.file.files[0];
  }

  run() {
    return (this.#running = super.run());
  }

  async #takeFile() {
    const preview = this.find(".preview");
    URL.revokeObjectURL(preview.src);
    preview.hidden = !this.file;
    this.find(".file-name").textContent = this.file?.name ?? "";
    if (!this.file) return;
    preview.src = URL.createObjectURL(this.file);
    this.stop();
    await this.#running;
    this.form.requestSubmit();
  }
}

export class PicturePanel extends FilePanel {
  static purpose = "Classifies pictures";

  constructor(model) {
    super(model, "picture", [counted(model.labels.length, "label").join(" ")]);
  }

  request() {
    const picture = this.file ?? { name: "picture.jpg" };
    return { route: "/classify", json: { model: this.model.id, top_k: SHOWN_LABELS }, picture };
  }

  async showAnswer(response) {
    const { data } = await response.json();
    this.showSpeed([formatSeconds(this.seconds), "in all"]);
    this.showScores(data[0].labels.map(({ label, score }) => ({ text: label, score })));
  }
}

export class RecordingPanel extends FilePanel {
  static purpose = "Transcribes speech";

  constructor(model) {
    super(model, "recording");
  }

  request() {
    const file = this.file ?? { name: "recording.wav" };
    const language = this.fields.language.value.trim() || undefined;
    return { route: "/audio/transcriptions", form: { model: this.model.id, file, language, stream: true } };
  }

  async showAnswer(response) {
    const result = this.find(".result");
    result.ariaBusy = "true";
    try {
      for await (const { delta, text } of eventsOf(response)) {
        if (delta === undefined) result.textContent = text || "(No words were heard.)";
        else result.append(delta);
      }
    } finally {
      result.ariaBusy = "false";
    }
    const [seconds, { duration }] = [this.seconds, this.find(".preview")];
    const pace = Number.isFinite(duration) ? [[`${formatNumber(duration / seconds)}×`, "real time"]] : [];
    this.showSpeed([formatSeconds(seconds), "in all"], ...pace);
  }
}
