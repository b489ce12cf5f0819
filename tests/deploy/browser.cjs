// Lends a page in headless Chromium to a test. Each line of input is the body of an async function, which may use `page`,
// `context`, `site` and `problems`; each line of output is its result.
const readline = require("node:readline");
const { chromium } = require("playwright-core");

const AsyncFunction = (async () => {}).constructor;

async function main([executablePath]) {
  // No other name resolves, so neither the page nor the browser's own services can leave the machine.
  const args = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  const browser = await chromium.launch({ executablePath, args });
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"] });
  // The test says which server is its own.
  const site = { origin: null };
  const page = await context.newPage();
  page.setDefaultTimeout(60_000);
  // Chromium reports file choosers only from a moment after the first listener is added, so a test's own could be too late.
  page.on("filechooser", () => {});
  const problems = [];
  page.on("pageerror", (error) => problems.push(error.message));
  page.on("dialog", (dialog) => problems.push(`a dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("request", (request) => request.url().startsWith(`${site.origin}/`) || problems.push(`fetched ${request.url()}`));
  page.on("console", (message) => {
    // The tests provoke refusals, but no file of the console may be missing.
    const isRefusal = message.text().startsWith("Failed to load") && message.location().url.includes("/v1/");
    if (message.type() === "error" && !isRefusal) problems.push(message.text());
  });
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const run = async () => new AsyncFunction("page", "context", "site", "problems", JSON.parse(line))(page, context, site, problems);
    console.log(JSON.stringify(await run().then((value) => ({ value }), (error) => ({ error: error.message }))));
  }
  await browser.close();
}

main(process.argv.slice(2));
