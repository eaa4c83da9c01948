// The page: the session, the route in the URL's fragment, and the stream of changes from other devices.

import { Loader, events, notifyChange, requestJson, subscribe } from "./api.js";
import { Chat } from "./chat.js";
import { renderFailure, renderIconButton, renderLoaderFailure } from "./controls.js";
import { focusComposer, renderConversation } from "./conversation.js";
import { preserveScrolling, resetScrolling } from "./scrolling.js";
import { Sidebar } from "./sidebar.js";
import { html, nothing, render } from "./vendor/lit-html/lit-html.js";

const sidebar = new Sidebar();
const sessionLoader = new Loader(loadSession);
const chatsById = new Map();
let session, sessionFailure, openChat, newChat, closeChangeStream, frameRequest;
let isDrawerOpen = false;
let isDisconnected = false;

async function loadSession() {
  const previousUser = session?.user;
  session = await requestJson("GET", "session");
  if (previousUser && session.user !== previousUser) {
    session.user = null;
    location.reload(); // This discards the previous user's state.
  } else if (!previousUser && session.user) {
    openRoute();
    watchChanges();
  }
}

async function changeSession(method, body) {
  sessionFailure = null;
  try {
    await requestJson(method, "session", { body });
    if (method === "DELETE") history.replaceState(null, "", location.pathname);
  } catch (error) {
    sessionFailure = {
      message: error.message,
      retry: error.status ? null : () => changeSession(method, body),
    };
  }
  await sessionLoader.refresh();
}

/** A hidden tab closes its streams, because a browser allows only six HTTP/1.1 connections per host. */
function watchChanges() {
  closeChangeStream?.();
  if (!session?.user) return;
  openChat.setOpen(!document.hidden);
  if (document.hidden) return;
  closeChangeStream = subscribe("v1/changes", {
    ready() {
      isDisconnected = false;
      sessionLoader.refresh();
      sidebar.refresh();
      openChat.loader.refresh();
    },
    message(event) {
      sidebar.refresh();
      if (JSON.parse(event.data).thread === openChat.id) openChat.loader.refresh();
    },
    error() {
      isDisconnected = true;
      notifyChange();
      sessionLoader.refresh(); // An event stream does not expose its status, which may be 401.
    },
  });
}

function openRoute() {
  if (!session?.user) return;
  const route = new URLSearchParams(location.hash.slice(1));
  const threadId = route.get("thread");
  if (!newChat?.isNew) {
    newChat = new Chat(session.user);
    chatsById.set(newChat.id, newChat);
  }
  if (threadId && !chatsById.has(threadId)) chatsById.set(threadId, new Chat(session.user, threadId));
  openChat?.setOpen(false);
  openChat = threadId ? chatsById.get(threadId) : newChat;
  // The thread of a new chat exists if only the response to its first message was lost.
  if (threadId) openChat.isNew = false;
  openChat.targetId = route.get("message");
  openChat.setOpen(true);
  resetScrolling(Boolean(openChat.targetId));
  renderPage();
  if (!matchMedia("(pointer: coarse)").matches) focusComposer();
}

function setDrawerOpen(isOpen) {
  isDrawerOpen = isOpen;
  renderPage();
  document.querySelector(isOpen ? ".new-chat" : "button.menu").focus();
}

function deleteOpenChat() {
  const chat = openChat;
  if (!confirm("Delete this chat permanently?")) return;
  chat.deleteThread(() => {
    chatsById.delete(chat.id);
    if (chat === openChat) location.hash = "";
  });
}

function renderModelNotice() {
  return session.model === "scripted"
    ? html`<p class="notice">Scripted model: replies are fixed text. Set OPENAI_BASE_URL to use your own.</p>`
    : nothing;
}

function renderSignIn() {
  const submitCredentials = (event) => {
    event.preventDefault();
    changeSession("POST", Object.fromEntries(new FormData(event.target)));
  };
  return html`<form class="sign-in" @submit=${submitCredentials}>
    <h1><img src="icon.svg" alt="" /> Chat</h1>
    <p class="note">A new name creates an account. Use the same name and password on your other devices.</p>
    <label>
      Name
      <input name="name" required maxlength="40" autocomplete="username" autocapitalize="off" autofocus
        pattern="[\\p{L}\\p{M}\\p{Nd}_]+" title="Letters, digits and underscores" />
    </label>
    <label>
      Password <input name="password" type="password" required minlength="8" autocomplete="current-password" />
    </label>
    ${sessionFailure ? renderFailure(sessionFailure.message) : nothing}
    ${renderLoaderFailure(sessionLoader, "The session was not loaded.")}
    <button class="primary">Sign in</button>
    ${renderModelNotice()}
  </form>`;
}

function renderApplication() {
  const title = openChat.title ?? (openChat.isNew ? "New chat" : "Untitled chat");
  document.title = title;
  return html`<div class="application ${isDrawerOpen ? "drawer-open" : ""}">
    ${sidebar.render({
      user: session.user,
      openThreadId: openChat.id,
      onSignOut: () => changeSession("DELETE"),
      onNavigate() {
        isDrawerOpen = false;
        setTimeout(openRoute); // A link to the current URL fires no `hashchange`.
      },
    })}
    <div class="backdrop" @click=${() => setDrawerOpen(false)}></div>
    <main ?inert=${isDrawerOpen}>
      <header>
        ${renderIconButton("menu", "Show chats", () => setDrawerOpen(true))}
        <h1>${title}</h1>
        <span class="note">${session.model}</span>
        ${openChat.messages.length ? renderIconButton("delete", "Delete chat", deleteOpenChat) : nothing}
      </header>
      ${renderModelNotice()}
      ${isDisconnected ? renderFailure("Live updates are disconnected.", watchChanges) : nothing}
      ${sessionFailure ? renderFailure(`Sign-out failed. ${sessionFailure.message}`, sessionFailure.retry) : nothing}
      ${renderConversation(openChat)}
    </main>
  </div>`;
}

function renderPage() {
  frameRequest = null;
  if (!session) return render(renderLoaderFailure(sessionLoader, "The page was not loaded."), document.body);
  if (!session.user) return render(renderSignIn(), document.body);
  preserveScrolling(() => render(renderApplication(), document.body));
}

events.addEventListener("change", () => {
  // The first message of a new chat gives it a URL, unless the user is navigating to another one.
  if (openChat === newChat && newChat?.isNew === false) {
    if (!location.hash) history.replaceState(null, "", `#${new URLSearchParams({ thread: newChat.id })}`);
    newChat = null;
  }
  frameRequest ??= requestAnimationFrame(renderPage);
});
events.addEventListener("unauthorized", () => sessionLoader.refresh());
addEventListener("hashchange", openRoute);
addEventListener("keydown", (event) => event.key === "Escape" && isDrawerOpen && setDrawerOpen(false));
addEventListener("focus", () => sessionLoader.refresh()); // Another tab may have changed the user.
document.addEventListener("visibilitychange", watchChanges);
document.addEventListener("load", notifyChange, { capture: true }); // A loaded image changes the height.
matchMedia("(width < 760px)").addEventListener("change", () => isDrawerOpen && setDrawerOpen(false));
sessionLoader.refresh();
