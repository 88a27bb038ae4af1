"""Mixtures of experts: expert parallelism, routing replay and their metrics, against plain transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import spmd_rl
from benchmarks import traffic
from spmd_rl.config.schema import ModelConfig
from spmd_rl.engine.models import load_on_ranks
from spmd_rl.engine.routing import Routing
from spmd_rl.errors import RunError, UsageError
from spmd_rl.models.experts import keep_own_experts
from spmd_rl.models.instantiate import load_model
from spmd_rl.models.source import ModelSource
from spmd_rl.run.export_checkpoint import export
from tests.support import gradients
from tests.support.gradients import Rig, make_groups, plain_gradient, relative_error
from tests.support.jobs import job_on, largest_difference, on_ranks, read_jsonl, small_run, stopped_after_one_step
from tests.support.listed_experts import make_listed_experts
from tests.support.models import GPU_SHAPE, TURNS_TEMPLATE, make_model, plain_model
from tests.test_layouts import OFFLOAD, SAMPLERS, SEQUENCE, SHARDS, share_process_groups

EXPERTS, REPLAY = "actor.expert_parallel_size=", "rollout.enable_rollout_routing_replay=true"
RECOMPUTE = "model.enable_gradient_checkpointing=true"
FAMILIES = ("qwen3-moe", "gpt-oss", "glm4-moe", "qwen3.5-moe", "mixtral", "deepseek-v3")
# On 4 ranks.
LAYOUTS = [
    ("qwen3-moe", f"{EXPERTS}4"),
    ("qwen3-moe", f"{EXPERTS}2 {SEQUENCE}2 {RECOMPUTE}"),
    ("qwen3-moe", f"{EXPERTS}2 {SHARDS}2 {OFFLOAD} actor.fsdp_config.keep_gathered=true"),
    ("gpt-oss", f"{EXPERTS}2"),
    ("glm4-moe", f"{EXPERTS}2 {SAMPLERS}2"),
    ("qwen3.5-moe", f"{EXPERTS}4"),
    ("listed", ""),
    ("listed", RECOMPUTE),
]
# Each goes on from the checkpoint of the one before.
RELAY_RACE = [f"{EXPERTS}2 {OFFLOAD}", "", f"{EXPERTS}4", f"{EXPERTS}2 {SHARDS}2"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: make_model(tmp_path_factory.mktemp("moe"), name, template=TURNS_TEMPLATE) for name in FAMILIES}
    return made | {"listed": make_listed_experts(tmp_path_factory.mktemp("listed"))}


def route(token, layer, experts=16):
    return [(token + layer) % experts, (token + layer + 1) % experts]


def with_routes(groups, choose=route):
    for sequence in (each.sequences[0] for group in groups for each in group.trajectories):
        routes = ([choose(token, layer) for layer in range(2)] for token in sequence.token_ids)
        sequence.routed_experts = [np.array(each, np.int16).tobytes() for each in routes]
    return groups


def first_two(token, layer):
    return [0, 1]


def replayed_gradient(folder, choose, monkeypatch):
    """Qwen3-MoE's router, written out, with the experts as a function of the token."""
    model, inputs = plain_model(folder), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: inputs.append(ids[0][0].tolist()))
    for layer, each in enumerate(model.model.layers):

        def forced(router, _, output, layer=layer):
            chosen = torch.tensor([choose(token, layer) for token in inputs[-1]])
            weights = output[0].softmax(-1).gather(1, chosen)
            return output[0], weights / weights.sum(1, keepdim=True) if router.norm_topk_prob else weights, chosen

        each.mlp.gate.register_forward_hook(forced)
    monkeypatch.setattr(gradients, "plain_model", lambda _: model)
    return plain_gradient(folder, make_groups())


def job(folder, digits, run, steps, more=""):
    own = [f"trainer.total_training_steps={steps}", "reward.num_workers=1", "actor.use_kl_loss=true", *more.split()]
    return [*small_run(folder, digits, run), *own]


def shared_files():
    """The inode of each model in memory that this process maps, with its addresses."""
    lines = re.findall(r"(\w+)-(\w+) \S+ \S+ \S+ (\d+) +/memfd:model", Path("/proc/self/maps").read_text())
    return {inode: range(int(start, 16), int(end, 16)) for start, end, inode in lines}


def where_weights_lie(ranks, folder):
    model = load_on_ranks(ModelSource(ModelConfig(folder)), ranks)
    [(inode, addresses)] = shared_files().items()
    is_inside = all(parameter.data_ptr() in addresses for parameter in model.parameters())
    del model
    rig = Rig(ranks, folder)
    return ranks.gather((inode, is_inside, rig.policy and shared_files()))


