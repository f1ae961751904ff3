// One session on the page. The server folds the transcript; this keeps only the text so far.
//
// The transcript is always fetched as of the stream's position, and a draft is removed in the same
// paint that shows its stored step. So no sentence shows twice, or vanishes in between.

const WINDOW_EVENTS = 150;
const REFRESH_MS = 50;
const ENDS_STEP = ["StepDone", "DraftDiscarded"];
const ENDS_DRAFTS = [...ENDS_STEP, "TurnPaused", "TurnDone", "TurnFailed", "TurnInterrupted"];

class SessionPage {
  #closed = new AbortController();
  #connection = null;
  #drafts = [];
  #draftPlaces = new Map();
  #answerIds = new Map();
  // From the stream, which also names those that opened before the window.
  #openGates = new Map();
  #view = null;
  #windowEvents = WINDOW_EVENTS;
  #refreshing = false;
  #stale = false;
  #connected = false;
  #troubles = { stream: null, view: null };
  #painting = false;
  #place = { at: null, tab: "transcript" };
  // The last seq that the stream gave. Null until the first view has come.
  position = null;

  constructor(id) {
    this.id = id;
    setText($("title"), spelledOut(id));
    for (const part of ["transcript", "events"]) $(part).replaceChildren();
    for (const part of ["earlier", "empty", "interrupt"]) $(part).hidden = true;
    this.#follow();
  }

  close() {
    this.#closed.abort();
  }

  show(place) {
    this.#place = place;
    this.#windowEvents = WINDOW_EVENTS;
    this.#drawControls();
    this.#refresh({ toEnd: true });
  }

  showEarlier() {
    const view = this.#view;
    const atMost = this.#windowEvents >= view.max_events || view.cut_short;
    if (atMost) return go({ at: view.first_seq - 1 });
    this.#windowEvents = Math.min(this.#windowEvents + 2 * WINDOW_EVENTS, view.max_events);
    this.#refresh({ keepFromEnd: true });
  }

  // A browser has six connections to a host, so a tab that nobody sees gives its stream up.
  visibilityChanged() {
    if (document.hidden) this.#connection?.abort();
  }

