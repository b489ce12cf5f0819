// The panels that continue a text and that draw an image.

import { format, h } from "./dom.js";
import { generates } from "./fleet.js";
import { numberIn, taskPanel } from "./panel.js";
import { events, resumableEvents } from "./stream.js";

const whole = (label, min, more) => ({ label, type: "number", min, step: 1, ...more });

export const completion = taskPanel({
  id: "complete",
  title: "Complete",
  verb: "Continue",
  accepts: generates,
  path: "v1/completions",
  fields: {
    prompt: { label: "Text to continue", rows: 4, value: "The sky is blue because" },
    temperature: { label: "Temperature", type: "number", min: 0, max: 2, step: "any", placeholder: "The model's" },
    "max-tokens": whole("Most tokens", 1, { value: 128 }),
  },
  body: (fields) => ({
    prompt: fields.prompt.value,
    temperature: numberIn(fields.temperature),
    max_tokens: numberIn(fields["max-tokens"]),
  }),
  async run({ path, body, signal, output, say }) {
    const [rest, request] = [new Text(), { ...body, stream: true, stream_options: { include_usage: true } }];
    let usage, finish;
    output.append(h("p", { class: "prose" }, h("span", { class: "muted" }, body.prompt), h("span", { class: "continuation" }, rest)));
    for await (const event of resumableEvents(path, request, signal, () => say("The connection broke. Resuming…"))) {
      say("Writing");
      rest.appendData(event.choices[0]?.text ?? "");
      [usage, finish] = [event.usage ?? usage, event.choices[0]?.finish_reason ?? finish];
    }
    return [format.plural(usage.completion_tokens, "token"), finish === "length" && "cut at the limit"];
  },
});

export const image = taskPanel({
  id: "image",
  title: "Image",
  verb: "Draw",
  accepts: ({ task }) => task === "image",
  path: "v1/images/generations",
  fields: {
    prompt: { label: "Prompt", rows: 2, placeholder: "Enter draws, Esc stops", "data-enter-sends": "" },
    size: { label: "Size", spellcheck: false, placeholder: "auto, or 512x512" },
    steps: whole("Steps", 1, { placeholder: "The model's" }),
    seed: whole("Seed", 0, { placeholder: "Random" }),
  },
  body: ({ prompt, size, steps, seed }) => ({
    prompt: prompt.value,
    size: size.value || undefined,
    num_inference_steps: numberIn(steps),
    seed: numberIn(seed),
  }),
  async run({ path, body, signal, output, say }) {
    const bar = h("progress", { id: "image-progress", value: 0, max: 1, "aria-label": "Progress of the image" });
    output.append(bar);
    try {
      for await (const event of events(path, { ...body, response_format: "url", stream: true }, signal)) {
        if (event.type === "image_generation.completed") {
          output.append(h("a", { href: event.url, download: `image-${event.seed}.png`, title: "Save the image" }, h("img", { src: event.url, alt: body.prompt })));
          return [event.size, `seed ${event.seed}`];
        }
        // Encoding the prompt and decoding the image count as a step each.
        bar.value = (event.step + 1) / (event.steps + 2);
        say(event.step < event.steps ? `Step ${event.step + 1} of ${event.steps}` : "Decoding");
      }
      throw new Error("The reply ended without an image.");
    } finally {
      bar.remove();
    }
  },
});
