// Fetches a page with the sign-in's key, keeps it current, and submits its forms. All markup comes from the worker, escaped.

const KEY = "abide-key";
/** The page that asked for a sign-in. */
const WANTED = "abide-wanted";
const REFRESH_MS = 1500;
const RECONNECT_MS = 1000;
/** How long buttons ignore a click after cards have moved, since it was aimed at another. */
const SETTLE_MS = 600;
/** How long a fetched file is kept for the browser to begin saving it. */
const DOWNLOAD_MS = 60000;
const MOST_ENTRIES = 1000;

/** @param {string} id */
const byId = (id) => document.getElementById(id);
/** @param {string} markup */
const parse = (markup) => new DOMParser().parseFromString(markup, "text/html");

/**
 * @param {"told" | "refused" | "offline"} toast
 * @param {string} text
 */
function say(toast, text) {
  const element = byId(toast);
  if (element && element.textContent !== text) element.textContent = text;
}

/**
 * The key is in local storage, which belongs to this origin alone. A cookie would go to every port of the host.
 * @param {string} url
 * @param {RequestInit} options
 */
function fetchWithKey(url, options = {}) {
  return fetch(url, { ...options, headers: { ...options.headers, [KEY]: localStorage.getItem(KEY) ?? "" } });
}

// Times

/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const RELATIVE = new Intl.RelativeTimeFormat("en");
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** @param {Date} at */
function ago(at) {
  const seconds = (Date.now() - at.getTime()) / 1000;
  const unit = UNITS.find(([, length]) => seconds >= length);
  return unit ? RELATIVE.format(-Math.floor(seconds / unit[1]), unit[0]) : "just now";
}

/** @param {ParentNode} root */
function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const [at, style] = [new Date(time.dateTime), time.dataset.style];
    if (time.title && style !== "ago") continue;
    const text = style === "ago" ? ago(at) : (style === "clock" ? CLOCK : DATE).format(at);
    if (time.textContent !== text) time.textContent = text;
    time.title = DATE.format(at);
  }
}

// Keeping the page current

/** @param {Node} node */
const idOf = (node) => (node instanceof Element ? node.getAttribute("id") : null);

/**
 * Makes `live` like `fresh`, and keeps the focus, what is unfolded, and all inside an unchanged `data-keep`.
 * @param {Node} live
 * @param {Node} fresh
 */
function morph(live, fresh) {
  if (!(live instanceof Element && fresh instanceof Element)) {
    if (live.nodeValue !== fresh.nodeValue) live.nodeValue = fresh.nodeValue;
    return;
  }
  if (live.hasAttribute("data-keep") && live.getAttribute("data-keep") === fresh.getAttribute("data-keep")) return;
  for (const name of new Set([...live.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "aria-disabled" || value === live.getAttribute(name)) continue;
    if (value === null) live.removeAttribute(name);
    else live.setAttribute(name, value);
  }

  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map(idOf));
  for (const child of [...live.childNodes]) if (idOf(child) && !ids.has(idOf(child))) child.remove();
  const rest = [...live.childNodes];
  for (const next of wanted) {
    // One without an id is never looked for beyond one that has an id.
    const place = rest.findIndex((old) => (idOf(next) ? idOf(old) === idOf(next) : idOf(old) || old.nodeName === next.nodeName));
    const old = rest[place];
    if (old && old.nodeName === next.nodeName && idOf(old) === idOf(next)) {
      for (const passed of rest.splice(0, place + 1)) if (passed !== old) passed.remove();
      morph(old, next);
    } else {
      live.insertBefore(next, rest[0] ?? null);
    }
  }
  for (const old of rest) old.remove();
}

const cards = () => [...document.querySelectorAll("main article.card")].filter((card) => card instanceof HTMLElement);
let settling = 0;

/** @param {Document} fresh */
function show(fresh) {
  const [live, next] = [byId("live"), fresh.getElementById("live")];
  if (!live || !next) return;
  const [before, focused] = [cards(), document.activeElement];
  const tops = before.map((card) => card.getBoundingClientRect().top);
  document.title = fresh.title;
  localise(next);
  morph(live, next);

  const after = cards();
  const moved = after.filter((card) => card.getBoundingClientRect().top !== tops[before.indexOf(card)]);
  if (moved.length > 0) {
    for (const card of moved) for (const button of card.querySelectorAll("button")) button.ariaDisabled = "true";
    clearTimeout(settling);
    settling = setTimeout(() => {
      for (const button of document.querySelectorAll("[aria-disabled]")) button.ariaDisabled = null;
    }, SETTLE_MS);
  }
  if (focused && !focused.isConnected) {
    const place = before.findIndex((card) => card.contains(focused) || card === lastActedOn);
    (after[Math.min(place, after.length - 1)] ?? byId("main"))?.focus({ preventScroll: true });
  }
}

