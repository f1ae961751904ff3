// Stored pictures and files. They are fetched with the page's token, and never from a stored URL.

import { request } from "./api.js";
import { fill, openDialog } from "./boxes.js";
import { button, div, el } from "./dom.js";
import { notifyOf } from "./notices.js";

const PICTURE = /^image\/(png|jpeg|gif|webp|avif|bmp)\b/i;

const nearby = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    nearby.unobserve(target);
    target.load();
  }
});

export async function saveFile(response, name) {
  const href = URL.createObjectURL(new Blob([await response.blob()], { type: "application/octet-stream" }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

async function loadedImage(fetchIt, alt) {
  const image = el("img", { src: URL.createObjectURL(await (await fetchIt()).blob()), alt });
  try {
    await image.decode();
  } catch {
    throw new Error("the stored data is not a picture that this browser can draw");
  } finally {
    URL.revokeObjectURL(image.src);
  }
  return image;
}

export function mediaNode({ text, name, type, stored_at: at }, context) {
  const fetchIt = () => request(`chat/${encodeURIComponent(context.sessionId)}/media`, { query: { at } });
  const save = async () => saveFile(await fetchIt(), name ?? "file");
  const saving = at && button("Download", () => save().catch(notifyOf), "small");
  const caption = el("figcaption", {}, text, saving);
  if (!at || !PICTURE.test(type)) return el("figure", {}, caption);

  const openFull = () => {
    const full = div("");
    openDialog(text, "picture", full);
    fill(full, () => loadedImage(fetchIt, text));
  };
  const frame = div("thumbnail");
  const thumbnail = async () => {
    const image = await loadedImage(fetchIt, text);
    return el("button", { onclick: openFull, title: "Open at full size" }, image);
  };
  frame.load = () => fill(frame, thumbnail);
  nearby.observe(frame);
  return el("figure", {}, frame, caption);
}
