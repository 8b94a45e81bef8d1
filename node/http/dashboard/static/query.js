// The query box. The daemon runs each query in a process of its own, which can read nothing but the dataset.

import { call } from "./api.js";
import { datasetChoice } from "./data.js";
import { brief, el, hash, note, plural, table, wideCard } from "./dom.js";
import { current, link } from "./route.js";
import { fetched, loaded, redraw, withErasures } from "./store.js";

const CELL_LENGTH_MAX = 300;
let typed = null; // It is not put in the URL, which the browser's history would keep.
let run = null; // The last query: its dataset version, the erasures that it followed, and its result or error.
let scope = null;

function cell(value, column, version) {
  if (value === null) return el("span", { class: "muted" }, "NULL");
  if (column === "_episode" && /^[0-9a-f]{32}$/.test(value)) return link("episode", { id: value, version }, hash(value));
  if (typeof value === "number" && !Number.isInteger(value)) return el("span", { title: value }, Math.abs(value) < 1e4 ? brief(value, 7) : String(value));
  const text = String(value);
  return el("span", { class: text.length > 30 ? "sentence" : "line" }, text.length > CELL_LENGTH_MAX ? `${text.slice(0, CELL_LENGTH_MAX)}…` : text);
}

function result({ version, error, found }) {
  if (error) return el("pre", { class: "bad", role: "alert" }, error);
  if (!found) return note("Running…");
  const { columns, rows, is_truncated } = found;
  return wideCard(
    `${is_truncated ? "The first " : ""}${plural(rows.length, "row")}, of ${version ?? "the current dataset"}`,
    table(columns, rows.map((row) => row.map((value, place) => cell(value, columns[place], version)))),
  );
}

async function start() {
  if (run && !run.found && !run.error) return;
  const { version } = current().params;
  const started = (run = { version, scope });
  redraw();
  try {
    started.found = await call("/data/query", { sql: document.getElementById("sql").value, version: version || null });
  } catch (error) {
    started.error = error.message;
  }
  redraw();
}

function box({ streams, log }, version) {
  const tables = streams.flatMap(({ name }) => [name, `${name}_episodes`]);
  const first = (streams.find(({ samples }) => samples) ?? streams[0])?.name;
  return [
    el("div", { class: "toolbar" }, el("h2", {}, "Query"), datasetChoice(log, version)),
    el("textarea", { id: "sql", rows: 5, spellcheck: "false", "aria-label": "SQL" }, typed ?? `SELECT * FROM "${first}_episodes" LIMIT 20`),
    el("p", { class: "toolbar" }, el("button", { type: "button", id: "run", title: "Ctrl+Enter" }, "Run"), el("span", { class: "muted" }, `DuckDB's SQL, on the tables ${tables.join(", ")}.`)),
  ];
}

export function queryPage({ version }) {
  const results = withErasures((fresh) => {
    ({ scope } = fresh);
    if (run && run.scope !== scope) run = { scope, error: "Samples have left the dataset since this query ran. Run it again." };
    return run && result(run);
  });
  return [el("div", {}, loaded(fetched("/data", {}, { everyMs: 10_000 }), (data) => scope !== null && box(data, version))), el("div", { id: "result" }, results)];
}

addEventListener("input", ({ target }) => {
  if (target.id === "sql") typed = target.value;
});
addEventListener("click", ({ target }) => target.id === "run" && start());
addEventListener("keydown", ({ target, key, ctrlKey, metaKey }) => target.id === "sql" && key === "Enter" && (ctrlKey || metaKey) && start());