  async interrupt() {
    await call(sessionPath(this.id, "interrupt"), { body: {} }).catch((error) => this.#report("view", error));
  }

  #get(route, query, reviver) {
    return call(sessionPath(this.id, route), { query, reviver, signal: this.#closed.signal });
  }

  async #follow() {
    while (!this.#closed.signal.aborted) {
      this.#connection = new AbortController();
      const signal = AbortSignal.any([this.#closed.signal, this.#connection.signal]);
      try {
        if (!document.hidden || this.position === null) {
          if (this.position === null) {
            this.position = (await this.#get("view", { events: 1 })).last_seq;
            this.#refresh({ toEnd: true });
          }
          await readStream(this.id, this.position, signal, () => this.#opened(), (frame) => this.#take(frame));
        }
      } catch (error) {
        this.#connected = false;
        if (!signal.aborted) this.#report("stream", error);
        if (!signal.aborted && !error.passing) return;
      }
      await pause(document.hidden ? RETRY_MS / 4 : RETRY_MS);
    }
  }

  #opened() {
    this.#connected = true;
    // The stream gives the text so far again.
    this.#drafts = this.#drafts.filter((draft) => draft.endedAt !== null);
    this.#report("stream", null);
    this.#refresh();
  }

  #take({ seq, type, body }) {
    if (type === "gates") {
      for (const gate of body.gates) this.#openGates.set(gate.id, { gate, seq: 0 });
      return this.#refresh();
    }
    const inTurn = (draft) => draft.endedAt === null && draft.turn === body.turn_id && draft.loop === body.loop_id;
    if (type === "TokenDelta") {
      let draft = this.#drafts.find((d) => inTurn(d) && d.step === body.step_id && d.channel === body.channel);
      if (!draft) {
        const { turn_id: turn, loop_id: loop, step_id: step, channel } = body;
        this.#drafts.push((draft = { turn, loop, step, channel, endedAt: null, text: "", node: draftNode(channel) }));
      }
      draft.text += body.text;
    } else if (ENDS_DRAFTS.includes(type)) {
      const oneStep = ENDS_STEP.includes(type) && body.step_id;
      for (const draft of this.#drafts.filter(inTurn)) {
        if (!oneStep || !draft.step || draft.step === body.step_id) draft.endedAt = seq ?? 0;
      }
    }
    if (seq === null) return this.#paintDraftsSoon();
    this.position = seq;
    if (type === "GateOpened") this.#openGates.set(body.gate.id, { gate: body.gate, seq });
    if (type === "GateResolved") this.#openGates.delete(body.gate_id);
    // What someone is reading further up must not slide out of the window.
    if (this.#view && !atEnd()) this.#windowEvents = Math.min(this.#windowEvents + 1, this.#view.max_events);
    if (this.#place.at === null) this.#refresh();
    else this.#drawControls();
  }

  async #refresh(scrolling = {}) {
    this.#stale = { ...this.#stale, ...scrolling };
    if (this.#refreshing || this.position === null) return;
    this.#refreshing = true;
    while (this.#stale && !this.#closed.signal.aborted) {
      const wishes = this.#stale;
      this.#stale = false;
      try {
        await this.#load(wishes);
        await pause(REFRESH_MS);
      } catch (error) {
        this.#report("view", error);
        if (!error.passing) break;
        this.#stale = { ...wishes, ...this.#stale };
        await pause(RETRY_MS);
      }
    }
    this.#refreshing = false;
  }

  async #load(scrolling) {
    const place = this.#place;
    const at = place.at ?? this.position;
    const view = await this.#get("view", { at, events: this.#windowEvents });
    let events = [];
    if (place.tab === "events") {
      const limit = Math.min(this.#windowEvents, view.max_events);
      ({ events, more: view.earlier } = await this.#get("history", { before: view.last_seq + 1, limit }, exactNumbers));
      Object.assign(view, { first_seq: events[0]?.seq, cut_short: events.length < limit });
    }
    if (place !== this.#place || this.#closed.signal.aborted) return;
    this.#view = Object.assign(view, { at, events });
    this.#draw(scrolling);
    this.#report("view", view.damage && new Problem(view.damage, 500));
  }

  #draw({ toEnd, keepFromEnd }) {
    const [view, scroller, live] = [this.#view, $("scroller"), this.#place.at === null];
    const follow = toEnd || (atEnd() && !keepFromEnd);
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    const context = {
      depth: 0,
      running: false,
      draftPlaces: (this.#draftPlaces = new Map()),
      canAnswer: live && view.can.answer,
      answer: (gate, action, text) => this.#answer(gate, action, text),
      linkTo: (seq) => linkTo({ session: this.id, at: seq }),
    };
    const earlierGates = [...this.#openGates.values()]
      .filter(({ gate, seq }) => live && view.earlier && seq <= view.at && !view.open_gates.includes(gate.id))
      .map(({ gate }) => ({ kind: "gate", key: gate.id, gate, answer: null }));
    drawItems($("transcript"), [...view.items, ...earlierGates], context);
    drawEvents(view.events);
    const raw = this.#place.tab === "events";
    [$("transcript").hidden, $("events").hidden] = [raw, !raw];
    $("earlier").hidden = !view.earlier;
    $("empty").hidden = view.last_seq > 0;
    $("interrupt").hidden = !(live && view.can.interrupt && context.running);
    this.#paintDrafts();
    this.#drawControls();
    if (follow) scroller.scrollTop = scroller.scrollHeight;
    else if (keepFromEnd) scroller.scrollTop = scroller.scrollHeight - fromEnd;
  }

  #paintDraftsSoon() {
    if (this.#painting) return;
    this.#painting = true;
    requestAnimationFrame(() => {
      this.#painting = false;
      if (this.#closed.signal.aborted) return;
      const follow = atEnd();
      this.#paintDrafts();
      if (follow) $("scroller").scrollTop = $("scroller").scrollHeight;
    });
  }

  #paintDrafts() {
    const shownUpTo = this.#place.at === null ? (this.#view?.at ?? -1) : this.position;
    this.#drafts = this.#drafts.filter((draft) => draft.endedAt === null || draft.endedAt > shownUpTo);
    const shown = this.#place.at === null ? this.#drafts : [];
    const nodes = new Set(shown.map((draft) => draft.node));
    for (const node of $("transcript").querySelectorAll(".draft")) if (!nodes.has(node)) node.remove();
    for (const { node, text, turn } of shown) {
      setText(node.lastChild, text);
      const place = this.#draftPlaces.get(turn) ?? $("transcript");
      if (node.parentNode !== place) place.append(node);
    }
  }

  async #answer(gate, action, text) {
    // The same answer goes under the same id, so trying again after a lost reply is safe.
    const key = JSON.stringify([gate.id, action, text]);
    if (!this.#answerIds.has(key)) this.#answerIds.set(key, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    const body = { gate_id: gate.id, action, text, answer_id: this.#answerIds.get(key) };
    await call(sessionPath(this.id, "answer"), { body });
    refreshList();
  }

  #report(source, problem) {
    this.#troubles[source] = problem;
    if (!this.#closed.signal.aborted) this.#drawControls();
  }

  #drawControls() {
    const { at, tab } = this.#place;
    const troubles = Object.values(this.#troubles).filter(Boolean);
    const trouble = troubles.find((problem) => !problem.passing) ?? troubles[0];
    const damaged = trouble && !trouble.passing && /^(Replay(Read|Decode)|Blob)/.test(trouble.name);
    let [state, label] = this.#connected ? ["live", "Live"] : ["connecting", "Connecting"];
    if (at !== null) [state, label] = ["past", `As of seq ${at.toLocaleString()}`];
    if (trouble?.passing) [state, label] = ["reconnecting", "Reconnecting"];
    else if (trouble) [state, label] = ["broken", damaged ? "Damaged" : "Stopped"];
    $("status").className = `status ${state}`;
    setText($("status"), label);

    let text = trouble ? `${trouble.name}: ${trouble.message}` : "";
    if (trouble?.passing) text = `Reconnecting: ${trouble.message}. Nothing will be missed.`;
    if (damaged) text = `The journal is damaged at seq ${trouble.seq} (${trouble.name}). What is shown is intact, but it is not the end.`;
    Object.assign($("banner"), { hidden: !trouble, className: state });
    setText($("banner"), text);

    const shown = at ?? (this.#view?.damage ? this.#view.last_seq : this.position);
    $("slider").max = Math.max(this.position ?? 0, at ?? 0);
    if (!$("slider").matches(":active")) $("slider").value = shown ?? 0;
    if (!$("seq").dataset.edited) $("seq").value = shown ?? "";
    $("live").ariaPressed = at === null;
    $("show-transcript").ariaPressed = tab !== "events";
    $("show-events").ariaPressed = tab === "events";
  }
}

function atEnd() {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  return scrollHeight - scrollTop - clientHeight < 48;
}
