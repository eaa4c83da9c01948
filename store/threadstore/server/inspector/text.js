// Plain text of any length, with the search query's terms highlighted.

import { html, useMemo } from "./ui.js";

const CHUNK_LENGTH = 8_000;
const MAX_HIGHLIGHTED_CHUNKS = 3;
const MAX_MARKS_PER_CHUNK = 100;

/** Return a pattern that captures any term of `query`, or null if it has none. */
export function buildTermPattern(query = "") {
  const terms = query.match(/[\p{L}\p{N}]{2,}|\p{Script=Han}/gu);
  return terms && new RegExp(`(${terms.join("|")})`, "iu");
}

export function highlightTerms(text, pattern) {
  if (!pattern) return text;
  const pieces = text.split(pattern, MAX_MARKS_PER_CHUNK * 2);
  const nodes = pieces.map((piece, index) => (index % 2 ? html`<mark>${piece}</mark>` : piece));
  return [...nodes, text.slice(pieces.join("").length)];
}

/** Split `text` after a newline or a space where there is one, and never inside a surrogate pair. */
function splitIntoChunks(text) {
  const chunks = [];
  for (let start = 0; start < text.length; start += chunks.at(-1).length) {
    const chunk = text.slice(start, start + CHUNK_LENGTH);
    const isLast = start + CHUNK_LENGTH >= text.length;
    const boundary = ["\n", " "].map((separator) => chunk.lastIndexOf(separator) + 1).find((end) => end > CHUNK_LENGTH / 2);
    chunks.push(isLast ? chunk : chunk.slice(0, boundary ?? (/[\ud800-\udbff]$/.test(chunk) ? -1 : undefined)));
  }
  return chunks;
}

/** A long text is split into chunks, of which the browser lays out only the visible ones. */
export function Text({ text, pattern, className = "" }) {
  return useMemo(() => {
    if (text.length <= CHUNK_LENGTH) return html`<div class="text ${className}">${highlightTerms(text, pattern)}</div>`;
    let highlightedCount = 0;
    const renderChunk = (chunk) =>
      pattern?.test(chunk) && highlightedCount++ < MAX_HIGHLIGHTED_CHUNKS
        ? html`<div>${highlightTerms(chunk, pattern)}</div>`
        : html`<div class="deferred">${chunk}</div>`;
    return html`<div class="text long ${className}" tabindex="0">${splitIntoChunks(text).map(renderChunk)}</div>`;
  }, [text, pattern?.source, className]);
}
