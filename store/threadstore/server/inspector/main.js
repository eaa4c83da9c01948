// The entry point: sign-in, the change feed, and the page layout.

import { authenticationEvents, fetchJson, ignoreNotFound } from "./api.js";
import { useEventStream, useResource } from "./hooks.js";
import { navigate, useRoute } from "./route.js";
import { useSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { ThreadPage } from "./thread.js";
import { Failure, html, render, useLayoutEffect, useState } from "./ui.js";

/** A page and not a dialog, so that it cannot be dismissed. */
function SignIn({ onSubmit }) {
  useLayoutEffect(() => document.getElementById("token").focus(), []);
  function submitToken(event) {
    event.preventDefault();
    sessionStorage.setItem("token", event.target.elements.token.value.trim());
    onSubmit();
  }
  const reason = sessionStorage.getItem("token")
    ? "The server did not accept that token."
    : "It is THREADSTORE_TOKEN, or the one that the server printed when it started.";
  return html`
    <form id="sign-in" onSubmit=${submitToken}>
      <h1>Enter your token</h1>
      <p>${reason}</p>
      <label>Token <input id="token" type="password" autocomplete="off" pattern="[ -~]+" required /></label>
      <button class="primary">Open</button>
    </form>`;
}

/** Count the changes to all threads and to the open one. A connection counts too, as changes may precede it. */
function useChangeCounts(threadId) {
  const [counts, setCounts] = useState({ all: 0, thread: 0 });
  const stream = useEventStream("changes", (name, change) => {
    const affectsThread = name === "ready" || change.thread === threadId;
    setCounts(({ all, thread }) => ({ all: all + 1, thread: thread + Number(affectsThread) }));
  });
  return { counts, stream };
}

function Workspace() {
  const route = useRoute();
  const { counts, stream } = useChangeCounts(route.thread);
  // An application that includes only `threads_router` and `inspector_router` has no chat or config route.
  const config = useResource((signal) => fetchJson("config", { signal }).catch(ignoreNotFound), null, Boolean(stream.error));
  const settings = useSettings(config.data);
  const focusTranscript = () => {
    if (!document.getElementById("transcript")?.offsetParent) navigate({ panel: null });
    setTimeout(() => document.getElementById("transcript")?.focus());
  };
  // The key discards all state and pending responses of one thread when another opens.
  return html`
    <div id="workspace" data-panel=${route.thread ? route.panel ?? "" : "threads"}>
      <button id="skip" onClick=${focusTranscript}>Skip to the transcript</button>
      <${Sidebar} route=${route} version=${counts.all} />
      ${route.thread && html`
        <${ThreadPage} key=${route.thread} route=${route} changeCount=${counts.thread} config=${config} settings=${settings}>
          <${Failure} error=${stream.error} action="Live updates are paused." onRetry=${stream.reconnect} />
        <//>`}
    </div>`;
}

function App() {
  const [needsToken, setNeedsToken] = useState(false);
  useLayoutEffect(() => authenticationEvents.addEventListener("unauthorized", () => setNeedsToken(true)), []);
  return needsToken ? html`<${SignIn} onSubmit=${() => setNeedsToken(false)} />` : html`<${Workspace} />`;
}

addEventListener("keydown", (event) => {
  const input = document.getElementById("query");
  if (event.key !== "/" || !input || event.target.matches("input, textarea")) return;
  event.preventDefault();
  if (!input.offsetParent) navigate({ panel: "threads" });
  queueMicrotask(() => input.focus());
});
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
document.getElementById("loading").remove();
render(html`<${App} />`, document.body);
