// Makes a page at home in Airflow's frame: its theme, its time zone and its navigation.
"use strict";

const framed = window.parent !== window;
const root = document.documentElement;

function followTheme() {
  const airflow = parent.document;
  root.classList.toggle("dark", airflow.documentElement.classList.contains("dark"));
  root.classList.toggle("light", !root.classList.contains("dark"));
  // A deployment can give Airflow its own colours.
  const colours = parent.getComputedStyle(airflow.documentElement);
  root.style.setProperty("--page", colours.getPropertyValue("--chakra-colors-bg"));
  root.style.setProperty("--brand", colours.getPropertyValue("--chakra-colors-brand-solid"));
}

if (framed) {
  followTheme();
  const observer = new MutationObserver(followTheme);
  observer.observe(parent.document.documentElement, { attributeFilter: ["class"] });
  addEventListener("pagehide", () => observer.disconnect());
}

// Airflow keeps the zone that the user chose here.
function chosenZone() {
  return JSON.parse(localStorage.getItem("timezone")) ?? Intl.DateTimeFormat().resolvedOptions().timeZone;
}

function showTimes(within) {
  const timeZone = chosenZone();
  // Swedish is written as ISO 8601 is.
  const format = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium", timeZone });
  for (const time of within.querySelectorAll("time")) {
    time.textContent = format.format(new Date(time.dateTime));
    time.title = `${timeZone} (${time.dateTime})`;
  }
}

function followZone() {
  const timeZone = chosenZone();
  showTimes(document);
  document.querySelector("#zone b").textContent = timeZone;
  const zone = document.querySelector("input[name=tz]");
  // Times that are filled in keep the zone that they were given in.
  if (!zone || zone.form.since.value || zone.form.until.value) return;
  zone.value = timeZone;
  for (const label of document.querySelectorAll("[data-zone]")) label.textContent = timeZone;
}

// Airflow can write to its storage at any time, even before this page has a body.
addEventListener("DOMContentLoaded", () => {
  followZone();
  addEventListener("storage", followZone);
});

// Airflow's frame may not load a new top page, so its router is told the address.
function openInAirflow(address) {
  keepPlace();
  parent.history.pushState({ idx: (parent.history.state?.idx ?? 0) + 1 }, "", address);
  parent.dispatchEvent(new parent.PopStateEvent("popstate", { state: parent.history.state }));
}

// Back loads the frame anew, so its place is kept in Airflow's history. That is a row, as new rows push the rest down.
function keepPlace() {
  const row = [...document.querySelectorAll("tr[id]")].find((row) => row.getBoundingClientRect().bottom > 0);
  const place = { href: location.href, scrollY, row: row?.id, top: row?.getBoundingClientRect().top };
  parent.history.replaceState({ ...parent.history.state, place }, "");
}

function returnToPlace() {
  const place = parent.history.state?.place;
  if (place?.href !== location.href || !place.scrollY) return;
  const row = document.getElementById(place.row);
  scrollTo(0, row ? scrollY + row.getBoundingClientRect().top - place.top : place.scrollY);
}

if (framed) addEventListener("load", returnToPlace);

// Under Browse, the address of our menu item. Airflow loads into the frame whatever path follows it.
const browse = framed && parent.location.pathname.startsWith(root.dataset.browse) && root.dataset.browse;

// A frame's own history is lost with the frame, at a reload or a visit to a run. So each step goes in Airflow's.
function go(address) {
  const { href, pathname, search } = new URL(address, location.href);
  if (href === location.href) location.reload();
  else if (browse) openInAirflow(browse + pathname + search);
  else location.assign(href);
}

// The menu item takes our part off the address, but Airflow leaves the frame as it is, and fires no event.
if (browse && location.pathname + location.search !== root.dataset.home) {
  const watch = setInterval(() => {
    if (parent.location.pathname !== browse) return;
    clearInterval(watch);
    location.replace(root.dataset.home);
  }, 200);
}

// Only once: if Airflow is logged in and this page still is not, the two would reload for ever.
addEventListener("DOMContentLoaded", () => {
  const hasTried = sessionStorage.getItem("webhooks-login");
  if (!document.querySelector("[data-login-ended]")) return sessionStorage.removeItem("webhooks-login");
  sessionStorage.setItem("webhooks-login", "tried");
  if (!hasTried) logInAgain();
});

function copy(button) {
  // The clipboard API is missing on plain HTTP, which many Airflows are served over.
  addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", button.dataset.copy);
    event.preventDefault();
  }, { once: true });
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

addEventListener("click", (event) => {
  const button = event.target.closest("[data-copy]");
  if (button) copy(button);
  const link = event.target.closest("a[href]");
  if (!link || !framed || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (link.target === "_top") openInAirflow(link.href);
  else if (browse && !link.hash) go(link.href);
  else return;
  event.preventDefault();
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches(".filters")) return;
  event.preventDefault();
  // Keep empty filters out of the address.
  const given = new URLSearchParams([...new FormData(form)].filter(([, value]) => value !== ""));
  if (!given.has("since") && !given.has("until")) given.delete("tz");
  go(Object.assign(new URL(form.action), { search: given }));
});
