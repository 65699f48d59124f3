// Where a request's time went. Spans overlap, so each moment is given to one phase, and the phases add up to the whole.

// In the order in which they are shown.
export const PHASES = {
  prepare: "Tokenising",
  queue: "Queueing",
  load: "Loading cached KV",
  compute: "Prefill",
  transfer: "Waiting for KV",
  decode: "Decoding",
  retracted: "Retracted",
  interrupted: "Interrupted",
  other: "Other",
};

// A moment goes to the first of these kinds that covers it. So a transfer counts only where no compute overlaps it.
const PRECEDENCE = [
  ...["retracted", "compute", "load", "decode", "interrupted"],
  ...["turn", "transfer", "queue", "handover", "prepare"],
];
const PHASE_OF = { turn: "queue", handover: "transfer" };

/** A span for each dropped attempt, from its last token or its end until the job's next attempt starts. */
export function interruptions({ request, attempts, spans, truncated }) {
  return attempts.flatMap((attempt, index) => {
    if (!attempt.interruption) return [];
    const next = attempts.slice(index + 1).find((each) => each.job === attempt.job);
    const decoding = spans.findLast((span) => span.attempt === index && span.kind === "decode");
    const start = decoding?.end ?? attempt.end;
    const end = next?.start ?? (truncated ? attempt.end : request.seconds); // the next one may not have been kept
    return failedRoles(attempt).map((role) => ({ kind: "interrupted", attempt: index, role, start, end, next }));
  });
}

/** A slow client is no worker's fault. A transfer that fails while both of its workers live is the pair's. */
function failedRoles({ culprit, interruption, prefill }) {
  if (culprit) return [culprit];
  return interruption === "transfer" && prefill ? ["prefill", "decode"] : [undefined];
}

/** From each worker's first chunk of a prompt to its last. Between those, the prompt waits for its turn. */
function turns(spans) {
  const chunks = Map.groupBy(
    spans.filter((span) => span.kind === "compute"),
    (span) => `${span.attempt} ${span.role}`,
  );
  return [...chunks.values()].map((own) => ({ kind: "turn", start: own[0].start, end: own.at(-1).end }));
}

/** The longest ITL, within an attempt or across a resumption. */
export function longestItl({ attempts, spans }) {
  const gaps = spans.filter((span) => span.kind === "stall").map((span) => span.end - span.start);
  const runs = Map.groupBy(
    spans.filter((span) => span.kind === "decode"),
    (span) => attempts[span.attempt]?.job,
  );
  for (const own of runs.values()) gaps.push(...own.slice(1).map((span, at) => span.start - own[at].end));
  return gaps.length ? Math.max(...gaps) : null;
}

/** The seconds spent in each phase. Empty phases are left out. */
export function phases(spans, total) {
  const edges = [...spans, ...turns(spans)].flatMap(({ kind, start, end }) => [
    [start, kind, 1],
    [end, kind, -1],
  ]);
  const open = {};
  const seconds = {};
  let since = 0;
  for (const [moment, kind, change] of [...edges.sort((a, b) => a[0] - b[0]), [total]]) {
    const until = Math.min(Math.max(moment, 0), total);
    const claim = PRECEDENCE.find((each) => open[each] > 0) ?? "other";
    const phase = PHASE_OF[claim] ?? claim;
    seconds[phase] = (seconds[phase] ?? 0) + until - since;
    open[kind] = (open[kind] ?? 0) + change;
    since = until;
  }
  return Object.keys(PHASES)
    .filter((phase) => seconds[phase] > 0)
    .map((phase) => [phase, seconds[phase]]);
}
