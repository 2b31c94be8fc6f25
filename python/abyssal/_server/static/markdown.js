// Draws Markdown. The parsers name every tag and attribute, and a model's text only fills text
// nodes and checked addresses. What has not changed is left alone, with its selection and focus.

import { parseBlocks } from "./blocks.js";
import { node, parseInlines } from "./inlines.js";

// A model in a loop could otherwise make more elements than a browser can lay out.
const MOST_MARKS = 30_000;
const MARK = /\n|\||\*+|_+|`+|~+|\[|:\/\/|^[->+\d. ]+/gm;

// The node that each element was last drawn from.
const drawn = new WeakMap();

export function drawMarkdown(element, source) {
  if (drawn.get(element)?.source === source) return;
  const end = formattedLength(source);
  const blocks = parseBlocks(source.slice(0, end).split(/\r?\n/));
  if (end < source.length) blocks.push(node("p", [source.slice(end)]));
  patch(element, blocks);
  drawn.set(element, { source });
}

function formattedLength(source) {
  let count = 0;
  for (const { index } of source.matchAll(MARK)) if (++count > MOST_MARKS) return index;
  return source.length;
}

function patch(parent, nodes) {
  let child = parent.firstChild;
  for (const each of nodes) {
    if (!child || !isSameKind(child, each)) child = parent.insertBefore(create(each), child);
    fill(child, each);
    child = child.nextSibling;
  }
  while (child?.nextSibling) child.nextSibling.remove();
  child?.remove();
}

function isSameKind(child, wanted) {
  if (typeof wanted === "string") return child instanceof Text;
  const old = drawn.get(child);
  return old?.tag === wanted.tag && JSON.stringify(old.attributes) === JSON.stringify(wanted.attributes);
}

function create(wanted) {
  if (typeof wanted === "string") return new Text();
  const element = document.createElement(wanted.tag);
  for (const [name, value] of Object.entries(wanted.attributes)) element.setAttribute(name, value);
  return element;
}

function fill(child, wanted) {
  if (typeof wanted === "string") {
    if (!wanted.startsWith(child.data)) child.data = wanted;
    else if (wanted.length > child.length) child.appendData(wanted.slice(child.length));
    return;
  }
  if (wanted.children) patch(child, wanted.children);
  else if (wanted.source !== drawn.get(child)?.source) patch(child, parseInlines(wanted.source));
  drawn.set(child, wanted);
}
