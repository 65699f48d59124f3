// One request, from GET /status/timeline: its figures, its phases, a lane for each worker, and its layers.

import { byId, h, percent, setText, update } from "./dom.js";
import { counted, duration } from "./format.js";
import { Scale, lane, nameOf } from "./gantt.js";
import { isLayerSpan, layerChart } from "./layers.js";
import { PHASES, interruptions, longestItl, phases } from "./phases.js";

const CAUSES = {
  lost: (worker = "a worker") => `${worker} was lost`,
  transfer: () => "the transfer failed",
  drain: (worker = "a worker") => `${worker} was draining`,
  refused: (worker = "a worker") => `${worker} handed it back`,
  slow_reader: () => "its client read too slowly",
  move: () => "prompts needed its worker, so it moved with its KV",
};
const MARKS = { handover: "Decode holds pages for the KV", stall: "A worker's longest ITL" }; // that are not phases
const TONES = { stop: "good", length: "good", closed: "idle" };

const [attemptSelect, spanList] = ["attempt", "spans"].map(byId);
let shown = null;

attemptSelect.addEventListener("change", showLayers);
spanList.addEventListener("toggle", showSpans);

export function outcome(request) {
  const tone = request.outcome === null ? "prefill" : (TONES[request.outcome] ?? "bad");
  const words = [request.status, request.outcome ?? "running", request.param && `(${request.param})`];
  return h(`span.state.${tone}`, {}, words.filter(Boolean).join(" "));
}

export function showNoTimeline(reason) {
  shown = null;
  for (const id of ["request-id", "facts", "phases", "lanes", "layers", "span-rows"]) byId(id).replaceChildren();
  setText(byId("no-timeline"), reason);
  byId("no-timeline").hidden = false;
  byId("drawing").hidden = true;
}

export function showTimeline(timeline) {
  const { request, trace_id: trace } = timeline;
  const spans = [...timeline.spans, ...interruptions(timeline)].sort((a, b) => a.start - b.start);
  if (shown?.request.key !== request.key) attemptSelect.replaceChildren();
  shown = { ...timeline, spans };
  byId("no-timeline").hidden = true;
  byId("drawing").hidden = false;
  setText(byId("request-id"), trace ? `${request.id} · trace ${trace}` : request.id);
  update(byId("facts"), facts(shown));
  update(byId("phases"), phaseChart(shown));
  update(byId("lanes"), laneChart(shown));
  showLayers();
  showSpans();
}

function facts(timeline) {
  const { request } = timeline;
  const fact = (name, value) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
  const refused = request.status && !request.prompt_tokens;
  const ofAnswer = [
    fact("output", counted(request.output_tokens, "token")),
    fact("TTFT", duration(request.first_token)),
    fact("longest ITL", duration(longestItl(timeline))),
  ];
  return [
    fact("outcome", outcome(request)),
    ...(refused ? [] : [fact("prompt", counted(request.prompt_tokens, "token"))]),
    ...cacheHits(timeline).map(([role, tokens]) => fact(`cached on ${role}`, tokens)),
    ...(refused || !request.generates ? [] : ofAnswer),
    fact("total", duration(request.seconds)),
  ];
}

/** Each role has its own cache. Prefill computes what it lacks, and sends what decode lacks. */
function cacheHits({ request, attempts, truncated }) {
  const admitted = attempts.filter((attempt) => attempt.prefill_cached_tokens !== null);
  const firsts = [...Map.groupBy(admitted, (attempt) => attempt.job).values()].map(([first]) => first);
  const onPrefill = firsts.reduce((sum, attempt) => sum + attempt.prefill_cached_tokens, 0);
  if (!onPrefill && !request.cached_tokens) return [];
  const atLeast = truncated && firsts.length > 1 ? "at least " : "";
  const decode = ["decode", counted(request.cached_tokens, "token")];
  return firsts.length ? [["prefill", atLeast + counted(onPrefill, "token")], decode] : [decode];
}

