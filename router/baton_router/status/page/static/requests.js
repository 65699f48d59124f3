// The caller's recent requests, and the choice of the one whose timeline is shown.

import { get } from "./api.js";
import { byId, h, update } from "./dom.js";
import { count, counted, duration, period } from "./format.js";
import { outcome, showNoTimeline, showTimeline } from "./timeline.js";

const SETTLED_SECONDS = 3; // So long after a request's end, its workers have sent all their timings.
const HOVER_PAUSE_MS = 2000; // The list is not updated for so long after the pointer moves over it.

const [list, follow] = ["request-list", "follow"].map(byId);
const items = new Map(); // by key: those that the router lists, and the one in focus
let chosen = null; // a key, or an X-Request-Id until the router has given its key
let drawn = null; // the key whose timeline is on show, if that request has ended
let settled = false; // asking for it again would bring nothing new
let frozenUntil = 0;

list.addEventListener("pointermove", () => (frozenUntil = performance.now() + HOVER_PAUSE_MS));
list.addEventListener("change", (event) => chooseRequest(event.target.value));

export function chooseRequest(id) {
  follow.checked = false;
  choose(id);
  fetchTimeline().catch(() => {}); // the next poll asks again, and says what is wrong
}

export function forgetRequests() {
  follow.checked = true;
  items.clear();
  list.replaceChildren();
  choose(null);
  drawn = null;
  showNoTimeline("Send a request, and see here where its time goes.");
}

export async function showRequests(requests) {
  if (follow.checked && requests.length && requests[0].key !== chosen) choose(requests[0].key);
  if (performance.now() > frozenUntil) showList(requests);
  const listed = requests.find((each) => [each.key, each.id].includes(chosen));
  if (listed && (drawn !== chosen || !isSettled(listed))) settled = false;
  await fetchTimeline();
}

const isSettled = (request) => request.outcome !== null && request.age - request.seconds > SETTLED_SECONDS;

function choose(id) {
  chosen = id;
  settled = false;
  for (const [each, item] of items) item.control.checked = each === id;
}

async function fetchTimeline() {
  const id = chosen;
  if (!id || settled) return;
  const timeline = await get(`status/timeline?${new URLSearchParams({ id })}`).catch((error) => {
    if (error.status !== 404) throw error;
  });
  if (id !== chosen) return;
  if (timeline) choose(timeline.request.key);
  settled = !timeline || isSettled(timeline.request);
  if (timeline) showTimeline(timeline);
  else if (drawn !== id) showNoTimeline("This router has no record of that request. It is old, or another served it.");
  else return;
  drawn = timeline?.request.outcome ? chosen : null;
}

/** Items are kept and never moved without need, so that the focus stays where it is. */
function showList(requests) {
  for (const [key, item] of items) {
    if (requests.some((each) => each.key === key) || item.contains(document.activeElement)) continue;
    item.remove();
    items.delete(key);
  }
  requests.forEach((request, at) => {
    const { id, key } = request;
    if (!items.has(key)) {
      const radio = h("input", { type: "radio", name: "request", value: key, checked: key === chosen });
      items.set(key, h("label.request", { title: id }, radio, h("span")));
    }
    const item = items.get(key);
    if (list.children[at] !== item) list.insertBefore(item, list.children[at] ?? null);
    update(item.lastChild, describe(request));
  });
}

function describe(request) {
  const out = request.generates ? `, ${count(request.output_tokens)} out` : "";
  const tokens = request.status && !request.prompt_tokens ? "" : ` · ${count(request.prompt_tokens)} in${out}`;
  const resumed = request.resumptions ? ` · ${counted(request.resumptions, "resumption")}` : "";
  return [
    h("span.route", {}, request.path),
    h("span.number", {}, duration(request.seconds)),
    h("small", {}, outcome(request), tokens + resumed),
    h("small.number", {}, `${period(request.age)} ago`),
  ];
}
