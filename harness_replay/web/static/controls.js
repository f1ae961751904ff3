// The frame around a session: its heading, its status, its banner and the seq controls.

import { inWords } from "./api.js";
import { $, setText, spelledOut } from "./dom.js";
import { joined, tokens } from "./format.js";
import { linkTo } from "./place.js";

// By session id, the damage that a read of this page has met. A later read may not reach it.
export const damageMet = new Map();

const GONE = { SessionNotFoundError: "No such session", SessionDeletedError: "Deleted" };

export const isDamage = (problem) =>
  !problem.passing && problem.seq > 0 && /^(Replay(Read|Decode)|Blob|Journal)/.test(problem.name);

function statusOf({ id, at, view, connected, trouble }) {
  const damage = damageMet.get(id);
  if (trouble?.passing)
    return ["reconnecting", "Reconnecting", `Reconnecting: ${trouble.message}. Nothing will be missed.`];
  if (trouble && GONE[trouble.name]) return ["idle", GONE[trouble.name], null];
  if (damage) {
    const text = `The journal is damaged at seq ${damage.seq} (${damage.name}). What is shown is intact, but it is not all. `;
    const before =
      damage.seq > 1 &&
      view?.first_seq > damage.seq &&
      linkTo({ session: id, at: damage.seq - 1 }, {}, "Read the part before it.");
    return ["broken", "Damaged", text, before];
  }
  if (trouble) return ["broken", "Stopped", inWords(trouble)];
  if (at !== null) return ["past", `As of seq ${at.toLocaleString()}`];
  if (view?.writer_died)
    return ["stuck", "Writer died", "The process that ran this turn is gone. The next writer recovers the session."];
  return connected ? ["live", "Live"] : ["connecting", "Connecting"];
}

function drawHeading({ id, view }) {
  const info = view?.info;
  setText($("title"), spelledOut(info?.title ?? id));
  const used = info?.usage.input_tokens + info?.usage.output_tokens > 0 && `tokens: ${tokens(info.usage)}`;
  const facts = spelledOut(joined(info?.title && id, info?.owner, used));
  const stamp = JSON.stringify([facts, info?.forked_from]);
  if ($("facts").stamp === stamp) return;
  const [session, at] = info?.forked_from ?? [];
  const origin = session ? [facts && " · ", linkTo({ session, at }, {}, `forked from ${session} at seq ${at}`)] : [];
  Object.assign($("facts"), { stamp }).replaceChildren(facts, ...origin);
}

export function drawControls(state) {
  const { at, tab, view, position, trouble } = state;
  drawHeading(state);
  const [tone, label, text, link] = statusOf(state);
  $("status").className = `status ${tone}`;
  setText($("status"), label);
  Object.assign($("banner"), { hidden: !text, className: tone });
  const banner = [text, link].filter(Boolean);
  if ($("banner").textContent !== (text ?? "") + (link?.textContent ?? "")) $("banner").replaceChildren(...banner);

  const gone = Boolean(trouble && GONE[trouble.name]);
  $("session").classList.toggle("gone", gone);
  setText($("empty"), gone ? inWords(trouble) : view?.count === 0 ? "Nothing here yet." : "");
  $("earlier").hidden = $("start").hidden = gone || !view?.earlier;
  $("later").hidden = $("end").hidden = gone || !view?.later;
  $("interrupt").hidden = gone || !(at === null && view?.can.interrupt && view.busy);
  $("fork").hidden = gone || !view?.can.fork;
  $("download").hidden = gone || !view?.can.export;
  $("inspect-off").hidden = gone || !view || view.inspect_is_on;

  const shown = String(at ?? position ?? "");
  $("slider").max = Math.max(position ?? 0, at ?? 0);
  if (!$("slider").matches(":active")) $("slider").value = shown || 0;
  // The field follows the session, unless someone is typing another number into it.
  if ($("seq").value === $("seq").defaultValue || document.activeElement !== $("seq")) $("seq").value = shown;
  $("seq").defaultValue = shown;
  $("live").ariaPressed = at === null;
  $("show-transcript").ariaPressed = tab !== "events";
  $("show-events").ariaPressed = tab === "events";
}
