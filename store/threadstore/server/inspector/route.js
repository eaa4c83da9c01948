// The URL fragment, which holds all navigation state, so that reload, Back and a copied link restore the page.
//
//   thread   the open thread            q      the search query
//   branch   a message on the branch    scope  "thread" to search only the open thread
//   message  the id to scroll to        panel  "view", "compactions", "runs", or "threads" on a narrow screen
//   at       or its number, from 1      view   "current" for the chat box's settings, instead of the last compactor's

import { createObservable } from "./hooks.js";

/** As in page.css. Only one pane is visible, so a jump also selects the transcript. */
const narrowScreen = matchMedia("(max-width: 900px)");

const parseFragment = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const formatFragment = (params) => `#${new URLSearchParams(Object.entries(params).filter(([, value]) => value))}`;

/** Move a token from the URL to the tab's storage, so that a copied link lacks it. Return whether there was one. */
export function consumeToken() {
  // A plus sign in the token is literal, but URLSearchParams would decode it as a space.
  const fragment = location.hash.slice(1).replace(/(?<=\btoken=[^&]*)\+/g, "%2B");
  const { token, ...params } = Object.fromEntries(new URLSearchParams(fragment));
  if (token === undefined) return false;
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", formatFragment(params));
  return true;
}

consumeToken();

/** The fragment's parameters, and `jumpCount`, which increases whenever the transcript must scroll to its position. */
const route = createObservable({ ...parseFragment(), jumpCount: 0 });
export const useRoute = route.useValue;

const publishRoute = (isJump) =>
  route.setValue({ ...parseFragment(), jumpCount: route.getValue().jumpCount + Number(isJump) });

export const buildUrl = (changes) => formatFragment({ ...parseFragment(), ...changes });

/** Apply `changes` to the fragment. A change that names `message` or `at`, even as null, scrolls the transcript. */
export function navigate(changes, { replace = false } = {}) {
  const isJump = "message" in changes || "at" in changes;
  const url = buildUrl(isJump && narrowScreen.matches ? { ...changes, panel: null } : changes);
  history[replace || url === location.hash ? "replaceState" : "pushState"](null, "", url);
  publishRoute(isJump);
}

/** Record the position that the user scrolled to in `threadId`, without a history entry or another scroll. */
export function recordPosition(threadId, index) {
  if (parseFragment().thread !== threadId) return;
  history.replaceState(null, "", buildUrl({ message: null, at: index === null ? null : index + 1 }));
}

export const buildIndexChanges = (index) => ({ message: null, at: index + 1 });
export const buildThreadChanges = (thread) => ({ thread, branch: null, message: null, at: null });

/** The attributes of a link that applies `changes`. Unlike a plain link, it also acts if the URL stays the same. */
export const buildLinkProps = (changes) => ({
  href: buildUrl(changes),
  onClick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigate(changes);
  },
});

addEventListener("popstate", () => (consumeToken() ? location.reload() : publishRoute(true)));
