import { call } from "./api.js";
import { el, show } from "./dom.js";
import { edgeModels, studioModels } from "./models.js";
import { figures, networkCards } from "./network.js";

const REFRESH_MS = 1500;
const QUESTIONS = { promote: "Promote the version on trial to its next stage", rollback: "Withdraw the newest live version" };
const part = (id) => document.getElementById(id);
const banner = (tone, text) => el("p", { class: `banner ${tone}` }, text);
let lastOrder = null;

async function refresh() {
  let failure = null;
  try {
    const overview = await call("/overview");
    const { status } = overview;
    const models = status.role === "trainer" ? studioModels(status, await call("/models")) : edgeModels(status);
    document.title = `${status.network.name}: ${status.name ?? status.role}`;
    show(part("title"), status.network.name);
    show(part("subtitle"), `${status.name ?? "game"} (${status.role}), charter ${status.network.charter}`);
    show(part("pages"), Object.entries(overview.pages).map(([title, href]) => el("a", { href }, title)));
    show(part("problems"), overview.problems.map(({ text, serious }) => banner(serious ? "bad" : "warn", text)));
    show(part("figures"), figures(overview));
    show(part("network"), networkCards(overview));
    show(part("models"), models);
  } catch (error) {
    failure = banner("bad", error.message);
  }
  document.body.classList.toggle("offline", Boolean(failure));
  part("link").className = `badge ${failure ? "bad" : "good"}`;
  show(part("link"), failure ? "offline" : "live");
  show(part("notice"), failure ?? lastOrder?.cloneNode(true));
}

part("models").addEventListener("click", async ({ target }) => {
  const { order, model, release } = target.dataset;
  if (!order || !confirm(`${QUESTIONS[order]} of ${model}?`)) return;
  target.disabled = true;
  try {
    const entry = await call(`/${order}`, { model, release: Number(release) });
    lastOrder = banner("good", `Done: ${entry.action} of ${model}, as release ${entry.release}.`);
  } catch (error) {
    lastOrder = banner("bad", error.message);
  }
  await refresh();
  part("notice").scrollIntoView({ block: "nearest" });
});

part("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
});

for (;;) {
  await refresh();
  do await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  while (document.hidden);
}
