// `tests/interop/run` installs these, and names their folder in NODE_PATH.
const js = require("@eslint/js");
const globals = require("globals");
const typescript = require("typescript-eslint");

module.exports = [
  js.configs.recommended,
  { files: ["worker/console/assets/*.js"], languageOptions: { globals: globals.browser } },
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["**/*.ts", "**/*.tsx"] })),
  { files: ["**/*.cjs", "**/*.mjs"], languageOptions: { globals: globals.node } },
];
