// Calls to the daemon. The token comes in the link's fragment, and is moved out of the address bar.
// It is kept for all tabs of this address. The daemon draws a new one at each start, so a kept one soon opens nothing.

function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    localStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
}
takeToken();
addEventListener("hashchange", takeToken);
if (localStorage.getItem("theme")) document.documentElement.dataset.theme = localStorage.getItem("theme");

/** GET /api + path, or POST `body` as JSON. Throws an Error whose message is fit to show. */
export async function call(path, body, waitMs = 20000) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token") ?? ""}` };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : { signal: AbortSignal.timeout(waitMs) };
  let response;
  try {
    response = await fetch(`/api${path}`, { headers, ...options });
  } catch {
    throw new Error("The daemon does not answer. If it has been restarted, `peerloom dashboard --home DIR` prints its new link.");
  }
  if (response.status === 401) throw new Error("This link has no valid token. `peerloom dashboard --home DIR` prints one that has.");
  const answer = await response.json().catch(() => ({ message: `The daemon failed (${response.status}); see its log.` }));
  if (!response.ok) throw new Error(answer.message);
  return answer;
}
