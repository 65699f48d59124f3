// Calls to the router. Paths are relative, so that they follow the page behind a prefix.

const TIMEOUT_MS = 5000; // for a GET
const MAX_EVENT_CHARACTERS = 1 << 20;
const KEY_ITEM = `baton-key ${location.pathname}`; // pools behind one gateway share an origin

export class ApiError extends Error {
  /** `code` is the API's error code, and `id` the request's X-Request-Id. */
  constructor(status, message, code = null, id = null) {
    super(message);
    Object.assign(this, { status, code, id });
  }
}

let key = stored((storage) => storage.getItem(KEY_ITEM));

export const hasKey = () => Boolean(key);

export function setKey(text) {
  key = text;
  stored((storage) => (text ? storage.setItem(KEY_ITEM, text) : storage.removeItem(KEY_ITEM)));
}

function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // storage is forbidden, so the key lasts until a reload
  }
}

async function call(path, options) {
  // Not Authorization, which a proxy in front may use for a login of its own.
  const headers = { ...options.headers, ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store", redirect: "error" }).catch((error) => {
    throw error instanceof TypeError ? new ApiError(0, "The router cannot be reached.") : error;
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `HTTP ${response.status} ${response.statusText}`;
  const id = reply?.error && response.headers.get("x-request-id");
  throw new ApiError(response.status, message, reply?.error?.code, id);
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
}

export function post(path, body, signal) {
  const headers = { "content-type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** The data of a stream's events. An error event is thrown, and so is an end without [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let finished = false;
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let read; !(read = await next()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    if (rest.length > MAX_EVENT_CHARACTERS) break;
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if ((finished = data === "[DONE]")) continue;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(response.status, event.error.message, event.error.code);
      yield event;
    }
  }
  if (!finished) throw new ApiError(response.status, "The answer broke off.");
}

/** The message to show for any error from this module. */
export function explain(error) {
  if (error instanceof ApiError) return error.message;
  if (error.name === "TimeoutError") return `The router did not answer within ${TIMEOUT_MS / 1000} s.`;
  if (error instanceof SyntaxError) return "What answered is not the router.";
  return `The router's reply could not be shown: ${error}.`;
}
