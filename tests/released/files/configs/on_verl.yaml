defaults: [ppo_trainer, _self_]
hydra: {searchpath: ['file://configs/rollout']}
