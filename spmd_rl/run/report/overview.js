// The runs as wholes: their table, warnings, curves and settings.
const MOST_FOUND_CHARTS = 60;
// Metrics that one pattern matches share a chart. With several runs each gets its own, with a line per run.
const CHARTS = [
  ["Reward", /^critic\/score\/mean$/],
  ["Reward before the filter", /^filter\/score$/],
  ["Loss", /^(train|val)\/loss$/],
  ["Pairs ranked right", /^(train|val)\/accuracy$/],
  ["Margin", /^(train|val)\/margin$/],
  ["Validation", /^val-core\/(.+)\/reward\/mean@\d+$/],
  ["Entropy", () => (runs.every((run) => run.metrics["rollout/entropy"]) ? /^rollout\/entropy$/ : /^actor\/entropy$/)],
  ["Response length", /^response_length\/mean$/],
  ["Responses cut off", /^response_length\/clip_ratio$/],
  ["Groups that teach nothing", /^critic\/uniform_groups$/],
  ["Groups that the filter dropped", /^filter\/dropped$/],
  ["Curriculum", /^curriculum\/(.+)$/],
  ["Tools, per sample", /^tools\/(calls|errors|timeouts)$/],
  ["Rewards that failed", /^reward\/failed_ratio$/],
  ["Reward parts", /^reward_extra\/(.+)$/],
  ["KL", /^(?:actor|distillation)\/(kl_loss|reward_kl_penalty|kl|ppo_kl)$/],
  ["Gradient norm", /^(?:actor|train)\/grad_norm$/],
  ["Log-prob gap", /^rollout\/logprob_gap$/],
  ["Rank balance: busiest over mean", /^perf\/rank_imbalance$/],
  ["Seconds", /^timing_s\/(step|gen|update_actor)$/],
];
// These say nothing while they stay at this value, and get a chart only when they leave it.
const AT_REST = { "actor/ppo_kl": 0, "perf/rank_imbalance": 1, "reward/failed_ratio": 0 };
const isAtRest = (name) =>
  name in AT_REST && runs.every((run) => (run.metrics[name] ?? []).every(([, value]) => value === AT_REST[name]));
const metricNames = () => unique(runs.flatMap((run) => Object.keys(run.metrics))).sort();
const lineOf = (run, name) => ({
  run,
  label: run.name,
  color: run.color,
  points: run.metrics[name],
  isExact: name.startsWith("val"),
});
const acrossRuns = (title, name) =>
  lineChart(
    title,
    runs.map((run) => lineOf(run, name)),
  );

// The shortest ending of its path that tells a run from the others.
function nameOf(run) {
  const ending = (other, count) => other.parts.slice(-count).join("/");
  const isOwn = (count) => runs.every((other) => other === run || ending(other, count) !== ending(run, count));
  const count = [1, 2, 3, 4].find(isOwn);
  return count ? ending(run, count) : run.path;
}

function showRuns() {
  const reward = (run) => shown((run.metrics["filter/score"] ?? run.metrics["critic/score/mean"])?.at(-1)[1]);
  byId("runs").replaceChildren(
    row("th", "Run", "Steps", "Last reward", "Warnings", "Final model", "Folder"),
    ...runs.map((run) =>
      row(
        "td",
        [swatch(run.color), element("b", {}, run.name)],
        run.steps,
        reward(run),
        run.warnings.length,
        run.is_finished ? "written" : "not yet",
        run.path,
      ),
    ),
  );
}

function showWarnings() {
  byId("warnings").replaceChildren(
    ...runs.flatMap((run) =>
      run.warnings.map(({ step, title, evidence, advice, metrics }) => {
        const where = link(`${runs.length > 1 ? `${run.name}, ` : ""}step ${step}`, () => openStep(run, step));
        const text = element(
          "div",
          {},
          element("div.facts", {}, element("b.title", {}, title), where),
          element("p", {}, evidence),
          element("p", {}, element("b", {}, "Try: "), advice),
        );
        return element(
          "div.warning.charts",
          {},
          text,
          (metrics ?? []).flatMap((name) => lineChart(name, [lineOf(run, name)], [step])).slice(0, 2),
        );
      }),
    ),
  );
}

function mainCharts() {
  const names = metricNames().filter((name) => !isAtRest(name));
  return CHARTS.flatMap(([title, pattern]) => {
    const wanted = pattern instanceof RegExp ? pattern : pattern(),
      found = names.map((name) => name.match(wanted)).filter(Boolean);
    if (runs.length > 1 || found.length < 2)
      return found.flatMap(([name, part]) => acrossRuns(part ? `${title}: ${part}` : title, name));
    const lines = found.map(([name, part], n) => ({ ...lineOf(runs[0], name), label: part, color: colorOf(n) }));
    return lineChart(
      title + (lines.length > COLORS.length ? `: ${COLORS.length} of ${lines.length}` : ""),
      lines.slice(0, COLORS.length),
    );
  });
}

function showCurves() {
  const words = byId("metric").value.toLowerCase().split(" ").filter(Boolean);
  const found = metricNames().filter((name) => words.every((word) => name.toLowerCase().includes(word)));
  const remark =
    found.length > MOST_FOUND_CHARTS
      ? `${found.length - MOST_FOUND_CHARTS} more match.`
      : found.length
        ? []
        : "No metric has that name.";
  const chosen = words.length
    ? found
        .slice(0, MOST_FOUND_CHARTS)
        .flatMap((name) => acrossRuns(name, name))
        .concat(remark)
    : mainCharts();
  byId("charts").replaceChildren(...chosen);
}

// A chart per source of the chosen figure, in training and in validation.
function showSources() {
  const matches = (figure) =>
    metricNames()
      .map((name) => name.match(`^(train|val-core)/(.+)/${figure}(?:@\\d+)?$`))
      .filter(Boolean);
  const found = matches(byId("source-figure").value);
  const isSeveral = unique(matches("reward/mean").map(([, , source]) => source)).length > 1;
  const sources = unique(found.map(([, , source]) => source)).sort();
  const linesOf = (source) =>
    runs.flatMap((run) =>
      found
        .filter((match) => match[2] === source)
        .map(([name, kind]) => {
          const label = `${runs.length > 1 ? `${run.name}, ` : ""}${kind === "train" ? "training" : "validation"}`;
          return {
            ...lineOf(run, name),
            label,
            ...(kind !== "train" && { dash: [5, 4], color: runs.length > 1 ? run.color : colorOf(1) }),
          };
        }),
    );
  byId("sources-box").hidden = !isSeveral;
  byId("sources").replaceChildren(
    ...(isSeveral ? sources.flatMap((source) => lineChart(source, linesOf(source))) : []),
  );
}

function showSettings() {
  const differs = (name) => runs.some((run) => run.settings[name] !== runs[0].settings[name]);
  const names = unique(runs.flatMap((run) => Object.keys(run.settings))).filter(
    (name) => runs.length < 2 || differs(name),
  );
  byId("settings-title").textContent = runs.length > 1 ? "Settings that differ" : "Settings";
  byId("settings").replaceChildren(
    row("th", "Key", ...runs.map((run) => run.name)),
    ...names.map((name) => row("td", name, ...runs.map((run) => run.settings[name] ?? "-"))),
  );
}
