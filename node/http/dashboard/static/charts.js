// Line charts and histograms, as SVG. Pointing at either shows the values there.

import { brief, count, el, note } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [380, 120, 62, 8, 102];
const TARGETS_MAX = 64;
const WARM_UP = 0.2; // The share of a curve's first points that may lie off its scale.
const extent = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
const label = (x, y, anchor, text) => el("text", { x, y, "text-anchor": anchor }, text);
const target = (x, width, text) => el("rect", { class: "target", x, y: 0, width, height: BOTTOM }, el("title", {}, text));
const figure = (name, ...children) => el("svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name }, children);

/** The range of a curve after its steep start, with room on that side, unless the whole curve fits as well. */
function settledRange(values) {
  const [low, high] = extent(values);
  const [from, to] = extent(values.slice(Math.max(1, Math.round(WARM_UP * values.length))));
  const room = to - from;
  return values.length < 4 || !room || high - low <= 3 * room ? [low, high] : [Math.max(low, from - room), Math.min(high, to + room)];
}

/** With as many digits as it takes to tell the two ends of a scale apart. */
const formatBetween = (low, high) => {
  const digits = [3, 4, 5, 6].find((digits) => brief(low, digits) !== brief((low + high) / 2, digits)) ?? 3;
  return (value) => brief(value, digits);
};

/** Each series is {label, tone, points: [[x, y], ...]}. One with a label is named above the chart, with its last value. */
export function chart(all, { format, formatX = brief, fromZero = false, settled = false, dots = false, cursor, name } = {}) {
  const series = all.map((each) => ({ ...each, points: each.points.filter(([, y]) => Number.isFinite(y)) })).filter(({ points }) => points.length);
  const points = series.flatMap((each) => each.points);
  if (points.length < 2) return note("Too little to draw yet.");
  const values = points.map(([, y]) => y);
  const [x0, x1] = extent(points.map(([x]) => x));
  const [y0, highest] = settled ? settledRange(values) : extent(fromZero ? [0, ...values] : values);
  const y1 = highest > y0 ? highest : y0 + (Math.abs(y0) || 1);
  const text = format ?? formatBetween(y0, y1);
  const across = (x) => LEFT + 3 + ((x - x0) / (x1 - x0 || 1)) * (WIDTH - LEFT - 6);
  const down = (y) => Math.max(-1e4, Math.min(1e4, BOTTOM - ((y / 2 - y0 / 2) / (y1 / 2 - y0 / 2)) * (BOTTOM - TOP)));
  const level = (y) => [el("line", { x1: LEFT, x2: WIDTH, y1: down(y), y2: down(y) }), label(LEFT - 6, down(y) + 4, "end", text(y))];
  const lines = series.map(({ tone, points }) => [
    el("polyline", { class: tone, points: points.map(([x, y]) => `${across(x).toFixed(1)},${down(y).toFixed(1)}`).join(" ") }),
    dots && points.length <= TARGETS_MAX && points.map(([x, y]) => el("circle", { class: tone, cx: across(x), cy: down(y), r: 3 })),
  ]);
  const stride = Math.ceil(series[0].points.length / TARGETS_MAX);
  const targets = series[0].points.flatMap(([x], place) => {
    const there = () => series.map(({ label, points }) => `${label ?? ""} ${text(points[place]?.[1])}`.trim()).join(", ");
    return place % stride ? [] : target(across(x) - 4, 8, `${formatX(x)}: ${there()}`);
  });
  const legend = series.map(({ label, tone, points }) => label && el("span", { class: tone }, `${label} ${text(points.at(-1)[1])}\u2003`));
  return [
    el("div", {}, legend, values.some((y) => y < y0 || y > y1) && el("span", { class: "muted" }, `from ${text(values[0])}, off the scale`)),
    figure(
      name ?? series.map(({ label }) => label).join(" and "),
      [y0, y0 / 2 + y1 / 2, y1].map(level),
      label(LEFT, HEIGHT - 3, "start", formatX(x0)),
      label(WIDTH, HEIGHT - 3, "end", formatX(x1)),
      el("svg", { width: WIDTH, height: BOTTOM + 4, "aria-hidden": true }, lines), // It cuts off what lies beyond the scale.
      cursor !== undefined && el("line", { class: "cursor", x1: across(cursor), x2: across(cursor), y1: 0, y2: BOTTOM }),
      targets,
    ),
  ];
}

/** Each bin is [low, high, count]. */
export function histogram(name, bins, format = formatBetween(bins[0][0], bins.at(-1)[1])) {
  const total = bins.reduce((sum, bin) => sum + bin[2], 0);
  const [, most] = extent(bins.map((bin) => bin[2]));
  const step = WIDTH / bins.length;
  const isEachNamed = bins.length <= 12 && bins.every(([low, high]) => low === high) && format(bins.at(-1)[1]).length <= 40 / bins.length;
  const columns = bins.map(([low, high, values], place) => {
    const height = values && Math.max(1, ((BOTTOM - TOP) * values) / most); // A rare value still shows.
    const range = low === high ? format(low) : `${format(low)} to ${format(high)}`;
    return [
      el("rect", { class: "accent", x: place * step + 1, y: BOTTOM - height, width: step - 2, height }),
      isEachNamed && label((place + 0.5) * step, HEIGHT - 3, "middle", range),
      target(place * step, step, `${range}: ${count(values)} (${brief((100 * values) / total)}%)`),
    ];
  });
  const ends = !isEachNamed && [label(0, HEIGHT - 3, "start", format(bins[0][0])), label(WIDTH, HEIGHT - 3, "end", format(bins.at(-1)[1]))];
  return figure(`Distribution of ${name}`, el("line", { x1: 0, x2: WIDTH, y1: BOTTOM, y2: BOTTOM }), columns, ends);
}
