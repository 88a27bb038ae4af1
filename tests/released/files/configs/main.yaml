defaults: [base, {rollout: wide}, _self_]
trainer: {seed: 3}
