// Requests to the backend, and the events that the rest of the page listens to.

/** Dispatches `change` when the state needs rendering, and `unauthorized` when the session has ended. */
export const events = new EventTarget();

export function notifyChange() {
  events.dispatchEvent(new Event("change"));
}

/** Returns a random id. `crypto.randomUUID` is missing on a plain HTTP origin other than localhost. */
export function generateId() {
  return [...crypto.getRandomValues(new Uint32Array(4))].map((number) => number.toString(36)).join("");
}

/** Returns the decoded response, or throws an error that has a readable `message` and the `status`. */
export async function requestJson(method, path, { query = {}, headers = {}, body } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  let response, text;
  try {
    response = await fetch(parameters.size ? `${path}?${parameters}` : path, {
      method,
      headers: { "Content-Type": "application/json", ...headers },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(60_000),
    });
    text = await response.text();
  } catch {
    throw new Error("The server cannot be reached.");
  }
  const data = text && response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
  if (response.ok) return data;
  if (response.status === 401 && path !== "session") events.dispatchEvent(new Event("unauthorized"));
  const detail = Array.isArray(data?.detail)
    ? data.detail.map((problem) => `${problem.loc.at(-1)}: ${problem.msg}.`).join(" ")
    : data?.detail;
  throw Object.assign(new Error(detail ?? `The server returned status ${response.status}.`), {
    status: response.status,
  });
}

/** Calls `load` one at a time, so that an older response never replaces a newer one. */
export class Loader {
  error = null;
  #load;
  #promise = null;
  #isStale = false;

  constructor(load) {
    this.#load = load;
  }

  /** Resolves once a call of `load` that started after this call has ended. A failure sets `error`. */
  refresh() {
    this.#isStale = true;
    return (this.#promise ??= this.#loadUntilCurrent());
  }

  async #loadUntilCurrent() {
    while (this.#isStale) {
      this.#isStale = false;
      this.error = await this.#load().then(
        () => null,
        (error) => error,
      );
      notifyChange();
    }
    this.#promise = null;
  }
}

const RECONNECT_MILLISECONDS = 2000;

/** Opens an event stream, and returns the function that closes it. `listeners` is keyed by event name. */
export function subscribe(path, listeners) {
  let source, timer;
  function connect() {
    source = new EventSource(path);
    // The browser reconnects after a network error, but not after an error status such as a proxy's 502.
    source.addEventListener("error", () => {
      if (source.readyState === EventSource.CLOSED) timer = setTimeout(connect, RECONNECT_MILLISECONDS);
    });
    for (const [name, listener] of Object.entries(listeners)) source.addEventListener(name, listener);
  }
  connect();
  return () => {
    clearTimeout(timer);
    source.close();
  };
}
