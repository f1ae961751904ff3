// A model call: its tokens, its request, and what changed since the call before it.

import { lazyFold, textBox } from "./boxes.js";
import { button, div, pill, span } from "./dom.js";
import { counted, duration, joined, tokens } from "./format.js";

const CHANGE_LINES = 400;
const SHOWN_CHANGES = 200;
const LINE_CLASSES = { "+": "added", "-": "removed" };

function changeBox({ kind, path, lines }) {
  const drawn = lines.slice(0, CHANGE_LINES).map((line) => div(LINE_CLASSES[line[0]] ?? "", line.slice(0, 5000)));
  if (lines.length > CHANGE_LINES) drawn.push(div("dim", `… ${counted(lines.length - CHANGE_LINES, "more line")}`));
  return textBox(`${path || "request"} ${kind}`, lines.join("\n"), { className: "change", drawn });
}

function changeList({ changes, before }) {
  if (!changes.length) return div("note", `The request is the same as that at seq ${before}.`);
  const more = changes.length - SHOWN_CHANGES;
  return [
    div("note", `${counted(changes.length, "change")} since the request at seq ${before}.`),
    changes.slice(0, SHOWN_CHANGES).map(changeBox),
    more > 0 && div("note", `The last ${more} are not listed. Request has all of it.`),
  ];
}

function panes(views) {
  const pane = div("pane");
  const buttons = views.map(([label], index) => button(label, () => choose(index)));
  function choose(chosen) {
    for (const [index, each] of buttons.entries()) each.ariaPressed = index === chosen;
    pane.replaceChildren(...[views[chosen][1]()].flat(Infinity).filter(Boolean));
  }
  choose(0);
  return [div("tabs", buttons), pane];
}

async function modelBody(item, context) {
  const found = await context.get("model-call", { seq: item.seq });
  const firstToken = duration(found.first_token_seconds);
  const views = [
    ["Request", () => textBox("What the model was sent", found.text)],
    found.changes && ["What changed", () => changeList(found)],
    ["JSON", () => textBox("The exact request", found.json)],
  ];
  return [
    div(
      "note",
      joined(
        `Key ${found.key}`,
        item.usage && `tokens: ${tokens(item.usage)}`,
        firstToken && `first token after ${firstToken}`,
      ),
    ),
    found.error && textBox("Error", found.error, { className: "bad" }),
    found.json === null ? div("note", "Its request was not recorded.") : panes(views.filter(Boolean)),
  ];
}

export function modelNode(item, context) {
  const summary = [
    span("kind", "Model call"),
    span("preview", item.name),
    span("facts", joined(tokens(item.usage), duration(item.seconds))),
    item.error && (item.cut_off ? pill("interrupted", "cut off") : pill("failed")),
    item.error && span("error-line", item.error),
  ];
  return lazyFold("model", summary, () => modelBody(item, context));
}
