// What the URL shows, and the page's controls and keys.

import { offerDownload, offerFork } from "./actions.js";
import { pause } from "./api.js";
import { leaveApprovals, moreApprovals, refreshApprovals } from "./approvals.js";
import { inspectHint, openDialog } from "./boxes.js";
import { $ } from "./dom.js";
import { wholeNumber } from "./format.js";
import { drawList, loadMore, refreshList, showList } from "./list.js";
import { dismiss } from "./notices.js";
import { adjust, currentVisit, here, jump, NOWHERE } from "./place.js";
import { SessionPage } from "./session.js";

const POLL_MS = 2500;
const TYPING_MS = 250;

let page = null;
let steppedTo = null;
let typingTimer = null;

const inApprovals = () => here().view === "approvals" && page === null;

function navigate() {
  const place = here();
  if ((page?.id ?? null) !== place.session) {
    page?.close();
    dismiss();
    page = place.session === null ? null : new SessionPage(place.session);
  }
  document.body.classList.toggle("in-main", page !== null || inApprovals());
  document.title = page ? `${place.session} · harness-replay` : "harness-replay";
  [$("session").hidden, $("approvals").hidden] = [page === null, !inApprovals()];
  $("welcome").hidden = page !== null || inApprovals();
  $("show-approvals").ariaPressed = inApprovals();
  page?.show(place, currentVisit());
  if (inApprovals()) refreshApprovals();
  else leaveApprovals();
  showList();
}

// A page has one stream only, so all else is polled: one request at a time, in turns.
async function poll() {
  for (let round = 0; ; round++) {
    await pause(POLL_MS);
    if (document.hidden) continue;
    if (round % 2 && inApprovals()) await refreshApprovals();
    else if (round % 2 && page?.mayChangeSilently) await page.check();
    else await refreshList();
  }
}

// Past the end is the end, which goes on live.
function goToSeq(seq, options) {
  jump({ at: seq > page.position ? null : Math.max(seq, 0) }, options);
}

// A run of steps is one jump, so Back undoes it whole.
function stepSeq(by) {
  if (page?.position == null) return;
  goToSeq(page.shownAt + by, { instead: steppedTo === currentVisit() });
  steppedTo = currentVisit();
}

function stepSession(by) {
  const links = [...$("sessions").querySelectorAll("a")];
  const link = links[links.findIndex((each) => each.ariaCurrent) + by];
  link?.focus();
  link?.click();
}

const KEYS = {
  "/": () => $("filter").focus(),
  j: () => stepSession(1),
  k: () => stepSession(-1),
  a: () => $("show-approvals").click(),
  "[": () => stepSeq(-1),
  "]": () => stepSeq(1),
  l: () => page && jump({ at: null }),
  e: () => page && adjust({ tab: here().tab === "events" ? null : "events" }),
  g: () => document.querySelector("main > :not([hidden]) .gate.open")?.focus(),
};

document.addEventListener("keydown", (event) => {
  if (document.querySelector("dialog")) return;
  const typing = event.target.matches("textarea, input:not([type=range])");
  if (typing && event.key === "Escape") event.target.blur();
  if (typing || event.ctrlKey || event.metaKey || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});

const applyFilters = () => adjust({ q: $("filter").value.trim() || null, owner: $("owner").value.trim() || null });
for (const field of [$("filter"), $("owner")]) {
  field.oninput = () => {
    clearTimeout(typingTimer);
    typingTimer = setTimeout(applyFilters, TYPING_MS);
  };
}
$("filter").onkeydown = async ({ key, target: { value } }) => {
  if (key !== "Enter" || !value.trim()) return;
  applyFilters();
  await showList();
  const links = [...$("sessions").querySelectorAll("a")];
  const named = links.some((link) => new URLSearchParams(link.hash.slice(1)).get("session") === value);
  if (named || !links.length) jump({ ...NOWHERE, session: value });
  else links[0].click();
};
for (const chip of $("chips").children) chip.onclick = () => adjust({ show: chip.value || null });

// Browsers limit how often the URL may change, so a drag records only where it ends.
$("slider").oninput = ({ target }) => page.preview(target.valueAsNumber);
$("slider").onchange = ({ target }) => jump({ at: target.value === target.max ? null : target.value });

function leaveSeqField(keep) {
  const field = $("seq");
  const typed = keep && field.value !== field.defaultValue ? wholeNumber(field.value) : null;
  field.value = field.defaultValue;
  if (typed !== null && page?.position != null) goToSeq(typed);
}
$("seq").onblur = () => leaveSeqField(true);
$("seq").onkeydown = ({ key }) => {
  if (key === "Enter" || key === "Escape") leaveSeqField(key === "Enter");
};

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("harness-replay-theme") ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("harness-replay-theme", root.dataset.theme);
}

const INTERNAL = "Requests to models, what tools ran with and returned, and the text of errors are internal.";
const CLICKS = {
  theme: switchTheme,
  skip: () => $("scroller").focus(),
  "more-sessions": loadMore,
  "more-approvals": moreApprovals,
  "show-approvals": () => jump({ ...NOWHERE, view: "approvals" }),
  "show-transcript": () => adjust({ tab: null }),
  "show-events": () => adjust({ tab: "events" }),
  live: () => jump({ at: null }),
  start: () => page.showStart(),
  earlier: () => page.showEarlier(),
  later: () => page.showLater(),
  end: () => page.showEnd(),
  interrupt: () => page.post("interrupt", {}),
  fork: () => offerFork(page.id, here().at ?? page.position),
  download: () => offerDownload(page.id),
  "inspect-off": () => openDialog("Inspecting is off", "form", inspectHint(INTERNAL, {})),
};
for (const [id, onclick] of Object.entries(CLICKS)) $(id).onclick = onclick;
for (const back of document.querySelectorAll(".back")) back.onclick = () => jump(NOWHERE);

addEventListener("moved", navigate);
addEventListener("popstate", navigate);
addEventListener("damage", drawList);
addEventListener("acted", () => {
  refreshList();
  if (inApprovals()) refreshApprovals();
});
document.addEventListener("visibilitychange", () => page?.visibilityChanged());
navigate();
poll();
