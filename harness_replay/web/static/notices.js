// What the page tells a person about something that they did.

import { inWords } from "./api.js";
import { $, button, el, setText, span } from "./dom.js";

// It stays until it is dismissed, or the person goes elsewhere.
export function notify(text, { untilReached = false } = {}) {
  const words = span(untilReached ? "until-reached" : "", text);
  $("notice").replaceChildren(words, button("Dismiss", dismiss, "quiet"));
}

export const dismiss = () => $("notice").replaceChildren();
export const notifyOf = (error) => notify(inWords(error), { untilReached: error.name === "Unreachable" });
export const problemLine = () => el("p", { className: "problem", role: "alert" });

export function showProblem(line, error) {
  setText(line, error ? inWords(error) : "");
  line.classList.toggle("until-reached", error?.name === "Unreachable");
}

addEventListener("reached", () => {
  if ($("notice").querySelector(".until-reached")) dismiss();
  for (const line of document.querySelectorAll(".until-reached")) showProblem(line, null);
});
