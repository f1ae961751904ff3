// The text so far of open steps. It is all that the page keeps of the stream.

import { $, div, setText, span } from "./dom.js";
import { messageNode } from "./transcript.js";

const ENDS_STEP = ["StepDone", "DraftDiscarded"];
const ENDS_DRAFTS = [...ENDS_STEP, "TurnPaused", "TurnDone", "TurnFailed", "TurnInterrupted"];

function draftNode(channel) {
  const text = div("text");
  const node =
    channel === "thinking" ? div("thinking", span("kind", "Thinking"), text) : messageNode("assistant", text);
  node.classList.add("draft");
  return node;
}

export class Drafts {
  #drafts = [];

  take({ seq, type, body }) {
    const inTurn = (draft) => draft.endedAt === null && draft.turn === body.turn_id && draft.loop === body.loop_id;
    if (type === "TokenDelta") {
      const { turn_id: turn, loop_id: loop, step_id: step, channel } = body;
      let draft = this.#drafts.find((each) => inTurn(each) && each.step === step && each.channel === channel);
      if (!draft) {
        draft = { turn, loop, step, channel, endedAt: null, text: "", node: draftNode(channel) };
        this.#drafts.push(draft);
      }
      draft.text += body.text;
    } else if (ENDS_DRAFTS.includes(type)) {
      const oneStep = ENDS_STEP.includes(type) && body.step_id;
      for (const draft of this.#drafts.filter(inTurn)) {
        if (!oneStep || !draft.step || draft.step === body.step_id) draft.endedAt = seq ?? 0;
      }
    }
  }

  // A new connection gives the text so far again.
  forgetOpen() {
    this.#drafts = this.#drafts.filter((draft) => draft.endedAt !== null);
  }

  // A draft goes once the transcript reaches the seq that ended it. Without `places`, none shows.
  paint(shownUpTo, places) {
    this.#drafts = this.#drafts.filter((draft) => draft.endedAt === null || draft.endedAt > shownUpTo);
    const shown = places ? this.#drafts : [];
    const nodes = new Set(shown.map((draft) => draft.node));
    for (const node of $("transcript").querySelectorAll(".draft")) if (!nodes.has(node)) node.remove();
    for (const { node, text, turn } of shown) {
      setText(node.lastChild, text);
      const place = places.get(turn) ?? $("transcript");
      if (node.parentNode !== place) place.append(node);
    }
  }
}
