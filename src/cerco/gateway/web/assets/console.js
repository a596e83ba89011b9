// Keeps a console page current. Nothing that can be clicked ever moves: a new request is added at
// the end, and one that has been closed elsewhere stays in its place, with its buttons disabled.

const INTERVAL = 2000;
const stale = document.getElementById("stale");
const growing = document.querySelector("[data-growing]");
const source = document.querySelector("[data-source]")?.dataset.source;
const title = document.title;
const rendered = new Map();

function update(fresh) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const html = fresh.getElementById(part.id)?.innerHTML;
    if (html !== undefined && html !== (rendered.get(part.id) ?? part.innerHTML)) {
      part.innerHTML = html;
    }
    rendered.set(part.id, html);
  }
  const waiting = Number(document.getElementById("waiting").textContent);
  document.title = waiting ? `(${waiting}) ${title}` : title;
  if (!growing) return;
  for (const card of growing.children) {
    const isGone = !fresh.getElementById(card.id);
    card.classList.toggle("gone", isGone);
    for (const control of card.querySelectorAll("button, input")) control.disabled = isGone;
  }
  for (const card of [...fresh.getElementById(growing.id).children]) {
    if (!document.getElementById(card.id)) growing.append(card);
  }
}

function warn(text) {
  stale.textContent = text;
  stale.hidden = !text;
}

async function refresh() {
  try {
    // The other pages need only the count, which an empty page of requests has too.
    const url = source ?? (growing ? location.href : "/console?page=100000");
    const response = await fetch(url, { redirect: "manual" });
    if (response.type === "opaqueredirect") {
      warn("Your sign-in has ended. Load this page again to sign in.");
      return;
    }
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!source && !growing) fresh.getElementById("pager").remove();
    update(fresh);
    warn("");
  } catch {
    warn("The gateway does not answer, so this page may be out of date.");
  }
  setTimeout(refresh, INTERVAL);
}

setTimeout(refresh, source ? 300 : INTERVAL);
