// Fetches the state every two seconds, and shows it.

import { $, h, onClick, show } from "../shared/dom.js";
import { blocksPicture } from "./blocks.js";
import { PERIODS, charts } from "./charts.js";
import { count, nameOf } from "./format.js";
import { serverTable, sortBy, table } from "./servers.js";
import * as summary from "./summary.js";

const POLL_MS = 2000;
const HISTORY_MS = 10_000;
const PATIENCE_MS = 20_000;

let state = null;
let reachable = true;
let period = "hour";
let shownId = null; // so that the page stays on one model when their order changes
const histories = new Map(); // by URL: {at, series}

async function get(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

/** A model's cached history. A stale one is fetched again, and the page redrawn when it arrives. */
function history(model, span) {
  const address = `api/v1/history/${model.id}?period=${span}`;
  const entry = histories.get(address) ?? histories.set(address, { at: 0 }).get(address);
  if (Date.now() - entry.at > (entry.series?.points.length ? HISTORY_MS : POLL_MS)) {
    entry.at = Date.now();
    get(address).then((series) => ((entry.series = series), render()), () => {});
  }
  return entry.series;
}

function renderModel(model) {
  const sought = $("filter").value.trim().toLowerCase().replace(/^…/, "");
  const matches = (row) => `${nameOf(row)} ${row.peer_id}`.toLowerCase().includes(sought);
  const [rows, more] = serverTable(model, matches, state.last_updated);
  const choices = Object.entries(PERIODS).map(([name, label]) =>
    h("button", { type: "button", "data-period": name, "aria-pressed": name === period }, label),
  );
  const parts = {
    name: model.name,
    origin: summary.origin(model),
    verdict: summary.verdict(model),
    figures: summary.figures(model, history(model, "day")),
    blocks: blocksPicture(model, (row) => sought && matches(row)),
    route: summary.route(model),
    servers: rows,
    more,
    periods: choices,
    charts: charts(history(model, period)),
    donate: summary.donate(model),
    use: summary.use(model),
  };
  for (const [id, content] of Object.entries(parts)) show($(id), content);
}

function trouble() {
  if (!reachable) return `The monitor is not answering${state ? ", so what follows is out of date" : ""}. This page will keep trying.`;
  if (!state.connected) return "The monitor cannot reach any peer, so it cannot tell how the swarm is. It will keep trying.";
  if (!state.bootstrap_states.includes("online")) return "No bootstrap node answers. Running servers go on, but newcomers may be unable to join.";
  return "";
}

function render() {
  show($("trouble"), trouble());
  $("trouble").hidden = !trouble();
  const updated = state ? ` · updated ${new Date(state.last_updated * 1000).toLocaleTimeString()}` : "";
  show($("pulse"), (reachable ? "● Live" : "✕ Offline") + updated);
  if (!state) return;

  const models = state.model_reports;
  const withId = (id) => models.find((each) => each.id === id);
  const model = withId(location.hash.slice(1)) ?? withId(shownId) ?? models[0];
  shownId = model?.id;
  document.title = `${model ? `${model.short_name}: ${model.state} · ` : ""}Tepals swarm health`;
  $("empty").hidden = Boolean(model);
  for (const id of ["model", "donate", "use"]) $(id).hidden = !model;
  $("models").hidden = models.length < 2;
  $("swarm").hidden = false;
  const leftOut = state.models_left_out > 0 && h("p.muted", `and ${count(state.models_left_out, "smaller model")}`);
  show($("models"), models.map((each) => summary.modelLink(each, model)), leftOut);
  model ? renderModel(model) : show($("empty"), summary.empty(state));
  show($("contributors"), summary.contributors(state.contributors));
  const up = state.bootstrap_states.filter((each) => each === "online").length;
  show($("bootstraps"), `${up} of ${count(state.bootstrap_states.length, "bootstrap node")} online`);
}

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

async function refresh() {
  if (document.hidden && state) return;
  try {
    [state, reachable] = [await get("api/v1/state"), true];
  } catch {
    reachable = false;
  }
  render();
}

$("check").addEventListener("submit", async (event) => {
  event.preventDefault();
  const typed = $("peer").value.trim().split("/").pop(); // people paste whole addresses, which stay in the browser
  const rows = state.model_reports.flatMap((model) => model.server_rows);
  const peer = rows.find((row) => [typed, `…${typed}`].includes(row.short_peer_id))?.peer_id ?? typed;
  show($("checked"), "Calling it…");
  try {
    const { success, message } = await (await fetch(`api/v1/is_reachable/${encodeURIComponent(peer)}`)).json();
    show($("checked"), h(success ? "b.healthy" : "b.broken", success ? "✓ " : "✕ ", message, "."));
  } catch {
    show($("checked"), h("b.broken", "✕ The monitor is not answering."));
  }
});

onClick("sort", (column) => (sortBy(column), render()));
onClick("all", () => ((table.all = !table.all), render()));
onClick("period", (name) => ((period = name), render()));
$("filter").addEventListener("input", render);
addEventListener("hashchange", render);
document.addEventListener("visibilitychange", refresh);
poll();
