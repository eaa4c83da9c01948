// The sidebar: the owner's threads, or the search results while there is a query.

import { buildThreadPath, fetchJson } from "./api.js";
import { useResource } from "./hooks.js";
import { buildLinkProps, buildThreadChanges, navigate } from "./route.js";
import { buildTermPattern, highlightTerms } from "./text.js";
import { Failure, formatCount, generateId, html, useLayoutEffect, useRef, useState } from "./ui.js";

const PAGE_SIZE = 30;
const MAX_REQUEST_LIMIT = 1000;
const SEARCH_DELAY_MS = 200;
const LIST_REFRESH_MS = 500;
const SEARCH_REFRESH_MS = 5_000;

/** Load the first `count` threads. A refresh reloads all of them, because activity changes their order. */
async function loadThreads(count, signal) {
  const threads = [];
  let cursor = null;
  do {
    const limit = Math.min(count - threads.length, MAX_REQUEST_LIMIT);
    const page = await fetchJson("threads", { query: { cursor, limit, include_preview: true }, signal });
    threads.push(...page.threads);
    cursor = page.next;
  } while (cursor && threads.length < count);
  return { threads: [...new Map(threads.map((info) => [info.id, info])).values()], hits: [], hasMore: Boolean(cursor) };
}

/** Find threads by the whole id, by a part of the title, or by a part of the id. */
async function findThreads(query, signal) {
  const ignoreInvalidId = (error) => ([400, 404].includes(error.status) ? null : Promise.reject(error));
  const [exactMatch, byTitle, byId] = await Promise.all([
    fetchJson(buildThreadPath(query), { signal }).catch(ignoreInvalidId),
    fetchJson("threads", { query: { title: query, limit: PAGE_SIZE }, signal }),
    fetchJson("threads", { query: { id_contains: query, limit: PAGE_SIZE }, signal }),
  ]);
  const matches = [exactMatch, ...byTitle.threads, ...byId.threads].filter(Boolean);
  return [...new Map(matches.map((info) => [info.id, info])).values()];
}

async function loadSearchResults(query, threadId, count, signal) {
  const path = threadId ? `${buildThreadPath(threadId)}/search` : "search";
  const limit = Math.min(count + 1, MAX_REQUEST_LIMIT);
  const [threads, { hits }] = await Promise.all([
    threadId ? [] : findThreads(query, signal),
    fetchJson(path, { query: { q: query, limit, include_branches: true }, signal }),
  ]);
  const isListedThread = (hit) => hit.is_title && threads.some(({ id }) => id === hit.thread);
  return { threads, hits: hits.slice(0, count).filter((hit) => !isListedThread(hit)), hasMore: hits.length > count };
}

function SearchForm({ route }) {
  const input = useRef();
  const timer = useRef();
  const lastSubmitted = useRef(null);
  function submitQuery() {
    clearTimeout(timer.current);
    lastSubmitted.current = input.current.value.trim();
    // Refining a query adds no history entry.
    navigate({ q: lastSubmitted.current }, { replace: Boolean(route.q) });
  }
  useLayoutEffect(() => {
    if ((route.q ?? "") !== lastSubmitted.current) input.current.value = lastSubmitted.current = route.q ?? "";
  }, [route.q]);
  function scheduleQuery() {
    clearTimeout(timer.current);
    timer.current = setTimeout(submitQuery, SEARCH_DELAY_MS);
  }
  return html`
    <form role="search" onSubmit=${(event) => (event.preventDefault(), submitQuery())}>
      <input ref=${input} id="query" type="search" aria-label="Search" placeholder="Search  ( / )" onInput=${scheduleQuery} />
      ${route.q && html`
        <label class="checkbox-label">
          <input type="checkbox" checked=${route.scope === "thread"}
            onChange=${(event) => navigate({ scope: event.target.checked ? "thread" : null }, { replace: true })} />
          Only this thread
        </label>`}
    </form>`;
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = isDark ? "light" : "dark"));
}

/** The list is one tab stop. The arrow keys move within it. */
function moveFocus(event) {
  const direction = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  if (!direction) return;
  event.preventDefault();
  event.target.closest("li")?.[direction]?.firstElementChild.focus();
}

export const generateThreadId = () => `chat-${generateId()}`;

