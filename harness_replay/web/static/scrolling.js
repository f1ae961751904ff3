// Keeping the reader's place while what is around it changes.

import { $ } from "./dom.js";

const shownRows = () => [...$("scroller").querySelectorAll(".page > :not([hidden]) [data-seq]")];
const depthOf = (row) => row.getBoundingClientRect().top - $("scroller").getBoundingClientRect().top;

export function atEnd() {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  return scrollHeight - scrollTop - clientHeight < 48;
}

export function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

// The first rows on the screen. One of them may move or go when the window changes.
export function takeAnchors() {
  const rows = shownRows();
  const first = rows.findIndex((row) => depthOf(row) + row.offsetHeight > 0);
  return rows
    .slice(first, first + 3)
    .map((row) => ({ key: row.itemKey, seq: Number(row.dataset.seq), depth: depthOf(row) }));
}

function rowFor(seq, rows) {
  const exact = rows.filter((row) => Number(row.dataset.seq) === seq || row.seqs?.includes(seq));
  const near = rows.find((row) => Number(row.dataset.seq) >= seq) ?? rows.at(-1);
  return exact.length ? exact : [near].filter(Boolean);
}

export function returnTo(anchors) {
  const rows = shownRows();
  const same = anchors.map(({ key, seq }) =>
    rows.find((row) => row.itemKey === key && Number(row.dataset.seq) === seq),
  );
  const kept = Math.max(same.findIndex(Boolean), 0);
  const row = anchors.length && (same[kept] ?? rowFor(anchors[0].seq, rows)[0]);
  if (row) $("scroller").scrollTop += depthOf(row) - (same[kept] ? anchors[kept].depth : 40);
}

export function unmark() {
  for (const row of $("scroller").querySelectorAll(".found")) row.classList.remove("found");
}

// Marks and opens what the record at a seq shows as.
export function reveal(seq) {
  const rows = rowFor(seq, shownRows());
  for (const row of rows) {
    row.classList.add("found");
    if (row.matches("details")) row.open = true;
  }
  if (rows.length) $("scroller").scrollTop += depthOf(rows[0]) - 90;
}
