// The chat box, which sends a turn to the chat endpoint.

import { getOutbox } from "./outbox.js";
import { navigate } from "./route.js";
import { SettingsControls } from "./settings.js";
import { Failure, html } from "./ui.js";

export function Composer({ thread, canChat, settings, latestRunId }) {
  const outbox = getOutbox(thread.id);
  const { text, isSending, failure } = outbox.useValue();
  const disabledReason = !canChat
    ? "To chat, start the server with --upstream"
    : thread.branchId && "To chat here, make this branch the transcript";
  const canSend = !disabledReason && !isSending && text.trim() && !settings.budgetError;
  async function sendText(event) {
    event?.preventDefault();
    document.getElementById("text").focus();
    if (!canSend) return;
    navigate({ view: "current", branch: null, message: null, at: null }, { replace: true });
    await outbox.sendText(settings, latestRunId);
    thread.refresh();
  }
  function handleKeyDown(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) sendText(event);
  }
  return html`
    <div id="composer">
      <${Failure} error=${failure && !failure.runId && failure.error} action="Could not send."
        onRetry=${sendText} onDismiss=${outbox.dismissFailure} />
      <form onSubmit=${sendText}>
        <textarea id="text" rows="1" aria-label="Message" placeholder=${disabledReason || "Send a message"}
          disabled=${Boolean(disabledReason)} value=${text} onKeyDown=${handleKeyDown}
          onInput=${(event) => outbox.setText(event.target.value)} />
        <button class="primary" disabled=${!canSend}>${isSending ? "Sending…" : "Send"}</button>
      </form>
      <${SettingsControls} settings=${settings} canChat=${canChat} />
    </div>`;
}
