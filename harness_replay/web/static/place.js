// Where the page is. The URL's fragment holds it, so every view has a link.

import { el } from "./dom.js";
import { wholeNumber } from "./format.js";

// `at` is the seq as of which a session is shown, and `seq` the one to scroll to.
export function here() {
  const params = new URLSearchParams(location.hash.slice(1));
  const texts = ["session", "tab", "view", "q", "owner", "show"].map((name) => [name, params.get(name) || null]);
  return { ...Object.fromEntries(texts), at: wholeNumber(params.get("at")), seq: wholeNumber(params.get("seq")) };
}

const fragment = (place) => `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value != null))}`;
const newVisit = () => ({ visit: Math.random() });

// Names an entry of the browser's history, so that Back can return to what was on the screen.
export function currentVisit() {
  if (!history.state?.visit) history.replaceState(newVisit(), "");
  return history.state.visit;
}

// A change of place that Back undoes. With `instead`, it takes the place of the last one.
export function jump(changes, { instead = false } = {}) {
  const url = fragment({ ...here(), seq: null, ...changes });
  history[instead || url === fragment(here()) ? "replaceState" : "pushState"](newVisit(), "", url);
  dispatchEvent(new Event("moved"));
}

// A change of tab or filter, which keeps the place.
export function adjust(changes) {
  history.replaceState(history.state, "", fragment({ ...here(), ...changes }));
  dispatchEvent(new Event("moved"));
}

export const NOWHERE = { session: null, view: null, at: null, seq: null, tab: null };

// A click keeps the list's filters as they are at that time.
export function linkTo(place, props, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    jump({ ...NOWHERE, ...place });
  };
  return el("a", { href: fragment(place), onclick, ...props }, ...children);
}
