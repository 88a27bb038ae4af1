"""Command lines, YAML files, rewards and tools that were written for verl."""

import asyncio
import shlex
import sys
from types import SimpleNamespace

import pytest
import yaml

from spmd_rl.config.load import dump_config, load_config, load_translated
from spmd_rl.config.schema import MultiTurnConfig, leaves
from spmd_rl.errors import UsageError
from spmd_rl.reward.grader import score_as_verl
from spmd_rl.rollout.agent.parsers import ToolCall
from spmd_rl.rollout.agent.plugins import load_interactions, load_tools
from spmd_rl.rollout.agent.tools import ToolSession
from spmd_rl.types import Trajectory
from spmd_rl.usercode import load_module
from tests.support.jobs import REWARDS, read_jsonl, run, small_run, write_jsonl

LEAST = "actor_rollout_ref.model.path=m data.train_files=d"
GRPO = """
algorithm.adv_estimator=grpo "data.train_files=['a.parquet', 'b.parquet']" data.train_batch_size=1024
data.filter_overlong_prompts=True data.truncation='error' actor_rollout_ref.model.path=Qwen/Qwen3-8B
actor_rollout_ref.actor.optim.lr=3e-6 actor_rollout_ref.model.use_remove_padding=True
actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32 actor_rollout_ref.actor.use_kl_loss=True
actor_rollout_ref.actor.fsdp_config.param_offload=False actor_rollout_ref.actor.fsdp_config.optimizer_offload=True
actor_rollout_ref.rollout.tensor_model_parallel_size=2 actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=5
actor_rollout_ref.ref.fsdp_config.param_offload=True algorithm.kl_ctrl.kl_coef=0.02 critic.optim.lr=2e-5
trainer.critic_warmup=0 trainer.logger='["console","swanlab"]' trainer.n_gpus_per_node=8 trainer.nnodes=1
"""


def values(line, command="train"):
    return {name: value for name, _, value in leaves(load_config(shlex.split(line), command))}


def test_a_grpo_line_is_mapped_and_one_notice_says_the_rest():
    config, translation = load_translated(shlex.split(GRPO), "train")
    assert (config.model.path, config.data.train_files) == ("Qwen/Qwen3-8B", ["a.parquet", "b.parquet"])
    assert (config.rollout.name, config.rollout.n, config.actor.optim.lr) == ("auto", 5, 3e-6)
    assert config.actor.fsdp_config.optimizer_offload and config.trainer.logger == ["console"]
    assert {setting.name.rpartition(".")[2] for setting in translation.ignored} == {
        *("use_remove_padding", "ppo_micro_batch_size_per_gpu", "n_gpus_per_node", "nnodes")
    }
    assert [setting.name for setting in translation.unused] == ["algorithm.kl_ctrl.kl_coef", "critic.optim.lr"]
    for words in ("rollout.name=vllm: our own engine", "actor.ppo_mini_batch_size=256", "there is no swanlab"):
        assert words in translation.notice()


@pytest.mark.parametrize(
    ("theirs", "ours", "value"),
    [
        ("actor_rollout_ref.actor.fsdp_config.fsdp_size=8", "actor.fsdp_config.fsdp_size", 8),
        ("actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=2", "actor.ulysses_", 2),
        ("actor_rollout_ref.actor.ulysses_sequence_parallel_size=4", "actor.ulysses_", 4),
        ("critic.fsdp.param_offload=True", "critic.fsdp_config.param_offload", True),
        ("critic.model.fsdp_config.optimizer_offload=True", "critic.fsdp_config.optimizer_offload", True),
        ("actor_rollout_ref.ref.fsdp_config.param_offload=True algorithm.use_kl_in_reward=True", "ref.", True),
        ("actor_rollout_ref.ref.fsdp_config.param_offload=True", "ref.", False),
        ("actor_rollout_ref.rollout={name:hf,tensor_model_parallel_size:2}", "rollout.tensor_", 1),
    ],
)
def test_layouts_are_mapped(theirs, ours, value):
    assert [found for name, found in values(f"{LEAST} {theirs}").items() if name.startswith(ours)] == [value]


