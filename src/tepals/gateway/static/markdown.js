// Renders a model's Markdown as DOM nodes. HTML stays text, and an image becomes a link, so nothing is fetched.

import { h, snippet } from "../shared/dom.js";

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})\s*([^\s`]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*-)(?=.*\|)[\s|:-]+$/;

const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>.+?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]*)\]\((?<address>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)(?: "[^"]*")?\)/,
    /(?<bare>https?:\/\/[^\s<>()]*[^\s<>().,;:!?'"*])/,
    /(?<marks>\*\*|\b__)(?<strong>\S(?:.*?\S)??\*?)\k<marks>/,
    /~~(?<struck>\S(?:.*?\S)??)~~/,
    /(?<![\w*])(?<mark>[*_])(?<slanted>[^\s*_](?:.*?\S)??)\k<mark>(?![\w*])/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

const link = (href, text) => h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const found of text.matchAll(INLINE)) {
    const { escaped, code, label, address, bare, strong, struck, slanted } = found.groups;
    nodes.push(text.slice(end, found.index));
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(h("code", code));
    else if (address || bare) nodes.push(link(address ?? bare, label || address || bare));
    else nodes.push(h(strong ? "strong" : struck ? "del" : "em", inline(strong ?? struck ?? slanted, depth + 1)));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/\S|$/);
const outdent = (line, most) => line.slice(Math.min(most, indentOf(line)));
const beginsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));
const beginsTable = (lines) => lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? "");

/** Takes lines from the front of `lines` for as long as they pass `test`. */
function take(lines, test) {
  const taken = [];
  while (lines.length && test(lines[0])) taken.push(lines.shift());
  return taken;
}

/** Parses a fenced code block. An unclosed one, as in an answer that is still streaming, runs to the end. */
function code(lines) {
  const indent = indentOf(lines[0]);
  const [, fence, language] = FENCE.exec(lines.shift());
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const body = take(lines, (line) => !closes(line));
  lines.shift();
  return snippet(language || "code", body.map((line) => outdent(line, indent)).join("\n"));
}

function list(lines, depth) {
  const [, indent, marker] = ITEM.exec(lines[0]);
  const isNumbered = (mark) => mark.length > 1;
  const items = [];
  for (let item; (item = ITEM.exec(lines[0] ?? "")) && isNumbered(item[2]) === isNumbered(marker); ) {
    const first = lines.shift().slice(item[0].length);
    const rest = take(lines, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    items.push(h("li", blocks([first, ...rest.map((line) => outdent(line, item[0].length))], depth + 1)));
  }
  return isNumbered(marker) ? h("ol", { start: parseInt(marker) }, items) : h("ul", items);
}

function table(lines, depth) {
  const [head, , ...body] = take(lines, (line) => line.includes("|"));
  const row = (line, tag) =>
    h("tr", line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => h(tag, inline(cell.trim(), depth))));
  return h("div.table", h("table", h("thead", row(head, "th")), h("tbody", body.map((line) => row(line, "td")))));
}

function block(lines, depth) {
  const [line] = lines;
  if (FENCE.test(line)) return code(lines);
  if (RULE.test(line)) return lines.shift() && h("hr");
  if (ITEM.test(line)) return list(lines, depth);
  if (QUOTE.test(line)) {
    return h("blockquote", blocks(take(lines, (each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, "")), depth + 1));
  }
  if (HEADING.test(line)) {
    const [, hashes, title] = HEADING.exec(lines.shift());
    return h(`h${Math.min(6, hashes.length + 1)}`, inline(title, depth));
  }
  if (beginsTable(lines)) return table(lines, depth);
  const paragraph = [lines.shift(), ...take(lines, (each) => each.trim() && !beginsBlock(each) && !beginsTable(lines))];
  return h("p", inline(paragraph.join("\n").trim(), depth));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", lines.join("\n"))];
  const nodes = [];
  while (take(lines, (line) => !line.trim()) && lines.length) nodes.push(block(lines, depth));
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