def everything(ranks, folders, dense, digits, root):
    share_process_groups()
    moe = folders["qwen3-moe"]
    on_host = where_weights_lie(ranks, moe)
    found = {case: Rig(ranks, folders[case[0]], case[1].split()).gradient(make_groups(), 104) for case in LAYOUTS}
    rig = Rig(ranks, moe, [f"{EXPERTS}4", f"{SEQUENCE}2", REPLAY, RECOMPUTE])
    found["idle"] = rig.gradient(with_routes(make_groups(), first_two), 4096), rig.metrics
    found["on host"] = on_host
    found["held"] = rig.policy.model.model.layers[0].mlp.experts.down_proj.shape[0]
    found["traffic"] = traffic.count(ranks, folders | {"llama": dense})
    for steps, layout in enumerate(RELAY_RACE, 1):
        job_on(ranks, "train", job(moe, digits, root / "race", steps, layout))
    job_on(ranks, "train", job(moe, digits, root / "lora", 2, f"{EXPERTS}2 model.lora_rank=2"))
    return found


@pytest.fixture(scope="module")
def launched(folders, model, digits, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return on_ranks(4, everything, folders, model, digits, root)[0], root


@pytest.mark.parametrize("case", LAYOUTS, ids=" ".join)
def test_split_experts_give_the_plain_gradient(launched, folders, case):
    assert relative_error(launched[0][case], plain_gradient(folders[case[0]], make_groups())) < 1e-4


def test_a_nodes_ranks_load_from_one_copy_which_goes_once_they_have_their_shards(launched):
    first, *others = launched[0]["on host"]
    assert others == [first] * 3 and first[1:] == (True, {})


def test_the_formula_for_traffic_is_within_10_percent_of_the_bytes_counted(launched):
    kinds = [(kind, *counts[1:]) for layout in launched[0]["traffic"] for kind, counts in layout.items()]
    assert len({kind for kind, _, _ in kinds}) == 4
    assert all(formula == pytest.approx(sent, rel=0.1) for _, sent, formula in kinds)


def test_ranks_whose_experts_get_no_token_go_along(launched, folders, monkeypatch):
    gradient, metrics = launched[0]["idle"]
    assert relative_error(gradient, replayed_gradient(folders["qwen3-moe"], first_two, monkeypatch)) < 1e-4
    assert launched[0]["held"] == 4 and metrics["moe/load/max"] == pytest.approx(8, rel=0.1)


def compiled_gradients(ranks, folder, layout):
    rig = Rig(ranks, folder, [REPLAY, *layout.split()])
    return [rig.gradient(with_routes(make_groups(), choose), 104) for choose in (route, first_two)]


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "layout"), [(1, ""), (2, f"{EXPERTS}2 {RECOMPUTE}"), (4, f"{EXPERTS}2")])
def test_nccl_ranks_that_share_the_card_give_the_plain_gradient(tmp_path, monkeypatch, count, layout):
    """The routes are replayed, since rounding would change a token's experts."""
    shape = GPU_SHAPE | {"head_dim": 128, "moe_intermediate_size": 128, "initializer_range": 0.06}
    folder = make_model(tmp_path, "qwen3-moe", dtype=torch.bfloat16, **shape)
    found = on_ranks(count, compiled_gradients, folder, layout)[0]
    errors = []
    for gradient, choose in zip(found, (route, first_two), strict=True):
        with monkeypatch.context() as patch:
            errors.append(relative_error(gradient, replayed_gradient(folder, choose, patch)))
    print(layout, errors)
    assert max(errors) < 0.06


@pytest.mark.parametrize(("name", "steps", "more"), [("race", 4, ""), ("lora", 2, "model.lora_rank=2")])
def test_a_run_that_changes_its_layout_takes_the_steps_of_one_rank(launched, folders, digits, here, name, steps, more):
    root = launched[1]
    here("train", *job(folders["qwen3-moe"], digits, root / f"{name}-alone", steps, more))
    assert largest_difference(root / name / "model", root / f"{name}-alone/model") < 1e-4
    export(str(root / name), str(root / f"{name}-export"), "auto", False, None)
    assert largest_difference(root / name / "model", root / f"{name}-export") < 1e-6


def test_replay_trains_through_the_given_experts_with_the_routers_weights(ranks, folders, monkeypatch):
    rig = Rig(ranks, folders["qwen3-moe"], [REPLAY, RECOMPUTE])
    gradient = rig.gradient(with_routes(make_groups()), 104)
    assert relative_error(gradient, replayed_gradient(folders["qwen3-moe"], route, monkeypatch)) < 1e-4
    assert rig.metrics["moe/replayed"] == 1 and rig.metrics["moe/router_disagreement"] > 0.9


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_router_obeys_and_the_load_shows_it(ranks, folders, name):
    rig = Rig(ranks, folders[name], [REPLAY])
    rig.gradient(with_routes(make_groups(), first_two), 4096)
    count = rig.policy.spec.experts
    assert (rig.metrics["moe/load/max"], rig.metrics["moe/load/idle"]) == (count / 2, 1 - 2 / count)