def test_verls_defaults_hold_only_on_its_lines():
    names = ("rollout.n", "algorithm.adv_estimator", "actor.ppo_mini_batch_size", "reward.grader")
    assert [values(LEAST)[name] for name in names] == [1, "gae", 256, "verl"]
    ours = values("model.path=m data.train_files=d trainer.nnodes=1")
    assert [ours[name] for name in names] == [8, "grpo", None, "builtin"]
    assert load_translated(["model.path=m", "data.train_files=d"], "train")[1].notice() == ""
    with pytest.raises(UsageError, match=r"(?s)must divide.*verl's defaults hold.*ppo_mini_batch_size=256"):
        values(f"{LEAST} data.train_batch_size=300")


@pytest.mark.parametrize(
    ("line", "name", "expected"),
    [
        ("+custom_reward_function.path=r.py", "reward.custom_reward_function.path", "r.py"),
        ("++A.rollout.max_new_tokens=7", "data.max_response_length", 7),
        ("A.rollout.load_format=dummy_dtensor A.rollout.mode=sync", "rollout.load_format", None),
        ("+A.rollout.engine_kwargs.sglang.a=1 +A.rollout.engine_kwargs.vllm.b=2", "rollout.engine_kwargs", {"a": 1}),
        ("""'data.val_files="[a,b]"'""", "data.val_files", ["a", "b"]),
        ("A.actor.clip_ratio=0.1 A.actor.clip_ratio_high=0.3", "actor.clip_ratio_low", 0.1),
        ("A.actor.clip_ratio_high=0.2 A.actor.clip_ratio=0.1", "actor.clip_ratio_high", 0.2),
        ("A.actor.optim.clip_grad=0.5", "actor.grad_clip", 0.5),
        ("A.rollout.n=16 rollout.n=1", "rollout.n", 1),
        ("trainer.logger=[]", "trainer.logger", []),
        ("trainer.logger=[tracking,rl_insight]", "trainer.logger", ["wandb"]),
        ("A.actor.policy_loss.loss_mode=cispo A.actor.clip_ratio_low=10", "actor.clip_ratio_low", 10),
        ("A.actor.optim={lr_warmup_steps:3,lr_warmup_steps_ratio:0.1}", "actor.optim.lr_warmup_steps_ratio", 0),
        (
            "A.rollout.agent.default_agent_loop=tool_agent A.rollout.multi_turn.tool_config_path=t",
            "rollout.multi_turn.enable",
            True,
        ),
        ("critic.optim.lr=1 ~critic", "critic.optim.lr", 1e-5),
        ("A.actor.optim.warmup_style=cosine", "actor.optim.lr_scheduler_type", "cosine"),
        ("A.actor.optim.lr_warmup_steps=-1", "actor.optim.lr_warmup_steps", 0),
        ("A.rollout.n=3 ~A.rollout.n", "rollout.n", 1),
        ("A.rollout.n=3 'trainer.experiment_name=n${actor_rollout_ref.rollout.n}'", "trainer.experiment_name", "n3"),
        ("'trainer.experiment_name=n${actor_rollout_ref.rollout.n}'", "trainer.experiment_name", "n1"),
        ("A.rollout.n=3 'trainer.experiment_name=${A.rollout.n}'", "trainer.experiment_name", "3"),
        ("A.rollout.quantization=fp8", "rollout.quantization", "fp8"),
        ("A.rollout.quantization=False", "rollout.quantization", None),
        ("data.seed=5", "trainer.seed", 5),
        ("reward_model.model.path=rm", "reward.reward_model.model_path", None),
        ("reward_model.enable=True reward_model.model.path=rm", "reward.reward_model.model_path", "rm"),
        ("+reward.reward_kwargs.overlong_buffer_cfg={enable:True,len:9}", "reward.overlong_buffer.len", 9),
        ("reward_model.overlong_buffer={enable:False,len:9}", "reward.overlong_buffer.len", 0),
        ("A.actor.ppo_max_token_len_per_gpu=100", "actor.ppo_max_token_len_per_gpu", None),
        ("A.actor.ppo_max_token_len_per_gpu=3000", "actor.ppo_max_token_len_per_gpu", 3000),
    ],
)
def test_spellings(line, name, expected):
    assert values(f"{LEAST} {line.replace('A.', 'actor_rollout_ref.')}")[name] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("A.actor.strategy=megatron", "strategy=megatron is refused: only FSDP"),
        ("A.actor.megatron.pipeline_model_parallel_size=2", "not Megatron"),
        ("--config-name=ppo_megatron_trainer.yaml", "not Megatron"),
        ("data.video_key=videos", "not video"),
        ("critic.ppo_epochs=4", r"always actor.ppo_epochs \(1\)"),
        ("critic.enable=False", "a critic with gae"),
        ("A.ref.model.path=other", "always model.path"),
        ("reward_model.reward_manager=batch", "custom_group_function"),
        ("reward.reward_model={enable:true,model_path:m} custom_reward_function.path=r.py", "their scores add up"),
        ("A.actor.policy_loss.loss_mode=dro", "must be one of"),
        ("trainer.val_only=True", "spmd_rl eval"),
        ("A.rollout.temprature=1", "Did you mean rollout.temperature"),
        ("--config-name=mine", "there is no mine.yaml"),
        ("reward_model.enable=True", "model_path names none"),
        ("reward_model.enable=no", "takes true or false"),
        ("A.actor.fsdp_config.optimizer_ofload=True", "Did you mean actor.fsdp_config.optimizer_offload"),
        ("reward.reward_model.path=rm", "unknown key"),
        ("'trainer.experiment_name=${now:%Y}'", "needs Hydra"),
        ("--config-path=nowhere", "no folder nowhere"),
        ("~nobody-here/config.yaml", "cannot read the config file"),
        ("--multirun", "unknown option --multirun"),
    ],
)
def test_what_would_change_the_result_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        values(f"{LEAST} {line.replace('A.', 'actor_rollout_ref.')}")


