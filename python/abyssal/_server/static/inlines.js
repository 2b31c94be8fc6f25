// Parses the Markdown within a block, in one pass. A node is a string or {tag, attributes, children}.

// This bounds both the search for an opener and the depth of the result.
const MOST_OPENERS = 16;
const TOKEN =
  /\\[!-/:-@[-`{-~]|\$\$|`+|\*+|_+|~~+|!?\[|\]|<br ?\/?>|https?:\/\/(?:[^\s<>()[\]`*"\u3000-\u303f\uff00-\uffef]|\([^\s()]*\))+/g;
const DESTINATION = /\(<?((?:[^\s()<>]|\([^\s()]*\))+)>?(?: "[^"]*")?\)/y;
const FORMULA_ENDS = new Map([["\\(", "\\)"], ["\\[", "\\]"], ["$$", "$$"]]);

export const node = (tag, children, attributes = {}) => ({ tag, attributes, children });

export const parseInlines = (text) => new Parser(text).parse();

/** Null unless the address is whole, and of a kind that runs nothing. */
function link(address, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return null;
  try {
    const { href } = new URL(address);
    return node("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  } catch {
    return null;
  }
}

function withoutLinks(nodes) {
  return nodes.flatMap((each) => {
    if (typeof each === "string") return each;
    const children = withoutLinks(each.children);
    return each.tag === "a" ? children : { ...each, children };
  });
}

function joined(nodes) {
  const result = [];
  for (const each of nodes) {
    if (typeof each === "string" && typeof result.at(-1) === "string") result.push(result.pop() + each);
    else if (each) result.push(each);
  }
  return result;
}

class Parser {
  at = 0;
  // An opener stands here as text, until its closer takes it and all that follows.
  nodes = [];
  openers = [];
  // Closers that the rest of the text is known to lack, so that none is sought twice.
  absent = new Set();

  constructor(text) {
    this.text = text;
  }

  parse() {
    for (let found; (found = this.match(TOKEN, this.at)); ) {
      this.nodes.push(this.text.slice(this.at, found.index));
      this.at = found.index + found[0].length;
      this.take(found[0]);
    }
    this.nodes.push(this.text.slice(this.at));
    return joined(this.nodes);
  }

  match(pattern, from) {
    pattern.lastIndex = from;
    return pattern.exec(this.text);
  }

  take(token) {
    if (FORMULA_ENDS.has(token)) this.formula(token);
    else if (token[0] === "\\") this.nodes.push(token[1]);
    else if (token[0] === "`") this.code(token);
    else if (token[0] === "<") this.nodes.push("\n");
    else if (token[0] === "h") this.bareAddress(token);
    else if (token === "]") this.closeLink();
    else if (token.endsWith("[")) this.open(token);
    else this.emphasis(token);
  }

  /** Moves past the next match of `pattern` that equals `closer`, and gives the text before it. */
  upTo(closer, pattern) {
    if (this.absent.has(closer)) return null;
    for (let from = this.at, found; (found = this.match(pattern, from)); from = pattern.lastIndex) {
      if (found[0] !== closer) continue;
      const inside = this.text.slice(this.at, found.index);
      this.at = pattern.lastIndex;
      return inside;
    }
    this.absent.add(closer);
    return null;
  }

  code(ticks) {
    const inside = this.upTo(ticks, /`+/g);
    this.nodes.push(inside === null ? ticks : node("code", [inside.replace(/^ (.+) $/s, "$1")]));
  }

  // LaTeX is shown as written. Read as Markdown, it would lose its backslashes and stars.
  formula(opener) {
    const closer = FORMULA_ENDS.get(opener);
    const inside = this.upTo(closer, /\\[)\]]|\$\$/g);
    this.nodes.push(inside === null ? opener : opener + inside + closer);
  }

  bareAddress(token) {
    let end = token.length;
    while (".,;:!?'_~".includes(token[end - 1])) end--;
    const address = token.slice(0, end);
    this.at -= token.length - end;
    this.nodes.push(link(address, [address]) ?? address);
  }

  open(mark) {
    if (this.openers.length === MOST_OPENERS) this.openers.shift();
    this.openers.push({ mark, index: this.nodes.length });
    this.nodes.push(mark);
  }

  /** Removes the opener at that place with all that follows it, and gives the nodes in between. */
  close(place) {
    const [{ index }] = this.openers.splice(place);
    return joined(this.nodes.splice(index).slice(1));
  }

  closeLink() {
    const place = this.openers.findLastIndex(({ mark }) => mark.endsWith("["));
    const destination = place >= 0 && this.match(DESTINATION, this.at);
    const anchor = destination && link(destination[1], []);
    if (!anchor) {
      if (place >= 0) this.openers.splice(place, 1);
      this.nodes.push("]");
      return;
    }
    // An image is only linked to, since to load it would tell its host what the address holds.
    const label = this.openers[place].mark === "![" ? ["Image: "] : [];
    const children = withoutLinks(this.close(place));
    anchor.children = joined(label.concat(children.length ? children : destination[1]));
    this.at += destination[0].length;
    this.nodes.push(anchor);
  }

  emphasis(run) {
    const before = this.text[this.at - run.length - 1] ?? " ";
    const after = this.text[this.at] ?? " ";
    // As in snake_case and 2*3*4. Chinese has no spaces, so its stars always count.
    const inWord = run[0] === "_" ? /^[\p{L}\p{N}]{2}$/u : /^[a-z\d]{2}$/i;
    if (run.length > (run[0] === "~" ? 2 : 3) || inWord.test(before + after)) {
      this.nodes.push(run);
      return;
    }
    const rest = /\s/.test(before) ? run : this.closeEmphasis(run);
    if (rest && /\S/.test(after)) this.open(rest);
    else this.nodes.push(rest);
  }

  /** Gives what is left of the run. */
  closeEmphasis(run) {
    const fits = ({ mark }) =>
      mark[0] === run[0] && (mark === run || mark.length === 3 || run.length === 3);
    const place = this.openers.findLastIndex(fits);
    if (place < 0) return run;
    const { mark } = this.openers[place];
    const used = Math.min(mark.length, run.length, 2);
    const children = this.close(place);
    if (mark.length > used) this.open(mark.slice(used));
    this.nodes.push(node(run[0] === "~" ? "del" : used === 2 ? "strong" : "em", children));
    return this.closeEmphasis(run.slice(used));
  }
}
