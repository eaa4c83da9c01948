// Templates that the sidebar and the conversation share.

import { html, nothing, svg } from "./vendor/lit-html/lit-html.js";

const ICON_PATHS = {
  add: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  edit: "M4 20l1-5L16 4l4 4L9 19z",
  image: "M4 5h16v14H4zM4 16l5-5 4 4 2-2 5 5M15.5 9h.01",
  menu: "M4 7h16M4 12h16M4 17h16",
  next: "M9 6l6 6-6 6",
  previous: "M15 6l-6 6 6 6",
  regenerate: "M19 8a8 8 0 1 0 1 5M20 3v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
};

export function renderIcon(name) {
  return html`<svg viewBox="0 0 24 24" aria-hidden="true">${svg`<path d=${ICON_PATHS[name]} />`}</svg>`;
}

/** A button with `isDisabled` keeps the keyboard focus, which the `disabled` attribute would remove. */
export function renderIconButton(iconName, label, onClick, isDisabled = false) {
  return html`<button
    type="button"
    class="icon ${iconName}"
    aria-label=${label}
    title=${label}
    aria-disabled=${isDisabled}
    @click=${(event) => isDisabled || onClick(event)}
  >
    ${renderIcon(iconName)}
  </button>`;
}

export function renderFailure(message, retry) {
  return html`<div class="failure" role="alert">
    <span>${message}</span>${retry ? html`<button type="button" @click=${retry}>Retry</button>` : nothing}
  </div>`;
}

export function renderLoaderFailure(loader, description) {
  return loader.error
    ? renderFailure(`${description} ${loader.error.message}`, () => loader.refresh())
    : nothing;
}
