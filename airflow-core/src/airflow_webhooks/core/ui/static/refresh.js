// Keeps a page with <main data-live> up to date. It changes only what differs, so focus, scroll and typing stay.
"use strict";

const BUSY_MS = 3000;
const IDLE_MS = 10000;
const TICK_MS = 250;

const edited = new WeakSet();
addEventListener("input", (event) => event.target.form && edited.add(event.target.form));

function isAlike(old, fresh) {
  return old.nodeName === fresh.nodeName && old.id === fresh.id;
}

function holdsTyping(node) {
  const forms = node instanceof Element ? [node, ...node.querySelectorAll("form")] : [];
  return forms.filter((form) => edited.has(form));
}

function patch(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  if (old.matches("details")) fresh.open = old.open;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  // Nodes that stay are never moved, which would take their focus. Those with an id are not paired with others.
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  const left = [...old.childNodes].filter((node) => !node.id || ids.has(node.id));
  const gone = new Set(old.childNodes);
  let previous = null;
  for (const node of wanted) {
    const barrier = node.id ? -1 : left.findIndex((other) => other.id);
    const at = left.findIndex((other, index) => (barrier < 0 || index < barrier) && isAlike(other, node));
    const kept = at < 0 ? null : left.splice(0, at + 1).pop();
    if (kept) patch(kept, node);
    else if (previous) previous.after(node);
    else old.prepend(node);
    gone.delete(kept);
    previous = kept ?? node;
  }
  for (const node of gone) {
    const forms = holdsTyping(node);
    for (const form of forms) form.classList.add("outdated");
    if (forms.length === 0) node.remove();
  }
}

function show(main, fresh) {
  const canvas = main.querySelector(".canvas");
  const followsNewest = !canvas || Math.abs(canvas.scrollLeft - placeOfNewest(canvas)) < 2;
  showTimes(fresh);
  patch(main, fresh);
  if (followsNewest) showNewest();
}

// As far right as keeps the last delivery in sight.
function placeOfNewest(canvas) {
  const card = [...canvas.querySelectorAll(".card")].pop().getBoundingClientRect();
  const before = card.left - canvas.getBoundingClientRect().left + canvas.scrollLeft - 12;
  return Math.max(0, Math.min(before, canvas.scrollWidth - canvas.clientWidth));
}

function showNewest() {
  const canvas = document.querySelector(".canvas");
  canvas?.scrollTo(placeOfNewest(canvas), 0);
}

// Airflow does not tell a tab which pass of a loop is chosen, nor load it again for another.
function addressOf(main) {
  const address = new URL(location.href);
  const airflows = new URLSearchParams(parent.location.search);
  for (const name of main.dataset.follows?.split(" ") ?? []) {
    if (airflows.has(name)) address.searchParams.set(name, airflows.get(name));
  }
  return address.href;
}

async function refresh(main, address) {
  const answer = await ask(address);
  show(main, new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main"));
}

async function keepFresh(main) {
  const warning = Object.assign(document.createElement("p"), { className: "notice stale" });
  let [shown, askedAt] = [location.href, Date.now()];
  while (main.dataset.live) {
    const address = addressOf(main);
    const isDue = Date.now() - askedAt >= (main.dataset.live === "idle" ? IDLE_MS : BUSY_MS);
    if (!document.hidden && (isDue || address !== shown)) {
      try {
        await refresh(main, address);
        warning.remove();
      } catch (error) {
        warning.textContent = `This page is out of date. ${error.status === undefined ? "Load it again." : error.message}`;
        main.before(warning);
      }
      [shown, askedAt] = [address, Date.now()];
    }
    await new Promise((resume) => setTimeout(resume, TICK_MS));
  }
}

addEventListener("DOMContentLoaded", () => {
  showNewest();
  const main = document.querySelector("main[data-live]");
  if (main) keepFresh(main);
});
