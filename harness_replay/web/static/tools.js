// A tool call. Its state is the state machine's; its arguments and result come when it is opened.

import { fieldList, inspectHint, lazyFold, textBox } from "./boxes.js";
import { div, pill, span } from "./dom.js";
import { duration } from "./format.js";
import { mediaNode } from "./media.js";

const STATE_WORDS = { unknown: "outcome unknown", never_started: "never started", stuck: "writer died" };

export const statePill = (state) => pill(state, STATE_WORDS[state]);

const inAnyOrder = (found) => JSON.stringify(found?.fields?.map(({ name, text }) => [name, text]).sort());

async function toolBody(item, context) {
  const [asked, told, given, outcome] = await Promise.all([
    item.request_place && context.get("part", { place: item.request_place }),
    item.result_place && context.get("part", { place: item.result_place }),
    item.arguments_seq && context.get("note", { seq: item.arguments_seq }),
    item.outcome_seq && context.get("note", { seq: item.outcome_seq }),
  ]);
  const section = (label, fields) => fields?.length > 0 && [div("label", label), fieldList(fields)];
  const ranOtherwise = inAnyOrder(given) !== inAnyOrder(asked);
  const content = told?.content ?? [];
  const returned = outcome?.result != null && !content.some((part) => part.text === outcome.result);
  const parts = [
    section("Arguments", asked?.fields),
    ranOtherwise && section(asked ? "It ran with" : "Arguments", given?.fields),
    outcome?.error && textBox("Error", outcome.error, { className: "bad" }),
    returned && textBox(told ? "It returned" : "Result", outcome.result),
    content.map((part) => (part.kind ? mediaNode(part, context) : textBox("Result", part.text))),
    item.explanation && div("note", item.explanation),
    item.keyed && !context.can.inspect && inspectHint("What it ran with, returned or raised is internal.", context),
  ];
  return parts.flat(Infinity).some(Boolean) ? parts : div("note", "It had no arguments and no result.");
}

export function toolNode(item, context) {
  const summary = [
    span("name", item.name),
    span("preview", item.preview),
    span("facts", duration(item.seconds)),
    statePill(item.state),
    item.error && span("error-line", item.error),
  ];
  return lazyFold("card tool", summary, () => toolBody(item, context));
}
