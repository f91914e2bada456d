// The panels that score texts: by their embeddings, by a reranker, or by a classifier's labels.
import { Panel, counted, formatNumber, formatSeconds } from "./panel.js";

export const SHOWN_LABELS = 10;

function cosine(first, second) {
  const dot = (left, right) => left.reduce((sum, value, index) => sum + value * right[index], 0);
  return dot(first, second) / (Math.sqrt(dot(first, first) * dot(second, second)) || 1);
}

/** A subclass has `scoresOf(answer, json)`, which gives the texts and their scores, best first. */
class ScoringPanel extends Panel {
  async showAnswer(response, { json }) {
    const answer = await response.json();
    const [seconds, tokens] = [this.seconds, answer.usage.prompt_tokens];
    this.showScores(this.scoresOf(answer, json));
    this.showSpeed(
      [formatSeconds(seconds), "in all"],
      counted(tokens, "token"),
      [formatNumber(tokens / seconds), "tokens a second"],
    );
  }
}

class DocumentsPanel extends ScoringPanel {
  constructor(model, { query, documents, action }, facts) {
    super(model, "documents", facts);
    this.find(".query-label").textContent = query;
    this.find(".documents-label").textContent = `${documents}, one to a line`;
    this.find(".primary").textContent = action;
  }

  get documents() {
    return this.fields.documents.value.split("\n").filter((line) => line.trim());
  }
}

export class EmbeddingPanel extends DocumentsPanel {
  static purpose = "Compares texts";

  constructor(model) {
    const labels = { query: "Text", documents: "Texts to compare it with", action: "Compare" };
    super(model, labels, [`cosine similarity in ${formatNumber(model.dimensions)} dimensions`]);
  }

  request() {
    const input = [this.fields.query.value, ...this.documents];
    return { route: "/embeddings", json: { model: this.model.id, input } };
  }

  scoresOf({ data: [first, ...others] }, { input }) {
    return others
      .map(({ index, embedding }) => ({ text: input[index], score: cosine(first.embedding, embedding) }))
      .sort((left, right) => right.score - left.score);
  }
}

export class RankingPanel extends DocumentsPanel {
  static purpose = "Ranks documents";

  constructor(model) {
    super(model, { query: "Query", documents: "Documents", action: "Rank" });
  }

  request() {
    const json = { model: this.model.id, query: this.fields.query.value, documents: this.documents };
    return { route: "/rerank", json };
  }

  scoresOf({ results }, { documents }) {
    return results.map(({ index, relevance_score: score }) => ({ text: documents[index], score }));
  }
}

export class TextLabelsPanel extends ScoringPanel {
  static purpose = "Classifies texts";

  constructor(model) {
    super(model, "labels", [counted(model.labels.length, "label").join(" ")]);
  }

  request() {
    const [text, pair] = [this.fields.text.value, this.fields.pair.value];
    const input = pair ? { text, text_pair: pair } : text;
    return { route: "/classify", json: { model: this.model.id, input, top_k: SHOWN_LABELS } };
  }

  scoresOf({ data }) {
    return data[0].labels.map(({ label, score }) => ({ text: label, score }));
  }
}
