// The caller's TTFT and ITL, from GET /status/latency.

import { byId, h, percent, setText, update } from "./dom.js";
import { count, counted, duration, period } from "./format.js";

export function showLatency({ step_seconds: step, first_token: first, inter_token: inter, result }, generates) {
  const tokens = generates && (first.overall.count > 0 || !result.overall.count);
  const others = tokens && result.overall.count ? `, and ${count(result.overall.count)} for vectors or scores,` : "";
  setText(byId("first-title"), tokens ? "Time to first token" : "Time to a result");
  update(byId("first-token"), tile(tokens ? first : result, step, "request", others));
  byId("inter-token").parentElement.hidden = !generates;
  update(byId("inter-token"), tile(inter, step, "sample"));
}

function tile({ overall, series }, step, noun, others = "") {
  const figure = (name, seconds) => h("div", {}, h("dt", {}, name), h("dd", {}, duration(seconds)));
  const highest = Math.max(...series.map((each) => each.p99 ?? 0)) || 1;
  const bar = (name, seconds) => h(`i.${name}`, { style: { height: percent(seconds / highest) } });
  const column = ({ count: samples, p50, p99 }) => {
    if (!samples) return h("span");
    const title = `Median ${duration(p50)}, p99 ${duration(p99)}, of ${counted(samples, noun)}`;
    return h("span", { title }, bar("tail", p99), bar("median", p50));
  };
  return [
    h("dl.figures", {}, figure("median", overall.p50), figure("p90", overall.p90), figure("p99", overall.p99)),
    h("div.history", { ariaHidden: "true" }, series.map(column)),
    h("small", {}, `${counted(overall.count, noun)}${others} in the last ${period(step * series.length)}`),
  ];
}
