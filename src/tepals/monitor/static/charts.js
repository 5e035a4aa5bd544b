// A model's history, as small bar charts. Where the monitor was not watching there is no bar, and no baseline.

import { h } from "../shared/dom.js";
import { number, percent } from "./format.js";

export const PERIODS = { hour: "Hour", day: "Day", week: "Week", quarter: "90 days" };

const CHARTS = [
  { key: "availability", title: "Availability", write: percent, top: 1 },
  { key: "servers", title: "Servers online", write: number },
  { key: "tokens_per_second", title: "One user’s tokens/s", write: number },
  { key: "capacity", title: "Capacity, tokens/s", write: number },
];

export function mean({ points }, key) {
  const sum = (weigh) => points.reduce((total, point) => total + point.watched_seconds * weigh(point), 0);
  return sum((point) => point[key]) / sum(() => 1);
}

function chart(series, { key, title, write, top }) {
  const length = series.end - series.start;
  const parts = length > 86400 ? { month: "short", day: "numeric" } : { hour: "numeric", minute: "2-digit" };
  const when = (time, options = parts) => new Date(time * 1000).toLocaleString([], options);
  const most = top ?? Math.max(...series.points.map((point) => point[key]));
  const bars = series.points.map((point) => {
    const style = {
      left: `${(100 * (point.time - series.start)) / length}%`,
      width: `${(100 * series.step) / length}%`,
      "--height": `${most ? (100 * point[key]) / most : 0}%`,
    };
    return h("i", { style, title: `${when(point.time, { dateStyle: "medium", timeStyle: "short" })}: ${write(point[key])}` });
  });
  const summary = `mean ${write(mean(series, key))}`;
  return h(
    `figure.${key}`,
    h("figcaption.spread", h("span", title), h("span.muted", summary)),
    h("div.plot", { role: "img", "aria-label": `${title}: ${summary}` }, h("span.muted", write(most)), bars),
    h("div.spread.muted", h("span", when(series.start)), h("span", "now")),
  );
}

export function charts(series) {
  if (!series) return h("p.muted", "The history has not loaded.");
  if (!series.points.length) return h("p.muted", "Nothing has been recorded in this period yet.");
  return CHARTS.map((each) => chart(series, each));
}