let [lastPage, isRefreshing, isStale] = ["", false, false];
/** @type {Element | null} */
let lastActedOn = null;

async function refresh() {
  isStale = true;
  if (isRefreshing) return;
  isRefreshing = true;
  while (isStale) {
    isStale = false;
    try {
      const kept = document.querySelector("[data-keep]:not(form)")?.getAttribute("data-keep") ?? "";
      const response = await fetchWithKey(location.href, { headers: { "abide-kept": kept }, signal: AbortSignal.timeout(30000) });
      if (response.status === 401 || response.status === 404) return location.reload();
      const page = await response.text();
      say("offline", response.ok ? "" : reason(page));
      if (response.ok && page !== lastPage) show(parse((lastPage = page)));
    } catch {
      say("offline", "The worker does not answer. This page goes on when it is back.");
    }
  }
  localise(document);
  isRefreshing = false;
}

/** @param {string} page */
function reason(page) {
  return page.startsWith("<") ? (parse(page).getElementById("problem")?.textContent ?? "That did not work.") : page;
}

// A run's timeline

/** @type {AbortController | undefined} */
let following;

/**
 * Reads server-sent events until their stream ends. `EventSource` cannot send the key in a header.
 * @param {string} url
 * @param {AbortSignal} signal
 * @param {Record<string, (data: string) => void>} listeners
 */
async function readEvents(url, signal, listeners) {
  const response = await fetchWithKey(url, { signal });
  if (!response.ok || !response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done && !signal.aborted; piece = await reader.read()) {
    const events = (unfinished + piece.value).split("\n\n");
    unfinished = events.pop() ?? "";
    for (const event of events) {
      // The worker writes each event's data on one line.
      const [, name, data] = /^event: (\w+)\ndata: (.*)$/s.exec(event) ?? [];
      if (name) listeners[name]?.(data);
    }
  }
}

/** A browser opens only six connections to a host, so a tab that is hidden holds none. */
function follow() {
  const [timeline, entries, draft] = [byId("timeline"), byId("entries"), byId("draft")];
  following?.abort();
  draft?.replaceChildren();
  if (!timeline?.dataset.stream || !entries || !draft || document.hidden) return;

  /** @param {(markup: HTMLElement) => void} change */
  const onMarkup = (change) => (/** @type {string} */ data) => {
    const end = document.documentElement;
    const follows = end.scrollTop > 0 && end.scrollHeight - end.scrollTop - end.clientHeight < 40;
    const { body } = parse(JSON.parse(data));
    localise(body);
    change(body);
    if (follows) end.scrollTop = end.scrollHeight;
  };
  const onDraft = onMarkup((markup) => draft.replaceChildren(...markup.childNodes));
  const onEntry = onMarkup((markup) => {
    timeline.dataset.after = markup.firstElementChild?.getAttribute("data-seq") ?? timeline.dataset.after;
    entries.append(...markup.childNodes);
    const earlier = byId("earlier");
    if (entries.childElementCount > MOST_ENTRIES && earlier) {
      entries.firstElementChild?.remove();
      earlier.setAttribute("href", `?before=${entries.firstElementChild?.getAttribute("data-seq")}#latest`);
      earlier.hidden = false;
    }
  });
  following = new AbortController();
  const { signal } = following;
  const reconnect = () => setTimeout(() => signal.aborted || follow(), RECONNECT_MS);
  const url = `${timeline.dataset.stream}?after=${timeline.dataset.after}`;
  readEvents(url, signal, { draft: onDraft, entry: onEntry, change: refresh }).then(reconnect, reconnect);
}

// Downloads

/**
 * Saves the answer if it is an attachment, and says whether it was one.
 * @param {Response} response
 */
async function saveAttachment(response) {
  const name = /^attachment; filename\*=UTF-8''(.*)$/.exec(response.headers.get("content-disposition") ?? "")?.[1];
  if (name === undefined) return false;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = decodeURIComponent(name);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_MS);
  return true;
}

