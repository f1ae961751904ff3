// Draws the tree that the server made of a message's Markdown. Only these tags can come of it.

import { textBox } from "./boxes.js";
import { div, el, span } from "./dom.js";

const PLAIN_TAGS = ["p", "ul", "li", "blockquote", "thead", "tbody", "tr", "em", "strong", "s", "code", "hr"];

export function outsideLink(address, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return el("abbr", { title: address }, ...children);
  return el("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

export function markdownNode(tree) {
  if (typeof tree === "string") return tree;
  const [tag, attribute, ...rest] = tree;
  const children = rest.map(markdownNode);
  if (tag === "a" || tag === "abbr") return outsideLink(attribute, children);
  if (tag === "ol") return el("ol", { start: attribute ?? 1 }, children);
  if (tag === "th" || tag === "td") return el(tag, { className: `align-${attribute}` }, children);
  if (tag === "table") return div("table", el("table", {}, children));
  // The page's own headings come first.
  if (/^h[1-6]$/.test(tag)) return el(`h${Math.min(Number(tag[1]) + 2, 6)}`, {}, children);
  if (tag === "pre") {
    const code = el("code", {}, children);
    return textBox(attribute, code.textContent, { className: "code", drawn: code });
  }
  return PLAIN_TAGS.includes(tag) ? el(tag, {}, children) : span(`code-${attribute}`, children);
}
