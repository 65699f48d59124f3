// What the chat box does with a text, for each task that a model can have.
// `run` yields the reply in pieces: {id} of the request, {text}, {reasoning} and a closing {note}.
// With the note, {full} says that the model's context is too full for another turn.

import { ApiError, events, post } from "./api.js";
import { counted } from "./format.js";

const SHOWN_DIMENSIONS = 8;

const idOf = (response) => ({ id: response.headers.get("x-request-id") });

async function* generate({ model, text, history, contextTokens, signal }) {
  const messages = [...history, { role: "user", content: text }];
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", body, signal);
  yield idOf(response);
  let cut = false;
  for await (const { choices, usage } of events(response)) {
    for (const { delta, finish_reason: finish } of choices) {
      cut ||= finish === "length";
      yield { text: delta.content, reasoning: delta.reasoning_content };
    }
    if (!usage) continue;
    const full = cut && usage.total_tokens >= contextTokens;
    const why = full ? ", cut off because the context is full" : cut ? ", cut off at the limit" : "";
    yield { note: counted(usage.completion_tokens, "token") + why, full };
  }
}

async function* embed({ model, text, signal }) {
  const response = await post("v1/embeddings", { model, input: text }, signal);
  yield idOf(response);
  const { data, usage } = await response.json();
  const vector = data[0].embedding;
  const shown = vector.slice(0, SHOWN_DIMENSIONS).map((value) => value.toFixed(4));
  yield { text: `[${shown.join(", ")}${vector.length > shown.length ? ", …" : ""}]` };
  yield { note: `${counted(vector.length, "dimension")} from ${counted(usage.prompt_tokens, "token")}` };
}

async function* rerank({ model, text, signal }) {
  const [query, ...documents] = text.split("\n").filter((line) => line.trim());
  if (!documents.length)
    throw new ApiError(400, "Put at least one document under the query. Shift+Enter starts a line.");
  const response = await post("v1/rerank", { model, query, documents }, signal);
  yield idOf(response);
  const { results } = await response.json();
  yield { text: results.map((each) => `${each.relevance_score.toFixed(3)}  ${documents[each.index]}`).join("\n") };
  yield { note: `${counted(documents.length, "document")}, the best first` };
}

// The first that a model has is the one that is used.
export const TASKS = {
  generate: { run: generate, title: "Chat", hint: "Ask something" },
  embed: { run: embed, title: "Embed", hint: "A text to embed" },
  rerank: { run: rerank, title: "Rerank", hint: "A query, then a document on each line" },
};
