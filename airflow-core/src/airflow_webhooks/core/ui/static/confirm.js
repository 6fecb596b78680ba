// The button under a dry run. It sends what the dry run showed, then says what was done.
"use strict";

const MAYBE_DONE = "It may have been done all the same. Press again to find out: nothing is done twice.";

function showDone(section, done) {
  section.querySelector("h2").textContent = "What was done";
  for (const part of section.querySelectorAll("[data-before]")) part.remove();
  section.querySelector("[role=status]").textContent = done.message;
  const record = section.querySelector("[data-record]");
  if (record) record.href = `${root.dataset.home}/${done.inbound_delivery_id}`;
  section.querySelector("#done").hidden = false;
}

async function showNewDryRun(section) {
  const page = new DOMParser().parseFromString(await (await ask(location.href)).text(), "text/html");
  showTimes(page);
  section.replaceWith(page.querySelector("#dry-run") ?? "");
}

addEventListener("click", async (event) => {
  const button = event.target.closest("[data-post]");
  if (!button) return;
  const [section, failure] = [button.closest("#dry-run"), document.querySelector("#failure")];
  button.disabled = true;
  failure.textContent = "";
  try {
    showDone(section, await (await askWithJson("POST", button.dataset.post, button.dataset.body)).json());
  } catch (error) {
    const isRefused = error.status >= 400 && error.status < 500;
    // If that fails too, the old list stays. Its button is refused again.
    if (isRefused) await showNewDryRun(section).catch(() => {});
    const cause = error.status === undefined ? "Airflow's answer broke off." : error.message;
    const isTold = document.querySelector("#dry-run.notice")?.textContent.includes(cause);
    failure.textContent = isTold ? "Nothing was done." : isRefused ? cause : `${cause} ${MAYBE_DONE}`;
    failure.scrollIntoView({ block: "nearest" });
    button.disabled = false;
  }
});

// The button would not do what the fields now say.
addEventListener("input", () => document.querySelector("#dry-run")?.remove());
