// A turn's work as bars. A bar leads to its place in the transcript.

import { inspectHint } from "./boxes.js";
import { div, span } from "./dom.js";
import { counted, duration, joined, tokens } from "./format.js";
import { linkTo } from "./place.js";

const BAR_KINDS = { model: "model call", tool: "tool call", agent: "sub-agent", wait: "wait" };

function barRow(bar, context) {
  const mark = span(`bar ${bar.state === "failed" ? "failed" : ""}`);
  Object.assign(mark.style, { left: `${bar.from * 100}%`, width: `${(bar.to - bar.from) * 100}%` });
  const name = span("bar-name", bar.name);
  name.style.paddingLeft = `${bar.depth * 12}px`;
  const state = bar.state !== "done" && bar.state.replace("_", " ");
  return linkTo(
    { session: context.sessionId, at: context.at, seq: bar.seq },
    { className: `bar-row of-${bar.kind}`, title: joined(BAR_KINDS[bar.kind], bar.name, state) },
    name,
    span("track", mark),
    span("facts", state || tokens(bar.usage)),
    span("facts time", duration(bar.seconds)),
  );
}

export async function timelineBody(turn, context) {
  const found = await context.get("timeline", { seq: turn.first_seq, at: context.at });
  const totals = Object.entries(BAR_KINDS)
    .filter(([kind]) => found.totals[kind])
    .map(([kind, word]) => {
      const { count, seconds } = found.totals[kind];
      return span(`total of-${kind}`, `${counted(count, word)}, ${duration(seconds)}`);
    });
  const whole = joined(duration(found.seconds), found.usage && `tokens: ${tokens(found.usage)}`);
  return [
    div("totals", totals, span("grow"), span("whole", whole)),
    div(
      "bars",
      found.bars.map((bar) => barRow(bar, context)),
    ),
    !found.bars.length && div("note", "This turn has no calls, sub-agents or waits to show."),
    found.shortened && div("note", "Waits are drawn shorter than they were."),
    found.left_out > 0 && div("note", `${counted(found.left_out, "later bar")} are in the totals only.`),
    !context.can.inspect && inspectHint("Model calls and their tokens are internal.", context),
  ];
}
