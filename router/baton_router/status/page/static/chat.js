// The chat box. The conversation lives in this tab, and nowhere else.

import { explain, get } from "./api.js";
import { byId, h, setText, update } from "./dom.js";
import { TASKS } from "./tasks.js";

const MAX_TURNS = 100; // then the oldest is forgotten
const STICKY_PIXELS = 40; // The log scrolls with an answer while it is this close to its end.

const [log, prompt, choice] = ["turns", "prompt", "model"].map(byId);
let models = [];
let modelsListedFor = ""; // the workers' state when the models were last listed
let turns = []; // each with its element, and its question and answer as messages
let inFlight = null; // an AbortController
let onRequest;

/** `listener` is given the id of each request that the box makes. */
export function startChat(listener) {
  onRequest = listener;
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!inFlight && prompt.value.trim()) ask(prompt.value);
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) byId("ask").requestSubmit(); // a key that was held down on Stop repeats here
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && inFlight?.abort());
  byId("chat").addEventListener("click", dropSecondClick, { capture: true });
  byId("stop").addEventListener("click", () => inFlight?.abort());
  byId("clear").addEventListener("click", clearChat);
  choice.addEventListener("change", showTask);
  showTask();
}

/** Send and Stop take each other's place, so the second click of a double-click would land on the other. */
function dropSecondClick(event) {
  if (event.detail < 2 || !event.target.matches("button")) return;
  event.preventDefault();
  event.stopPropagation();
  prompt.focus();
}

/** Whether any model generates text. True until the models are known. */
export const poolGenerates = () => !models.length || models.some((model) => model.tasks.includes("generate"));

export function clearChat() {
  inFlight?.abort();
  turns = [];
  log.replaceChildren();
}

/** Asks only when the workers have changed, and one is ready: else the call would wait, and wake a sleeping pool. */
export async function refreshModels(workers) {
  const ready = workers.filter((worker) => worker.ready); // Prefill too, since an adapter is listed once all have it.
  const offers = ready.map((each) => [each.id, each.fingerprint, each.adapters.map((it) => it.ready && it.name)]);
  const state = JSON.stringify(offers);
  if (!ready.some((worker) => worker.role === "decode") || state === modelsListedFor) return;
  models = (await get("v1/models")).data;
  modelsListedFor = state;
  const chosen = choice.value;
  const options = models.map(({ id, parent }) => h("option", { value: id }, parent ? `${id} (adapter)` : id));
  update(choice, options);
  choice.value = models.some((model) => model.id === chosen) ? chosen : models[0].id;
  choice.hidden = models.length < 2;
  setText(byId("served"), models[0].id);
  document.title = `${models[0].id} · Baton`;
  showTask();
}

function task() {
  const tasks = models[choice.selectedIndex]?.tasks ?? [];
  return TASKS[Object.keys(TASKS).find((name) => tasks.includes(name))] ?? TASKS.generate;
}

function showTask() {
  setText(byId("chat-title"), task().title);
  prompt.placeholder = task().hint;
}

async function ask(text) {
  const [reasoning, answer, note] = [h("p.reasoning"), h("p.answer"), h("small.note")];
  const turn = h("div.turn", { ariaBusy: "true" }, h("p.question", {}, text), reasoning, answer, note);
  const { signal } = (inFlight = new AbortController());
  const conversation = turns; // Clear starts another, which this answer must not join
  const contextTokens = models[choice.selectedIndex]?.max_model_len;
  let full = false;
  prompt.value = "";
  showBusy(true);
  log.querySelector(".way-out")?.remove();
  log.append(turn);
  if (log.children.length > MAX_TURNS) log.firstChild.remove();
  log.scrollTop = log.scrollHeight;
  try {
    const history = turns.flatMap((each) => each.messages);
    for await (const piece of task().run({ model: choice.value, text, history, contextTokens, signal })) {
      if (piece.id) onRequest(piece.id);
      full ||= piece.full;
      keepScrolled(() => {
        if (piece.reasoning) reasoning.append(piece.reasoning);
        if (piece.text) answer.append(piece.text);
        if (piece.note) note.append(piece.note);
      });
    }
  } catch (error) {
    const ending = signal.aborted ? h("small.note", {}, "Stopped") : h("p.error", { role: "alert" }, explain(error));
    keepScrolled(() => note.replaceWith(ending));
    if (!signal.aborted && !answer.textContent) prompt.value ||= text; // so that it can be edited or sent again
    if (error.id) onRequest(error.id);
    full = error.code === "context_length_exceeded";
  }
  if (answer.textContent) {
    const messages = [
      { role: "user", content: text },
      { role: "assistant", content: answer.textContent },
    ];
    conversation.push({ element: turn, messages });
    if (conversation.length > MAX_TURNS) conversation.shift();
  }
  if (full && conversation.length) keepScrolled(() => turn.append(contextFullOffer()));
  turn.normalize();
  turn.ariaBusy = "false";
  inFlight.abort(); // closes the stream if the page stopped reading it
  inFlight = null;
  showBusy(false);
}

/** For a conversation that fills the model's context. A question that was refused is still in the box. */
function contextFullOffer() {
  const button = (label, act) => {
    const onclick = () => {
      act();
      offer.remove();
      prompt.focus();
    };
    return h("button", { type: "button", onclick }, label);
  };
  const offer = h(
    "div.way-out",
    {},
    h("small", {}, "This conversation no longer fits the model's context."),
    turns.length > 1 && button("Drop its older half", dropOlderHalf),
    button("Start a new conversation", clearChat),
  );
  return offer;
}

function dropOlderHalf() {
  const dropped = turns.splice(0, Math.ceil(turns.length / 2));
  for (const { element } of dropped) element.remove();
}

function keepScrolled(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < STICKY_PIXELS;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function showBusy(busy) {
  const [going, coming] = (busy ? ["send", "stop"] : ["stop", "send"]).map(byId);
  if (document.activeElement === going) prompt.focus();
  going.hidden = true;
  coming.hidden = false;
}
