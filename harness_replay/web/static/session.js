// One session on the page. The server folds a window of it, and this asks for the right one.
//
// A live window is always fetched as of the stream's position, and a draft is removed in the same
// paint that shows its stored step. So no sentence shows twice, or vanishes in between.

import { call, Problem, pause, readStream, sessionPath } from "./api.js";
import { damageMet, drawControls, isDamage } from "./controls.js";
import { $ } from "./dom.js";
import { Drafts } from "./drafts.js";
import { notifyOf } from "./notices.js";
import { adjust } from "./place.js";
import { drawEvents } from "./raw.js";
import { atEnd, returnTo, reveal, scrollToEnd, takeAnchors, unmark } from "./scrolling.js";
import { drawItems } from "./transcript.js";

const WINDOW_EVENTS = 150;
const MORE_EVENTS = 300;
const RETRY_MS = 2000;
// A span is so many `events` up to the seq `around`, and so many `forward` of it.
const TAIL = { events: WINDOW_EVENTS };
// By visit, the span and the scrolling that Back returns to.
const leftAt = new Map();

export class SessionPage {
  #closed = new AbortController();
  #connection = null;
  #drafts = new Drafts();
  #draftPlaces = new Map();
  #view = null;
  #span = TAIL;
  // Where to scroll once the next window is drawn.
  #scroll = null;
  #otherTab = null;
  #refreshing = false;
  #stale = false;
  #following = false;
  #connected = false;
  #troubles = { stream: null, view: null };
  #painting = false;
  #place = { at: null, tab: null };
  #visit = null;
  // The last public seq that is known. Null until the first window has come.
  position = null;

  constructor(id) {
    this.id = id;
  }

  get shownAt() {
    return this.#place.at ?? this.position;
  }

  // No event tells that a writer has died or a deadline has passed.
  get mayChangeSilently() {
    return this.#place.at === null && Boolean(this.#view?.busy || this.#view?.info.open_gates);
  }

  close() {
    this.#remember();
    this.#closed.abort();
    for (const part of ["transcript", "events"]) $(part).replaceChildren();
  }

