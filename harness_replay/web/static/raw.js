// The events themselves.

import { lazyFold, textBox } from "./boxes.js";
import { $, pill, reconcile, span } from "./dom.js";

function eventRow({ seq, type, preview, internal }, context) {
  const summary = [
    span("number", `${seq}`),
    span("name", type),
    span("preview", preview),
    internal && pill("idle", "internal"),
  ];
  const row = lazyFold("raw", summary, async () => {
    const { json } = await (internal ? context.get("note", { seq }) : context.get("part", { place: seq }));
    return textBox("JSON", json);
  });
  row.dataset.seq = seq;
  return row;
}

export function drawEvents(events, context) {
  reconcile($("events"), events, (event) => eventRow(event, context));
}
