// One attempt's prompt up close: a row for each layer, with its compute and then its transfer.

import { h, percent } from "./dom.js";
import { bytes, counted, duration } from "./format.js";
import { Scale } from "./gantt.js";

export const isLayerSpan = (span) => span.kind === "layer" || span.kind === "transfer";

export function layerChart(attempt, spans, truncated) {
  const [computes, transfers] = ["layer", "transfer"].map((kind) => spans.filter((span) => span.kind === kind));
  const all = [...computes, ...transfers];
  const rows = Math.max(...all.map((span) => span.layer + (span.layers ?? 1)));
  const scale = new Scale(Math.min(...all.map((span) => span.start)), Math.max(...all.map((span) => span.end)));
  const bar = (span) =>
    scale.bar(span, { top: percent(span.layer / rows), height: percent((span.layers ?? 1) / rows) });
  const label = h("div.label", {}, h("span", {}, "Layer 0"), h("span", {}, `Layer ${rows - 1}`));
  const height = `${Math.min(Math.max(5 * rows, 72), 280)}px`;
  return [
    h("div.lane.layers", { style: { height }, ariaHidden: "true" }, label, h("div.track", {}, all.map(bar))),
    scale.axis(),
    h("small", {}, truncated ? "Later chunks may be missing." : summary(attempt, rows, computes, transfers)),
  ];
}

function summary(attempt, rows, computes, transfers) {
  const layers = counted(rows, "layer");
  if (!transfers.length) return `${layers} on ${attempt.prefill ?? attempt.decode}, with no transfer.`;
  const end = (spans) => Math.max(...spans.map((span) => span.end));
  const total = transfers.reduce((sum, span) => sum + (span.bytes ?? 0), 0);
  const path = attempt.transfer_path ? ` over ${attempt.transfer_path}` : "";
  const sent = `${layers}. ${bytes(total)} crossed${path} in ${counted(transfers.length, "write")}`;
  if (!computes.length) return `${sent}.`;
  const exposed = Math.max(end(transfers) - end(computes), 0);
  return `${sent}, of which the last ended ${duration(exposed)} after the last layer.`;
}
