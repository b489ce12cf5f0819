// Draws one image at a time, streamed from /v1/images/generations. It shows only while a model makes images.

import { call, events } from "./api.js";
import { byId, format, h, offer } from "./dom.js";
import { generates } from "./fleet.js";

const [form, input, bar, note] = ["image-form", "image-prompt", "image-progress", "image-note"].map(byId);
/** Present while an image is drawn. */
let drawing = null;

export function offerImageModels(fleet) {
  const names = new Set(fleet.models.filter((model) => model.task === "image" && model.replicas.length).map(({ name }) => name));
  offer(byId("image-model"), [...names].map((name) => [name, name]));
  byId("images").hidden = !names.size && !drawing;
  byId("playground").hidden = names.size > 0 && !fleet.models.some(generates);
}

function request(prompt) {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    model: byId("image-model").value,
    prompt,
    size: byId("image-size").value || undefined,
    num_inference_steps: number("image-steps"),
    seed: number("image-seed"),
    response_format: "url",
    stream: true,
  };
}

/** Shows the progress and then the image, and gives its figures. */
async function receive(prompt, signal) {
  const began = performance.now();
  for await (const event of events(await call("v1/images/generations", { method: "POST", body: request(prompt), signal }))) {
    if (event.type === "image_generation.completed") {
      const link = h("a", { href: event.url, download: `image-${event.seed}.png`, title: "Save the image" }, h("img", { src: event.url, alt: prompt }));
      byId("canvas").replaceChildren(link);
      return `${event.size} · seed ${event.seed} · ${format.seconds((performance.now() - began) / 1000)}`;
    }
    // Encoding the prompt and decoding the image count as a step each.
    bar.value = (event.step + 1) / (event.steps + 2);
    note.textContent = event.step < event.steps ? `Step ${event.step + 1} of ${event.steps}` : "Decoding";
  }
}

async function draw(prompt) {
  [byId("draw").textContent, drawing] = ["Stop", new AbortController()];
  [bar.value, bar.hidden, note.className, note.textContent] = [0, false, "muted", "Waiting"];
  try {
    note.textContent = await receive(prompt, drawing.signal);
  } catch (error) {
    [note.className, note.textContent] = drawing.signal.aborted ? ["muted", "Stopped"] : ["error", error.message];
  }
  [byId("draw").textContent, drawing, bar.hidden] = ["Draw", null, true];
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (drawing) drawing.abort();
  else if (input.value.trim()) draw(input.value);
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!drawing) form.requestSubmit();
});
form.addEventListener("keydown", (event) => event.key === "Escape" && drawing?.abort());
