// Renders the page's summary sentences and headline figures.

import { h, snippet } from "../shared/dom.js";
import { isEven } from "./blocks.js";
import { mean } from "./charts.js";
import { badge, count, nameOf, number, percent, range, ranges } from "./format.js";

export function modelLink(model, current) {
  const facts = model.route ? `${number(model.route.tokens_per_second)} tokens/s` : `lacks ${ranges(model.missing_blocks)}`;
  return h(
    "a.card",
    { href: `#${model.id}`, "aria-current": model === current ? "true" : null },
    h("strong", model.short_name),
    h("span.small", badge(model.state), h("span.muted", ` · ${facts}`)),
  );
}

export function origin(model) {
  const parts = [
    count(model.num_blocks, "block"),
    model.repository ? "from the Hugging Face Hub" : "served from folders",
    model.dht_prefix && `prefix ${model.dht_prefix}`,
    `weights ${model.fingerprint.slice(0, 8)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export function verdict(model) {
  return [badge(model.state), !model.route && h("span.small", `No working server holds blocks ${ranges(model.missing_blocks)}`)];
}

export function figures(model, day) {
  const online = model.server_rows.filter((row) => row.state === "online").length;
  const others = model.server_rows.length + model.draining_rows.length - online;
  const spare = Math.min(...model.holders) - 1;
  const items = [
    ["Speed", model.route ? number(model.route.tokens_per_second) : "–", "tokens/s for one user"],
    ["Capacity", model.route ? number(Math.min(...model.capacity)) : "–", "tokens/s, before batching"],
    ["Servers", number(online), others ? `online, and ${others} not` : "online"],
    ["Can lose", spare < 0 ? "–" : number(spare), `server${spare === 1 ? "" : "s"} and still work`],
    ["Availability", day?.points.length ? percent(mean(day, "availability")) : "–", "as watched in the last day"],
  ];
  return items.map(([name, value, unit]) => h("div", h("dt", name), h("dd", h("b", value), h("span.muted.small", unit))));
}

export function route(model) {
  if (!model.route) return [];
  const rows = new Map(model.server_rows.map((row) => [row.peer_id, row]));
  const hops = model.route.hops.map((hop) => h("li", h("b", range(hop)), ` ${nameOf(rows.get(hop.peer_id))}`));
  return [h("span.muted.small", "Best route from here"), h("ol.small", hops)];
}

export function donate(model) {
  const { needed } = model;
  let advice = ["A new server would help most on blocks ", h("b", range(needed)), "."];
  if (!model.holders[needed.start]) advice.push(" Nobody holds them.");
  else if (isEven(model) && range(needed) === `0:${model.num_blocks}`) advice = ["The blocks are evenly served, so a new server helps anywhere."];
  return [
    h("h3", "Where to donate"),
    h("p", advice, " It finds its place by itself."),
    snippet("Donate a machine", model.commands.serve),
    !model.repository && h("p.muted.small", "You need a copy of the same weights. Ask the swarm’s operator."),
  ];
}

export function use(model) {
  return [
    h("h3", "Use this model"),
    snippet("Chat in a terminal", model.commands.chat),
    snippet("Python", model.commands.python),
    h("p.muted.small", "Servers can read your prompts."),
  ];
}

export function empty(state) {
  return [
    h("h2", "No models yet"),
    h("p", "No server has announced itself. One will appear here within seconds of starting."),
    snippet("Start a server", state.serve_command),
  ];
}

export function contributors(board) {
  const line = ({ name, block_hours, blocks }) =>
    h("tr", h("td", name), h("td.numeric", block_hours < 0.1 ? "< 0.1" : number(block_hours)), h("td.numeric", blocks || "–"));
  const head = h("thead", h("tr", h("th", "Name"), h("th.numeric", "Block-hours"), h("th.numeric", "Blocks now")));
  return [
    h("h3", "Contributors"),
    board.length ? h("table", head, h("tbody", board.slice(0, 10).map(line))) : h("p.muted", "Nobody has served yet."),
    h("p.muted.small", "Start your server with ", h("code", "--public_name"), " to be named here."),
  ];
}
