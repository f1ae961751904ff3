// Building the page. Stored text only ever becomes a text node.

export const $ = (id) => document.getElementById(id);

export function el(tag, props = {}, ...children) {
  const node = Object.assign(document.createElement(tag), props);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

export const div = (className, ...children) => el("div", { className }, ...children);
export const span = (className, ...children) => el("span", { className }, ...children);

export const pill = (state, label = state) => span(`pill ${state}`, label);
export const button = (label, onclick, className = "") => el("button", { type: "button", className, onclick }, label);

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Where a person decides, characters that hide or reorder text are spelled out.
export function spelledOut(text) {
  const spell = (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]/g, spell);
}

// Make `parent` hold one node for each item. A node whose item is unchanged stays as it is, and
// keeps its focus, selection and half-typed answer. `update` may change a node in place.
export function reconcile(parent, items, build, update = () => false) {
  const old = new Map([...parent.children].map((node) => [node.itemKey, node]));
  const nodes = items.map((item) => {
    const kept = old.get(item.key);
    if (kept && update(kept, item)) return kept;
    const signature = JSON.stringify(item);
    if (kept?.signature === signature) return kept;
    const node = Object.assign(build(item), { itemKey: item.key, signature });
    if (kept?.open) node.open = true;
    if (kept?.classList.contains("found")) node.classList.add("found");
    return node;
  });
  const wanted = new Set(nodes);
  const focused = nodes.find((node) => old.get(node.itemKey)?.contains(document.activeElement));
  for (const node of [...parent.children]) if (!wanted.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  if (focused && !focused.contains(document.activeElement)) {
    const target = focused.querySelector("summary, a") ?? Object.assign(focused, { tabIndex: -1 });
    target.focus({ preventScroll: true });
  }
}
