// The browser chat: a client of the gateway's own API. Whatever it shows is set as text.

const element = (id) => document.getElementById(id);
const [list, composer, text, files, problem] = ["turns", "composer", "text", "files", "problem"].map(element);
const phrases = composer.dataset;
let session;
let following;
let unsent; // kept with its key and uploads, so that sending it again cannot run it twice

class Refused extends Error {}

async function api(path, options = {}) {
  const headers = { "X-CSRF-Token": phrases.csrf, ...options.headers };
  const response = await fetch(`/v1/sessions${path}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json();
  if (body.id) return response; // the turn was taken, and its own notice says how it failed
  if (response.status === 401 || body.denied.code === "csrf") {
    sessionStorage.setItem("draft", text.value);
    location.assign("/chat/login");
  }
  throw Object.assign(new Refused(body.denied.reason), body.denied);
}

async function post(path, body, headers) {
  return (await api(path, { method: "POST", body, headers })).json();
}

function warn(message) {
  problem.textContent = message;
  problem.hidden = !message;
}

function add(parent, tag, className, content = "") {
  const child = parent.appendChild(document.createElement(tag));
  return Object.assign(child, { className, textContent: content });
}

function keepingTheEndInView(change) {
  const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 80;
  change();
  if (wasAtEnd) list.scrollTop = list.scrollHeight;
}

async function showFile(parent, file) {
  const link = add(add(parent, "p", "file"), "a", "", file.name);
  const blob = await (await api(`/${session}/files/${file.id}`)).blob();
  Object.assign(link, { href: URL.createObjectURL(blob), download: file.name });
  if (blob.type.startsWith("image/")) {
    Object.assign(add(link, "img", ""), { src: link.href, alt: "" });
  }
}

function showTurn(turn) {
  const isWaiting = turn.state === "queued";
  let item = element(`turn-${turn.id}`);
  if (item && (isWaiting || !item.querySelector(".writing"))) return;
  item ??= Object.assign(add(list, "li", "turn"), { id: `turn-${turn.id}` });
  item.replaceChildren();
  if (turn.text === "/new") {
    for (const other of list.children) other.hidden = Number(other.id.slice(5)) < turn.id;
  } else if (!turn.approval) {
    const said = add(item, "div", "said mine");
    add(said, "p", "", turn.text);
    for (const name of turn.attachments) add(said, "small", "", name.split("/").pop());
  }
  const answer = add(item, "div", isWaiting ? "said writing" : "said");
  add(answer, "p", "reply", turn.reply ?? "");
  if (turn.notice) add(answer, "p", "receipt", turn.notice);
  if (!isWaiting) for (const file of turn.files) showFile(answer, file).catch(() => {});
}

function showDraft(draft) {
  const reply = element(`turn-${draft.id}`)?.querySelector(".writing .reply");
  if (reply) reply.textContent = draft.text;
}

// EventSource cannot send the header that proves where a request comes from.
async function readEvents(signal) {
  const response = await api(`/${session}/events`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  if (problem.textContent === phrases.offline) warn("");
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const [, kind, data] = event.match(/^event: (\w+)\ndata: (.*)$/s);
      const show = { turn: showTurn, draft: showDraft }[kind];
      if (show) keepingTheEndInView(() => show(JSON.parse(data)));
    }
  }
}

async function follow(signal) {
  while (!signal.aborted) {
    try {
      await readEvents(signal);
    } catch (error) {
      if (signal.aborted) return;
      warn(error instanceof Refused ? error.message : phrases.offline);
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  }
}

async function open() {
  const opened = await post("", JSON.stringify({ conversation: "chat" }));
  if (opened.id === session) return;
  session = opened.id;
  following?.abort();
  following = new AbortController();
  follow(following.signal);
}

async function send(words, chosen) {
  await open(); // the last session may have expired or been ended
  const tooLarge = chosen.find((file) => file.size > Number(phrases.largestFile));
  if (tooLarge) throw new Refused(phrases.tooLarge.replace("{name}", () => tooLarge.name));
  const identity = JSON.stringify([session, words, chosen.map((file) => [file.name, file.size])]);
  if (unsent?.identity !== identity) {
    unsent = { identity, key: crypto.getRandomValues(new Uint32Array(4)).join("-"), paths: [] };
  }
  for (const file of chosen.slice(unsent.paths.length)) {
    const stored = await post(`/${session}/files?name=${encodeURIComponent(file.name)}`, file);
    unsent.paths.push(stored.path);
  }
  const body = JSON.stringify({ text: words, files: unsent.paths, wait: false });
  await post(`/${session}/messages`, body, { "Idempotency-Key": unsent.key });
  unsent = undefined;
}

async function submit(words, chosen) {
  if (element("send").disabled || (!words && !chosen.length)) return false;
  element("send").disabled = text.readOnly = true;
  try {
    await send(words, chosen);
    warn("");
    list.scrollTop = list.scrollHeight;
    return true;
  } catch (error) {
    // Without an answer it may have arrived. Its key makes sending it again safe.
    warn(error instanceof Refused ? `${phrases.unsent} ${error.message}` : phrases.offline);
    return false;
  } finally {
    element("send").disabled = text.readOnly = false;
  }
}

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (await submit(text.value.trim(), [...files.files])) {
    composer.reset();
    element("chosen").textContent = "";
  }
});
text.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    composer.requestSubmit();
  }
});
files.addEventListener("change", () => {
  element("chosen").textContent = [...files.files].map((file) => file.name).join(", ");
});
element("attach").addEventListener("click", () => files.click());
element("new").addEventListener("click", () => submit("/new", []));

text.value ||= sessionStorage.getItem("draft") ?? "";
sessionStorage.removeItem("draft");
open().catch((error) => warn(error instanceof Refused ? error.message : phrases.offline));
