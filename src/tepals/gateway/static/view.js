// Renders messages, routes and the list of conversations.

import { h } from "../shared/dom.js";
import { markdown } from "./markdown.js";

const button = (name, value, label, attributes) => h("button", { type: "button", [`data-${name}`]: value, ...attributes }, label);
const hop = ({ start, end, peer_id }) => `${start}:${end} on …${peer_id.slice(-6)}`;

/** The hops of `route` that `earlier` did not have. */
export const newHops = (route, earlier) => route.map(hop).filter((each) => !earlier.map(hop).includes(each));

export function routeLine(route, fresh) {
  const hops = route.map(hop).map((each) => (fresh.includes(each) ? h("b.hop.fresh", `${each} (new)`) : h("span.hop", each)));
  return route.length ? ["Route ", hops.map((each, nth) => [nth > 0 && " → ", each])] : [];
}

const thumbnail = (src) => h("img.thumbnail", { src, alt: "An attached image" });

export const attachments = (images) =>
  images.map((src, nth) => button("detach", nth, [thumbnail(src), "✕"], { "aria-label": `Remove image ${nth + 1}` }));

function facts({ tokens, speed, ending, moves = [] }) {
  const parts = [
    tokens && `${tokens} token${tokens === 1 ? "" : "s"}`,
    speed && `${speed.toFixed(1)} tokens/s`,
    moves.length > 0 && `moved to ${moves.join(", ")}`,
    { length: "cut short by the token limit", stopped: "stopped" }[ending],
  ];
  return parts.filter(Boolean).join(" · ");
}

export function message(entry, { isLast, isLive }) {
  if (entry.role === "user") return h("article.user", { "aria-label": "You" }, entry.images?.map(thumbnail) ?? [], entry.content);
  return h(
    "article.assistant",
    { "aria-label": "The model", "aria-busy": isLive },
    h("div.prose", markdown(entry.content), isLive && !entry.content && h("p.muted", "Waiting for the swarm…")),
    entry.error && h("p.notice", `✕ ${entry.error}`),
    h("footer.muted.small", h("span", facts(entry)), isLast && !isLive && button("retry", "", "Retry")),
  );
}

export const welcome = () =>
  h(
    "div.welcome",
    h("img", { src: "shared/icon.svg", alt: "", width: 56, height: 56 }),
    h("h2", "Chat through the swarm"),
    h("p.muted", "Volunteers’ machines compute each answer together. If one leaves, another takes over in mid-sentence."),
  );

export function chatItem(chat, isCurrent) {
  const title = chat.messages[0].content.slice(0, 80);
  return h(
    "li",
    button("open", chat.id, title, { "aria-current": isCurrent || null }),
    button("delete", chat.id, "✕", { "aria-label": `Delete: ${title}` }),
  );
}
