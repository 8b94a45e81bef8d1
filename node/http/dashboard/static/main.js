// Draws the header, the banners and the page that the URL names.

import { dataPage } from "./data.js";
import { banner, show } from "./dom.js";
import { episodePage } from "./episode.js";
import { experimentsPage } from "./experiments.js";
import { modelPage } from "./model.js";
import { orderResult } from "./orders.js";
import { overviewPage } from "./overview.js";
import { queryPage } from "./query.js";
import { current, href, tab } from "./route.js";
import { dropUnasked, fetched, REFRESH_MS } from "./store.js";

const STUDIO_PAGES = new Map(Object.entries({ data: dataPage, episode: episodePage, query: queryPage, model: modelPage, experiments: experimentsPage }));
const STUDIO_TABS = { "": "Overview", data: "Data", query: "Query", model: "Models", experiments: "Experiments" };
const part = (id) => document.getElementById(id);
let isDrawingDue = false;

function drawPage(overview) {
  const { status, problems, pages } = overview;
  const { page, params } = current();
  const isStudio = status.role === "trainer";
  const tabs = Object.entries(isStudio ? STUDIO_TABS : {}).map(([name, title]) => tab(href(name), name === (page === "episode" ? "data" : page), title));
  document.title = `${status.network.name}: ${status.name ?? status.role}`;
  show(part("title"), status.network.name);
  show(part("subtitle"), `${status.name ?? "game"} (${status.role}), charter ${status.network.charter}`);
  show(part("pages"), tabs, Object.entries(pages).map(([title, path]) => tab(path, false, title)));
  show(part("problems"), problems.map(({ text, serious }) => banner(serious ? "bad" : "warn", text)));
  if (part("page").dataset.name !== page) {
    part("page").dataset.name = page;
    part("page").replaceChildren();
    scrollTo(0, 0);
  }
  show(part("page"), ((isStudio && STUDIO_PAGES.get(page)) || overviewPage)(params, overview));
}

function draw() {
  isDrawingDue = false;
  const { value: overview, error } = fetched("/overview");
  const focusedKey = document.activeElement?.dataset.key;
  if (overview) drawPage(overview);
  dropUnasked();
  if (focusedKey) document.querySelector(`[data-key="${CSS.escape(focusedKey)}"]`)?.focus({ preventScroll: true }); // Its row may have moved.
  document.body.classList.toggle("offline", Boolean(error));
  part("link").className = `badge ${error ? "bad" : overview ? "good" : ""}`;
  show(part("link"), error ? "offline" : overview ? "live" : "connecting");
  show(part("notice"), error ? banner("bad", error) : orderResult());
}

/** Before the next frame, which a hidden tab does not have: it asks the daemon for nothing. */
function drawSoon() {
  if (!isDrawingDue) requestAnimationFrame(draw);
  isDrawingDue = true;
}

part("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
});
addEventListener("redraw", drawSoon);
addEventListener("hashchange", drawSoon);
setInterval(drawSoon, REFRESH_MS);
drawSoon();
