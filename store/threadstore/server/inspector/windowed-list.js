// A scrolling list of any length, of which one window is loaded and rendered.
//
// The whole window is one response, so its rows are always of one revision. It slides when the user nears an edge.

import { useResource } from "./hooks.js";
import { Failure, html, useLayoutEffect, useMemo, useRef, useState } from "./ui.js";

const WINDOW_SIZE = 60;
const EDGE_PIXELS = 500;
const END_TOLERANCE_PIXELS = 4;

/**
 * Return the resource of the window that contains `target`: `{ index }`, `{ id }`, or `{}` for the end.
 *
 * `loadWindow(query, signal)` returns `{ start, count, messages }`. A new `target` object is a jump.
 */
export function useWindow(loadWindow, target, key, version) {
  const [slide, setSlide] = useState(null);
  const jumpQuery =
    target.id != null ? { around: target.id } : { start: target.index == null ? null : Math.max(target.index - WINDOW_SIZE / 2, 0) };
  const query = slide?.target === target ? { start: slide.start } : jumpQuery;
  const resource = useResource(
    loadWindow && (async (signal) => ({ ...(await loadWindow({ ...query, limit: WINDOW_SIZE }, signal)), target })),
    [key, query, target.jumpCount],
    version,
  );
  return { ...resource, target, query, slideTo: (start) => setSlide({ target, start }) };
}

const findRow = (scroller, attribute, value) => scroller.querySelector(`[data-${attribute}="${CSS.escape(value)}"]`);
const isScrolledToEnd = (element) => element.scrollHeight - element.scrollTop - element.clientHeight <= END_TOLERANCE_PIXELS;

/**
 * Render the window of `list`, a result of `useWindow`. `renderRow(message, isTarget, position)` renders one row, again
 * whenever the window or one of `rowDependencies` changes.
 * `onScrolled(index)` receives the first visible index after the user scrolls, or null at the end.
 */
export function WindowedList({ list, id, label, noun, renderRow, rowDependencies = [], getKey, onScrolled, canFollow, children }) {
  const scrollerRef = useRef();
  // `anchor` is the row that stays in place when content changes. While `isFollowing`, the end stays in view instead.
  const state = useRef({ anchor: null, isFollowing: false, target: null, scrollTop: 0 }).current;
  const { data } = list;
  const isAtLastWindow = data && data.start + data.messages.length >= data.count;
  const targetOffset = !data ? -1 : data.target.id != null
    ? data.messages.findIndex((message) => message.id === data.target.id)
    : data.target.index == null ? -1 : Math.min(data.target.index, data.count - 1) - data.start;

  function captureAnchor() {
    const scroller = scrollerRef.current;
    const row = [...scroller.querySelectorAll("[data-key]")].find((element) => element.offsetTop + element.offsetHeight > scroller.scrollTop + 12);
    state.anchor = row && { key: row.dataset.key, index: Number(row.dataset.position), offset: row.offsetTop - scroller.scrollTop };
    state.scrollTop = scroller.scrollTop;
  }

  /** Account for a scroll by the user, whose event may not have been dispatched yet. */
  function readUserScroll() {
    const scroller = scrollerRef.current;
    if (!scroller?.clientHeight || scroller.scrollTop === state.scrollTop) return;
    state.isFollowing = canFollow && state.isAtLastWindow && isScrolledToEnd(scroller);
    state.hasUserScrolled = true;
    captureAnchor();
  }

  function restoreScroll() {
    const scroller = scrollerRef.current;
    if (!scroller.clientHeight) return;
    const row = state.anchor && findRow(scroller, "key", state.anchor.key);
    if (state.isFollowing) scroller.scrollTop = scroller.scrollHeight;
    else if (row) scroller.scrollTop = row.offsetTop - state.anchor.offset;
    captureAnchor();
  }

  function slideWindow() {
    const scroller = scrollerRef.current;
    if (list.error) return list.reload();
    if (!list.isCurrent || !state.anchor) return;
    const isNearStart = scroller.scrollTop < EDGE_PIXELS && data.start > 0;
    const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < EDGE_PIXELS && !isAtLastWindow;
    // A window without a start moves with each new message, so it is used only while following.
    if (state.isFollowing) list.query.start === null || list.slideTo(null);
    else if (isNearStart || isNearEnd) list.slideTo(Math.max(state.anchor.index - WINDOW_SIZE / 2, 0));
    else if (list.query.start == null) list.slideTo(data.start);
  }

  function handleScroll() {
    readUserScroll();
    if (!state.hasUserScrolled) return;
    state.hasUserScrolled = false;
    slideWindow();
    clearTimeout(state.reportTimer);
    // Browsers limit the rate of history updates.
    state.reportTimer = setTimeout(() => onScrolled?.(state.isFollowing ? null : state.anchor?.index ?? null), 150);
  }

  /** J and K focus the next and the previous message, starting from the first visible one. */
  function moveFocus(event) {
    const step = { j: 1, k: -1 }[event.key];
    if (!step || event.ctrlKey || event.metaKey || event.altKey) return;
    const articles = [...scrollerRef.current.querySelectorAll("article")];
    const position = articles.indexOf(event.target.closest("article"));
    const firstVisible = state.anchor && findRow(scrollerRef.current, "key", state.anchor.key)?.querySelector("article");
    (position < 0 ? firstVisible : articles[position + step])?.focus();
  }

  readUserScroll();
  useLayoutEffect(() => clearTimeout(state.reportTimer), [list.target]);
  useLayoutEffect(() => {
    state.isAtLastWindow = isAtLastWindow;
    if (data && state.target !== data.target) {
      state.target = data.target;
      const row = scrollerRef.current.querySelectorAll("[data-key]")[targetOffset];
      state.isFollowing = canFollow && !row;
      state.anchor = row && { key: row.dataset.key, offset: 8 };
      restoreScroll();
      if (data.target.jumpCount && canFollow && row) {
        row.querySelector("article").focus({ preventScroll: true });
        row.querySelector("mark")?.scrollIntoView({ block: "nearest" });
        captureAnchor();
      }
    } else {
      restoreScroll();
      if (data && state.isFollowing && !isAtLastWindow && list.isCurrent) list.slideTo(null);
    }
  });
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => {
      readUserScroll();
      restoreScroll();
    });
    for (const element of [scrollerRef.current, scrollerRef.current.firstElementChild]) observer.observe(element);
    return () => {
      observer.disconnect();
      clearTimeout(state.reportTimer);
    };
  }, []);

  function renderKeyedRow(message, offset) {
    const position = data.start + offset;
    const key = getKey(message, position);
    return html`
      <div key=${key} data-key=${key} data-position=${position}>${renderRow(message, offset === targetOffset, position)}</div>`;
  }
  const rows = useMemo(() => data?.messages.map(renderKeyedRow), [data, ...rowDependencies]);
  return html`
    <${Failure} error=${list.error} action="Could not load the ${noun}." onRetry=${list.reload} />
    <div ref=${scrollerRef} id=${id} class="scroll messages" tabindex="0" role="group" aria-label=${label}
      aria-busy=${!list.isCurrent && !list.error} onScroll=${handleScroll} onKeyDown=${moveFocus}>
      <div>
        ${!data && !list.error && html`<p class="empty">Loading…</p>`}
        ${rows}
        ${isAtLastWindow && children}
      </div>
    </div>`;
}
