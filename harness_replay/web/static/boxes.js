// Long texts in boxes that scroll, dialogs, and folds that fetch their content when opened.

import { button, div, el, setText, span } from "./dom.js";
import { counted } from "./format.js";
import { problemLine, showProblem } from "./notices.js";

const BOX_CHARS = 50000;

export function openDialog(title, className, content, ...tools) {
  const close = button("Close", () => dialog.close());
  const head = div("dialog-head", el("h2", {}, title), span("grow"), tools, close);
  const dialog = el("dialog", { className, ariaLabel: title }, head, div("dialog-body", content));
  dialog.onclose = () => dialog.remove();
  dialog.onclick = (event) => event.target === dialog && dialog.close();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// `read` gives the text, or a promise of it.
export function copyButton(read) {
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(await read());
      setText(node, "Copied");
    } catch {
      setText(node, "The browser refused");
    }
    setTimeout(() => setText(node, "Copy"), 1500);
  };
  const node = button("Copy", copy, "small");
  return node;
}

export function openWhole(title, text) {
  openDialog(
    title,
    "wide",
    el("pre", { tabIndex: 0 }, text),
    copyButton(() => text),
  );
}

// `drawn` takes the place of the plain text, as highlighted code does.
export function textBox(label, text, { className = "", drawn } = {}) {
  const more = text.length - BOX_CHARS;
  const whole = button("Open whole", () => openWhole(label || "Text", text), "small");
  const isLong = text.length > 600 || text.split("\n", 14).length > 13;
  return div(
    `box ${className}`,
    div(
      "box-head",
      span("label", label),
      span("grow"),
      isLong && whole,
      copyButton(() => text),
    ),
    el("pre", isLong ? { tabIndex: 0 } : {}, drawn ?? text.slice(0, BOX_CHARS)),
    !drawn && more > 0 && div("box-foot", `${counted(more, "more character")}. Open it whole to read them.`),
  );
}

// Short values share a table, and each long one has a box.
export function fieldList(fields, show = (text) => text) {
  const isShort = ({ text }) => text.length < 100 && !text.includes("\n");
  const pairs = fields.filter(isShort).map(({ name, text }) => [el("dt", {}, show(name)), el("dd", {}, show(text))]);
  const boxes = fields.filter((field) => !isShort(field));
  return [
    pairs.length > 0 && el("dl", { className: "fields" }, pairs),
    boxes.map(({ name, text }) => textBox(show(name), text, { drawn: show.whole && show(text) })),
  ];
}

// Fills `node` with what `load` gives, or with the failure and a way to try again.
export async function fill(node, load) {
  const attempt = Symbol();
  node.attempt = attempt;
  if (!node.hasChildNodes()) node.append(div("dim", "Loading…"));
  let content;
  try {
    content = await load();
  } catch (error) {
    const line = problemLine();
    showProblem(line, error);
    content = [line, button("Try again", () => fill(node, load), "small")];
  }
  if (node.attempt === attempt) node.replaceChildren(...[content].flat(Infinity).filter(Boolean));
}

export function lazyFold(className, summary, load) {
  const body = div("body");
  const node = el("details", { className }, el("summary", {}, summary), body);
  node.ontoggle = () => node.open && !body.hasChildNodes() && fill(body, load);
  return node;
}

export function inspectHint(what, context) {
  if (context.inspectIsOn) return div("inspect-hint", `${what} Your account may not inspect this session.`);
  const code = (text) => el("code", {}, text);
  const ways = [code("harness-replay serve --inspect"), ", or pass ", code("inspect=True"), " to ", code("create_app")];
  return div("inspect-hint", `${what} To turn inspecting on, run `, ways, ".");
}
