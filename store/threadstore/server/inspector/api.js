// The client for the HTTP API and the chat endpoint of the server that served this page.

export class ApiError extends Error {
  /** `status` is 0 if no response arrived. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Encode an id as one path segment. Browsers remove `.` and `..`, so the API accepts `@.` and `@..`. */
export const encodePathSegment = (id) => (id === "." || id === ".." ? `@${id}` : encodeURIComponent(id));
export const buildThreadPath = (threadId) => `threads/${encodePathSegment(threadId)}`;

/** Dispatches `unauthorized` when the API rejects the token. */
export const authenticationEvents = new EventTarget();

const createNetworkError = () => new ApiError(0, "The server is unreachable. Check the connection.");

/** Send a GET request, or a POST request if there is a `body`. Throws `ApiError` unless the status is 2xx. */
export async function sendRequest(path, { query = {}, headers = {}, body, signal } = {}) {
  const token = sessionStorage.getItem("token");
  const searchParams = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const response = await fetch(`v1/${path}?${searchParams}`, {
    method: body ? "POST" : "GET",
    headers: { ...(token && { Authorization: `Bearer ${token}` }), "Content-Type": "application/json", ...headers },
    body: body && JSON.stringify(body),
    signal,
  }).catch(() => Promise.reject(createNetworkError()));
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  // The chat and models routes forward the upstream's status, and its 401 is not about this page's token.
  if (response.status === 401 && path !== "models" && !path.startsWith("chat/")) {
    authenticationEvents.dispatchEvent(new Event("unauthorized"));
  }
  const detail = [problem?.detail, problem?.error?.message, problem?.error].find((text) => typeof text === "string");
  throw new ApiError(response.status, `${detail ?? "The request failed."} (status ${response.status})`);
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

/** A rejection handler that turns status 404 into null. */
export const ignoreNotFound = (error) => (error.status === 404 ? null : Promise.reject(error));

/** Fetch JSON for display, with each number as its source text. `JSON.parse` would round a big integer. */
export async function fetchLosslessJson(path, options) {
  const preserveNumber = (_, value, context) =>
    typeof value === "number" && context ? JSON.rawJSON(context.source) : value;
  return JSON.parse(await (await sendRequest(path, options)).text(), preserveNumber);
}

/** Yield each server-sent event of `response` as `[name, data]`. `EventSource` cannot send a bearer token. */
export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const readChunk = () => reader.read().catch(() => Promise.reject(createNetworkError()));
  let buffer = "", name = "", dataLines = [];
  for (let chunk; !(chunk = await readChunk()).done; ) {
    const lines = (buffer + chunk.value).split(/\r?\n/);
    buffer = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event:")) name = line.slice(6).trim();
      else if (line.startsWith("data:")) dataLines.push(line.slice(5).trim());
      else if (!line) {
        if (dataLines.length && dataLines[0] !== "[DONE]") yield [name, JSON.parse(dataLines.join("\n"))];
        [name, dataLines] = ["", []];
      }
    }
  }
}
