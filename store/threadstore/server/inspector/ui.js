// The rendering library, text formatting, and the components that every pane shares.

import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export { render } from "./vendor/preact.js";
export { useEffect, useLayoutEffect, useMemo, useRef, useState } from "./vendor/preact-hooks.js";

/** A tagged template for elements. An interpolated string always becomes text or an attribute value. */
export const html = htm.bind(h);

// The first use of Intl loads locale data, which would delay the first paint of the messages.
export const formatNumber = (value) => String(Math.round(value)).replace(/\B(?=(\d{3})+$)/g, ",");
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
let timeFormat;
export const formatTime = (value) =>
  (timeFormat ??= new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" })).format(new Date(value));
export const generateId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const Tag = ({ tone = "muted", title, children }) =>
  html`<span class="tag ${tone}" title=${title}>${children}</span>`;

/** What failed, its cause, and a retry button. Renders nothing without an `error`. */
export function Failure({ error, action, onRetry, onDismiss }) {
  if (!error) return null;
  return html`
    <div class="failure" role="alert">
      <p><b>${action}</b> ${error.message}</p>
      ${onRetry && html`<button type="button" onClick=${() => onRetry()}>Retry</button>`}
      ${onDismiss && html`<button type="button" class="link" onClick=${onDismiss}>Dismiss</button>`}
    </div>`;
}
