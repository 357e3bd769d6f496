// Numbers, times and values as short text.

const numbers = new Intl.NumberFormat("en");

export const number = (n) => numbers.format(n);

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  return `${(ms / 60_000).toFixed(1)} min`;
}

export const tokens = (usage) => (usage?.input_tokens ?? 0) + (usage?.output_tokens ?? 0);

/** Empty if the price is unknown, which is not the same as free. */
export function cost(usage) {
  if (!usage?.requests || usage.cost == null) return "";
  if (usage.cost > 0 && usage.cost < 0.0001) return "<$0.0001";
  return `$${usage.cost.toFixed(usage.cost && usage.cost < 1 ? 4 : 2)}`;
}

export const facts = (...parts) => parts.filter(Boolean).join(" · ");

/** The mark of tokens that were estimated, since a provider reported none. */
export const about = (usage) => (usage?.estimated ? "≈" : "");

export const spent = (ms, usage) =>
  facts(duration(ms), tokens(usage) && about(usage) + count(tokens(usage), "token"), cost(usage));

export function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(time * 1000).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

export const moment = (time) =>
  new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/** Characters that reorder text are spelled out, so that a value is what it looks like. */
export const json = (value, indent = 2) =>
  JSON.stringify(value, null, indent).replace(
    /[\u202a-\u202e\u2066-\u2069]/g,
    (c) => `\\u${c.charCodeAt(0).toString(16)}`,
  );

export const signature = (args) =>
  Object.entries(args ?? {})
    .map(([name, value]) => `${name}=${json(value, 0)}`)
    .join(", ");
