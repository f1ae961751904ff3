// Building the page. Stored text only ever becomes a text node.

const $ = (id) => document.getElementById(id);

function el(tag, props = {}, ...children) {
  const node = Object.assign(document.createElement(tag), props);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const div = (className, ...children) => el("div", { className }, ...children);
const span = (className, ...children) => el("span", { className }, ...children);

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Where a person decides, characters that hide or reorder text are spelled out.
function spelledOut(text) {
  const escape = (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]/g, escape);
}

// Make `parent` hold one node for each item. A node whose item is unchanged stays as it is, and
// keeps its focus, selection and half-typed answer. `update` may change a node in place.
function reconcile(parent, items, build, update = () => false) {
  const old = new Map([...parent.children].map((node) => [node.itemKey, node]));
  const nodes = items.map((item) => {
    const kept = old.get(item.key);
    if (kept && update(kept, item)) return kept;
    const signature = JSON.stringify(item);
    if (kept?.signature === signature) return kept;
    const node = Object.assign(build(item), { itemKey: item.key, signature });
    if (kept?.open) node.open = true;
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

const dayAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

function moment(text) {
  const date = new Date(text ?? NaN);
  return Number.isNaN(date.getTime()) ? "" : dayAndTime.format(date);
}

function ago(text) {
  const minutes = Math.floor((Date.now() - new Date(text ?? NaN)) / 60000);
  if (Number.isNaN(minutes)) return "";
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}
