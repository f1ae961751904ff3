// The list of sessions. It polls, since a page has one stream only.

const LIST_MS = 2500;
const STATE_HINTS = {
  idle: "No turn is open",
  running: "A turn is running",
  waiting: "A gate waits for an answer",
  ready: "A paused or queued turn waits for a worker",
  stuck: "Its writer died during a turn",
  damaged: "Its journal cannot be read to the end",
};

const list = { sessions: null, pages: 1, more: false, problem: null, asked: 0 };

async function refreshList() {
  const asked = ++list.asked;
  const sessions = new Map();
  let [after, more, problem] = [null, true, null];
  try {
    for (let page = 0; page < list.pages && more; page++) {
      const found = await call("sessions", { query: { order: "recent", after } });
      for (const session of found.sessions) sessions.set(session.id, session);
      [after, more] = [found.sessions.at(-1)?.id, found.more];
    }
  } catch (error) {
    problem = error;
  }
  if (asked !== list.asked) return;
  Object.assign(list, { problem }, !problem && { sessions: [...sessions.values()], more });
  drawList();
}

function sessionRow({ key, state, gates, records, when, current }) {
  const link = el(
    "a",
    { href: linkTo({ session: key }), title: STATE_HINTS[state], ariaCurrent: current ? "page" : null },
    div("row", span("id", spelledOut(key)), span("dim", when)),
    div(
      "row",
      span(`state ${state}`, gates > 1 ? `${state} (${gates})` : state),
      span("dim", `${records.toLocaleString()} ${records === 1 ? "record" : "records"}`),
    ),
  );
  return el("li", {}, link);
}

function drawList() {
  const filter = $("filter").value.toLowerCase();
  const rows = (list.sessions ?? [])
    .filter(({ id, state }) => id.toLowerCase().includes(filter) || state === filter)
    .map((session) => ({
      key: session.id,
      state: session.state,
      gates: session.open_gates,
      records: session.last_seq,
      when: ago(session.last_activity),
      current: session.id === here().session,
    }));
  reconcile($("sessions"), rows, sessionRow);
  let note = "";
  if (list.sessions && !rows.length) note = filter ? "No match. Enter opens that id." : "No sessions yet.";
  if (list.problem) note = list.problem.passing ? "Reconnecting…" : list.problem.message;
  setText($("list-note"), note);
  $("more-sessions").hidden = !list.more;
}

async function pollList() {
  for (;;) {
    if (!document.hidden || list.sessions === null) await refreshList();
    await pause(LIST_MS);
  }
}
