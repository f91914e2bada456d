import { load } from "embedder";
import wasm from "embedder/model.wasm";
import weights from "embedder/model.weights";
import tokenizer from "embedder/tokenizer.json";

const NOTES = [
  "Yeast dies in water that is hotter than about 50 °C.",
  "Check the tyre pressure before a long drive.",
  "Tomato plants want six hours of sun a day.",
  "Back up your photographs to a second disk.",
  "A dripping tap usually needs a new washer.",
  "Stretch after running, not before.",
  "The last train to the airport leaves at 23:40.",
  "Store coffee beans somewhere dark and dry.",
];

const [input, status, list] = ["input", "p", "ol"].map((name) => document.querySelector(name));
const dot = (one, other) => one.reduce((sum, value, place) => sum + value * other[place], 0);

function show(model, embeddings) {
  const started = performance.now();
  const question = model.embed(input.value, { normalize: true });
  const ranked = NOTES.map((note, place) => ({ note, score: dot(question, embeddings[place]) })).sort((a, b) => b.score - a.score);
  status.textContent = `${(performance.now() - started).toFixed(0)} ms, and nothing left this page`;
  list.replaceChildren(
    ...ranked.slice(0, 3).map(({ note, score }) => {
      const item = document.createElement("li");
      item.append(`${note} `, Object.assign(document.createElement("small"), { textContent: score.toFixed(2) }));
      return item;
    }),
  );
}

try {
  const model = (globalThis.model = await load({ wasm, weights, tokenizer }));
  const embeddings = model.embed(NOTES, { normalize: true });
  input.addEventListener("input", () => show(model, embeddings));
  input.disabled = false;
  status.textContent = `${NOTES.length} notes are ready`;
} catch (error) {
  status.textContent = error.message;
}