/** A batch has a job for each prompt, or for each part of its inputs. Only a job that was resumed has attempts. */
function titleOf({ request, attempts }, index) {
  const { job } = attempts[index];
  const own = attempts.filter((attempt) => attempt.job === job);
  const number = own.indexOf(attempts[index]) + 1;
  if (own.length === attempts.length) return `Attempt ${number}`;
  return `${request.generates ? "Prompt" : "Part"} ${job + 1}${own.length > 1 ? `, attempt ${number}` : ""}`;
}

function phaseChart({ request, spans }) {
  const parts = phases(spans, request.seconds);
  const part = ([phase, seconds]) => h(`i.${phase}`, { style: { width: percent(seconds / request.seconds) } });
  const entry = ([phase, seconds]) => h(`li.${phase}`, {}, `${PHASES[phase]} `, h("b", {}, duration(seconds)));
  return [h("div.meter", {}, parts.map(part)), h("ul.legend", {}, parts.map(entry))];
}

function laneChart(timeline) {
  const { request, attempts, spans, truncated } = timeline;
  const scale = new Scale(0, request.seconds);
  const byLane = Map.groupBy(
    spans.filter((span) => span.kind !== "layer"),
    (span) => (span.role ? `${span.attempt} ${span.role}` : "router"),
  );
  const bars = (key) => (byLane.get(key) ?? []).map((span) => scale.bar(span));
  const isBatch = attempts.some((attempt) => attempt.job > 0);
  const lanesOf = (attempt, index) => {
    const isLost = (role) => attempt.interruption === "lost" && attempt.culprit === role;
    const laneOf = (role) => attempt[role] && lane(attempt[role], bars(`${index} ${role}`), isLost(role));
    const broken = spans.find((span) => span.kind === "interrupted" && span.attempt === index);
    return [
      isBatch && h("small.job", {}, titleOf(timeline, index)),
      laneOf("prefill"),
      laneOf("decode"),
      broken && h("p.resumption", {}, resumption(attempt, broken)),
    ];
  };
  const marks = Object.entries(MARKS).filter(([kind]) => spans.some((span) => span.kind === kind));
  const legend = marks.map(([kind, meaning]) => h(`li.${kind}`, {}, meaning));
  const notes = [
    !attempts.length && request.first_token && "Another router took it from the shared queue, and knows its workers.",
    truncated && "The request has more spans than the router keeps, so some are missing.",
  ];
  return [
    lane("router", bars("router")),
    ...attempts.flatMap(lanesOf).filter(Boolean),
    scale.axis(),
    h("ul.legend", {}, legend),
    ...notes.filter(Boolean).map((note) => h("small", {}, note)),
  ];
}

function resumption(attempt, { next }) {
  const when = attempt.tokens ? `after ${counted(attempt.tokens, "token")}` : "before any token came";
  const why = `${CAUSES[attempt.interruption](attempt[attempt.culprit])} ${when}`;
  const workers = [next?.prefill, next?.decode].filter(Boolean).join(" and ");
  return next ? `Resumed on ${workers} at ${duration(next.start)}: ${why}` : `Interrupted: ${why}`;
}

function showLayers() {
  const byAttempt = Map.groupBy(shown.spans.filter(isLayerSpan), (span) => span.attempt);
  const option = (index) => {
    const { prefill, decode } = shown.attempts[index];
    return h("option", { value: index }, `${titleOf(shown, index)}, on ${prefill ?? decode}`);
  };
  const indexes = [...byAttempt.keys()].sort((a, b) => a - b); // as the lanes are, whichever prompt was prefilled first
  update(attemptSelect, indexes.map(option));
  attemptSelect.hidden = byAttempt.size < 2;
  byId("close-up").hidden = !byAttempt.size;
  const index = Number(attemptSelect.value);
  const chart = byAttempt.size ? layerChart(shown.attempts[index], byAttempt.get(index), shown.truncated) : [];
  update(byId("layers"), chart);
}

/** What the bars' tooltips say, for those with no pointer. */
function showSpans() {
  const row = (span) => {
    const where = shown.attempts[span.attempt]?.[span.role] ?? "router";
    const times = [span.start, span.end - span.start].map((seconds) => h("td.number", {}, duration(seconds)));
    return h("tr", {}, times, h("td", {}, where), h("td", {}, nameOf(span)));
  };
  update(byId("span-rows"), spanList.open && shown ? shown.spans.map(row) : []);
}
