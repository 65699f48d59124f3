// Spans as bars, in lanes over one axis of time.

import { h, percent } from "./dom.js";
import { bytes, counted, duration } from "./format.js";

const MAX_TICKS = 6;

const NAMES = {
  prepare: () => "Reading and tokenising the request",
  queue: () => "Queueing",
  load: ({ tier }) => `Loading KV from the ${tier} tier`,
  compute: () => "Prefill",
  layer: ({ layer }) => `Computing layer ${layer}`,
  transfer: ({ layer, layers }) =>
    `Sending ${layers > 1 ? `layers ${layer} to ${layer + layers - 1}` : `layer ${layer}`}`,
  handover: () => "Waiting for prefill's KV",
  decode: () => "Decoding",
  stall: () => "The longest inter-token latency",
  retracted: () => "Retracted for lack of pages",
  interrupted: () => "Interrupted",
};

export function nameOf(span) {
  const amounts = [span.tokens && counted(span.tokens, "token"), span.bytes && bytes(span.bytes)];
  return [NAMES[span.kind]?.(span) ?? span.kind, ...amounts].filter(Boolean).join(", ");
}

export class Scale {
  constructor(start, end) {
    this.start = start;
    this.length = Math.max(end - start, 1e-6);
  }

  #share(moment) {
    return Math.min(Math.max((moment - this.start) / this.length, 0), 1);
  }

  bar(span, style = {}) {
    const [left, right] = [span.start, span.end].map((moment) => this.#share(moment));
    const title = `${nameOf(span)}: ${duration(span.end - span.start)}, from ${duration(span.start)}`;
    return h(`i.${span.kind}`, { title, style: { left: percent(left), width: percent(right - left), ...style } });
  }

  /** Its ticks are 1, 2 or 5 times a power of ten apart. */
  axis() {
    const power = 10 ** Math.floor(Math.log10(this.length / MAX_TICKS));
    const step = power * [1, 2, 5, 10].find((times) => this.length / (times * power) <= MAX_TICKS);
    const inSeconds = this.start + this.length >= 1 && step >= 0.01;
    const ticks = [];
    for (let index = Math.ceil(this.start / step); index * step < this.start + 0.96 * this.length; index++) {
      const value = Number((index * step * (inSeconds ? 1 : 1000)).toPrecision(12));
      const style = { left: percent(this.#share(index * step)) };
      ticks.push(h("span", { style }, value ? `${value} ${inSeconds ? "s" : "ms"}` : "0"));
    }
    return h("div.lane.axis", { ariaHidden: "true" }, h("div"), h("div.track", {}, ticks));
  }
}

export function lane(label, bars, lost = false) {
  const name = h("div.label", { title: lost ? `${label} was lost` : label }, label);
  return h(lost ? "div.lane.lost" : "div.lane", {}, name, h("div.track", { ariaHidden: "true" }, bars));
}