def test_generate_and_eval_lines():
    older = "trainer.nnodes=1 data.path=d data.n_samples=1 data.output_path=o.parquet +model.trust_remote_code=True "
    older += "model.path=m rollout.do_sample=False rollout.temperature=1.0 rollout.load_format=dummy_dtensor "
    found = values(older + "rollout.response_length=9 +rollout.spaces_between_special_tokens=False", "generate")
    assert [found[f"rollout.{name}"] for name in ("temperature", "load_format")] == [0, None]
    newer = values(f"{LEAST} +data.output_path=o.parquet actor_rollout_ref.rollout.load_format=dummy", "generate")
    assert (newer["data.path"], newer["rollout.load_format"]) == (["d"], None)
    assert values("data.path=d data.response_key=responses ray_init.num_cpus=4", "eval")["reward.grader"] == "verl"


@pytest.mark.parametrize("section", ["reward.sandbox_fusion", "reward_model.sandbox_fusion"])
def test_only_a_line_that_names_a_sandbox_runs_code(section):
    line = f"{LEAST} {section}.memory_limit_mb=512 {section}.max_concurrent=8"
    names = ("reward.grader", "reward.code.memory_mb")
    assert [values(f"{line} {section}.url=null")[name] for name in names] == ["verl", 1024]
    line += f" {section}.url=http://127.0.0.1:9/run_code"
    assert [values(line)[name] for name in names] == ["code", 512]
    assert values(f"{line} reward.grader=verl")["reward.grader"] == "verl"
    assert values(f"{line} custom_reward_function.path={REWARDS}")["reward.grader"] != "code"


def test_hydras_flags_and_blocks(tmp_path):
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim/fast.yaml").write_text("lr: 1e-4\nweight_decay: 0.5\n")
    (tmp_path / "base.yaml").write_text("data: {max_prompt_length: 11, train_files: d}\n")
    (tmp_path / "mine.yaml").write_text(
        "hydra: {searchpath: ['file://verl/trainer/config'], run: {dir: .}}\n"
        "defaults: [ppo_trainer, base, optim@actor_rollout_ref.actor.optim: fast, _self_]\n"
        "data: {max_response_length: '${data.max_prompt_length}'}\n"
        "actor_rollout_ref: {hybrid_engine: true, model: {path: m}, actor: {optim: {weight_decay: 0.25}}}\n"
    )
    found = values(f"data.max_prompt_length=12 --config-path {tmp_path} --config-name=mine")
    assert found == values(f"{tmp_path}/mine.yaml data.max_prompt_length=12")
    names = ("actor.optim.lr", "actor.optim.weight_decay", "data.max_response_length", "rollout.n")
    assert [found[name] for name in names] == [1e-4, 0.25, 12, 1]
    (tmp_path / "base.yaml").write_text("data.train_files: d\nactor: {optim: {clip_grad: 0.5}, grad_clip: 1.0}\n")
    assert values(f"{tmp_path}/mine.yaml")["actor.grad_clip"] == 0.5
    (tmp_path / "base.yaml").write_text("defaults: [mine]\n")
    with pytest.raises(UsageError, match="names itself"):
        values(f"{tmp_path}/mine.yaml")


