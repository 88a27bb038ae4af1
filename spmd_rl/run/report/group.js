// One group: its prompt once, then its samples side by side, the best first.
const endOf = (sample) =>
  (sample.reward_failure ? [sample.finish_reason, "reward failed"] : [sample.finish_reason]).filter(Boolean);
const picture = (src) => element("img", { src, alt: "An image that the model saw" });

// Text, with what the search found marked.
function marked(text) {
  const parts = view.search ? text.split(view.search, 1000) : [text];
  const rest = text.slice(parts.join("").length);
  return element(
    "pre",
    {},
    parts.map((part, n) => (n % 2 ? element("mark", {}, part) : part)),
    rest,
  );
}

function turnBox({ role, name, text }, label = name ? `${role}: ${name}` : role) {
  const box = element("div.turn", {}, label ? element("div.note", {}, label) : [], text ? marked(text) : []);
  box.dataset.role = role;
  return box;
}

// Parents come before their children. An only child goes on below its parent, and each side of a fork is indented.
function branchTree(nodes) {
  const root = element("div.tree"),
    homes = [];
  const siblings = Map.groupBy(nodes, (node) => node.parent);
  for (const node of nodes) {
    const fork = siblings.get(node.parent);
    let home = homes[node.parent] ?? root;
    if (fork.length > 1) {
      const title = element("summary", {}, `branch ${fork.indexOf(node) + 1} of ${fork.length}`);
      home = home.appendChild(element("details.branch", { open: true }, title));
    }
    home.append(
      turnBox({ role: node.sampled ? "assistant" : "given", text: node.text }, node.sampled ? "sampled" : ""),
    );
    homes.push(home);
  }
  return root;
}

function sampleBox({
  score,
  advantage,
  reward_failure,
  finish_reason,
  tokens,
  answer,
  turns,
  images,
  branches,
  rewards,
}) {
  const sign = advantage > 0 ? ".good" : advantage < 0 ? ".bad" : "";
  const facts = element(
    "div.facts",
    {},
    element("b", {}, reward_failure ? `Reward failed (${reward_failure})` : `Score ${shown(score)}`),
    isNumber(advantage)
      ? element(`span.tag${sign}`, {}, `advantage ${advantage > 0 ? "+" : ""}${shown(advantage)}`)
      : [],
    note(`${counted(tokens, "token")} · ended by ${finish_reason}${answer ? ` · answer: ${answer.slice(0, 80)}` : ""}`),
  );
  const said = turns.map((turn) => (turns.length > 1 ? turnBox(turn) : turnBox(turn, "")));
  const body = branches.length
    ? [branchTree(branches), element("details", {}, element("summary.note", {}, "As messages"), said)]
    : said;
  const parts = rewards.filter(({ text }) => text || rewards.length > 1);
  return element(
    "div.sample",
    {},
    facts,
    images.map(picture),
    body,
    parts.map(({ name, score, text }) => turnBox({ role: "reward", text }, `reward ${name}: ${shown(score)}`)),
  );
}

function groupBox(group, samples) {
  const { step, row: task, data_source, kept, prompt, images, gts } = group;
  const facts = element(
    "div.facts",
    {},
    element("b", {}, `Step ${step}`),
    task === null ? [] : link(`task ${task}`, () => followTask(group)),
    note(data_source ?? ""),
    kept.map((reason) => element("span.tag", {}, reason)),
    samples.length < group.samples.length ? note(`${samples.length} of its ${group.samples.length} samples match`) : [],
  );
  return element(
    "div.group",
    {},
    facts,
    images.map(picture),
    prompt.map((turn) => turnBox(turn)),
    gts ? turnBox({ role: "truth", text: gts }, "ground truth") : [],
    element(
      "div.side-by-side",
      {},
      samples.toSorted((a, b) => (b.score ?? -1e300) - (a.score ?? -1e300)).map(sampleBox),
    ),
  );
}