export function Sidebar({ route, version }) {
  const { q: query } = route;
  const scopeId = query && route.scope === "thread" ? route.thread : null;
  const listKey = JSON.stringify([query, scopeId]);
  const [paging, setPaging] = useState({});
  const count = paging.listKey === listKey ? paging.count : PAGE_SIZE;
  const results = useResource(
    async (signal) => ({
      ...(await (query ? loadSearchResults(query, scopeId, count, signal) : loadThreads(count, signal))),
      listKey,
    }),
    [listKey, count],
    version,
    query ? SEARCH_REFRESH_MS : LIST_REFRESH_MS,
  );
  const { threads = [], hits = [], hasMore } = results.data?.listKey === listKey ? results.data : {};
  const list = useRef();
  const focusIndex = useRef(null);
  function loadMore() {
    focusIndex.current = threads.length + hits.length;
    setPaging({ listKey, count: count + PAGE_SIZE });
  }
  useLayoutEffect(() => {
    if (!results.isCurrent) return;
    const { children: items, lastElementChild: lastItem } = list.current;
    if (focusIndex.current !== null) (items[focusIndex.current] ?? lastItem)?.firstElementChild.focus();
    focusIndex.current = null;
    if (!route.thread) navigate({ thread: threads[0]?.id ?? generateThreadId() }, { replace: true });
  }, [results.data, route.thread]);

  const pattern = buildTermPattern(query);
  const tabStop = Math.max(threads.findIndex(({ id }) => id === route.thread), 0);
  const renderThread = ({ id, title, message_count: messageCount, tokens, preview }, index) => html`
    <li key=${id}>
      <a ...${buildLinkProps(buildThreadChanges(id))} title=${title ? `${title}\n${id}` : id}
        tabindex=${index === tabStop ? 0 : -1} aria-current=${id === route.thread ? "page" : undefined}>
        <b dir="auto">${highlightTerms(title ?? id, pattern)}</b>
        ${!title && preview && html`<small dir="auto">${preview}</small>`}
        <small>${formatCount(messageCount, "message")} · ${formatCount(tokens, "token")}</small>
      </a>
    </li>`;
  const renderHit = ({ thread, role, snippet, message, is_active: isActive }, index) => html`
    <li key=${JSON.stringify([thread, message.id])} class="hit">
      <a title=${thread} tabindex=${threads.length + index === tabStop ? 0 : -1}
        ...${buildLinkProps({ ...buildThreadChanges(thread), message: message.id, branch: isActive ? null : message.id })}>
        <small>${thread} · ${role}${!isActive && " · inactive branch"}</small>
        ${highlightTerms(snippet, pattern)}
      </a>
    </li>`;
  function openNewThread() {
    navigate(buildThreadChanges(generateThreadId()));
    setTimeout(() => document.getElementById("text")?.focus());
  }
  const resultCount = threads.length + hits.length;
  const heading = !query ? "Threads" : results.isCurrent ? (hasMore ? `${resultCount}+ results` : formatCount(resultCount, "result")) : "Searching…";
  return html`
    <nav aria-label="Threads">
      <div class="brand">
        <img src=${import.meta.resolve("./icon.svg")} alt="" width="22" height="22" /><b>threadstore</b>
        <button class="icon" aria-label="Switch between light and dark" onClick=${toggleTheme}>◐</button>
      </div>
      <${SearchForm} route=${route} />
      <div class="pane-header">
        <h2 id="list-title" aria-live="polite">${results.error && query ? "Search" : heading}</h2>
        <button onClick=${openNewThread}>New thread</button>
      </div>
      <${Failure} error=${results.error} action=${query ? "Could not search." : "Could not load the threads."} onRetry=${results.reload} />
      <div class="scroll">
        <ul ref=${list} id="list" aria-labelledby="list-title" onKeyDown=${moveFocus}>
          ${threads.map(renderThread)}${hits.map(renderHit)}
        </ul>
        ${results.isCurrent && !resultCount && html`<p class="empty">${query ? "Nothing matches." : "No threads yet."}</p>`}
        ${hasMore && html`<button class="load-more" onClick=${loadMore}>${query ? "More results" : "More threads"}</button>`}
      </div>
    </nav>`;
}
