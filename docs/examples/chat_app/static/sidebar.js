// The sidebar: the user's threads, search results and token usage.

import { Loader, requestJson } from "./api.js";
import { renderIcon, renderLoaderFailure } from "./controls.js";
import { renderMarkdown } from "./markdown.js";
import { repeat } from "./vendor/lit-html/directives/repeat.js";
import { html, nothing } from "./vendor/lit-html/lit-html.js";

const THREAD_PAGE_SIZE = 50;
const HIT_PAGE_SIZE = 20;
const SEARCH_DELAY_MILLISECONDS = 150;

function stripMarkdown(text) {
  return renderMarkdown(text ?? "").textContent;
}

/** A provider reports no usage for a reply that was stopped, so the store estimates it. */
function formatUsage(usage) {
  const inputCount = (usage.input_tokens + usage.estimated_input_tokens).toLocaleString();
  const outputCount = (usage.output_tokens + usage.estimated_output_tokens).toLocaleString();
  return `${usage.estimated_input_tokens ? "About " : ""}${inputCount} tokens in, ${outputCount} out`;
}

function renderEntry({ threadId, messageId, title, preview, isCurrent }) {
  const parameters = new URLSearchParams({ thread: threadId, ...(messageId && { message: messageId }) });
  return html`<li>
    <a href="#${parameters}" aria-current=${isCurrent ? "page" : nothing}>
      <strong>${title ?? "Untitled chat"}</strong><span>${preview}</span>
    </a>
  </li>`;
}

export class Sidebar {
  threadLoader = new Loader(() => this.#loadThreads());
  searchLoader = new Loader(() => this.#loadHits());

  #threads = [];
  #minThreadCount = THREAD_PAGE_SIZE;
  #hasMoreThreads = false;
  #usage = null;
  #query = "";
  #searchTimer;
  #maxHitCount = HIT_PAGE_SIZE;
  /** The search results, or null while the query is empty. */
  #hits = null;

  refresh() {
    this.threadLoader.refresh();
    this.searchLoader.refresh();
  }

  async #loadThreads() {
    const threads = new Map();
    const query = { limit: THREAD_PAGE_SIZE, include_preview: true };
    do {
      const page = await requestJson("GET", "v1/threads", { query });
      for (const { id, title, preview } of page.threads) {
        threads.set(id, { threadId: id, title, preview: stripMarkdown(preview) });
      }
      query.cursor = page.next;
    } while (query.cursor && threads.size < this.#minThreadCount);
    this.#threads = [...threads.values()];
    this.#hasMoreThreads = Boolean(query.cursor);
    [this.#usage] = (await requestJson("GET", "v1/usage")).usage;
  }

  async #loadHits() {
    if (!this.#query) {
      this.#hits = null;
      return;
    }
    const query = { q: this.#query, limit: this.#maxHitCount };
    const { hits } = await requestJson("GET", "v1/search", { query });
    const titles = new Map(this.#threads.map(({ threadId, title }) => [threadId, title]));
    for (const { thread } of hits) {
      if (titles.has(thread)) continue;
      titles.set(thread, (await requestJson("GET", `v1/threads/${encodeURIComponent(thread)}`)).title);
    }
    this.#hits = hits.map(({ thread, message, snippet }) => ({
      threadId: thread,
      messageId: message.id,
      title: titles.get(thread),
      preview: stripMarkdown(snippet),
    }));
  }

  #setQuery(query) {
    this.#query = query.trim();
    this.#maxHitCount = HIT_PAGE_SIZE;
    clearTimeout(this.#searchTimer);
    this.#searchTimer = setTimeout(() => this.searchLoader.refresh(), SEARCH_DELAY_MILLISECONDS);
  }

  #loadMore() {
    if (this.#hits) this.#maxHitCount += HIT_PAGE_SIZE;
    else this.#minThreadCount += THREAD_PAGE_SIZE;
    this.refresh();
  }

  render({ user, openThreadId, onNavigate, onSignOut }) {
    const entries =
      this.#hits ?? this.#threads.map((entry) => ({ ...entry, isCurrent: entry.threadId === openThreadId }));
    const hasMore = this.#hits ? this.#hits.length === this.#maxHitCount : this.#hasMoreThreads;
    return html`<nav aria-label="Chats" @click=${(event) => event.target.closest("a") && onNavigate()}>
      <a class="new-chat" href="#">${renderIcon("add")} New chat</a>
      <input
        type="search"
        aria-label="Search"
        placeholder="Search"
        @input=${(event) => this.#setQuery(event.target.value)}
      />
      ${renderLoaderFailure(this.threadLoader, "The chats were not loaded.")}
      ${renderLoaderFailure(this.searchLoader, "The search failed.")}
      <ul aria-label=${this.#hits ? "Search results" : "Recent chats"}>
        ${repeat(entries, ({ threadId, messageId }, index) => (messageId ? index : threadId), renderEntry)}
        ${this.#hits?.length === 0 ? html`<li class="note">No matches.</li>` : nothing}
        ${hasMore ? html`<li><button @click=${() => this.#loadMore()}>Show more</button></li>` : nothing}
      </ul>
      <div class="account">
        <strong>${user}</strong>
        <button @click=${onSignOut}>Sign out</button>
        <span class="usage note">${this.#usage && formatUsage(this.#usage)}</span>
      </div>
    </nav>`;
  }
}
