// Polls the router while the tab is in view, and says so when the router is unreachable or needs a key.

import { explain, get, hasKey, setKey } from "./api.js";
import { clearChat, refreshModels, poolGenerates, startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showLatency } from "./latency.js";
import { chooseRequest, forgetRequests, showRequests } from "./requests.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;

const main = document.querySelector("main");
let timer;
let round = 0; // replies of an earlier one are dropped, since they may be another key's
let lastReplyAt = null;

async function poll() {
  clearTimeout(timer);
  const mine = ++round;
  try {
    // One after another, so that they share a connection, and so a router.
    const workers = await get("workers");
    const latency = await get("status/latency");
    const requests = await get("status/requests");
    if (mine !== round) return;
    showLive();
    showWorkers(workers);
    showLatency(latency, poolGenerates());
    refreshModels(workers).catch(() => {}); // the next round asks again
    await showRequests(requests);
  } catch (error) {
    if (mine !== round) return;
    if (error.status === 401) return lock(hasKey() ? "The router does not accept that key." : "");
    showUnreachable(explain(error));
  }
  if (mine === round) timer = setTimeout(() => document.hidden || poll(), POLL_MS);
}

function showConnection(text, tone) {
  setText(byId("link"), text);
  byId("link").className = `state ${tone}`;
}

function showLive() {
  const unlocking = !byId("unlock").hidden;
  lastReplyAt = new Date();
  showConnection("Live", "good");
  main.hidden = false;
  main.classList.remove("stale");
  byId("trouble").hidden = byId("unlock").hidden = true;
  byId("forget").hidden = !hasKey();
  if (unlocking) byId("prompt").focus();
}

function showUnreachable(reason) {
  const since = lastReplyAt && !main.hidden ? ` This is how things stood at ${lastReplyAt.toLocaleTimeString()}.` : "";
  showConnection("Unreachable", "bad");
  main.classList.add("stale");
  setText(byId("trouble"), `${reason}${since} Trying again.`);
  byId("trouble").hidden = false;
}

/** Clears all that was shown or typed under the previous key. */
function lock(reason) {
  clearTimeout(timer);
  round++;
  setKey(null);
  clearChat();
  forgetRequests();
  byId("prompt").value = "";
  showConnection("Locked", "warn");
  main.hidden = byId("forget").hidden = byId("trouble").hidden = true;
  byId("unlock").hidden = false;
  setText(byId("refusal"), reason);
  byId("key").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return lock("A key is printable ASCII."); // anything else, fetch would refuse to send
  setKey(key);
  poll();
});
byId("forget").addEventListener("click", () => lock(""));
document.addEventListener("visibilitychange", () => document.hidden || poll());

forgetRequests();
startChat(chooseRequest);
poll();
