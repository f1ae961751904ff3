// A gate, and answering it.

import { call, sessionPath } from "./api.js";
import { fieldList } from "./boxes.js";
import { button, div, el, pill, span, spelledOut } from "./dom.js";
import { moment } from "./format.js";
import { notify, problemLine, showProblem } from "./notices.js";

const inFull = Object.assign((text) => spelledOut(text), { whole: true });

// By gate id. What someone has typed outlasts any redrawing of its gate.
const answerForms = new Map();

function verdictLine({ answer: { action, text, by, reason, always }, approved }) {
  if (action === null) return div("verdict", pill("interrupted", `no answer: ${reason}`));
  const tone = approved ? "done" : action.toLowerCase() === "deny" ? "failed" : "interrupted";
  const said = text && span("said", spelledOut(text));
  return div("verdict", pill(tone, action), said, by && span("dim", `by ${by}`), always && span("dim", "always"));
}

async function tellWhoWon(gate, mine, error) {
  const query = { after: error.seq - 1, limit: 1 };
  const found = await call(sessionPath(gate.session_id, "history"), { query }).catch(() => null);
  const winner = found?.events[0]?.body;
  let what = error.message;
  if (winner)
    what = winner.action
      ? `${winner.by ?? "someone else"} answered “${winner.action}” first`
      : `it closed first (${winner.reason})`;
  notify(`Your answer “${mine}” to “${spelledOut(gate.title)}” did not count: ${what}.`);
}

function editor({ name, text, json }) {
  const value = json ?? text;
  const rows = Math.min(value.split("\n").length, 12);
  const input = el("textarea", { value, rows, spellcheck: false, ariaLabel: name });
  const asked = input.value; // A text area changes line ends.
  // As JSON text, so that a large number keeps its digits.
  const edit = () => {
    if (input.value === asked) return [];
    try {
      if (json !== null) JSON.parse(input.value);
    } catch {
      input.focus();
      throw new Error(`the value of ${name} must be JSON, as in ${json.slice(0, 40)}`);
    }
    return [`${JSON.stringify(name)}:${json === null ? JSON.stringify(input.value) : input.value}`];
  };
  // A text area hides what the rest of a gate spells out.
  const hidden = spelledOut(value) !== value && el("pre", {}, spelledOut(value));
  return { edit, node: el("label", { className: "editor" }, span("label", spelledOut(name)), hidden, input) };
}

function answerForm({ gate, arguments: fields }) {
  const free = gate.actions.includes("answer");
  const label = free ? "Your answer" : "Note (optional)";
  const text = el("input", { placeholder: label, ariaLabel: label, autocomplete: "off" });
  const always = el("input", { type: "checkbox" });
  const editors = fields.filter((field) => field.editable).map(editor);
  const problem = problemLine();
  const answerIds = new Map();
  let busy = false;

  async function send(action) {
    const terms = { gate_id: gate.id, action, text: text.value.trim() ? text.value : null };
    const edits = action === "approve" ? editors.flatMap(({ edit }) => edit()) : [];
    if (action === "approve" && always.checked) terms.always = true;
    // The same answer goes under the same id, so trying again after a lost reply is safe.
    const key = JSON.stringify([terms, edits]);
    if (!answerIds.has(key)) answerIds.set(key, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    const json = JSON.stringify({ ...terms, answer_id: answerIds.get(key) });
    const body = edits.length ? `${json.slice(0, -1)},"arguments":{${edits.join(",")}}}` : json;
    await call(sessionPath(gate.session_id, "answer"), { body });
  }

  async function answer(action) {
    if (busy) return;
    if (action === "answer" && !text.value.trim()) {
      showProblem(problem, new Error("type an answer first"));
      return text.focus();
    }
    busy = true;
    showProblem(problem, null);
    try {
      await send(action);
    } catch (error) {
      if (error.name === "GateNotOpenError" && error.seq) await tellWhoWon(gate, action, error);
      else showProblem(problem, error);
    }
    busy = false;
    dispatchEvent(new Event("acted"));
  }

  // Enter sends a free answer, and never approves.
  text.onkeydown = (event) => {
    if (free && event.key === "Enter" && !event.isComposing) answer("answer");
  };
  const buttons = gate.actions.map((action, place) => {
    const name = spelledOut(action.charAt(0).toUpperCase() + action.slice(1));
    return button(name, () => answer(action), place === 0 && action.toLowerCase() !== "deny" ? "primary" : "");
  });
  const remember = gate.remember_as && el("label", {}, always, ` Always allow ${spelledOut(gate.remember_as)} here`);
  return div(
    "answer-form",
    editors.map(({ node }) => node),
    div("actions", text, buttons),
    remember,
    problem,
  );
}

export function gateNode(item) {
  const { gate, answer, answerable, overdue } = item;
  const open = !answer && !overdue;
  if (!open) answerForms.delete(gate.id);
  else if (answerable && !answerForms.has(gate.id)) answerForms.set(gate.id, answerForm(item));
  const form = open && answerable && answerForms.get(gate.id);
  const deadline = open && gate.deadline && span("dim", `until ${moment(gate.deadline)}`);
  const node = div(
    `card gate ${open ? "open" : "closed"}`,
    div("label", open ? "Waiting for an answer" : "Gate", deadline),
    div("question", spelledOut(gate.title)),
    gate.body && div("text", spelledOut(gate.body)),
    fieldList(
      item.arguments.filter((field) => !(form && field.editable)),
      inFull,
    ),
    item.edits.length > 0 && [div("label", "Changed by the approver to"), fieldList(item.edits, inFull)],
    answer && verdictLine(item),
    overdue && div("verdict", pill("interrupted", "no answer: expired")),
    form,
  );
  return Object.assign(node, { role: "group", ariaLabel: gate.title, tabIndex: -1 });
}
