// The templates of the open chat: its messages and the composer.

import { getImageUrls, getText } from "./chat.js";
import { renderFailure, renderIconButton, renderLoaderFailure } from "./controls.js";
import { renderMarkdown } from "./markdown.js";
import { resetScrolling } from "./scrolling.js";
import { live } from "./vendor/lit-html/directives/live.js";
import { repeat } from "./vendor/lit-html/directives/repeat.js";
import { html, nothing } from "./vendor/lit-html/lit-html.js";

const ATTACHMENT_SCHEME = "threadstore-attachment:";
const markdownByMessage = new WeakMap();

export function focusComposer() {
  document.querySelector("#composer")?.focus();
}

/** Enter submits. Shift+Enter, an input method's Enter and a touch keyboard's Enter do not. */
function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

function renderImage(chat, url) {
  if (url.startsWith(ATTACHMENT_SCHEME)) {
    const attachmentId = encodeURIComponent(url.slice(ATTACHMENT_SCHEME.length));
    return html`<img alt="Attached image" src="${chat.path}/attachments/${attachmentId}" />`;
  }
  return url.startsWith("data:image/") ? html`<img alt="Attached image" src=${url} />` : html`<p>${url}</p>`;
}

function renderVersions(chat, message) {
  const ids = chat.branchPoints[message.id];
  if (!ids) return nothing;
  const index = ids.indexOf(message.id);
  const renderStep = (iconName, label, id) =>
    renderIconButton(iconName, label, () => chat.switchBranch(id), !id || chat.isRunning);
  return html`${renderStep("previous", "Previous version", ids[index - 1])}
    <span class="version">${index + 1}/${ids.length}</span>
    ${renderStep("next", "Next version", ids[index + 1])}`;
}

function renderEditor(chat, message) {
  const cancelEdit = () => {
    chat.updateEdit(message, null);
    focusComposer();
  };
  const submitEdit = (event) => {
    event.preventDefault();
    chat.sendEdit(message);
    focusComposer();
  };
  return html`<form class="editor" @submit=${submitEdit}>
    <textarea
      aria-label="Edited message"
      .value=${live(chat.draft.edits[message.id])}
      @input=${(event) => chat.updateEdit(message, event.target.value)}
      @keydown=${submitOnEnter}
    ></textarea>
    <div class="actions">
      <button type="button" @click=${cancelEdit}>Cancel</button>
      <button class="primary">Save and send</button>
    </div>
  </form>`;
}

function renderMessage(chat, message) {
  const isUser = message.data.role === "user";
  const isBusy = chat.isRunning || chat.isSending;
  const text = getText(message);
  if (!isUser && !markdownByMessage.has(message)) markdownByMessage.set(message, renderMarkdown(text));
  const startEdit = (event) => {
    const article = event.target.closest("article");
    chat.updateEdit(message, text);
    requestAnimationFrame(() => article.querySelector("textarea")?.focus());
  };
  const regenerateReply = () => {
    chat.regenerateReply(message);
    focusComposer();
  };
  const renderContent = () => html`
    ${text ? html`<div class="text">${isUser ? text : markdownByMessage.get(message)}</div>` : nothing}
    <div class="actions">
      ${message.fields.interrupted ? html`<span class="note">Interrupted</span>` : nothing}
      ${renderVersions(chat, message)}
      ${
        isUser
          ? renderIconButton("edit", "Edit", startEdit, isBusy)
          : renderIconButton("regenerate", "Regenerate", regenerateReply, isBusy)
      }
    </div>
  `;
  return html`<article
    class="${isUser ? "user" : "assistant"} ${message.id === chat.targetId ? "target" : ""}"
    aria-label=${isUser ? "You" : "Assistant"}
  >
    ${getImageUrls(message).map((url) => renderImage(chat, url))}
    ${Object.hasOwn(chat.draft.edits, message.id) ? renderEditor(chat, message) : renderContent()}
  </article>`;
}

