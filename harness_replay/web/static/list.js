// The list beside a session: the store's sessions, or the hits of a search.

import { call, inWords } from "./api.js";
import { damageMet } from "./controls.js";
import { $, div, el, reconcile, setText, span, spelledOut } from "./dom.js";
import { ago, counted, joined } from "./format.js";
import { here, linkTo } from "./place.js";

const STATE_HINTS = {
  idle: "No turn is open",
  failed: "Its last turn failed",
  running: "A turn is running",
  waiting: "A gate waits for an answer",
  ready: "A paused or queued turn waits for a worker",
  stuck: "Its writer died during a turn",
  damaged: "Its journal cannot be read to the end",
};
const SHOWN = { waiting: { state: "waiting" }, failed: { last_turn: "failed" }, damaged: { state: "damaged" } };

// Only the first page is asked for again, so that a long list costs one request too.
const listing = { filters: null, first: null, rest: [], next: null, problem: null, asked: 0 };

function fetchPage(cursor) {
  const { q, owner, show } = here();
  const query = { owner, cursor, ...(Object.hasOwn(SHOWN, show) && SHOWN[show]) };
  return q?.trim()
    ? call("search", { query: { ...query, q } })
    : call("sessions", { query: { ...query, order: "recent" } });
}

async function loadList(cursor) {
  if (!cursor) listing.asked += 1;
  const { asked, filters } = listing;
  const found = await fetchPage(cursor).catch((problem) => ({ problem }));
  // A further page is good as long as it continues the list, whatever was refreshed meanwhile.
  const outdated = cursor ? filters !== listing.filters || cursor !== listing.next : asked !== listing.asked;
  if (outdated) return;
  listing.problem = found.problem;
  const entries = found.hits ?? found.sessions;
  if (entries && cursor) Object.assign(listing, { rest: [...listing.rest, ...entries], next: found.next });
  else if (entries) {
    // Those that newer ones pushed off the first page are now on no page that was loaded.
    const oldest = entries.at(-1)?.last_activity;
    if (listing.rest.length) listing.rest.unshift(...listing.first.filter((each) => each.last_activity <= oldest));
    else listing.next = found.next;
    listing.first = entries;
  }
  drawList();
}

export const loadMore = () => loadList(listing.next);
// A search is made once, unless it failed.
export const refreshList = () => (here().q && !listing.problem?.passing ? null : loadList());

export function showList() {
  const { q, owner, show } = here();
  const filters = JSON.stringify([q, owner, show]);
  if (filters === listing.filters) {
    drawList();
    return listing.loading;
  }
  Object.assign(listing, { filters, first: null, rest: [], next: null, problem: null });
  for (const [id, value] of [
    ["filter", q],
    ["owner", owner],
  ]) {
    if (document.activeElement !== $(id)) $(id).value = value ?? "";
  }
  for (const chip of $("chips").children) chip.ariaPressed = chip.value === (show ?? "");
  drawList();
  listing.loading = loadList();
  return listing.loading;
}

function marked(text, query) {
  const start = text.toLowerCase().indexOf(query.toLowerCase());
  const end = start + query.length;
  return start < 0 ? text : [text.slice(0, start), el("mark", {}, text.slice(start, end)), text.slice(end)];
}

function listRow({ session, seq, title, side, state, hint, facts, snippet, query, current }) {
  const link = linkTo(
    { session, seq },
    { title: hint ?? "", ariaCurrent: current ? "page" : null },
    div("row", span(title ? "title" : "id", spelledOut(title ?? session)), span("dim", side)),
    title && div("id dim", spelledOut(session)),
    snippet
      ? div("snippet", marked(spelledOut(snippet), query))
      : div("row", span(`state ${state.split(" ")[0]}`, state), span("dim facts", facts)),
  );
  return el("li", {}, link);
}

function sessionFacts({ id, title, owner, state, last_turn, open_gates, last_seq, last_activity }, place) {
  const word = damageMet.has(id) ? "damaged" : state === "idle" && last_turn === "failed" ? "failed" : state;
  return {
    key: id,
    session: id,
    title,
    side: ago(last_activity),
    state: word === "waiting" && open_gates > 1 ? `${word} (${open_gates})` : word,
    hint: STATE_HINTS[word],
    facts: joined(owner, counted(last_seq, "record")),
    current: id === place.session,
  };
}

function hitFacts({ session_id: session, seq, title, snippet }, place) {
  const current = session === place.session && seq === (place.seq ?? 0);
  const side = seq ? `seq ${seq}` : "id";
  return { key: `${seq} ${session}`, session, seq: seq || null, title, side, snippet, query: place.q.trim(), current };
}

export function drawList() {
  const place = here();
  const rows = new Map();
  for (const entry of [...(listing.first ?? []), ...listing.rest]) {
    const row = entry.id ? sessionFacts(entry, place) : hitFacts(entry, place);
    if (!rows.has(row.key)) rows.set(row.key, row);
  }
  listing.rest = [...new Set(listing.rest)].filter((entry) => !listing.first.some(({ id }) => id && id === entry.id));
  reconcile($("sessions"), [...rows.values()], listRow);
  let note = listing.first === null && place.q ? "Searching…" : "";
  if (listing.first && !rows.size)
    note = place.q
      ? "No match. Enter opens that id."
      : place.owner || place.show
        ? "No session fits."
        : "No sessions yet.";
  if (listing.problem) note = listing.problem.passing ? "Reconnecting…" : inWords(listing.problem);
  setText($("list-note"), note);
  $("more-sessions").hidden = !listing.next;
}
