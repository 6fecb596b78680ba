// Asks Airflow for every page. A failure becomes an error in plain words, and an ended login leads to the login.
"use strict";

const PATIENCE_MS = 60000;

// The error's `status` is the answer's, or 0 if no answer came.
async function ask(address, options = {}) {
  let answer;
  try {
    answer = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS), ...options });
  } catch {
    throw Object.assign(new Error("Airflow does not answer. Check your connection."), { status: 0 });
  }
  if (answer.ok) return answer;
  const text = await answer.text().catch(() => "");
  // Airflow answers 403 to a token that it cannot verify, as after a restart with a new secret.
  const hasEnded = answer.status === 401 || (answer.status === 403 && text.includes("Invalid JWT token"));
  if (hasEnded) logInAgain();
  const message = hasEnded ? "Your login has ended. Log in again." : inPlainWords(answer.status, text);
  throw Object.assign(new Error(message), { status: answer.status });
}

function askWithJson(method, address, body) {
  return ask(address, { method, headers: { "Content-Type": "application/json" }, body });
}

function logInAgain() {
  // Airflow's frame may not load a new top page. Reloaded, Airflow goes to its login and then comes back.
  if (window.parent !== window) return parent.location.reload();
  const airflow = document.documentElement.dataset.browse.replace(/\/plugin\/[^/]*$/, "");
  location.assign(`${airflow}/api/v2/auth/login?${new URLSearchParams({ next: location.href })}`);
}

function inPlainWords(status, text) {
  let detail;
  try {
    ({ detail } = JSON.parse(text));
  } catch {
    // A page, or a proxy's answer.
  }
  if (Array.isArray(detail)) {
    return detail.map(({ loc, msg }) => `${loc.at(-1)}: ${msg.replace("Value error, ", "")}`).join("\n");
  }
  if (status === 403 && (!detail || detail === "Forbidden")) return "You may not do this. Ask an administrator for access.";
  // What follows an empty line is a dump, such as of a JSON schema.
  if (typeof detail === "string" && status !== 500) return detail.split("\n\n")[0].replaceAll("`", "");
  if (status > 500) return `Airflow is not available (${status}). Try again in a moment.`;
  if (status === 500) return "Airflow ran into an error (500). The API server's log has the cause.";
  return status === 404 ? "This no longer exists." : `Airflow refused this (${status}).`;
}