@pytest.mark.parametrize("version", ["own", pytest.param("sglang's", marks=pytest.mark.sglang)])  # of transformers
def test_an_expert_outside_the_trainers_own_groups_keeps_its_weight(tmp_path, version):
    groups = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
    model = load_model(ModelSource(ModelConfig(make_model(tmp_path, "deepseek-v2", **groups))), torch.float32)
    routing = Routing(model, True, torch.device("cpu"))
    block = model.model.layers[1].mlp
    given = []
    block.experts.register_forward_pre_hook(lambda _, inputs: given.append(inputs[2]))
    hidden = torch.randn(1, 5, 32)
    with routing.following(torch.tensor([[0, 3] * 2] * 5)):  # one of each group
        block(hidden)
    scores = (hidden[0] @ block.gate.weight.T).softmax(-1) * model.config.routed_scaling_factor
    torch.testing.assert_close(given[0], scores[:, [0, 3]])


def test_the_load_is_counted_where_a_critic_shares_the_compiled_code(ranks, folders):
    rig = Rig(ranks, folders["qwen3-moe"], ["algorithm.adv_estimator=gae", RECOMPUTE])
    expected = rig.update(make_groups(), 4096)["moe/load/max"]
    for model in rig.updater.models:
        for layer in model.spec.layers(model.model):
            layer.mlp.forward = torch.compile(layer.mlp.forward, backend="eager", dynamic=True)
    assert rig.update(make_groups(), 4096)["moe/load/max"] == expected


async def two_turns(episode):
    messages = [{"role": "user", "content": "ab" * (1 + episode.draw % 3)}]
    for _ in range(2):
        messages += [await episode.chat(messages, max_tokens=3), {"role": "user", "content": "c"}]
    return len(messages[1]["content"])


@pytest.mark.parametrize("episode", [None, two_turns])
def test_the_engines_routes_line_up_with_the_trainers_tokens(folders, digits, tmp_path, episode):
    """In float32 the two routers agree, so any route on a wrong token or layer would show as disagreement."""
    line = job(folders["glm4-moe"], digits, tmp_path, 2, f"{REPLAY} data.max_prompt_length=40")
    for row in spmd_rl.train(*line, episode=episode).metrics:
        assert (row["moe/replayed"], row["moe/router_disagreement"]) == (1, 0) and row["rollout/logprob_gap"] < 1e-5


def test_routes_last_through_pauses_and_a_resume(folders, digits, tmp_path, here):
    more = f"{REPLAY} rollout.max_staleness=2 data.max_response_length=24 rollout.max_num_seqs=32 actor.optim.lr=1e-2"
    more += f" rollout.stop_token_ids={list(range(5, 12))} rollout.max_logprob_gap=9".replace(", ", ",")
    with stopped_after_one_step():
        here("train", *job(folders["qwen3-moe"], digits, tmp_path, 2, more))
    assert list(tmp_path.glob("checkpoints/step_1/rollouts/*"))
    here("train", *job(folders["qwen3-moe"], digits, tmp_path, 2, more))
    last = read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert last["rollout/staleness/max"] == last["moe/replayed"] == 1 and last["moe/router_disagreement"] > 0


@pytest.mark.parametrize("setting", [f"{EXPERTS}2", REPLAY])
def test_a_dense_model_is_refused(model, digits, tmp_path, here, setting):
    with pytest.raises(UsageError, match="has no experts"):
        here("check", *small_run(model, digits, tmp_path), setting)


@pytest.mark.parametrize("settings", [[], ["model.lora_rank=2", "model.target_modules=[v_proj]"]])
def test_experts_that_a_model_runs_without_gradients_are_refused(ranks, tmp_path, settings):
    with pytest.raises(RunError, match="experts without gradients"):
        Rig(ranks, make_listed_experts(tmp_path, only_infers=True), settings).gradient(make_groups(), 104)


def test_experts_with_a_module_inside_are_not_split(folders):
    model = plain_model(folders["qwen3-moe"])
    model.model.layers[0].mlp.experts.norm = torch.nn.LayerNorm(4)
    with pytest.raises(UsageError, match=r"also have norm\.weight"):
        keep_own_experts(model, 0, 2)


def test_the_load_is_counted_whatever_the_config_calls_the_number_of_experts(ranks, folders):
    model = plain_model(folders["qwen3-moe"])
    model.config.num_experts = 0
    routing = Routing(model, replays=False, device=ranks.device)
    with routing.following(None):
        model(torch.tensor([[3]]))
    assert routing.metrics(ranks)["moe/load/idle"] == 14 / 16