def test_the_shortest_config_is_the_same_config(tmp_path):
    config = load_config(shlex.split(GRPO))
    (tmp_path / "short.yaml").write_text(text := dump_config(config, only_changes=True))
    assert load_config([str(tmp_path / "short.yaml")]) == config
    assert yaml.safe_load(text)["rollout"] == {"n": 5, "tensor_model_parallel_size": 2}


def test_a_verl_line_trains_as_its_native_twin(model, digits, tmp_path, here):
    line = [f"actor_rollout_ref.model.path={model}", f"data.train_files=['{digits}']", "--config-name", "ppo_trainer"]
    line += [f"custom_reward_function.path={REWARDS}", "custom_reward_function.name=checksum"]
    line += ["data.train_batch_size=4", "data.max_prompt_length=16", "data.max_response_length=8"]
    line += [f"actor_rollout_ref.{s}" for s in ("rollout.n=4", "rollout.name=vllm", "actor.ppo_mini_batch_size=4")]
    line += ["actor_rollout_ref.actor.optim.lr=1e-3", "algorithm.adv_estimator=grpo", "trainer.logger=console"]
    line += ["trainer.total_epochs=1", "trainer.nnodes=1", f"trainer.default_local_dir={tmp_path}/verl"]
    printed = yaml.safe_load(here("check", *line).out.partition("\n\n")[0])
    assert printed["actor"] == {"optim": {"lr": 1e-3}, "ppo_mini_batch_size": 4}
    assert run("train", *line, ranks=2).stderr.count("no meaning here: trainer.nnodes") == 1
    here("train", *small_run(model, digits, tmp_path / "ours"))
    theirs, ours = ([row["actor/grad_norm"] for row in read_jsonl(f)] for f in sorted(tmp_path.glob("*/metrics.jsonl")))
    assert len(ours) == 3 and theirs == pytest.approx(ours, rel=1e-3)


def test_a_folder_with_verls_checkpoints_is_not_silently_begun_anew(model, digits, tmp_path, here):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20")
    with pytest.raises(UsageError, match="holds verl's checkpoints"):
        here("check", *small_run(model, digits, tmp_path))


@pytest.mark.parametrize(
    ("source", "response", "score"),
    [
        ("openai/gsm8k", "so #### 1,018", 1),
        ("openai/gsm8k", "The answer is 1018", 0),
        ("openai/gsm8k", "#### 1018" + " and so on" * 30, 0),
        ("lighteval/MATH", "\\boxed{7} or rather \\boxed{1018}", 1),
        ("lighteval/MATH", "Answer: 1018", 0),
        ("math_dapo", "Answer: 1018", 1),
        ("aime24", "\\boxed{1018}", 1),
        ("aime24", "\\boxed{1018}\nAnswer: 7", -1),
        ("math_dapo", "It is 1018", -1),
        ("math_dapo", "Answer: not 1018", -1),
        ("math_dapo", "Answer: The sum is $1018$", 1),
        ("my_sums", "It is 1018", 1),
    ],
)
def test_verls_rules(source, response, score):
    assert score_as_verl(source, response, "1018", {})["score"] == score


def test_rules_are_named_and_used_and_code_is_never_graded_as_maths(tmp_path, here):
    def rows(source):
        row = {"data_source": source, "reward_model": {"ground_truth": "3"}, "responses": ["It is 3", "Answer: 3"]}
        return f"data.path={write_jsonl(tmp_path / 'rows.jsonl', [row])}"

    printed = here("eval", rows("aime25"), "reward.grader=verl")
    assert '"test_score/aime25": 0.0' in printed.out and "1 or -1" in printed.err
    for source in ("taco", "searchR1_nq"):
        with pytest.raises(UsageError, match=f"cannot judge the data_source {source}"):
            here("eval", rows(source))


