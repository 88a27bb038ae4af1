trainer: {seed: 2, total_epochs: 5}