  show(place, visit) {
    const old = this.#place;
    if (visit !== this.#visit) {
      this.#remember();
      const around = place.seq !== null && { around: place.seq, events: WINDOW_EVENTS / 3, forward: WINDOW_EVENTS };
      const fresh = around ? [around, () => reveal(place.seq)] : [TAIL, scrollToEnd];
      [this.#span, this.#scroll] = leftAt.get(visit) ?? fresh;
      this.#otherTab = null;
      unmark();
    } else if (place.tab !== old.tab) this.#switchTab();
    else if (place.at === old.at) return;
    [this.#place, this.#visit] = [place, visit];
    this.drawControls();
    this.#refresh();
  }

  // While the slider is dragged. Back still returns to where the drag began.
  preview(at) {
    this.show({ ...this.#place, at, seq: null }, Symbol());
  }

  showEarlier() {
    const { first_seq, count, later, max_events } = this.#view;
    this.#move({ around: first_seq - 1, events: MORE_EVENTS, forward: later ? count : max_events });
  }

  showLater() {
    this.#move({ around: this.#view.last_seq, events: this.#view.count, forward: MORE_EVENTS });
  }

  showStart() {
    this.#move({ around: 0, events: 0, forward: MORE_EVENTS }, () => $("scroller").scrollTo(0, 0));
  }

  showEnd() {
    this.#move(TAIL, scrollToEnd);
  }

  // A browser has six connections to a host, so a tab that nobody sees gives its stream up.
  visibilityChanged() {
    if (document.hidden) this.#connection?.abort();
  }

  async post(route, body) {
    await call(sessionPath(this.id, route), { body }).catch(notifyOf);
    dispatchEvent(new Event("acted"));
  }

  async check() {
    const facts = (view) => JSON.stringify([view.writer_died, view.info.open_gates, view.info.title]);
    const now = await this.#get("view", { events: 0 }).catch(() => null);
    if (now && facts(now) !== facts(this.#view)) this.#refresh();
  }

  drawControls() {
    if (this.#closed.signal.aborted) return;
    const troubles = Object.values(this.#troubles).filter(Boolean);
    const trouble = troubles.find((problem) => !problem.passing) ?? troubles[0];
    const { id, position } = this;
    drawControls({ ...this.#place, id, position, trouble, view: this.#view, connected: this.#connected });
  }

  #get(route, query) {
    return call(sessionPath(this.id, route), { query, signal: this.#closed.signal });
  }

  #followsEnd() {
    return !this.#view?.later && atEnd();
  }

  // The span that shows what is shown now, and all that comes after it.
  #pinned() {
    const view = this.#view;
    return this.#span === TAIL && view?.count
      ? { around: view.first_seq - 1, events: 0, forward: view.max_events }
      : this.#span;
  }

  #position() {
    if (this.#scroll) return [this.#span, this.#scroll];
    const anchors = takeAnchors();
    return this.#followsEnd() ? [this.#span, scrollToEnd] : [this.#pinned(), () => returnTo(anchors)];
  }

  #remember() {
    if (this.#view && typeof this.#visit === "number") leftAt.set(this.#visit, this.#position());
  }

  // The other tab opens at the same seq, or exactly as it was left if nobody has scrolled since.
  #switchTab() {
    const [span, scroll] = this.#position();
    const untouched = this.#otherTab && (this.#scroll || this.#otherTab.top === $("scroller").scrollTop);
    [this.#span, this.#scroll] = [span, untouched ? this.#otherTab.scroll : scroll];
    this.#otherTab = { scroll, top: null };
  }

  #move(span, scroll) {
    const anchors = takeAnchors();
    [this.#span, this.#scroll] = [span, scroll ?? (() => returnTo(anchors))];
    this.#refresh();
  }

  async #follow() {
    while (!this.#closed.signal.aborted) {
      this.#connection = new AbortController();
      const signal = AbortSignal.any([this.#closed.signal, this.#connection.signal]);
      try {
        if (!document.hidden)
          await readStream(
            this.id,
            this.position,
            signal,
            () => this.#opened(),
            (frame) => this.#take(frame),
          );
      } catch (error) {
        this.#connected = false;
        if (!signal.aborted) this.#report("stream", error);
        if (!signal.aborted && !error.passing) return;
      }
      await pause(document.hidden ? RETRY_MS / 8 : RETRY_MS);
    }
  }

  #opened() {
    this.#connected = true;
    this.#drafts.forgetOpen();
    if (this.#troubles.stream) this.#refresh();
    this.#report("stream", null);
  }

  #take(frame) {
    this.#drafts.take(frame);
    if (frame.seq === null) return this.#paintDraftsSoon();
    this.position = frame.seq;
    this.drawControls();
    if (this.#place.at !== null || (this.#view?.later && !this.#scroll)) return;
    // What someone is reading further up must not slide out of the window.
    if (!this.#scroll) this.#span = this.#followsEnd() ? TAIL : this.#pinned();
    this.#refresh();
  }

  async #refresh() {
    this.#stale = true;
    if (this.#refreshing) return;
    this.#refreshing = true;
    while (this.#stale && !this.#closed.signal.aborted) {
      this.#stale = false;
      const began = performance.now();
      try {
        await this.#load();
        // A window that is slow to make is made less often.
        await pause(Math.min(Math.max(performance.now() - began, 50), 500));
      } catch (error) {
        if (!(error instanceof Problem)) reportError(error);
        if (error.name === "SessionNotFoundError") this.position ??= 0;
        this.#report("view", error);
        this.#stale ||= error.passing;
        if (error.passing) await pause(RETRY_MS);
      }
      if (this.position !== null && !this.#following) {
        this.#following = true;
        this.#follow();
      }
    }
    this.#refreshing = false;
  }

  async #load() {
    const [place, span] = [this.#place, this.#span];
    const damaged = damageMet.get(this.id)?.seq;
    const view = await this.#get("view", { ...span, at: place.at ?? this.position, tab: place.tab, damaged });
    this.position ??= view.end;
    if (place !== this.#place || span !== this.#span || this.#closed.signal.aborted) return;
    if (place.at > view.end) return adjust({ at: null });
    if (view.damage) damageMet.set(this.id, new Problem(view.damage, 500));
    else if (!this.#troubles.stream) damageMet.delete(this.id);
    this.#draw(view);
    if (view.damage?.seq !== damaged) dispatchEvent(new Event("damage"));
  }

  #draw(view) {
    const [, scroll] = this.#position();
    [this.#view, this.#scroll, this.#troubles.view] = [view, null, null];
    const context = {
      sessionId: this.id,
      at: this.#place.at,
      shownAt: view.at,
      can: view.can,
      inspectIsOn: view.inspect_is_on,
      writerDied: view.writer_died,
      depth: 0,
      draftPlaces: new Map(),
      get: (route, query) => this.#get(route, query),
      retry: (turnId) => this.post("retry", { turn_id: turnId }),
    };
    if (view.items) drawItems($("transcript"), view.items, context);
    else drawEvents(view.events, context);
    this.#draftPlaces = context.draftPlaces;
    [$("transcript").hidden, $("events").hidden] = [!view.items, !view.events];
    this.#paintDrafts();
    this.drawControls();
    scroll();
    if (this.#otherTab) this.#otherTab.top ??= $("scroller").scrollTop;
  }

  #paintDraftsSoon() {
    if (this.#painting) return;
    this.#painting = true;
    requestAnimationFrame(() => {
      this.#painting = false;
      if (this.#closed.signal.aborted) return;
      const follow = this.#followsEnd();
      this.#paintDrafts();
      if (follow) scrollToEnd();
    });
  }

  #paintDrafts() {
    const live = this.#place.at === null && !this.#view?.later;
    this.#drafts.paint(live ? (this.#view?.at ?? -1) : this.position, live && this.#draftPlaces);
  }

  #report(source, problem) {
    if (problem && isDamage(problem)) damageMet.set(this.id, problem);
    this.#troubles[source] = problem;
    this.drawControls();
  }
}