@pytest.mark.parametrize("path", ["pkg://graders.short", "pkg://graders/short", "file://graders/short.py"])
def test_a_reward_is_named_as_in_verl_and_a_change_to_it_is_seen(model, digits, tmp_path, here, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "graders").mkdir()
    (tmp_path / "graders/__init__.py").write_text("SCORE = 0.25")
    source = f"from {'.' if 'pkg' in path else 'graders'} import SCORE\ndef checksum(**row): return SCORE"
    (tmp_path / "graders/short.py").write_text(source)
    line = [*small_run(model, digits, tmp_path / "run"), f"reward.custom_reward_function.path={path}"]
    here("train", *line, "trainer.total_training_steps=1")
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["critic/score/mean"] == 0.25
    assert "graders" not in sys.modules  # only its workers run a reward's code
    (tmp_path / "graders/short.py").write_text(f"{source} * 2")
    with pytest.raises(UsageError, match=r"content of reward\.custom_reward_function\.path"):
        here("check", *line)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("pkg://nowhere.short", "No module named 'nowhere'. Is it on PYTHONPATH"),
        ("pkg://verl/utils/reward_score/gsm8k", "verl's own tools and scorers are not here"),
        ("pkg://", "importing pkg:// failed"),
        ("file://nowhere.py", "no such file"),
    ],
)
def test_a_reward_that_is_not_there(path, message):
    with pytest.raises(UsageError, match=message):
        load_module(path, "key")


VERL_TOOL = """
from {module} import BaseInteraction, BaseTool, OpenAIFunctionToolSchema, ToolResponse, rollout_trace_op

class Echo(BaseTool):
    def __init__(self, config, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self.label = self.tool_schema.function.name + self.tool_schema.model_dump(exclude_none=True)["type"]

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=self.label), 0.0, dict()

class Own(Echo):
    def get_openai_tool_schema(self):
        return OpenAIFunctionToolSchema.model_validate(dict(type="function", function=dict(name="own")))

class NagInteraction(BaseInteraction):
    async def generate_response(self, instance_id, messages, **kwargs):
        return True, "", 0.0, dict()
"""


def test_verls_tools_need_only_their_import_line_changed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "as_it_was.py").write_text(VERL_TOOL.format(module="verl.tools.base_tool"))
    (tmp_path / "changed.py").write_text(VERL_TOOL.format(module="spmd_rl"))

    def config(module):
        echo = {"class_name": f"{module}.Echo", "tool_schema": {"type": "function", "function": {"name": "echo"}}}
        entries = {"tools": [echo, {"class_name": f"{module}.Own"}]}
        file = tmp_path / "tools.yaml"
        file.write_text(yaml.dump(entries | {"interaction": [{"class_name": f"{module}.NagInteraction"}]}))
        return MultiTurnConfig(tool_config_path=str(file), interaction_config_path=str(file))

    for load in (lambda: load_tools(config("as_it_was")), lambda: load_module(f"{tmp_path}/as_it_was.py", "key")):
        with pytest.raises(UsageError, match="from spmd_rl import BaseTool, BaseInteraction, ToolResponse"):
            load()
    replies = [asyncio.run(tool.target.execute("id", {}))[0].text for tool in load_tools(config("changed")).values()]
    assert replies == ["echofunction", "ownfunction"]
    assert asyncio.run(load_interactions(config("changed"))["nag"].target.start_interaction("given")) == "given"


DECORATED = """
from spmd_rl import ToolResponse, function_tool

def helper(): ...

@function_tool("seven")
def named():
    "Seven."
    return ToolResponse(text="7", image=None)

@function_tool
async def rewarded():
    "Eight."
    return "8", 0.5, {"m": 2}
"""


def test_decorated_functions_follow_verls_contract(tmp_path):
    (tmp_path / "tools.py").write_text(DECORATED)
    config = MultiTurnConfig(function_tool_path=str(tmp_path / "tools.py"))
    tools, episode = load_tools(config), SimpleNamespace(trajectory=Trajectory())
    session = ToolSession(tools, episode, config, asyncio.Semaphore(2), print)
    replies = asyncio.run(session.answer([ToolCall(name, {}) for name in tools]))
    assert [(reply["name"], reply["content"]) for reply in replies] == [("seven", "7"), ("rewarded", "8")]
    assert session.rewards == [0.5] and episode.trajectory.metrics["tools/rewarded/m"] == 2
