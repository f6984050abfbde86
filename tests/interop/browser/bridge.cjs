// Drives Chromium for `mod.rs`. A line on stdin is `[command, ...arguments]`, and its answer `{value}` or `{error}`.

const { readFileSync } = require("node:fs");
const readline = require("node:readline");
const axe = require("axe-core");
const { chromium } = require("playwright-core");

const SCREENS = { wide: { width: 1280, height: 800 }, narrow: { width: 375, height: 740 } };
const OFFLINE = ["--disable-quic", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];

async function main() {
  const { CHROMIUM, SCREENSHOTS } = process.env;
  const browser = await chromium.launch({ executablePath: CHROMIUM, args: OFFLINE });
  const page = await browser.newPage({ viewport: SCREENS.wide, locale: "en-GB", timezoneId: "UTC" });
  page.setDefaultTimeout(Number(process.env.PATIENCE_MS ?? 120_000));

  const incidents = [];
  page.on("pageerror", (error) => incidents.push(`error: ${error.message}`));
  page.on("dialog", (dialog) => incidents.push(`dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("console", (message) => message.text().includes("Content Security Policy") && incidents.push(message.text()));

  // A page is fetched twice: by the browser, which gets a placeholder, and then by the script.
  let pageStatus;
  page.on("response", (response) => {
    if (response.url() === page.url().split("#")[0] || response.request().isNavigationRequest()) pageStatus = response.status();
  });
  const loaded = () => page.locator("#loading").waitFor({ state: "detached" });

  async function download(selector) {
    const [file] = await Promise.all([page.waitForEvent("download"), page.click(selector)]);
    return [file.suggestedFilename(), readFileSync(await file.path(), "utf8")];
  }

  /** What is wrong with the page as it is, in each colour scheme and on each screen. */
  async function audit(name) {
    const faults = [];
    await page.evaluate(axe.source);
    for (const [screen, size] of Object.entries(SCREENS)) {
      for (const colorScheme of ["light", "dark"]) {
        await page.setViewportSize(size);
        await page.emulateMedia({ colorScheme });
        const view = `${name}-${screen}-${colorScheme}`;
        const { violations } = await page.evaluate("axe.run({ resultTypes: ['violations'] })");
        faults.push(...violations.map(({ id, impact, nodes }) => `${view}: ${id} (${impact}) at ${nodes[0].html}`));
        if (await page.evaluate("document.documentElement.scrollWidth > innerWidth")) faults.push(`${view}: too wide`);
        if (SCREENSHOTS) await page.screenshot({ path: `${SCREENSHOTS}/${view}.png`, fullPage: true, caret: "initial" });
      }
    }
    await page.setViewportSize(SCREENS.wide);
    return faults;
  }

  const commands = {
    audit,
    download,
    open: (url) => page.goto(url).then(loaded).then(() => pageStatus),
    reload: async () => void (await page.reload()),
    back: async () => void (await page.goBack()),
    click: (selector) => page.click(selector),
    fill: (selector, text) => page.fill(selector, text),
    press: (key) => page.keyboard.press(key),
    sees: (selector, hasText) => page.locator(selector, { hasText }).first().waitFor(),
    texts: (selector) => page.locator(selector).allTextContents(),
    evaluate: (script) => page.evaluate(script),
    incidents: () => incidents,
  };
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [command, ...values] = JSON.parse(line);
    try {
      await loaded();
      console.log(JSON.stringify({ value: await commands[command](...values) }));
    } catch (error) {
      console.log(JSON.stringify({ error: `${error.message}\n${await page.innerText("body")}` }));
    }
  }
  await browser.close();
}

main();
