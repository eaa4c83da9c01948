// One message, rendered from its display parts. No module of the page knows a wire format.

import { useResource } from "./hooks.js";
import { Text } from "./text.js";
import { Failure, Tag, formatCount, formatNumber, html, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

/** The length at which lists ask the server to truncate each part. */
export const PREVIEW_CHARACTERS = 1_000;
const PARTS_PER_STEP = 25;

function Media({ part }) {
  const [hasFailed, setHasFailed] = useState(false);
  // Only inline images are displayed. Loading an address would tell its host who reads the thread.
  if (part.url.startsWith("data:image/") && !hasFailed) {
    return html`<img src=${part.url} alt="Attached image" onError=${() => setHasFailed(true)} />`;
  }
  const source = hasFailed ? "could not be decoded" : part.url.startsWith("data:") ? "inline" : part.url.slice(0, 300);
  return html`<p class="part-label"><b>${part.name}</b> ${source || (part.omitted_count ? "inline" : "not inline")}</p>`;
}

function Part({ part, pattern, onExpand }) {
  const { kind, name, text, is_error: isError, omitted_count: omittedCount } = part;
  if (kind === "media") return html`<div class="part media"><${Media} part=${part} /></div>`;
  const body = html`
    ${text && html`<${Text} text=${omittedCount && !onExpand ? `…${text}` : text} pattern=${pattern} />`}
    ${omittedCount > 0 && onExpand && html`
      <button class="link" onClick=${onExpand}>Show all ${formatCount([...text].length + omittedCount, "character")}</button>`}`;
  if (kind === "text") return html`<div class="part">${body}</div>`;
  if (kind === "reasoning" || kind === "other") {
    return html`
      <details class="part ${kind}" open=${pattern?.test(text) || undefined}>
        <summary>${kind === "reasoning" ? "Reasoning" : name || "Unknown format"}</summary>
        ${text ? body : html`<p class="part-label">The provider sent no readable text.</p>`}
      </details>`;
  }
  return html`
    <div class="part tool ${kind} ${isError ? "error" : ""}">
      <p class="part-label" title=${part.id}>
        ${kind === "call" ? "Call to" : isError ? "Error from" : "Result of"} <b>${name || "a tool"}</b>
      </p>
      ${body}
    </div>`;
}

/** Whether the element of `ref` has been scrolled into view while `isEnabled`. */
function useHasBeenVisible(ref, isEnabled) {
  const [hasBeenVisible, setHasBeenVisible] = useState(false);
  useEffect(() => {
    if (!isEnabled) return;
    const observer = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && setHasBeenVisible(true));
    observer.observe(ref.current);
    return () => observer.disconnect();
  }, [isEnabled]);
  return hasBeenVisible;
}

/**
 * A message card. `loadComplete(signal)` returns the message without truncation. `pattern` is set if the message is the
 * open search hit, which expands it. `label`, `tags` and `actions` go in the header, and `children` at the end.
 */
export function Message({ message, loadComplete, pattern, tone = "", isTarget, label, tags, actions, children }) {
  const article = useRef();
  const [isExpanded, setIsExpanded] = useState(false);
  const [partLimit, setPartLimit] = useState(PARTS_PER_STEP);
  const omittedParts = loadComplete ? message.parts.filter((part) => part.omitted_count) : [];
  const isImageVisible = useHasBeenVisible(article, omittedParts.some((part) => part.kind === "media"));
  const showsAllText = isExpanded || Boolean(pattern);
  const needsComplete = omittedParts.length > 0 && (showsAllText || isImageVisible);
  const complete = useResource(needsComplete && loadComplete, needsComplete && message);
  const completeParts = complete.isCurrent ? complete.data?.parts : null;
  const parts = message.parts.map((part, index) => ((showsAllText || part.kind === "media") && completeParts?.[index]) || part);
  const visibleCount = Math.max(partLimit, pattern ? parts.findIndex((part) => pattern.test(part.text)) + 1 : 0);
  const expandText = () => {
    setIsExpanded(true);
    article.current.focus({ preventScroll: true });
  };
  useLayoutEffect(() => {
    if (pattern) article.current.querySelector("mark")?.scrollIntoView({ block: "nearest" });
  }, [pattern?.source, isTarget, Boolean(completeParts)]);
  return html`
    <article ref=${article} class="message ${tone} ${isTarget ? "highlighted" : ""}" tabindex="-1"
      data-role=${message.role} data-index=${message.index}>
      <header>
        <b>${message.role}</b>${label}${tags}
        <span class="details">${actions}<small>${message.tokens != null && formatCount(message.tokens, "token")}</small></span>
      </header>
      ${parts.slice(0, visibleCount).map((part) => html`
        <${Part} part=${part} pattern=${pattern} onExpand=${loadComplete && expandText} />`)}
      ${parts.length > visibleCount && html`
        <button class="link" onClick=${() => setPartLimit(visibleCount + PARTS_PER_STEP * 4)}>
          Show more of ${formatCount(parts.length, "part")}
        </button>`}
      ${!parts.length && message.tokens != null && html`<p class="part-label">This message is empty.</p>`}
      <${Failure} error=${complete.error} action="Could not load the whole message." onRetry=${complete.reload} />
      ${children}
    </article>`;
}

export const formatMessageNumber = (index) => `#${formatNumber(index + 1)}`;

/** How the view represents a transcript message. `tone` is a CSS class. */
export const VISIBILITIES = {
  verbatim: { label: "in view", tone: "accent" },
  shortened: { label: "cleared or cut", tone: "amber" },
  summarized: { label: "summarized", tone: "violet" },
  evicted: { label: "evicted", tone: "muted" },
  repaired: {
    label: "left out by repair",
    tone: "red",
    title: "Compaction did not drop this message. A provider would reject or ignore it at this position.",
  },
};

/** Return the view's spans, with each `left out` span divided into `evicted` and `repaired` at the view's cut. */
export const classifySpans = ({ spans, cut_index: cutIndex }) =>
  spans
    .flatMap(({ start, stop, visibility }) =>
      visibility === "left out"
        ? [
            { start, stop: Math.min(stop, cutIndex), visibility: "evicted" },
            { start: Math.max(start, cutIndex), stop, visibility: "repaired" },
          ]
        : { start, stop, visibility },
    )
    .filter(({ start, stop }) => start < stop);

export function getVisibility(spans, message) {
  const name = spans.find((span) => message.index < span.stop)?.visibility;
  if (name === "repaired" && message.parts.every(({ kind, text }) => kind === "text" && !text.trim())) {
    return { ...VISIBILITIES.repaired, label: "left out: empty" };
  }
  return name === "verbatim" ? undefined : VISIBILITIES[name];
}

export const VisibilityTag = ({ visibility }) =>
  visibility && html`<${Tag} tone=${visibility.tone} title=${visibility.title}>${visibility.label}<//>`;
