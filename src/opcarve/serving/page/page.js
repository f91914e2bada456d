// The page's start: it lists the server's models, asks for the API key if it must, and gives each model its panel.
//
//   api.js          requests, streams and curl commands
//   panel.js        what all panels share
//   generation.js, texts.js, media.js   the panels
import { BASE_URL, listModels, setApiKey } from "./api.js";
import { ChatPanel, CompletionPanel } from "./generation.js";
import { PicturePanel, RecordingPanel } from "./media.js";
import { fromTemplate, messageOf } from "./panel.js";
import { EmbeddingPanel, RankingPanel, TextLabelsPanel } from "./texts.js";

const byId = (id) => document.getElementById(id);

/** Return the class of panel for the first of these routes that a model has, or undefined if it has none of them. */
function panelClassOf(model) {
  const panelsByRoute = {
    "/v1/chat/completions": ChatPanel,
    "/v1/completions": CompletionPanel,
    "/v1/embeddings": EmbeddingPanel,
    "/v1/rerank": RankingPanel,
    "/v1/classify": model.input === "image" ? PicturePanel : TextLabelsPanel,
    "/v1/audio/transcriptions": RecordingPanel,
  };
  return Object.entries(panelsByRoute).find(([route]) => model.routes.includes(route))?.[1];
}

function showModels(models) {
  const panels = models.filter(panelClassOf).map((model) => new (panelClassOf(model))(model));
  let shown;
  const show = (chosen) => {
    shown = chosen;
    for (const panel of panels) panel.element.hidden = panel !== chosen;
  };
  for (const panel of panels) {
    const choice = fromTemplate("model");
    choice.querySelector(".name").textContent = panel.model.id;
    choice.querySelector(".purpose").textContent = panel.constructor.purpose;
    choice.querySelector("input").checked = panel === panels[0];
    choice.querySelector("input").addEventListener("change", () => show(panel));
    byId("models").append(choice);
    byId("panels").append(panel.element);
    panel.showCommand();
  }
  show(panels[0]);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) shown?.stop();
  });
  byId("workspace").hidden = false;
}

async function connect() {
  const keyForm = byId("key-form");
  const hasTriedKey = !keyForm.hidden;
  byId("failure").textContent = "";
  keyForm.inert = true;
  try {
    showModels(await listModels());
    keyForm.hidden = true;
    if (hasTriedKey) byId("models").querySelector("input")?.focus();
  } catch (error) {
    keyForm.inert = false;
    if (error.status !== 401) {
      byId("failure").textContent = messageOf(error);
      return;
    }
    if (hasTriedKey) byId("failure").textContent = "That is not the server's key.";
    keyForm.hidden = false;
    keyForm.elements.key.focus();
  }
}

byId("base-url").textContent = BASE_URL;
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(event.target.elements.key.value.trim());
  connect();
});
// A file that misses its panel would otherwise replace the page, and any conversation would be lost.
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
connect();
