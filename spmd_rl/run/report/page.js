// The report's sections.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const metricNames = [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))].sort();
const CHARTS = [
  ["Reward", /^critic\/score\/mean$/],
  ["Loss", /^(train|val)\/loss$/],
  ["Validation", /^val-core\/(.*)\/reward\/mean@\d+$/],
  ["Response length", /^response_length\/mean$/],
  // A run without the estimate over all sampled tokens has only the trainer's.
  ["Entropy", runs.every((run) => run.metrics["rollout/entropy"]) ? /^rollout\/entropy$/ : /^actor\/entropy$/],
  ["KL", /^(?:actor|distillation)\/(kl_loss|reward_kl_penalty|kl|ppo_kl)$/],
  ["Log-prob gap", /^rollout\/logprob_gap$/],
  ["Rank balance: busiest over mean", /^perf\/rank_imbalance$/],
];
const PHASE = /^timing_s\/(step|gen|reward|old_log_prob|ref|values|teacher|update_actor|update_critic|update_weights|testing)$/;

// The shortest ending of its path that tells a run from the others.
function nameOf(run) {
  const ending = (other, count) => other.parts.slice(-count).join("/");
  const isOwn = (count) => runs.every((other) => other === run || ending(other, count) !== ending(run, count));
  const count = [1, 2, 3, 4].find(isOwn);
  return count ? ending(run, count) : run.path;
}

const row = (tag, ...cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
const fill = (select, values, label = String) =>
  select.replaceChildren(...values.map((value) => element("option", { value }, label(value))));

function showRuns() {
  const reward = (run) => shown(run.metrics["critic/score/mean"]?.at(-1)[1]);
  byId("runs").append(row("th", "Run", "Steps", "Last reward", "Final model", "Folder"), ...runs.map((run, number) =>
    row("td", [swatch(colorOf(number)), nameOf(run)], run.steps, reward(run), run.is_finished ? "written" : "not yet", run.path)));
}

function acrossRuns(title, name) {
  return lineChart(title, runs.map((run, n) => ({ label: nameOf(run), color: colorOf(n), points: run.metrics[name] ?? [] })));
}

function showCharts() {
  for (const [title, pattern] of CHARTS) {
    for (const [name, part] of metricNames.map((name) => name.match(pattern)).filter(Boolean)) {
      byId("charts").append(acrossRuns(part ? `${title}: ${part}` : title, name));
    }
  }
  const phases = metricNames.map((name) => name.match(PHASE)).filter(Boolean);
  for (const run of runs) {
    const series = phases.map(([name, label], n) => ({ label, color: colorOf(n), points: run.metrics[name] ?? [] }));
    byId("charts").append(lineChart(`Seconds per phase${runs.length > 1 ? `: ${nameOf(run)}` : ""}`, series));
  }
}

function showAnyMetric() {
  const select = byId("metric");
  fill(select, metricNames);
  select.onchange = () => byId("chosen").replaceChildren(acrossRuns(select.value, select.value));
  if (metricNames.includes("actor/grad_norm")) select.value = "actor/grad_norm";
  select.onchange();
}

function showSettings() {
  const differs = (name) => runs.some((run) => run.settings[name] !== runs[0].settings[name]);
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].filter((name) => runs.length < 2 || differs(name));
  byId("settings-title").append(runs.length > 1 ? "Settings that differ" : "Settings");
  byId("settings-box").open = runs.length > 1;
  byId("settings").append(row("th", "Key", ...runs.map(nameOf)),
    ...names.map((name) => row("td", name, ...runs.map((run) => run.settings[name] ?? "-"))));
}

function turnBox({ role, name, text }) {
  const label = element("div", { class: "note" }, name ? `${role}: ${name}` : role);
  return element("div", { class: "turn", "data-role": role }, label, element("pre", {}, text));
}

function sampleBox(sample, skippedTurns) {
  const score = sample.reward_failure ? `Reward failed (${sample.reward_failure})` : `Reward ${shown(sample.score)}`;
  const facts = `  answer: ${sample.extracted_answer ?? "none"} · ${sample.tokens} tokens · ended by ${sample.finish_reason}`;
  return element("div", { class: "sample" }, element("b", {}, score), element("span", { class: "note" }, facts),
    ...sample.turns.slice(skippedTurns).map(turnBox));
}

// The turns that all samples begin with are the prompt, and are shown once.
function showGroup(samples) {
  if (!samples.length) return byId("samples").replaceChildren(element("p", {}, "No samples."));
  const [{ turns, gts, data_source }] = samples;
  const isShared = (turn, n) => n < turns.length - 1 && samples.every((sample) => sample.turns[n]?.text === turn.text);
  const shared = turns.findIndex((turn, n) => turn.role === "assistant" || !isShared(turn, n));
  byId("samples").replaceChildren(...turns.slice(0, shared).map(turnBox),
    element("div", { class: "note" }, `Ground truth: ${gts} · source: ${data_source}`),
    ...samples.map((sample) => sampleBox(sample, shared)));
}

function showSamples() {
  const [run, step, group] = ["run", "step", "group"].map(byId);
  const ofStep = () => runs[run.value].samples[step.value] ?? [];
  fill(run, [...runs.keys()], (number) => nameOf(runs[number]));
  group.onchange = () => showGroup(ofStep().filter((sample) => String(sample.uid) === group.value));
  step.onchange = () => {
    fill(group, [...new Set(ofStep().map((sample) => sample.uid))]);
    group.onchange();
  };
  run.onchange = () => {
    const before = step.value, { samples, sampled_steps } = runs[run.value], steps = Object.keys(samples);
    fill(step, steps);
    step.value = steps.includes(before) ? before : steps.at(-1);
    byId("sample-note").textContent = steps.length < sampled_steps ? `${steps.length} of ${sampled_steps} steps fit this page` : "";
    step.onchange();
  };
  run.onchange();
}

[showRuns, showCharts, showSamples, showAnyMetric, showSettings].forEach((show) => show());
