// Where the page is (kept in the URL's fragment), its controls and its keys.

let page = null;

function here() {
  const params = new URLSearchParams(location.hash.slice(1));
  const at = /^\d{1,15}$/.test(params.get("at")) ? Number(params.get("at")) : null;
  return { session: params.get("session") || null, at, tab: params.get("tab") };
}

function linkTo(place) {
  return `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value != null))}`;
}

function go(changes) {
  history.replaceState(null, "", linkTo({ ...here(), ...changes }));
  navigate();
}

function navigate() {
  const { session, ...place } = here();
  if (page?.id !== session) {
    page?.close();
    page = session === null ? null : new SessionPage(session);
  }
  document.body.classList.toggle("in-session", page !== null);
  document.title = page ? `${session} · harness-replay` : "harness-replay";
  [$("welcome").hidden, $("session").hidden] = [page !== null, page === null];
  page?.show(place);
  drawList();
}

function stepSeq(by) {
  if (page?.position != null) go({ at: Math.min(Math.max((here().at ?? page.position) + by, 0), page.position) });
}

function stepSession(by) {
  const links = [...$("sessions").querySelectorAll("a")];
  const link = links[links.findIndex((a) => a.ariaCurrent) + by];
  link?.focus();
  link?.click();
}

const KEYS = {
  "/": () => $("filter").focus(),
  j: () => stepSession(1),
  k: () => stepSession(-1),
  "[": () => stepSeq(-1),
  "]": () => stepSeq(1),
  l: () => page && go({ at: null }),
  e: () => page && go({ tab: here().tab === "events" ? null : "events" }),
  g: () => document.querySelector(".gate.open")?.focus(),
};

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=range])");
  if (typing && event.key === "Escape") event.target.blur();
  if (typing || event.ctrlKey || event.metaKey || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});

$("filter").oninput = drawList;
$("filter").onkeydown = ({ key, target }) => {
  if (key !== "Enter" || !target.value) return;
  const links = $("sessions").querySelectorAll("a");
  location.hash = links.length === 1 ? links[0].hash : linkTo({ session: target.value });
};
$("more-sessions").onclick = () => {
  list.pages += 1;
  refreshList();
};
$("slider").oninput = ({ target }) => {
  $("seq").value = target.value;
  // Browsers limit how often the URL may change, so a drag records only where it ends.
  page.show({ at: target.valueAsNumber, tab: here().tab });
};
$("slider").onchange = ({ target }) => go({ at: target.value === target.max ? null : target.value });
$("seq").oninput = ({ target }) => (target.dataset.edited = "yes");
$("seq").onchange = ({ target }) => {
  delete target.dataset.edited;
  go({ at: /^\d{1,15}$/.test(target.value.trim()) ? target.value.trim() : null });
};
$("live").onclick = () => go({ at: null });
$("show-transcript").onclick = () => go({ tab: null });
$("show-events").onclick = () => go({ tab: "events" });
$("earlier").onclick = () => page.showEarlier();
$("interrupt").onclick = () => page.interrupt();
$("skip").onclick = () => $("scroller").focus();

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("harness-replay-theme") ?? "";
$("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("harness-replay-theme", root.dataset.theme);
};

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => page?.visibilityChanged());
navigate();
pollList();
