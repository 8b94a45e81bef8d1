// A model's versions: the list with each one's buttons, their scores in a chart, and two side by side.

import { chart } from "./charts.js";
import { brief, bytes, card, count, el, hash, note, own, prose, signed, table, time, wideCard, words } from "./dom.js";
import { orderButton, promotionObstacle } from "./orders.js";
import { changed, choice, pager } from "./route.js";

const TONES = { stable: "good", "on trial": "second", "in an experiment": "second", scheduled: "second", "rolled back": "bad" };
const sentence = (text) => el("span", { class: "sentence" }, prose(text));

/** The measure that decides, which is the first, and how it differs from that of `other`. */
export function scoreText({ scores }, other) {
  const [measure, value] = Object.entries(scores)[0] ?? [];
  if (!measure) return el("span", { class: "muted" }, "not scored");
  const earlier = own(other?.scores, measure);
  return el("span", { class: "line" }, el("span", { class: "muted" }, `${words(measure)} `), brief(value, 4), earlier !== null && ` (${signed(value - earlier)})`);
}

export function versionList(model, { state, versions, pages }, page) {
  const row = (each) => {
    const { version, standing } = each;
    const isStable = standing === "stable";
    const button = (label, kind, obstacle) => orderButton(label, { model, kind, version, obstacle });
    return [
      el("a", { href: changed({ b: version.slice(0, 12) }), title: "Compare" }, hash(version)),
      time(each.time),
      el("span", { class: `line ${TONES[standing] ?? "muted"}` }, standing),
      `${each.percent}%`,
      scoreText(each),
      el("span", { class: "line" }, bytes(each.weight_bytes)),
      el("span", { class: "line" }, `${bytes(each.payload_bytes)} ${each.payload}`),
      sentence(each.withdrawal ? `${each.reason}; rolled back: ${each.withdrawal}` : each.reason),
      el(
        "span",
        { class: "line" },
        button("Promote", "promote", isStable ? "It is stable already." : promotionObstacle(state)),
        button("Pin", "pin", isStable && state.hold === "pinned" && "It is pinned already."),
        button("Return to", "rollback", (!state.stable && "No version is live: promote this one.") || (isStable && !state.trial && "It is stable already.") || (standing === "on trial" && "It is on trial: promote it.")),
      ),
    ];
  };
  return wideCard("Versions", el("div", { class: "stacking" }, table(["version", "made", "standing", "share", "score", "size", "sent as", "reason", ""], versions.map(row))), pager(page, page + 1 < pages));
}

export function scoreChart({ scores: newestFirst }, chosen) {
  const measures = [...new Set(newestFirst.flatMap(({ scores }) => Object.keys(scores)))];
  if (!measures.length) return card("Score by version", note("No version has been scored."));
  const measure = measures.includes(chosen) ? chosen : measures[0];
  const versions = newestFirst.toReversed();
  const points = versions.map(({ scores }, place) => [place, own(scores, measure)]);
  return card(
    "Score by version",
    measures.length > 1 && el("p", {}, choice("Measure", "measure", measures.map((each) => [each, words(each)]), measure)),
    chart([{ label: words(measure), tone: "good", points }], { formatX: (place) => versions[place].version.slice(0, 8), dots: true, settled: true }),
    note("Each was scored on the data of its day. Its reason gives the comparison on equal data."),
  );
}

/** Nested settings as [["training.width", "256"], ...]. */
function flattened(value, prefix = "") {
  if (value === null || typeof value !== "object" || Array.isArray(value)) return [[prefix, JSON.stringify(value)]];
  return Object.entries(value).flatMap(([key, inner]) => flattened(inner, prefix ? `${prefix}.${key}` : key));
}

export function comparison({ compared: [a, b], scores }) {
  if (!a || !b) return null;
  const options = scores.map(({ version }) => [version, version.slice(0, 8)]);
  const both = (label, read) => [label, read(a), read(b), ""];
  const measures = [...new Set([a, b].flatMap((each) => Object.keys(each.scores)))].map((measure) => {
    const [first, second] = [a, b].map((each) => own(each.scores, measure));
    return [words(measure), brief(first, 4), brief(second, 4), first !== null && second !== null && signed(second - first)];
  });
  const settings = [a, b].map((each) => new Map(flattened(each.settings)));
  const differing = [...new Set(settings.flatMap((each) => [...each.keys()]))].filter((key) => settings[0].get(key) !== settings[1].get(key));
  return wideCard(
    "Side by side",
    table(
      ["", choice("A", "a", options, a.version.slice(0, 12)), choice("B", "b", options, b.version.slice(0, 12)), "B less A"],
      [
        ...measures,
        both("made", (each) => time(each.time)),
        both("standing", (each) => `${each.standing}, ${each.percent}%`),
        both("dataset", (each) => each.dataset_version ?? "none"),
        both("size", (each) => `${bytes(each.weight_bytes)}, ${count(each.parameters)} parameters`),
        both("inputs", (each) => each.inputs.join(", ")),
        both("outputs", (each) => each.outputs.filter((name) => !name.startsWith("_")).join(", ")),
        ...differing.map((key) => [el("code", {}, key), ...settings.map((each) => el("span", { class: "sentence" }, each.get(key) ?? "unset")), ""]),
      ],
    ),
    note(differing.length ? "Only the settings that differ are listed." : "Their settings are the same."),
  );
}
