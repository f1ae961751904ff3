// The raw public events.

const RAW_CHARS = 200000;
const HEADER_FIELDS = ["type", "event_id", "session_id", "loop_id", "turn_id", "step_id", "created_at", "visibility"];

// Keeps the digits of numbers that JavaScript would round.
function exactNumbers(key, value, source) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && source ? JSON.rawJSON(source.source) : value;
}

function eventRow({ seq, type, body }) {
  const fields = Object.entries(body).filter(([name, value]) => value !== null && !HEADER_FIELDS.includes(name));
  const preview = fields.length ? oneLine(JSON.stringify(Object.fromEntries(fields))) : "";
  const row = fold("raw", [span("number", `${seq}`), span("name", type), span("preview", preview)]);
  row.ontoggle = () => {
    if (row.children.length > 1) return;
    const text = JSON.stringify(body, null, 2);
    const rest = el("button", { onclick: () => row.lastChild.replaceChildren(text) }, "Show all");
    row.append(el("pre", {}, text.slice(0, RAW_CHARS), text.length > RAW_CHARS && rest));
  };
  return row;
}

function drawEvents(events) {
  const bySeq = new Map(events.map((event) => [event.seq, event]));
  reconcile($("events"), events.map(({ seq }) => ({ key: seq })), ({ key }) => eventRow(bySeq.get(key)));
}
