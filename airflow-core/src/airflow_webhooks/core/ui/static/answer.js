// Sends an answer to Airflow's own REST route, which checks the user and the options.
// A browser lets no other site send a PATCH with the user's cookie.
"use strict";

// Values stay JSON text all the way, since parsing them would round large integers.
function jsonOf(input) {
  const { control, param, nullable } = input.dataset;
  if (control === "boolean") return String(input.checked);
  if (input.value === "" && nullable) return "null";
  if (control === "string") return JSON.stringify(input.value);
  if (input.type === "number") return /^-?\d+$/.test(input.value) ? String(BigInt(input.value)) : String(+input.value);
  try {
    JSON.parse(input.value);
  } catch {
    throw new Error(`${param} is not JSON. Put text in double quotes, as in ["a", "b"].`);
  }
  return input.value;
}

function paramsOf(form) {
  const params = [...form.querySelectorAll("[data-param]")].map(
    (input) => `${JSON.stringify(input.dataset.param)}: ${jsonOf(input)}`,
  );
  return `"params_input": {${params}}`;
}

function bodyOf(form) {
  const options = [...form.querySelectorAll("[data-option]:checked")].map((input) => input.dataset.option);
  if (options.length === 0) throw new Error("Choose an option.");
  const askedAt = JSON.stringify(form.dataset.askedAt);
  return `{"chosen_options": [${options}], ${paramsOf(form)}, "request_created_at": ${askedAt}}`;
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches(".answer")) return;
  event.preventDefault();
  const fields = form.querySelector("fieldset");
  fields.disabled = true;
  try {
    const body = bodyOf(form);
    await askWithJson("POST", form.dataset.check, `{"task_instance_id": "${form.dataset.task}", ${paramsOf(form)}}`);
    await askWithJson("PATCH", form.dataset.url, body);
    location.reload();
  } catch (error) {
    form.querySelector(".problem").textContent = error.message;
    fields.disabled = false;
  }
});
