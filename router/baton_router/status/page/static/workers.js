// The table of workers, from GET /workers.

import { byId, h, percent, setText, update } from "./dom.js";
import { bytes, count, counted } from "./format.js";

const ROLES = ["prefill", "decode"];
const PAGE_STATES = { in_use: "in use", cached: "cached", quarantined: "quarantined", free: "free" };

export function showWorkers(workers) {
  const byRole = ROLES.map((role) => workers.filter((worker) => worker.role === role));
  const inRollout = new Set(workers.map((worker) => worker.revision).filter(Boolean)).size > 1;
  const rows = byRole.flat().map((worker) => row(worker, inRollout));
  const none = h("tr", {}, h("td.empty", { colSpan: 6 }, "The router knows of no worker. The pool may be asleep."));
  update(byId("worker-rows"), rows.length ? rows : [none]);
  const present = byRole.filter((some) => some.length);
  setText(byId("census"), present.map(readyCount).join(" · "));
}

function readyCount(workers) {
  return `${workers.filter((worker) => worker.ready).length} of ${workers.length} ${workers[0].role} ready`;
}

function row(worker, inRollout) {
  const address = worker.url.replace("http://", "");
  const lent = worker.lent_streams && `decodes ${counted(worker.lent_streams, "stream")}`;
  const details = [worker.id && address, inRollout && worker.revision, adapters(worker), lent].filter(Boolean);
  const refused = worker.adapters.filter((each) => each.error).map((each) => `${each.name}: ${each.error}`);
  const faults = [worker.error, ...refused, ...Object.values(worker.slow_paths)].filter(Boolean);
  const load = (number, label) => h(`td.number.${label}`, {}, worker.id ? count(number) : "–");
  return h(
    worker.id ? "tr" : "tr.unlinked",
    {},
    h(
      "td.who",
      {},
      h("div.name", {}, h(`span.role.${worker.role}`, {}, worker.role), h("span", {}, worker.id ?? address)),
      h("small", {}, details.join(" · ")),
      faults.map((fault) => h("small.error", {}, fault)),
    ),
    h("td", {}, state(worker)),
    load(worker.running, "running"),
    load(worker.waiting, "waiting"),
    h("td.pages", {}, pages(worker)),
    h("td.path", {}, transfer(worker)),
  );
}

function adapters(worker) {
  const ready = worker.adapters.filter((each) => each.ready).length;
  return ready && counted(ready, "adapter");
}

function state(worker) {
  if (!worker.id) return h("span.state.bad", {}, "Not connected");
  if (worker.released.length) return h("span.state.warn", { title: worker.released.join(", ") }, "Released");
  if (worker.ready && Object.keys(worker.slow_paths).length) return h("span.state.warn", {}, "Degraded");
  if (worker.ready) return h("span.state.good", {}, "Ready");
  return h("span.state.warn", {}, worker.fingerprint ? "Not ready" : "Starting");
}

function pages(worker) {
  if (!worker.pages_total) return h("span.faint", {}, "–");
  const states = Object.keys(PAGE_STATES).filter((each) => worker[`pages_${each}`]);
  const part = (each) => h(`i.${each}`, { style: { width: percent(worker[`pages_${each}`] / worker.pages_total) } });
  return [
    h("div.meter", {}, states.map(part)),
    h("small", {}, states.map((each) => `${count(worker[`pages_${each}`])} ${PAGE_STATES[each]}`).join(" · ")),
  ];
}

function transfer({ transfer_path: path, transfer_bytes_per_second: speed }) {
  if (!path) return h("span.faint", { title: "No KV has been transferred yet" }, "–");
  return [h("div", {}, path), speed && h("small", {}, `${bytes(speed)}/s`)];
}
