// Building blocks. Everything that a person can name enters the page as a text node, never as markup.

const SVG_TAGS = new Set(["svg", "g", "line", "circle", "rect", "polyline", "text", "title"]);

export function el(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Make `parent` hold `children`. Nodes are changed in place, so that focus, selections and typed text survive. */
export function show(parent, ...children) {
  const fresh = [...el("div", {}, children).childNodes];
  fresh.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeName !== node.nodeName || old.nodeType !== Node.ELEMENT_NODE) old.replaceWith(node);
    else {
      copyAttributes(node, old);
      show(old, ...node.childNodes);
    }
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

function copyAttributes(from, to) {
  for (const name of new Set([...from.getAttributeNames(), ...to.getAttributeNames()])) {
    const value = from.getAttribute(name);
    if (value === to.getAttribute(name) || name === "open") continue; // Whether <details> is open is the reader's choice.
    if (name === "style") to.style.cssText = from.style.cssText; // The page's policy forbids the attribute.
    else if (value === null) to.removeAttribute(name);
    else to.setAttribute(name, value);
    if (name === "selected") to.selected = value !== null; // Once a control is touched, only its property counts.
    if (name === "value" && value !== null) to.value = value;
  }
}

export const count = (value) => value.toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const time = (text) => el("time", { datetime: text, title: text }, new Date(text).toLocaleString("sv").slice(0, 16));
export const hash = (version) => el("code", { title: version }, version.slice(0, 8));
export const note = (text) => el("p", { class: "muted" }, text);
export const card = (title, ...children) => el("section", { class: "card" }, el("h3", {}, title), children);
export const wideCard = (title, ...children) => el("section", { class: "card wide" }, el("h3", {}, title), children);
export const cards = (...children) => el("div", { class: "cards" }, children);
export const banner = (tone, text) => el("p", { class: `banner ${tone}` }, prose(text));

/** A message of the daemon's, in which backticks mark commands and keys. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? el("code", {}, part) : part));

/** A table's own value under a name that a person chose, which may be "constructor". */
export const own = (table, name) => (table && Object.hasOwn(table, name) ? table[name] : null);

export function brief(value, digits = 3) {
  if (!Number.isFinite(value)) return "none";
  const size = Math.abs(value);
  const notation = size >= 1e15 || (size > 0 && size < 1e-4) ? "scientific" : size >= 1e4 ? "compact" : "standard";
  return (value + 0).toLocaleString("en", { maximumSignificantDigits: digits, notation });
}

export const signed = (value) => (value > 0 ? "+" : "") + brief(value);

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 4);
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function table(headings, rows) {
  const row = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("div", { class: "scrolling" }, el("table", {}, row("th", headings), rows.map((cells) => row("td", cells))));
}

/** Each row is {label, share, text, tone}. */
export function bars(rows) {
  const cells = rows.map(({ label, share, text, tone = "accent" }) => {
    const fill = el("div", { class: tone });
    fill.style.width = `${(100 * Math.min(share, 1)).toFixed(1)}%`;
    return [el("span", {}, label), el("div", { class: "track" }, fill), el("span", { class: "muted" }, text)];
  });
  return el("div", { class: "bars" }, cells);
}
