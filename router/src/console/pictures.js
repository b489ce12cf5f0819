// The pictures that go with the playground's next message, each as a data URL.

import { byId, h } from "./dom.js";

const [tray, chooser] = ["attached", "picture-files"].map(byId);

export const thumbnail = (url) => h("img", { class: "thumbnail", src: url, alt: "An attached picture" });
export const attachedPictures = () => [...tray.querySelectorAll("img")].map((image) => image.src);

export function attach(url) {
  const button = h("button", { type: "button", title: "Remove this picture" }, thumbnail(url));
  button.addEventListener("click", () => button.remove());
  tray.append(button);
}

/** Empties the tray. */
export function takePictures() {
  const urls = attachedPictures();
  tray.replaceChildren();
  return urls;
}

/** One by one, so that they keep their order. */
async function attachFiles(files) {
  for (const file of files) {
    const reader = new FileReader();
    await new Promise((done) => {
      reader.addEventListener("loadend", done);
      reader.readAsDataURL(file);
    });
    if (reader.result) attach(reader.result);
  }
}

byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attachFiles([...chooser.files]);
  chooser.value = "";
});
byId("message").addEventListener("paste", ({ clipboardData }) => {
  // Word processors copy a picture of their text too.
  if (!clipboardData.getData("text/plain")) attachFiles([...clipboardData.files].filter(({ type }) => type.startsWith("image/")));
});