document.addEventListener("click", async (event) => {
  const link = event.target instanceof Element ? event.target.closest("a[download]") : null;
  if (!(link instanceof HTMLAnchorElement) || link.origin !== location.origin) return;
  event.preventDefault();
  try {
    const response = await fetchWithKey(link.href);
    if (!(await saveAttachment(response))) say("refused", reason(await response.text()));
  } catch {
    say("refused", "The worker did not send the whole file. Try again when it is back.");
  }
});

// Forms

let toastTimer = 0;

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function submit(form, button) {
  const body = new URLSearchParams();
  for (const [name, value] of new FormData(form, button)) body.append(name, String(value));
  for (const field of form.querySelectorAll("textarea")) {
    if ("onlyIfEdited" in field.dataset && !form.classList.contains("edited")) body.delete(field.name);
  }
  [form.ariaBusy, lastActedOn] = ["true", form.closest("article")];
  say("refused", "");
  try {
    const response = await fetchWithKey(form.getAttribute("action") ?? "", { method: "POST", body });
    const text = await response.text();
    if (response.ok) {
      form.reset();
      form.classList.remove("edited");
      for (const dialog of form.querySelectorAll(":popover-open")) if (dialog instanceof HTMLElement) dialog.hidePopover();
      say("told", text);
      clearTimeout(toastTimer);
      toastTimer = setTimeout(() => say("told", ""), 4000);
    } else {
      say("refused", response.status === 401 ? "This browser is not signed in for that. Run `abide console` again." : reason(text));
    }
  } catch {
    say("refused", "The worker did not answer, so this may not have been recorded. Look again when it is back.");
  }
  await refresh();
  form.ariaBusy = null;
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || "plain" in form.dataset) return;
  event.preventDefault();
  if (!form.ariaBusy && !event.submitter?.ariaDisabled) void submit(form, event.submitter);
});

document.addEventListener("input", ({ target }) => {
  if (target instanceof HTMLTextAreaElement && "onlyIfEdited" in target.dataset) {
    target.form?.classList.toggle("edited", target.value !== target.defaultValue);
  }
});

document.addEventListener("click", ({ target }) => target === byId("refused") && say("refused", ""));
document.addEventListener("keydown", ({ key }) => key === "Escape" && say("refused", ""));

// Start

/**
 * Puts the page at this address in place of the empty one that a browser gets without the key.
 * @param {HTMLElement} placeholder
 */
async function load(placeholder) {
  for (;;) {
    try {
      const response = await fetchWithKey(location.href);
      if (await saveAttachment(response)) return void (placeholder.textContent = "The file has been downloaded.");
      if (!response.headers.get("content-type")?.startsWith("text/html")) return void (placeholder.textContent = "This address is not a page.");
      const page = parse(await response.text());
      document.title = page.title;
      document.body.replaceChildren(...page.body.childNodes);
      return;
    } catch {
      placeholder.textContent = "The worker does not answer. This page goes on when it is back.";
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
    }
  }
}

/** The browser could not do this itself, since the page was empty when it tried. */
function restoreScrolling() {
  if (typeof history.state?.scrollY === "number") scrollTo(0, history.state.scrollY);
  else byId(location.hash.slice(1))?.scrollIntoView();
  addEventListener("scrollend", () => history.replaceState({ scrollY }, ""));
}

async function start() {
  const loading = byId("loading");
  if (loading) {
    await load(loading);
    restoreScrolling();
  }

  const welcome = byId("welcome");
  if (welcome instanceof HTMLAnchorElement) {
    localStorage.setItem(KEY, welcome.dataset.key ?? "");
    location.replace((welcome.pathname === "/" && sessionStorage.getItem(WANTED)) || welcome.href);
    sessionStorage.removeItem(WANTED);
  } else if (byId("sign-in")) {
    if (location.pathname !== "/sign-in") sessionStorage.setItem(WANTED, location.href);
  } else if (byId("live")) {
    localise(document);
    follow();
    let ticks = 0;
    // The title of a hidden tab still counts the inbox, if slowly.
    setInterval(() => (!document.hidden || ++ticks % 20 === 0) && !isRefreshing && refresh(), REFRESH_MS);
    document.addEventListener("visibilitychange", () => {
      follow();
      void refresh();
    });
  }
}

void start();
