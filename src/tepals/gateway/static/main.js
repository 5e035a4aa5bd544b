// The chat page's state, and what its controls do.

import { $, onClick, show } from "../shared/dom.js";
import * as api from "./api.js";
import { asDataUrl } from "./images.js";
import * as store from "./store.js";
import * as view from "./view.js";

const NEAR_END_PX = 60;
const SLOW_MS = 3000;

let settings = store.loadSettings();
let chats = store.loadChats();
let chat = chats.find(({ id }) => `#${id}` === location.hash) ?? store.newChat();
let live = null; // the answer that is being written: {chat, entry, stop, heardAt}
let attached = [];
let route = [];
let trouble = "";
let isDrawing = false;

function render() {
  const scroller = $("scroller");
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  const last = chat.messages.at(-1);
  const articles = chat.messages.map((entry) => view.message(entry, { isLast: entry === last, isLive: entry === live?.entry }));
  show($("messages"), last ? articles : view.welcome());
  show($("chats"), chats.map((each) => view.chatItem(each, each.id === chat.id)));
  const stalled = live?.entry.content && performance.now() - live.heardAt > SLOW_MS;
  show($("route"), view.routeLine(route, last?.moves ?? []), stalled && " · waiting for a server…");
  show($("attached"), view.attachments(attached));
  show($("send"), live ? "Stop" : "Send");
  show($("trouble"), trouble);
  $("trouble").hidden = !trouble;
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

/** Renders at the next animation frame, since tokens can arrive more often than frames. */
function renderSoon() {
  if (!isDrawing) requestAnimationFrame(() => ((isDrawing = false), render()));
  isDrawing = true;
}

function keep(changed) {
  if (!store.saveChat(changed)) trouble = "This browser’s storage is full or turned off, so this conversation is not being kept.";
  chats = store.loadChats();
}

async function write({ entry, stop }, messages) {
  let firstAt, known;
  for await (const chunk of api.answer(messages, settings, stop.signal)) {
    const [{ delta, finish_reason }] = chunk.choices;
    firstAt ??= performance.now();
    live.heardAt = performance.now();
    entry.content += delta.content ?? "";
    entry.ending = finish_reason;
    if (++entry.tokens > 1) entry.speed = (1000 * (entry.tokens - 1)) / Math.max(1, live.heardAt - firstAt);
    if (chunk.route) {
      if (known) entry.moves.push(...view.newHops(chunk.route, known));
      route = known = chunk.route;
    }
    renderSoon();
  }
}

async function generate(replaced) {
  // A question that got no answer is left out, as many templates insist that the turns alternate.
  const said = chat.messages.filter(({ content }) => content);
  const answered = said.filter(({ role }, nth) => role !== said[nth + 1]?.role);
  const entry = { role: "assistant", content: "", tokens: 0, moves: [] };
  const own = (live = { chat, entry, stop: new AbortController() });
  const ticker = setInterval(renderSoon, 1000);
  trouble = "";
  if (!replaced) keep(chat);
  chat.messages.push(entry);
  history.replaceState(null, "", `#${chat.id}`);
  render();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  try {
    await write(own, answered);
  } catch (error) {
    own.stop.signal.aborted ? (entry.ending = "stopped") : (entry.error = api.describe(error));
  }
  clearInterval(ticker);
  live = null;
  if (replaced?.content && !entry.content) {
    trouble = entry.error ?? "";
    own.chat.messages.splice(-1, 1, replaced);
  }
  if (!own.isDeleted) keep(own.chat);
  show($("announcer"), entry.error ?? entry.content);
  render();
}

function open(id) {
  if (id !== live?.chat.id) live?.stop.abort();
  chat = [live?.chat, ...chats].find((each) => each?.id === id && !(live?.isDeleted && each === live.chat)) ?? store.newChat();
  history.replaceState(null, "", chat.messages.length ? `#${chat.id}` : location.pathname);
  document.querySelector("[data-drawer]").ariaExpanded = false;
  render();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  $("input").focus();
}

async function greet() {
  try {
    const model = await api.model(settings);
    show($("model"), model.id);
    $("attach").hidden = !model.input_modalities.includes("image");
    trouble = "";
  } catch (error) {
    trouble = api.describe(error);
  }
  render();
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (live) return live.stop.abort();
  if (!$("input").value.trim()) return;
  chat.messages.push({ role: "user", content: $("input").value.trim().toWellFormed(), images: attached });
  attached = [];
  $("input").value = "";
  generate();
});

$("input").addEventListener("keydown", (event) => {
  if (event.key === "Escape") live?.stop.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!live) $("composer").requestSubmit();
});

$("settings").addEventListener("submit", (event) => {
  event.preventDefault();
  settings = Object.fromEntries(new FormData(event.target));
  store.saveSettings(settings);
  $("settings").close();
  greet();
});

onClick("settings", () => {
  for (const field of $("settings").querySelectorAll("[name]")) field.value = settings[field.name];
  $("settings").showModal();
});

onClick("retry", () => {
  if (live) return;
  $("input").focus();
  generate(chat.messages.pop());
});

onClick("delete", (id) => {
  if (!confirm("Delete this conversation?")) return;
  if (live?.chat.id === id) Object.assign(live, { isDeleted: true }).stop.abort();
  store.deleteChat(id);
  chats = store.loadChats();
  id === chat.id ? open("") : render();
});

$("files").addEventListener("change", async ({ target }) => {
  for (const file of [...target.files]) {
    await asDataUrl(file).then((url) => attached.push(url), () => (trouble = `${file.name} is not an image that can be read.`));
  }
  target.value = "";
  $("input").focus();
  render();
});

onClick("attach", () => $("files").click());
onClick("detach", (nth) => (attached.splice(nth, 1), render()));
onClick("open", open);
onClick("drawer", (_, control) => (control.ariaExpanded = control.ariaExpanded !== "true"));
addEventListener("pagehide", () => {
  if (!live?.entry.content || live.isDeleted) return;
  live.entry.ending = "stopped";
  store.saveChat(live.chat);
});
addEventListener("storage", ({ key, newValue }) => {
  if (live && newValue === null && key?.endsWith(live.chat.id)) Object.assign(live, { isDeleted: true }).stop.abort();
  settings = store.loadSettings();
  chats = store.loadChats();
  if (chat !== live?.chat) chat = chats.find(({ id }) => id === chat.id) ?? chat;
  render();
});

open(chat.id);
greet();
