// Parses Markdown's blocks, as models write them. Each line is read once for each level of nesting.
// A block of text keeps its `source`, so that only one that has changed is parsed further.

import { node } from "./inlines.js";

const DEEPEST = 10;
const MOST_COLUMNS = 64;
const TAB = 4;
const FENCE = /^[ \t]*(`{3,}|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) /;
const QUOTE = /^ *> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])(?:[ \t]|$)/;
const TASK = /^\[([ xX])\] /;

const text = (tag, source, attributes = {}) => ({ tag, attributes, source });
const isBlank = (line) => !/\S/.test(line);
const isRule = (line) => /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));

// Each gives null, or a block and the index of the line after it.
const READERS = [fence, heading, rule, quote, list, table];

export function parseBlocks(lines, depth = 0) {
  if (depth > DEEPEST) return [text("p", lines.join("\n"))];
  const blocks = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) blocks.push(text("p", paragraph.join("\n")));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    let found = null;
    for (const reader of READERS) found ??= reader(lines, at, depth);
    if (found || isBlank(lines[at])) endParagraph();
    else paragraph.push(lines[at]);
    if (found) blocks.push(found.block);
    at = found?.next ?? at + 1;
  }
  endParagraph();
  return blocks;
}

/** The index of the first line from `at` on that doesn't belong. */
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at])) at++;
  return at;
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB)).length;
}

function outdented(line, width) {
  let at = 0;
  while (width > 0 && (line[at] === " " || line[at] === "\t")) width -= line[at++] === " " ? 1 : TAB;
  return line.slice(at);
}

function fence(lines, at) {
  const [start, marks] = FENCE.exec(lines[at]) ?? [];
  const label = start && lines[at].slice(start.length).trim();
  if (!start || label.includes("`")) return null;
  const indent = indentOf(start);
  const closes = (line) =>
    FENCE.exec(line)?.[1] === line.trim() && line.includes(marks) && indentOf(line) < indent + TAB;
  const end = endOf(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => outdented(line, indent));
  const bar = [node("span", [label]), node("button", ["Copy"], { "aria-label": "Copy the code" })];
  const children = [node("div", bar), node("pre", [node("code", [code.join("\n")])], { tabindex: 0 })];
  return { block: node("div", children, { class: "code" }), next: end + 1 };
}

function heading(lines, at) {
  const [start, marks] = HEADING.exec(lines[at]) ?? [];
  if (!start) return null;
  // The page has the first two levels.
  const tag = `h${Math.min(marks.length + 2, 6)}`;
  return { block: text(tag, lines[at].slice(start.length).trim()), next: at + 1 };
}

function rule(lines, at) {
  return isRule(lines[at]) ? { block: node("hr", []), next: at + 1 } : null;
}

function quote(lines, at, depth) {
  const next = endOf(lines, at, (line) => QUOTE.test(line));
  if (next === at) return null;
  const inside = lines.slice(at, next).map((line) => line.replace(QUOTE, ""));
  return { block: node("blockquote", parseBlocks(inside, depth + 1)), next };
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const items = [];
  for (let start; (start = ITEM.exec(lines[at] ?? "")); ) {
    if (!start[1] !== !first[1] || isRule(lines[at])) break;
    // Two spaces are enough, even under "10. ".
    const least = indentOf(start[0]) + 2;
    const next = endOf(lines, at + 1, (line) => isBlank(line) || indentOf(line) >= least);
    items.push(item(start[0], lines.slice(at, next), depth));
    at = next;
  }
  return { block: first[1] ? node("ol", items, { start: first[1] }) : node("ul", items), next: at };
}

function item(marker, lines, depth) {
  const [head, rest] = [lines[0].slice(marker.length).trimStart(), lines.slice(1)];
  const own = indentOf(marker) + lines[0].trimStart().length - head.length;
  const width = Math.min(own, indentOf(rest.find((line) => !isBlank(line)) ?? ""));
  const boxed = head.replace(TASK, (_, mark) => (mark === " " ? "☐ " : "☑ "));
  const inside = [boxed].concat(rest.map((line) => outdented(line, width)));
  return node("li", parseBlocks(inside, depth + 1));
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  return cells
    .slice(cells[0] ? 0 : 1, cells.at(-1) ? cells.length : -1)
    .map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const ruler = cellsOf(lines[at + 1]);
  if (!ruler.length || ruler.length > MOST_COLUMNS) return null;
  if (!ruler.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const sides = ruler.map((cell) => (!cell.endsWith(":") ? "start" : cell[0] === ":" ? "center" : "end"));
  const row = (tag, line) => {
    // Surplus cells join the last, so that no text is dropped.
    const cells = cellsOf(line);
    if (cells.length > sides.length) cells.push(cells.splice(sides.length - 1).join(" | "));
    return node("tr", cells.map((cell, column) => text(tag, cell, { class: sides[column] })));
  };
  const next = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, next).map((line) => row("td", line));
  const parts = [node("thead", [row("th", lines[at])]), node("tbody", body)];
  return { block: node("div", [node("table", parts)], { class: "table", tabindex: 0 }), next };
}
