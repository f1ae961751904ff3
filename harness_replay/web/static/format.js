// Times, durations and counts as people read them.

const dayAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export function moment(text) {
  const date = new Date(text ?? Number.NaN);
  return Number.isNaN(date.getTime()) ? "" : dayAndTime.format(date);
}

export function ago(text) {
  const minutes = Math.floor((Date.now() - new Date(text ?? Number.NaN)) / 60000);
  if (Number.isNaN(minutes)) return "";
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}

export function duration(seconds) {
  if (typeof seconds !== "number") return "";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
}

export const counted = (count, thing) => `${count.toLocaleString()} ${thing}${count === 1 ? "" : "s"}`;

export function tokens(usage) {
  return usage ? `${usage.input_tokens.toLocaleString()} in · ${usage.output_tokens.toLocaleString()} out` : "";
}

export const joined = (...facts) => facts.filter(Boolean).join(" · ");

// A whole number, with or without separators between its thousands. Null for any other text.
export function wholeNumber(text) {
  const digits = (text ?? "").trim();
  return /^(\d+|\d{1,3}([,.'_\s]\d{3})+)$/.test(digits) ? Math.min(Number(digits.replace(/\D/g, "")), 1e15) : null;
}
