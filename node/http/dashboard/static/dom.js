// Building blocks. Everything that a person can name enters the page as a text node, never as markup.

const SVG_TAGS = new Set(["svg", "g", "line", "circle", "polyline", "text", "title"]);

export function el(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Make `parent` hold `children`, keeping each node that is unchanged, so that focus and selections survive. */
export function show(parent, ...children) {
  const fresh = [...el("div", {}, children).childNodes];
  fresh.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) show(old, ...node.childNodes);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

export const count = (value) => value.toLocaleString("en");
export const brief = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3, notation: "compact" });
export const hash = (version) => el("code", { title: version }, version.slice(0, 8));
export const note = (text) => el("p", { class: "muted" }, text);
export const card = (title, ...children) => el("section", { class: "card" }, el("h3", {}, title), children);

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 4);
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function table(headings, rows) {
  const row = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("table", {}, row("th", headings), rows.map((cells) => row("td", cells)));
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

/** Each series is {label, tone, points: [[x, y], ...]}. They share the axes. */
export function chart(series, { format = brief, formatX = brief, fromZero = false } = {}) {
  const [width, height, left, top, bottom] = [380, 108, 62, 8, 90];
  const all = series.flatMap(({ points }) => points).filter(([, y]) => Number.isFinite(y));
  if (all.length < 2) return note("Too little to draw yet.");
  const range = (values) => [Math.min(...values), Math.max(...values)];
  const [x0, x1] = range(all.map(([x]) => x));
  const [y0, highest] = range([...all.map(([, y]) => y), ...(fromZero ? [0] : [])]);
  const y1 = highest > y0 ? highest : y0 + 1;
  const place = ([x, y]) => [left + ((x - x0) / (x1 - x0 || 1)) * (width - left - 2), bottom - ((y - y0) / (y1 - y0)) * (bottom - top)];
  const level = (value, y) => [el("line", { x1: left, x2: width, y1: y, y2: y }), el("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, format(value))];
  const lines = series.map(({ tone, points }) => el("polyline", { class: tone, points: points.filter(([, y]) => Number.isFinite(y)).map(place).join(" ") }));
  const legend = series.map(({ label, tone, points }) => el("span", { class: tone }, `${label} ${format(points.at(-1)[1] ?? NaN)}\u2003`));
  return [
    el("div", {}, legend),
    el(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": series.map(({ label }) => label).join(" and ") },
      level(y0, bottom),
      level(y1, top),
      el("text", { x: left, y: height - 3 }, formatX(x0)),
      el("text", { x: width, y: height - 3, "text-anchor": "end" }, formatX(x1)),
      lines,
    ),
  ];
}
