// Drawing the items that the server folded.

import { copyButton, fieldList, fill, inspectHint, lazyFold, openWhole, textBox } from "./boxes.js";
import { button, div, el, reconcile, span } from "./dom.js";
import { duration, joined, moment, tokens } from "./format.js";
import { gateNode } from "./gates.js";
import { markdownNode, outsideLink } from "./markdown.js";
import { mediaNode } from "./media.js";
import { modelNode } from "./models.js";
import { notifyOf } from "./notices.js";
import { linkTo } from "./place.js";
import { timelineBody } from "./timeline.js";
import { statePill, toolNode } from "./tools.js";

const SPEAKERS = { user: "User", assistant: "Assistant", system: "System", tool: "Tool" };

export function messageNode(role, content, ...tools) {
  return div(`message ${role}`, div("speaker", SPEAKERS[role], tools), content);
}

const storedText = async (item, context) => (await context.get("part", { place: item.place })).text;

function textParts(item, context) {
  const whole = () => storedText(item, context).then((text) => openWhole("Message", text), notifyOf);
  const sources = (item.sources ?? []).map(([url, title]) => outsideLink(url, title || url));
  return [
    div("text", item.tree.map(markdownNode)),
    item.cut && div("note", "The text goes on. ", button("Open whole", whole, "small")),
    sources.length > 0 && div("sources", "Sources:", sources),
  ];
}

const BUILDERS = {
  gate: gateNode,
  model: modelNode,
  tool: toolNode,
  note: (item) => div(`note ${item.tone}`, item.text),
  media: (item, context) => messageNode(item.role, mediaNode(item, context)),
  text: (item, context) =>
    messageNode(
      item.role,
      textParts(item, context),
      copyButton(() => storedText(item, context)),
    ),
  thinking: (item, context) =>
    lazyFold("thinking", [span("kind", "Thinking"), span("preview", item.preview)], () => textParts(item, context)),
  event: (item, context) =>
    lazyFold("card event", [span("name", item.type), span("preview", item.preview)], async () =>
      fieldList((await context.get("part", { place: item.seq })).fields),
    ),
  retry: (item, context) =>
    div(
      "actions",
      button("Retry", () => context.retry(item.turn_id)),
    ),
  failure: (item, context) =>
    div(
      "card failure",
      div("question", `The turn failed: ${item.error || "no cause was given"}`),
      item.text && textBox("Error", item.text, { className: "bad" }),
      !context.can.inspect && inspectHint("The error's text is internal.", context),
    ),
  turn(item, context) {
    const timeline = el("div", { className: "timeline", hidden: true });
    const node = el("section", { className: "turn" }, div("turn-head"), timeline, div("items"), div("drafts"));
    updateTurn(node, item, context);
    return node;
  },
};

function turnHead(head, node) {
  const timeline = node.children[1];
  const toggle = ({ target }) => {
    timeline.hidden = !timeline.hidden;
    target.ariaExpanded = !timeline.hidden;
    node.drawTimeline()?.then(() => timeline.scrollIntoView({ block: "nearest" }));
  };
  const remarks = [head.retry && "a retry", head.continued && "began earlier", head.retracted && "retracted"];
  return div(
    "row",
    el("h2", {}, head.nested ? "Sub-agent" : "Turn"),
    head.name && span("agent", head.name),
    span("dim", joined(!head.nested && moment(head.at), head.by && `by ${head.by}`, ...remarks)),
    span("rule"),
    span("facts", joined(tokens(head.usage), duration(head.seconds))),
    head.id &&
      head.status !== "queued" &&
      el("button", { className: "small", onclick: toggle, ariaExpanded: !timeline.hidden }, "Timeline"),
    statePill(head.status),
  );
}

function updateTurn(node, { items, ...turn }, context) {
  const [head, timeline, list, drafts] = node.children;
  const status = turn.status === "running" && context.writerDied ? "stuck" : turn.status;
  reconcile(head, [{ ...turn, status, nested: context.depth > 0 }], (facts) => turnHead(facts, node));

  // An open turn's timeline grows with the journal.
  const open = ["queued", "running", "paused"].includes(turn.status);
  const stamp = JSON.stringify([status, open && context.shownAt]);
  node.drawTimeline = () => {
    if (timeline.hidden) return null;
    timeline.stamp = stamp;
    return fill(timeline, () => timelineBody(turn, context));
  };
  if (timeline.stamp !== stamp) node.drawTimeline();

  const retry = turn.can_retry && context.at === null;
  context.draftPlaces.set(turn.id, drafts);
  context.depth += 1;
  drawItems(list, retry ? [...items, { kind: "retry", key: "retry", turn_id: turn.id }] : items, context);
  context.depth -= 1;
  return true;
}

export function drawItems(parent, items, context) {
  for (const item of items) {
    if (item.kind === "gate") item.answerable = context.at === null && context.can.answer;
    if (item.kind === "tool" && item.state === "running" && context.writerDied) item.state = "stuck";
  }
  const build = (item) => {
    const node = BUILDERS[item.kind](item, context);
    if (item.seq) {
      const title = `The session as it was at seq ${item.seq}`;
      const link = linkTo(
        { session: context.sessionId, at: item.seq },
        { className: "seq", tabIndex: -1, title },
        `${item.seq}`,
      );
      (node.querySelector(":scope > summary") ?? node).append(link);
      node.dataset.seq = item.seq;
      node.seqs = item.seqs;
    }
    return node;
  };
  reconcile(parent, items, build, (node, item) => item.kind === "turn" && updateTurn(node, item, context));
}
