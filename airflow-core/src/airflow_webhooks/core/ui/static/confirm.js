// The button under a dry run. It sends what the dry run tried, then opens the record of what was done.
"use strict";

addEventListener("click", async (event) => {
  const button = event.target.closest("[data-post]");
  if (!button) return;
  button.disabled = true;
  try {
    const headers = { "Content-Type": "application/json" };
    const answer = await fetch(button.dataset.post, { method: "POST", headers, body: button.dataset.body });
    if (!answer.ok) throw new Error(await causeOf(answer));
    const record = (await answer.json()).inbound_delivery_id ?? JSON.parse(button.dataset.body).inbound_delivery_id;
    go(`${root.dataset.home}/${record}`);
  } catch (error) {
    document.querySelector("#failure").textContent = error.message.replaceAll("`", "");
    button.disabled = false;
  }
});

// The button would not do what the fields now say.
addEventListener("input", () => document.querySelector("#dry-run")?.remove());
