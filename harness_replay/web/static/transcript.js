// Drawing the items that the server folded.

const SPEAKERS = { user: "User", assistant: "Assistant", system: "System", tool: "Tool" };
const TOOL_STATES = { unknown: "outcome unknown" };

const pill = (state, label = state) => span(`pill ${state}`, label);
const oneLine = (text) => text.slice(0, 400).replace(/\s+/g, " ");

function mediaNode({ text, image }) {
  return el("figure", {}, image && el("img", { src: image, alt: text }), el("figcaption", {}, text));
}

function fold(className, summary, ...content) {
  return el("details", { className }, el("summary", {}, summary), ...content);
}

function messageNode(role, content, ...more) {
  return div(`message ${role}`, div("speaker", SPEAKERS[role], ...more), content);
}

function answerLine({ action, text, by, reason }) {
  if (action === null) return div("verdict", pill("interrupted", `no answer: ${reason}`));
  const tone = action.toLowerCase() === "deny" ? "failed" : "done";
  return div("verdict", pill(tone, action), text && span("said", text), by && span("dim", `by ${by}`));
}

function answerForm(gate, context) {
  const free = gate.actions.includes("answer");
  const label = free ? "Your answer" : "Note (optional)";
  const text = el("input", { placeholder: label, ariaLabel: label, autocomplete: "off" });
  const problem = el("p", { className: "problem", role: "alert" });
  let busy = false;

  async function answer(action) {
    if (busy) return;
    if (action === "answer" && !text.value) return text.focus();
    busy = true;
    setText(problem, "");
    await context.answer(gate, action, text.value || null).catch((error) => setText(problem, error.message));
    busy = false;
  }

  // Enter sends a free answer, and never approves.
  text.onkeydown = (event) => {
    if (free && event.key === "Enter" && !event.isComposing) answer("answer");
  };
  const buttons = gate.actions.map((action, place) => {
    const className = place === 0 && action.toLowerCase() !== "deny" ? "primary" : "";
    const name = spelledOut(action.charAt(0).toUpperCase() + action.slice(1));
    return el("button", { className, onclick: () => answer(action) }, name);
  });
  return [div("actions", text, buttons), problem];
}

const BUILDERS = {
  text: (item) => messageNode(item.role, div("text", item.text)),
  media: (item) => messageNode(item.role, mediaNode(item)),
  note: (item) => div(`note ${item.tone}`, item.text),
  thinking: (item) =>
    fold("thinking", [span("name", "Thinking"), span("preview", oneLine(item.text))], div("text", item.text)),
  event: (item) =>
    fold("card event", [span("name", item.type), span("preview", oneLine(item.text))], el("pre", {}, item.text)),

  tool(item) {
    const result = (item.result ?? []).map((part) => (part.kind ? mediaNode(part) : el("pre", {}, part.text)));
    const summary = [
      span("name", item.name),
      span("preview", oneLine(item.arguments)),
      pill(item.status, TOOL_STATES[item.status]),
    ];
    const parts = [
      item.arguments && [div("label", "Arguments"), el("pre", {}, item.arguments)],
      item.result && [div("label", "Result"), ...result],
    ].flat();
    const nothing = div("label", "Its arguments and result are not public.");
    return fold("card tool", summary, ...(item.arguments || item.result ? parts : [nothing]));
  },

  gate({ gate, answer, answerable }, context) {
    const deadline = !answer && gate.deadline && span("dim", `until ${moment(gate.deadline)}`);
    const node = div(
      `card gate ${answer ? "closed" : "open"}`,
      div("label", answer ? "Gate" : "Waiting for an answer", deadline),
      div("question", spelledOut(gate.title)),
      gate.body && div("text", spelledOut(gate.body)),
      answer && answerLine(answer),
      answerable && answerForm(gate, context),
    );
    return Object.assign(node, { role: "group", ariaLabel: gate.title, tabIndex: -1 });
  },

  turn(item, context) {
    const node = el("section", { className: "turn" }, div("turn-head"), div("items"), div("drafts"));
    updateTurn(node, item, context);
    return node;
  },
};

function updateTurn(node, item, context) {
  const [head, items, drafts] = node.children;
  const { name, status, at, continued, retracted } = item;
  const nested = context.depth > 0;
  reconcile(head, [{ key: "head", name, status, at, continued, retracted }], () =>
    div(
      "row",
      el("h2", {}, nested ? "Sub-agent" : "Turn"),
      name && span("agent", name),
      span("dim", moment(at)),
      continued && span("dim", "began earlier"),
      retracted && span("dim", "retracted"),
      span("rule"),
      pill(status),
    ),
  );
  context.draftPlaces.set(item.id, drafts);
  context.running ||= ["queued", "running", "paused"].includes(status);
  context.depth += 1;
  drawItems(items, item.items, context);
  context.depth -= 1;
  return true;
}

function drawItems(parent, items, context) {
  for (const item of items) {
    if (item.kind === "gate") item.answerable = context.canAnswer && !item.answer;
  }
  const build = (item) => {
    const node = BUILDERS[item.kind](item, context);
    if (item.seq) {
      const link = el("a", { className: "seq", href: context.linkTo(item.seq), tabIndex: -1 }, `${item.seq}`);
      link.title = `The session as it was at seq ${item.seq}`;
      (node.querySelector(":scope > summary") ?? node).append(link);
    }
    return node;
  };
  reconcile(parent, items, build, (node, item) => item.kind === "turn" && updateTurn(node, item, context));
}

function draftNode(channel) {
  const text = div("text");
  const node = channel === "thinking" ? div("thinking", span("name", "Thinking"), text) : messageNode("assistant", text);
  node.classList.add("draft");
  return node;
}
