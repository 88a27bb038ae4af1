// Where a step's time went, as one bar.
const PHASES = {
  gen: "sampling",
  reward: "scoring",
  update_actor: "update",
  update_weights: "weight sync",
  testing: "validation",
  save_checkpoint: "checkpoint",
  old_log_prob: "old log-probs",
  ref: "reference",
  update_critic: "critic's update",
  gen_ahead: "sampling ahead",
};
const AFTER_THE_STEP = ["write_samples", "testing", "save_checkpoint", "export"]; // timing_s/step leaves these out

// The seconds of each phase in one step, or their means over all steps.
function secondsByPhase({ metrics }, step) {
  const chosen = (points) => points.filter(([at]) => step === null || at === step);
  const count = chosen(metrics["timing_s/step"] ?? []).length;
  if (!count) return [];
  const phases = Object.keys(metrics)
    .filter((name) => name.startsWith("timing_s/"))
    .map((name) => [
      name.slice("timing_s/".length),
      chosen(metrics[name]).reduce((sum, [, value]) => sum + value, 0) / count,
    ]);
  const rest = phases.reduce(
    (sum, [name, seconds]) => (name === "step" ? sum + seconds : AFTER_THE_STEP.includes(name) ? sum : sum - seconds),
    0,
  );
  return [...phases.filter(([name]) => name !== "step"), ["other", rest]].filter(([, seconds]) => seconds > 0);
}

function showTiming() {
  const phases = view.task ? [] : secondsByPhase(view.run, view.step).sort((a, b) => b[1] - a[1]);
  if (!phases.length) return byId("timing").replaceChildren();
  const total = phases.reduce((sum, [, seconds]) => sum + seconds, 0),
    inSeconds = (value) => `${Number(value.toPrecision(3))} s`;
  const parts = phases.map(([name, seconds]) => ({
    name,
    seconds,
    label: PHASES[name] ?? name.replaceAll("_", " "),
    color: name in PHASES ? colorOf(Object.keys(PHASES).indexOf(name)) : "#999",
  }));
  byId("timing").replaceChildren(
    note(`${view.step === null ? "The mean step" : `Step ${view.step}`} took ${inSeconds(total)}`),
    element(
      "div.bar",
      {},
      parts.map(({ label, seconds, color }) =>
        element("span", {
          title: `${label}: ${inSeconds(seconds)}`,
          style: `width: ${(100 * seconds) / total}%; background: ${color}`,
        }),
      ),
    ),
    element(
      "div.legend",
      {},
      parts
        .filter(({ seconds }) => seconds >= total / 200)
        .map(({ name, label, seconds, color }) =>
          element(
            "span",
            { title: `timing_s/${name}` },
            swatch(color),
            `${label} `,
            element("b", {}, inSeconds(seconds)),
            ` ${percent(seconds / total)}`,
          ),
        ),
    ),
  );
}
