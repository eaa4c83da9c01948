// The budget, strategy and model that the chat box and the view use. They persist in sessionStorage.

import { fetchJson } from "./api.js";
import { useResource } from "./hooks.js";
import { Failure, formatNumber, html, useState } from "./ui.js";

const MAX_BUDGET = 999_999_999;

const isValidBudget = (text) => text === "" || (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= MAX_BUDGET);

function listStrategies(config) {
  const strategies = new Set([config.strategy, ...config.strategies]);
  for (const name of ["evict", "summarize"]) if (strategies.has(name)) strategies.add(`clear,${name}`);
  return [...strategies];
}

/** Return the settings and their request `headers`. `config` is null if the server has no chat endpoint. */
export function useSettings(config) {
  const readStored = (name) => sessionStorage.getItem(name);
  const [stored, setStored] = useState(() =>
    Object.fromEntries(["budget", "strategy", "model"].map((name) => [name, readStored(name)])),
  );
  const models = useResource(config?.chat && ((signal) => fetchJson("models", { signal })));
  if (!config) return { headers: {} };
  const strategies = listStrategies(config);
  const modelIds = models.data?.data?.map(({ id }) => id) ?? [];
  const budget = stored.budget ?? String(config.max_tokens ?? "");
  const strategy = strategies.includes(stored.strategy) ? stored.strategy : config.strategy;
  const budgetError =
    !isValidBudget(budget) && `The budget must be a whole number from 1 to ${formatNumber(MAX_BUDGET)}.`;
  return {
    budget, budgetError, strategy, strategies, models, modelIds,
    model: stored.model ?? modelIds[0] ?? "",
    headers: { "X-Strategy": strategy, ...(budget && !budgetError && { "X-Max-Tokens": budget }) },
    setValue(name, value) {
      sessionStorage.setItem(name, value);
      setStored((previous) => ({ ...previous, [name]: value }));
    },
  };
}

/** The controls are outside the message's form, so that Enter in one of them sends nothing. */
export function SettingsControls({ settings, canChat }) {
  const bindValue = (name) => ({
    value: settings[name],
    onInput: (event) => settings.setValue(name, event.target.value),
  });
  const { budgetError, models } = settings;
  return html`
    <div id="settings">
      <label>Budget <input inputmode="numeric" placeholder="Default" aria-invalid=${Boolean(budgetError)}
        ...${bindValue("budget")} /></label>
      <label>Strategy <select ...${bindValue("strategy")}>
        ${settings.strategies.map((name) => html`<option value=${name}>${name}</option>`)}
      </select></label>
      <label>Model <input list="models" placeholder="Type a name" disabled=${!canChat} ...${bindValue("model")} /></label>
      <datalist id="models">${settings.modelIds.map((id) => html`<option value=${id} />`)}</datalist>
    </div>
    <${Failure} error=${budgetError && { message: budgetError }} action="Invalid budget." />
    <${Failure} error=${!settings.model && models.error} action="Could not list the models." onRetry=${models.reload} />`;
}