/** Renders what follows the stored messages: the streaming reply, or the reason that there is no reply. */
function renderRunStatus(chat) {
  const { latestRun: run, isRunAtEnd } = chat;
  if (chat.isRunning && isRunAtEnd) {
    return html`<article class="assistant streaming" aria-label="Assistant" aria-busy="true">
      <div class="text">${renderMarkdown(chat.streamedText)}</div>
    </article>`;
  }
  const lastMessage = chat.messages.at(-1);
  // While a request is being sent, a click on Retry would be ignored.
  if (!lastMessage || chat.isRunning || chat.isSending) return nothing;
  const retry = () => {
    chat.regenerateReply(lastMessage);
    focusComposer();
  };
  if (isRunAtEnd && run.status === "failed") {
    return renderFailure(`The reply failed: ${run.error_message ?? run.error_type}`, retry);
  }
  if (isRunAtEnd && run.status === "abandoned")
    return renderFailure("The server stopped in mid-reply.", retry);
  return lastMessage.data.role === "user" ? renderFailure("This message has no reply.", retry) : nothing;
}

function renderComposer(chat) {
  const submitDraft = (event) => {
    event.preventDefault();
    if (chat.isRunning) return;
    chat.sendDraft();
    resetScrolling();
  };
  const attachSelectedFiles = (event) => {
    chat.attachImages([...event.target.files]);
    event.target.value = "";
  };
  const attachPastedFiles = ({ clipboardData }) => {
    // Office applications copy text together with a picture of it.
    if (!clipboardData.types.includes("text/plain")) chat.attachImages([...clipboardData.files]);
  };
  const renderThumbnail = (url) =>
    html`<li>${renderImage(chat, url)}${renderIconButton("close", "Remove image", () => chat.removeImages([url]))}</li>`;
  // The second click of a double click on Send must not stop the reply.
  const handleButtonClick = (event) =>
    event.detail > 1 || (chat.isRunning ? chat.stopRun() : submitDraft(event));
  return html`<form class="composer" @submit=${submitDraft}>
    <ul class="thumbnails" ?hidden=${!chat.draftImageUrls.length}>
      ${chat.draftImageUrls.map(renderThumbnail)}
    </ul>
    <input type="file" hidden multiple accept="image/*" @change=${attachSelectedFiles} />
    ${renderIconButton("image", "Attach images", (event) => event.currentTarget.previousElementSibling.click())}
    <textarea
      id="composer"
      aria-label="Message"
      placeholder="Message"
      rows="1"
      .value=${live(chat.draft.text)}
      @input=${(event) => chat.updateDraft({ text: event.target.value })}
      @keydown=${submitOnEnter}
      @paste=${attachPastedFiles}
    ></textarea>
    ${
      chat.isRunning
        ? renderIconButton("stop", "Stop", handleButtonClick)
        : renderIconButton("send", "Send", handleButtonClick, chat.isSending || !chat.isLoaded)
    }
  </form>`;
}

export function renderConversation(chat) {
  const { view, failure } = chat;
  const firstIndex = (view?.transcript_messages ?? 0) - chat.messages.length;
  const retryAction = () => {
    failure.retry();
    focusComposer();
  };
  const restoreReply = () => {
    chat.switchBranch(chat.messages.at(-1).id);
    focusComposer();
  };
  // Messages are keyed by index, so that the version buttons keep the focus when the branch changes.
  return html`
    <div class="scroller">
      <section class="messages" aria-label="Messages" tabindex="-1">
        ${
          chat.precedingId
            ? html`<button @click=${() => chat.loadEarlierMessages()}>Show earlier messages</button>`
            : nothing
        }
        ${
          chat.isLoaded && !chat.messages.length
            ? html`<p class="empty">${chat.isNew ? "What is on your mind?" : "This chat is empty or was deleted."}</p>`
            : nothing
        }
        ${repeat(
          chat.messages,
          (_, index) => firstIndex + index,
          (message) => renderMessage(chat, message),
        )}
        ${renderRunStatus(chat)}
        ${chat.hasHiddenReply ? html`<button @click=${restoreReply}>Show the previous reply</button>` : nothing}
      </section>
    </div>
    <footer>
      ${failure?.retry ? nothing : renderLoaderFailure(chat.loader, "The chat was not loaded.")}
      ${failure ? renderFailure(failure.message, failure.retry && retryAction) : nothing}
      ${
        view?.summary
          ? html`<details>
            <summary>The model sees a summary of the earlier messages</summary>
            <p>${view.summary}</p>
          </details>`
          : nothing
      }
      ${renderComposer(chat)}
      <span class="visually-hidden" role="status">${chat.isRunning ? "The assistant is replying." : ""}</span>
    </footer>
  `;
}
