// The common part of Markdown, built as elements. HTML stays text, and an image is never loaded.

import { h } from "./dom.js";

const MAX_DEPTH = 8; // Of quotes, lists and emphasis within each other. Deeper ones stay text.
const MAX_LINE = 10_000; // A longer line stays text, since to match it could stall the page.

const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) +/;
const DIVIDER = /^(?=.*-)(?=.*\|)[ :|-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,1000}?)\k<ticks>/,
    /(?<image>!?)\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /(?<url>https?:\/\/[^\s<>"`]*[^\s<>"`.,;:!?)\]'*])/,
    /\*\*(?<strong>\S.{0,1000}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,1000}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,1000}?)(?<!\s)\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

const drawn = new WeakMap();

/** Show `text` in `element`. Called again as the text grows, it redraws only the changed blocks. */
export function markdown(element, text) {
  const now = blocks(text.split(/\r?\n/));
  const sources = now.map((block) => block.lines.join("\n"));
  const before = drawn.get(element) ?? [];
  let same = 0;
  while (same < before.length && before[same] === sources[same]) same++;
  for (let n = before.length; n > same; n--) element.lastChild.remove();
  for (const block of now.slice(same)) element.append(block.draw(block.lines, 0));
  drawn.set(element, sources);
  return element;
}

function blocks(lines) {
  const found = [];
  for (let start = 0, end = 1; start < lines.length; start = end++) {
    if (!lines[start].trim()) continue;
    const draw = kind(lines, start);
    const fence = draw === code && lines[start].match(FENCE)[1];
    const goesOn = () => {
      if (fence) return end === start + 1 || !lines[end - 1].trim().startsWith(fence);
      if (draw === list) return inList(lines, end, lines[start]);
      if (draw === table) return lines[end].includes("|");
      return (
        (draw === paragraph || draw === quote) && lines[end].trim() && kind(lines, end) === draw
      );
    };
    while (end < lines.length && goesOn()) end++;
    found.push({ draw, lines: lines.slice(start, end) });
  }
  return found;
}

function kind(lines, at) {
  const line = lines[at];
  if (line.length > MAX_LINE) return paragraph;
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const next = lines[at + 1] ?? "";
  return line.includes("|") && next.length < MAX_LINE && DIVIDER.test(next) ? table : paragraph;
}

const numbered = (line) => /^ *\d/.test(line);

function inList(lines, at, first) {
  const line = lines[at].trim() ? lines[at] : (lines[at + 1] ?? "");
  return /^\s/.test(line) || (ITEM.test(line) && numbered(line) === numbered(first));
}

function nested(lines, depth) {
  if (depth >= MAX_DEPTH) return h("p", lines.join("\n"));
  return blocks(lines).map((block) => block.draw(block.lines, depth + 1));
}

const paragraph = (lines) =>
  h(
    "p",
    lines.map((line, n) => [n > 0 && "\n", inline(line)]),
  );
const rule = () => h("hr");
const quote = (lines, depth) =>
  h(
    "blockquote",
    nested(
      lines.map((l) => l.replace(QUOTE, "")),
      depth,
    ),
  );

function heading([line]) {
  const [, level, text] = line.match(HEADING);
  return h(`h${Math.min(level.length + 2, 6)}`, inline(text)); // Below the page's own headings.
}

function code([first, ...rest]) {
  if (rest.at(-1)?.trim().startsWith(first.match(FENCE)[1])) rest.pop();
  return h("pre", h("code", rest.join("\n")));
}

function list(lines, depth) {
  const [, margin, marker] = lines[0].match(ITEM);
  const items = [];
  let indent;
  for (const line of lines) {
    const item = line.match(ITEM);
    if (item && item[1].length <= margin.length) {
      indent = item[0].length;
      items.push([line.slice(indent)]);
    } else {
      items.at(-1).push(line.slice(Math.min(indent, Math.max(line.search(/\S/), 0))));
    }
  }
  const children = items.map((item) => h("li", nested(item, depth)));
  return numbered(marker) ? h("ol", { start: parseInt(marker) }, children) : h("ul", children);
}

function table([head, , ...body]) {
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
  const row = (tag, line) =>
    h(
      "tr",
      cells(line).map((cell) => h(tag, inline(cell.trim()))),
    );
  return h(
    ".table",
    h(
      "table",
      row("th", head),
      body.map((line) => row("td", line)),
    ),
  );
}

function inline(text, depth = 0) {
  if (depth >= MAX_DEPTH || text.length > MAX_LINE) return text;
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    parts.push(text.slice(end, match.index), span(match[0], match.groups, depth + 1));
    end = match.index + match[0].length;
  }
  return [parts, text.slice(end)];
}

function span(source, { escaped, code, image, label, target, url, strong, del, em }, depth) {
  if (escaped) return escaped;
  if (code) return h("code", code);
  if (url) return link(url, url);
  if (!target) return h(strong ? "strong" : del ? "del" : "em", inline(strong ?? del ?? em, depth));
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return link(target, image ? `Image: ${label || target}` : inline(label || target, depth));
}

const link = (href, label) =>
  h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
