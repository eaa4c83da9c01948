// The text that is typed and sent in each thread. It outlives the thread's page, so a late result cannot get lost.

import { buildThreadPath, encodePathSegment, fetchJson, readEvents, sendRequest } from "./api.js";
import { createObservable } from "./hooks.js";
import { generateId } from "./ui.js";

const outboxes = new Map();
/** Only the latest response stays open after its first chunk, because the browser limits connections. */
let watchedRequest = null;

/** POST `messages`, and resolve at the reply's first chunk. The run goes on, and the transcript follows it. */
async function requestReply(threadId, messages, idempotencyKey, settings, listener) {
  const controller = new AbortController();
  const response = await sendRequest("chat/completions", {
    headers: {
      "X-Thread-Id": encodeURIComponent(threadId),
      "X-Thread-Mode": "append",
      "X-Thread-Events": "1",
      "X-Thread-Resumable": "1",
      "Idempotency-Key": idempotencyKey,
      ...settings.headers,
    },
    body: { model: settings.model, stream: true, stream_options: { include_usage: true }, messages },
    signal: controller.signal,
  });
  const events = readEvents(response);
  const readError = (data) => data.error && new Error(data.error.message ?? data.error);
  for (let event; !(event = await events.next()).done; ) {
    const [name, data] = event.value;
    if (data.error) throw readError(data);
    if (!name.startsWith("compaction:")) break;
    listener.onCompactionEvent([name, data.compaction]);
  }
  // The upstream's own error text is only in this response, because a run does not store it.
  async function watchForError() {
    for await (const [, data] of events) {
      if (data.error) listener.onLateFailure({ error: readError(data), runId: response.headers.get("X-Run-Id") });
    }
  }
  watchedRequest?.abort();
  watchedRequest = controller;
  watchForError().catch(() => {}); // A lost connection does not affect the run, whose status the transcript shows.
}

/** Return the stored data of the messages that `run` was to answer. */
async function loadRunInput(threadPath, run) {
  const ids = run.input_ids.length ? run.input_ids : [run.parent_id];
  const loadData = async (id) => (await fetchJson(`${threadPath}/messages/${encodePathSegment(id)}`)).message.data;
  return Promise.all(ids.map(loadData));
}

/** Return the id of the run, newer than `previousRunId`, that has stored `messages`, or undefined. */
async function findStoringRun(threadPath, messages, previousRunId) {
  const { runs } = await fetchJson(`${threadPath}/runs`, { query: { limit: 10 } });
  for (const run of runs) {
    if (run.id === previousRunId) return;
    const input = await loadRunInput(threadPath, run).catch(() => null);
    if (JSON.stringify(input) === JSON.stringify(messages)) return run.id;
  }
}

function createOutbox(threadId) {
  const threadPath = buildThreadPath(threadId);
  const storageKey = `text:${threadId}`;
  // `failure` is `{ error, runId }`, with the id of the run that has stored the message, if one has.
  const state = createObservable({ text: sessionStorage.getItem(storageKey) ?? "", isSending: false, steps: [] });
  const updateState = (changes) => state.setValue({ ...state.getValue(), ...changes });
  let unconfirmed = null;

  function setText(text) {
    updateState({ text });
    try {
      if (text) sessionStorage.setItem(storageKey, text);
      else sessionStorage.removeItem(storageKey);
    } catch {
      sessionStorage.removeItem(storageKey); // The text exceeds the quota, so only a reload loses it.
    }
  }

  /** Return the failure, or null. */
  async function submitMessages(loadMessages, idempotencyKey, settings, previousRunId) {
    updateState({ isSending: true, failure: null, steps: [] });
    const listener = {
      onCompactionEvent: (step) => updateState({ steps: [...state.getValue().steps, step] }),
      onLateFailure: (failure) => updateState({ failure }),
    };
    let messages, failure = null;
    try {
      messages = await loadMessages();
      await requestReply(threadId, messages, idempotencyKey, settings, listener);
    } catch (error) {
      failure = { error, runId: await findStoringRun(threadPath, messages, previousRunId).catch(() => undefined) };
    }
    updateState({ isSending: false, ...(failure && { failure }) });
    return failure;
  }

  return {
    useValue: state.useValue,
    setText,
    dismissFailure: () => updateState({ failure: null }),

    async sendText(settings, previousRunId) {
      const { text, isSending } = state.getValue();
      if (isSending || !text.trim()) return;
      // The response may have been lost after the message was stored. With the same key, a retry stores no duplicate.
      const key = unconfirmed?.text === text ? unconfirmed.key : generateId();
      setText("");
      const failure = await submitMessages(() => [{ role: "user", content: text }], key, settings, previousRunId);
      unconfirmed = failure && !failure.runId ? { text, key } : null;
      if (unconfirmed) setText([text, state.getValue().text].filter(Boolean).join("\n"));
    },

    /** Answer the input of a failed run again. The server recognizes it, and does not store it twice. */
    async retryRun(settings, run) {
      if (state.getValue().isSending) return;
      const failure = await submitMessages(() => loadRunInput(threadPath, run), generateId(), settings, run.id);
      if (failure && !failure.runId) updateState({ failure: { ...failure, runId: run.id } });
    },
  };
}

export function getOutbox(threadId) {
  if (!outboxes.has(threadId)) outboxes.set(threadId, createOutbox(threadId));
  return outboxes.get(threadId);
}
