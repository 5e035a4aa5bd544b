// Formats words and numbers for the page.

import { h } from "../shared/dom.js";

const MARKS = { healthy: "✓", broken: "✕", online: "●", joining: "◌", draining: "◐", unreachable: "✕" };
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const number = (value) => compact.format(Math.round(value * 10) / 10);
export const count = (value, noun) => `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
export const range = ({ start, end }) => `${start}:${end}`;
export const nameOf = (row) => row.span.server_info.public_name ?? row.short_peer_id;
export const rowsOf = (model) => [...model.server_rows, ...model.draining_rows];

/** A percentage, rounded down so that only full availability reads 100%. */
export const percent = (fraction) => `${Math.floor(fraction * 1000 + 1e-6) / 10}%`;

/** A state's badge: a symbol and a word, so that it does not depend on colour alone. */
export const badge = (state) => h(`span.badge.${state}`, h("span", { "aria-hidden": true }, MARKS[state]), ` ${state}`);

export function ranges(list) {
  return list.slice(0, 6).map(range).join(", ") + (list.length > 6 ? ` and ${list.length - 6} more ranges` : "");
}

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}
