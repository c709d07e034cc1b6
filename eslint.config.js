import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

export default defineConfig([
  globalIgnores([".venv/", "cache/", "site/"]),
  js.configs.recommended,
  {
    files: ["dashboard/**/*.js", "tests/**/*.js"],
    languageOptions: { globals: globals.browser },
  },
  {
    // Defined by `loadPlotly`.
    files: ["dashboard/**/chart/*.js"],
    languageOptions: { globals: { Plotly: "readonly" } },
  },
]);
