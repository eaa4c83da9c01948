// Markdown from a model is untrusted: it must not run scripts, imitate the page or cause requests.

import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import { Marked } from "./vendor/marked/marked.esm.js";

const SANITIZER_OPTIONS = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(
      " ",
    ),
  ALLOWED_ATTR: ["align", "href", "start", "title"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const marked = new Marked({
  renderer: {
    html: ({ text }) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;"),
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    // An image becomes a link, because fetching its URL could send the conversation to another host.
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", text: `Image: ${token.text || token.href}` }] });
    },
  },
});

/** Returns a new element that contains `text` as sanitized HTML. */
export function renderMarkdown(text) {
  const element = document.createElement("div");
  element.className = "markdown";
  element.append(DOMPurify.sanitize(marked.parse(text), SANITIZER_OPTIONS));
  for (const link of element.querySelectorAll("a")) {
    if (/^(https?|mailto):/i.test(link.getAttribute("href"))) {
      Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    } else {
      link.replaceWith(...link.childNodes);
    }
  }
  return element;
}
