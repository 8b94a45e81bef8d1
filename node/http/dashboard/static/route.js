// The page and its choices live in the URL's fragment, as in #model?name=bot, so that links and Back work.

import { el } from "./dom.js";

export function current() {
  const [, page, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return { page, params: Object.fromEntries(new URLSearchParams(query)) };
}

/** "?a=1", without the parameters that are unset. */
export function queryOf(params) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value || value === 0)));
  return query && `?${query}`;
}

export const href = (page, params = {}) => `#${page}${queryOf(params)}`;
export const link = (page, params, ...children) => el("a", { href: href(page, params) }, children);
export const tab = (target, isCurrent, label) => el("a", { href: target, "aria-current": isCurrent && "page" }, label);

/** This page, with some parameters changed. */
export const changed = (params) => href(current().page, { ...current().params, ...params });

/** A drop-down list that sets one parameter. Each option is [value, text]. */
export function choice(label, param, options, chosen) {
  const listed = options.map(([value, text]) => el("option", { value, selected: value === chosen && "" }, text));
  return el("label", {}, `${label} `, el("select", { "data-param": param, "aria-label": label }, listed));
}

export function pager(page, hasMore) {
  const step = (label, to) => el("a", { href: changed({ page: to }) }, label);
  return (page > 0 || hasMore) && el("p", { class: "toolbar" }, page > 0 && step("Newer", page - 1), hasMore && step("Older", page + 1));
}

addEventListener("change", ({ target }) => {
  if (target.dataset.param) location.hash = changed({ [target.dataset.param]: target.value });
});
