// Chats and settings in localStorage. Each chat has its own key, so that two tabs do not overwrite each other's.

const CHAT = "tepals.chat.v1.";
const SETTINGS = "tepals.settings.v1";
const USUAL_SETTINGS = { system: "", temperature: "0.6", top_p: "", max_tokens: "", seed: "", key: "" };

/** Runs a storage action and ignores errors: a browser may forbid storage, and an unreadable entry is left alone. */
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

const read = (key) => attempt(() => JSON.parse(localStorage.getItem(key)));

/** Stores a value as JSON, and returns whether that worked. */
const write = (key, value) => attempt(() => (localStorage.setItem(key, JSON.stringify(value)), true)) ?? false;

const isChat = (chat) => Array.isArray(chat?.messages) && chat.messages[0] && chat.messages.every((each) => typeof each?.content === "string");

export function loadChats() {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  return keys.filter((key) => key.startsWith(CHAT)).map(read).filter(isChat).sort((a, b) => b.updated - a.updated);
}

export const newChat = () => ({ id: Date.now().toString(36) + Math.random().toString(36).slice(2, 8), messages: [] });
export const saveChat = (chat) => write(CHAT + chat.id, Object.assign(chat, { updated: Date.now() }));
export const deleteChat = (id) => attempt(() => localStorage.removeItem(CHAT + id));
export const loadSettings = () => ({ ...USUAL_SETTINGS, ...read(SETTINGS) });
export const saveSettings = (settings) => write(SETTINGS, settings);
